"""All that the pool does during a planned step, written down so that no pool has to run.

The schedule comes from a simulation in which backward is seen only at its loads. Its holds mirror
the simulated pool's claims, so after any action every saved value can still be had, and a real
pool can take over.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

from elbowroom.planning.cues import Cue, Moves
from elbowroom.planning.simulator import Data, SimulatedCopy, SimulatedTier, Simulation
from elbowroom.planning.tiers import Parked, Tier
from elbowroom.planning.trace import Drop, Event, Load, Need, Op, Packing, Save, Trace
from elbowroom.planning.values import Recipe, Slot, Value
from elbowroom.report.reasons import Reason


class Hold(NamedTuple):
    """Keep a value for the replays that will read it."""

    value: int
    shared: bool
    """The program has it too."""


class Free(NamedTuple):
    """Stop keeping a value. The packed form of value `n` is `~n`."""

    value: int


class Gone(NamedTuple):
    """Autograd must have dropped this handle by now."""

    handle: int


class Pack(NamedTuple):
    value: int
    need: Need


class Evict(NamedTuple):
    value: int
    handles: tuple[int, ...]


class Unpack(NamedTuple):
    value: int
    need: Need


class Replay(NamedTuple):
    tick: int
    """Which forward operator."""
    need: Need
    copied: tuple[int, ...]
    """The inputs that it overwrites and that are still needed, by index."""
    kept: list[int]
    """The results to hold."""


class Stage(Enum):
    SEND = auto()
    ARRIVE = auto()
    FETCH = auto()
    COLLECT = auto()
    STOP = auto()
    DISCARD = auto()


class Move(NamedTuple):
    """The next thing that happens to a value's parcel."""

    value: int
    stage: Stage


Action = Hold | Free | Gone | Pack | Evict | Unpack | Replay | Move


class Stop(NamedTuple):
    """What is done before a forward operator, and what must fit then."""

    actions: tuple[Action, ...]
    need: Need


class Leg(NamedTuple):
    """What is done before a load, and what must fit from then up to the next."""

    actions: tuple[Action, ...]
    need: Need | None = None
    handle: int = -1
    value: int = -1
    made: int = 0
    """The bytes that backward has made and still holds."""
    cost: float = 0.0


@dataclass
class Schedule:
    forward: list[Stop]
    backward: list[Leg]
    """The first leg comes before any load."""
    peak: int
    doubt: int
    kept_bytes: dict[Reason, int]
    """The values that have recipes and are in memory as backward begins."""


def make_schedule(trace: Trace, room: int, cues: Iterable[Cue], moves: Moves) -> Schedule | None:
    """None if the step does not fit, or if a write forces a copy or a replay during forward."""
    return _Scheduler(by_legs(trace), room, cues, moves).schedule()


def by_legs(trace: Trace) -> Trace:
    """The same step, with each leg as one operator that ends before any handle is dropped.

    A script parks only its own values: those that have recipes.
    """
    backward = trace.events[trace.turn :]
    legs = iter(trace.legs)
    other = next((event.other for event in backward if isinstance(event, Op | Load)), 0)
    events: list[Event] = trace.events[: trace.turn]
    for event in [None, *backward]:
        if isinstance(event, Load | Drop):
            events.append(event)
        if (event is None or isinstance(event, Load)) and (leg := next(legs)).need is not None:
            events.append(Op(leg.need, leg.cost, event.other if event else other))
    replayed = [event for event in events if isinstance(event, Op) and event.replay is not None]
    own = {number for op in replayed for number in (*op.made, *dict(op.written).values())}
    return replace(trace, events=events, offloadable=trace.offloadable & own)


class _Held(Data):
    __slots__ = ("log", "numbers")

    log: list[Action]
    numbers: list[int]

    def __del__(self) -> None:
        super().__del__()
        self.log += map(Free, self.numbers)


class _Logged(SimulatedCopy):
    log: list[Action]
    number: int

    def note(self, stage: Stage) -> None:
        self.log.append(Move(self.number, stage))

    def arrive(self) -> bool:
        self.note(Stage.ARRIVE)
        return True

    def collect(self) -> None:
        self.note(Stage.COLLECT)

    def stop(self) -> None:
        self.note(Stage.STOP)

    def __del__(self) -> None:
        super().__del__()
        self.note(Stage.DISCARD)


