"""From the trace of a step to a plan for its repeats.

The online policy is simulated first. A search then improves on the values that it evicted, and the
simulator judges each result, so a plan is never worse than no plan. All effort is counted, not
timed: the same trace always gives the same plan.

With a tier all this is done twice, without it and with it, and offloading has to win clearly.
"""

from __future__ import annotations

from math import inf
from typing import Any

from elbowroom.planning.search import Choice, improve
from elbowroom.planning.simulator import UNLIMITED, Outcome, Plan, Simulator, decode, without_slack
from elbowroom.planning.timeline import Timeline
from elbowroom.planning.trace import Trace

_SECONDS_PER_EFFORT = 2.5e-6
_SEARCH_STEPS = 1.3
"""The effort of the search, in steps."""
_LEAST_EFFORT = 20_000
_EFFORT_PER_EVENT = 4
"""Of laying the trace out for the search. One that could do little more is not begun."""
_CLEAR_GAIN = 0.02
_ROUNDS = 12
_RESTARTS = 4


def plan_encoded(encoded: Any) -> Plan:
    """What the engine calls, as a traced step's backward ends."""
    return make_plan(decode(encoded))


def make_plan(trace: Trace) -> Plan:
    outcome = best_outcome(trace, UNLIMITED if trace.room is None else trace.room)
    cost = outcome.cost - outcome.tolls - outcome.waits if outcome.cost < inf else 0.0
    return outcome.plan._replace(step_cost=trace.cost, recompute_cost=cost)


def best_outcome(trace: Trace, room: int, most_effort: int = UNLIMITED) -> Outcome:
    simulator, step = Simulator(trace), trace.cost
    effort = min(max(int(_SEARCH_STEPS * step / _SECONDS_PER_EFFORT), _LEAST_EFFORT), most_effort)
    bare = _improved(trace, simulator, room, simulator.play(room, Plan(offloads=False)), effort)
    if trace.tier is None or bare.cost == 0:
        return bare
    short = sum([trace.sizes[number] for number, _ in bare.evictions]) or 1
    online, eager = simulator.play(room), simulator.play(room, shortage=(short, bare.cost))
    # Played again, only what was evicted is sent, and as early as can be.
    starts = [simulator.play(room, one.as_plan()) for one in (eager, online) if one.sends]
    start = min([*starts, online], key=lambda one: one.cost)
    best = _improved(trace, simulator, room, start, effort)
    if best.cost == inf:
        return best  # no plan fits, so the online policy is left its tier
    if bare.cost - best.cost <= _CLEAR_GAIN * step:
        return bare
    return best._replace(plan=best.plan._replace(may_wait=best.waits + bare.cost - best.cost))


def _improved(
    trace: Trace, simulator: Simulator, room: int, start: Outcome, effort: int
) -> Outcome:
    """The search may offload what `start` does, for which the tier is known to have time."""
    best = latest = start
    if not start.evictions or effort < 2 * _EFFORT_PER_EVENT * len(trace.events):
        return best
    line = Timeline(trace)
    for number, _ in start.sends:
        if trace.tier is not None and (life := line.lives[number]).dropped:
            life.toll = 2 * trace.tier.toll(life.nbytes)
    spare = max([one.nbytes + one.scratch for one in trace.packings.values()], default=0)
    # If the online policy had to evict a value twice, its checkpoints may be ill placed.
    afresh = len(dict(start.evictions)) < len(start.evictions)
    for restart in range(_RESTARTS):
        out = None if afresh and restart == 0 else list(dict(latest.evictions))
        choice = Choice(line, without_slack(room) - spare, out, trace.min_size, effort // 2)
        improve(choice, effort // (3 if out is None else 2), _ROUNDS, restart)
        outcome = simulator.play(room, _plan_of(choice, start))
        best = min(best, outcome, key=lambda one: one.cost)
        latest = outcome if outcome.cost < inf and out is not None else best
        effort -= choice.effort + _EFFORT_PER_EVENT * len(trace.events)
        if effort < 2 * _EFFORT_PER_EVENT * len(trace.events):
            break
    return best


def _plan_of(choice: Choice, start: Outcome) -> Plan:
    loads = choice.line.loads
    wanted = {
        life.number: loads[min(choice.first_need(life), len(loads) - 1)] for life in choice.out
    }
    victims = tuple(sorted(wanted.items()))
    sends = tuple([(number, wanted[number]) for number in dict(start.sends) if number in wanted])
    return Plan(victims, sends, start.headroom, start.plan.offloads)
