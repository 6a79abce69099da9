"""From the trace of a step to a plan for its repeats.

The online policy is simulated first. A search then improves on the values that it evicted, and the
simulator judges each result, so a plan is never worse than no plan. All effort is counted, not
timed: the same trace always gives the same plan.

With a tier all this is done twice, without it and with it, and parking has to win clearly.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from heapq import heappop, heappush
from math import inf
from weakref import ref

from elbowroom.planning.accounts import LEEWAY, Account
from elbowroom.planning.cues import Cue, Moves
from elbowroom.planning.policy import Victims
from elbowroom.planning.schedule import Schedule, by_legs, make_schedule
from elbowroom.planning.search import Choice, improve
from elbowroom.planning.simulator import Outcome, Simulation, simulate
from elbowroom.planning.timeline import Timeline
from elbowroom.planning.trace import Need, Op, Trace
from elbowroom.planning.values import Claim

_UNLIMITED = 1 << 60
_SECONDS_PER_EFFORT = 2.5e-6
_SEARCH_STEPS, _ALL_STEPS = 1.3, 1.8
"""The effort of the search, and of all planning, in steps."""
_FIXED_EFFORT = 24
"""For each event: what is simulated however short the search is."""
_SECONDS_SAVED_BY_A_SCRIPT = 1e-4
"""For each operator."""
_ROUNDS = 12
_RESTARTS = 4


@dataclass
class Plan:
    step_cost: float
    recompute_cost: float
    cues: list[Cue]
    schedule: Schedule | None
    room: int
    base: int
    """The block's tensor bytes as the traced step began."""
    min_size: int
    moves: Moves
    may_wait: float
    """Modelled seconds that it can wait for its tier, and still beat a plan that parks nothing."""

    def suits(self, account: Account) -> bool:
        """Whether the schedule may be run now. It must not evict where there is room to spare."""
        ceilings, schedule = account.ceilings, self.schedule
        if schedule is None or account.min_size != self.min_size:
            return False
        if not all([one.is_safe_for(schedule.peak) for one in ceilings]):
            return False
        return not self.cues or not (
            all([ceiling.leaves_more_than(self.room) for ceiling in ceilings])
            or account.tensors.level < self.base - LEEWAY * self.room
        )


def make_plan(trace: Trace, scripted: bool) -> Plan:
    """`scripted`: the step could run by a schedule, if there is one that is worth it."""
    operators = [event for event in trace.events if isinstance(event, Op)]
    room, base = trace.room or _UNLIMITED, operators[0].other if operators else 0
    outcome, schedule = Outcome(0.0), None
    if trace.room is not None:
        # A schedule sees backward less finely, which seldom costs anything.
        outcome = best_outcome(by_legs(trace) if scripted else trace, room)
        if scripted and outcome.cost + outcome.doubt > 0:
            fine = simulate(_as_planned(trace, outcome), room, outcome.cues, outcome.moves)
            saved = _SECONDS_SAVED_BY_A_SCRIPT * len(operators)
            if fine.cost + saved < outcome.cost or fine.doubt < outcome.doubt:
                outcome, scripted = best_outcome(trace, room), False
    if scripted:
        schedule = make_schedule(_as_planned(trace, outcome), room, outcome.cues, outcome.moves)
    cost = outcome.cost - outcome.tolls - outcome.waits if outcome.cost < inf else 0.0
    cues, moves, may_wait = outcome.cues, outcome.moves, outcome.waits + outcome.gain
    return Plan(trace.cost, cost, cues, schedule, room, base, trace.min_size, moves, may_wait)


def best_outcome(trace: Trace, room: int, most_effort: int = _UNLIMITED) -> Outcome:
    bare = replace(trace, tier=None)
    unparked = _improved(bare, room, simulate(bare, room), most_effort)
    if trace.tier is None or unparked.cost + unparked.doubt == 0:
        return unparked
    starts = [_Eager(trace, room, unparked).play(), simulate(trace, room)]
    # Played again, only what was evicted is sent, and as early as can be.
    starts = [simulate(trace, room, one.cues, one.moves) for one in starts if one.moves.sends]
    start = min(starts, key=lambda one: one.cost, default=Outcome())
    parked = _improved(trace, room, start, most_effort)
    gain = inf if parked.doubt < unparked.doubt else unparked.cost - parked.cost
    if parked.cost == inf or parked.doubt > unparked.doubt + room * (unparked.cost == inf):
        return unparked
    return replace(parked, gain=gain) if gain > LEEWAY * trace.cost else unparked