class _Scheduler(Simulation):
    def __init__(self, trace: Trace, room: int, cues: Iterable[Cue], moves: Moves) -> None:
        super().__init__(trace, room, cues, moves)
        if isinstance(self.tier, SimulatedTier):
            self.tier.parcel = _Logged
        self._log: list[Action] = []
        self._stops: list[Stop] = []
        self._legs: list[Leg] = []
        self._need = Need(0, 0)
        self._ticks: dict[int, int] = {}
        """For each recipe's position, its operator's tick."""
        self._evicted: set[int] = set()
        self._kept: Counter[Reason] = Counter()
        self._regular = True

    def schedule(self) -> Schedule | None:
        outcome = self.play()
        if outcome.cost == inf or not self._regular:
            return None
        forward = [stop._replace(actions=self._needed(stop.actions)) for stop in self._stops]
        backward = [leg._replace(actions=self._needed(leg.actions)) for leg in self._legs]
        return Schedule(forward, backward, outcome.peak, outcome.doubt, self._kept)

    def begin_backward(self) -> None:
        super().begin_backward()
        self._legs.append(Leg(self._take_log()))
        for known in self.values:
            if (value := known()) is not None and value.recipe is not None:
                claim = value.claim()
                if value.home() is not None:
                    small = Reason.SMALL if value.nbytes <= self.min_size else Reason.ROOM
                    self._kept[small if claim else Reason.IN_USE] += value.nbytes
                elif claim and claim.debt and isinstance(claim.debt.recipe.call, Packing):
                    self._kept[Reason.PACKED] += claim.debt.recipe.call.nbytes

    def allocate(self, nbytes: int) -> Data:
        data = _Held(self.gauge, nbytes)
        data.log, data.numbers = self._log, []
        return data

    def make_room(self, need: Need, last_try: bool = True) -> bool:
        """Where a cautious estimate could not be met here, the step need not meet it."""
        fits = super().make_room(need, last_try)
        left = self.room - self.gauge.level
        self._need = need._replace(cautious=min(need.cautious, left))
        return fits

    def vouch(self, value: Value) -> None:
        value.home().numbers.append(value.number)
        self._log.append(Hold(value.number, value.number in self.program))

    def supersede(self, old: Value, new: Value) -> None:
        numbers = old.home().numbers
        super().supersede(old, new)
        self._log += map(Free, numbers)
        numbers.clear()

    def duplicate(self, data: Any) -> Any:
        self._regular = self._regular and self.in_backward
        return super().duplicate(data)

    def pack_data(self, value: Value, data: Any) -> Any:
        packed = super().pack_data(value, data)
        if packed is not None and value.packing is not None:
            packed.numbers.append(~value.number)
            nbytes = value.packing.scratch + value.packing.nbytes
            self._log.append(Pack(value.number, Need(nbytes, nbytes)))
        return packed

    def send_data(self, tier: Tier, value: Value, data: Any) -> Parked | None:
        parked = super().send_data(tier, value, data)
        if parked is not None and isinstance(parcel := parked.parcel, _Logged):
            parcel.log, parcel.number = self._log, value.number
            parcel.note(Stage.SEND)
        return parked

    def fetch_data(self, value: Value, parked: Parked, ahead: bool) -> Any:
        self._regular = self._regular and self.in_backward
        self._log.append(Move(value.number, Stage.FETCH))
        return super().fetch_data(value, parked, ahead)

    def count_eviction(self, value: Value) -> None:
        super().count_eviction(value)
        slot = value.slot()
        handles = tuple(slot.handles) if slot else ()
        self._evicted.update(handles)
        self._log.append(Evict(value.number, handles))

    def run(self, recipe: Recipe, inputs: list[Any]) -> list[Any]:
        self._regular = self._regular and self.in_backward
        wanted = [
            value.number
            for output in recipe.outputs
            if (value := output()) and (claim := value.claim()) and claim.debt
            if claim.debt.recipe is recipe
        ]
        if isinstance(recipe.call, Packing):
            self._log.append(Unpack(wanted[0], self._need))
        else:
            copied = [i for i in recipe.overwrites if recipe.inputs[i].home() is not None]
            self._log.append(Replay(self._ticks[recipe.position], self._need, (*copied,), wanted))
        return super().run(recipe, inputs)

    def house(self, value: Value, data: Any) -> None:
        super().house(value, data)
        if value.number >= 0:
            data.numbers = [value.number]

    def operator(self, op: Op) -> None:
        super().operator(op)
        if self.in_backward:
            actions = self._legs[-1].actions + self._take_log()
            self._legs[-1] = self._legs[-1]._replace(actions=actions, need=self._need, cost=op.cost)
        else:
            if op.replay is not None:
                self._ticks[self.position] = len(self._stops)
            self._stops.append(Stop(self._take_log(), self._need))

    def keep(self, event: Save) -> None:
        super().keep(event)
        if isinstance(slot := self.handles[event.handle][1], Slot):
            slot.handles.append(event.handle)

    def load(self, event: Load) -> None:
        super().load(event)
        value, kept, _ = self.handles[event.handle]
        number = kept.claim.value.number if isinstance(kept, Slot) else value.number
        made = self.trace.legs[len(self._legs)].made
        self._legs.append(Leg(self._take_log(), None, event.handle, number, made))

    def drop(self, event: Drop) -> None:
        self._log.append(Gone(event.handle))
        super().drop(event)

    def _needed(self, actions: tuple[Action, ...]) -> tuple[Action, ...]:
        return tuple([a for a in actions if type(a) is not Gone or a.handle in self._evicted])

    def _take_log(self) -> tuple[Action, ...]:
        actions = tuple(self._log)
        self._log.clear()
        return actions