def _as_planned(trace: Trace, outcome: Outcome) -> Trace:
    return trace if outcome.moves.sends or outcome.cost == inf else replace(trace, tier=None)


def _improved(trace: Trace, room: int, start: Outcome, most_effort: int) -> Outcome:
    """The search may park what `start` does, for which the tier is known to have time."""
    best = latest = start
    step = trace.cost / _SECONDS_PER_EFFORT
    effort = int(min(_SEARCH_STEPS * step, _ALL_STEPS * step - _FIXED_EFFORT * len(trace.events)))
    effort = min(effort, most_effort)
    if not best.cues or effort <= 0:
        return best
    line = Timeline(trace)
    for number in [cue.value for cue in start.moves.sends]:
        if trace.tier is not None and (life := line.lives[number]).dropped:
            life.toll = 2 * trace.tier.toll(life.nbytes)
    spare = max([one.nbytes + one.scratch for one in trace.packings.values()], default=0)
    # If the online policy had to evict a value twice, its checkpoints may be ill placed.
    afresh = len({cue.value for cue in best.cues}) < len(best.cues)
    for restart in range(_RESTARTS):
        out = None if afresh and restart == 0 else [cue.value for cue in latest.cues]
        choice = Choice(line, room - spare, out, trace.min_size, effort // 2)
        improve(choice, effort // (3 if out is None else 2), _ROUNDS, restart)
        outcome = _Guided(trace, room, choice, start.moves).play()
        if outcome.moves.sends:
            outcome = simulate(trace, room, outcome.cues, outcome.moves)
        best = min(best, outcome, key=lambda one: one.cost)
        latest = outcome if outcome.cost < inf and out is not None else best
        effort -= choice.effort + 4 * len(trace.events)
        if effort < 8 * len(trace.events):
            break
    return best


class _Eager(Simulation):
    """Keeps the tier busy from the first operator on, as if it knew how much will have to go."""

    def __init__(self, trace: Trace, room: int, unparked: Outcome) -> None:
        super().__init__(trace, room)
        self._judged = sum([trace.sizes.get(cue.value, 0) for cue in unparked.cues]) or 1
        self._judged_cost = unparked.cost

    def window(self, need: Need) -> int:
        return _UNLIMITED


class _Guided(Simulation):
    """Evicts what a choice leaves out before anything else: first what is needed last."""

    def __init__(self, trace: Trace, room: int, choice: Choice, moves: Moves) -> None:
        out, end = {life.number for life in choice.out}, choice.line.ticks[-1] + 1
        sends = [cue._replace(until=end) for cue in moves.sends if cue.value in out]
        super().__init__(trace, room, moves=moves._replace(sends=tuple(sends)))
        ticks = choice.line.ticks
        needs = {life.number: min(choice.first_need(life), len(ticks) - 1) for life in choice.out}
        self._chosen = _Chosen({n: ticks[need] for n, need in needs.items()})
        self._chosen.twin, self.victims = self.victims.twin, self._chosen

    def next_victim(self) -> Claim | None:
        queue, held, found = self._chosen.queue, [], None
        while queue and found is None and -queue[0][0] > self.tick:
            entry = heappop(queue)
            if (claim := entry[2]()) is None or claim.data is None:
                continue
            if self.isolate(claim.value) and self.is_due(claim):
                found = claim
            else:
                held.append(entry)
        for entry in held:
            heappush(queue, entry)
        return found or super().next_victim()


class _Chosen(Victims):
    def __init__(self, needed_at: dict[int, int]) -> None:
        super().__init__()
        self._needed_at = needed_at
        self.queue: list[tuple[int, int, ref[Claim]]] = []

    def offer(self, claim: Claim) -> None:
        super().offer(claim)
        if claim.ticket and (tick := self._needed_at.get(claim.value.number)):
            heappush(self.queue, (-tick, claim.ticket, ref(claim)))
