"""The engine's own pool, ceiling and policy, run on a trace in place of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Any
from weakref import ref

from elbowroom.core.errors import BudgetExceeded, CannotRecompute
from elbowroom.planning.accounts import Account, Ceiling
from elbowroom.planning.cues import Cue, Cues, Moves
from elbowroom.planning.gauges import TensorBytes
from elbowroom.planning.parking import ParkingPool
from elbowroom.planning.tiers import OffloadedCopy, Parked, Tier
from elbowroom.planning.trace import Drop, Load, Op, Packing, Release, Save, Speed, Trace
from elbowroom.planning.values import Claim, Recipe, Slot, Value, nothing
from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Kept

_FOR_GOOD = 1 << 60


@dataclass
class Outcome:
    cost: float = inf
    """Modelled seconds of recomputing, packing and parking. Infinite if the step does not fit."""
    peak: int = 0
    doubt: int = 0
    """The most by which a cautious estimate of a workspace did not fit."""
    cues: list[Cue] = field(default_factory=list)
    """The evictions, in order. Given back as cues, they lead to the same outcome."""
    moves: Moves = field(default_factory=Moves)
    tolls: float = 0.0
    waits: float = 0.0
    """These two are the part of the cost that is parking's."""
    gain: float = inf
    """How much dearer the best outcome that parks nothing is."""


def simulate(
    trace: Trace, room: int, cues: Iterable[Cue] = (), moves: Moves | None = None
) -> Outcome:
    """Play a step within `room` bytes. Where the cues name no victim, the online policy does."""
    return Simulation(trace, room, cues, moves).play()


class Data:
    """Stands for a storage: its bytes count for as long as it lives."""

    __slots__ = ("__weakref__", "gauge", "nbytes")

    def __init__(self, gauge: TensorBytes, nbytes: int) -> None:
        self.gauge, self.nbytes = gauge, nbytes
        gauge.add(nbytes)

    def __del__(self) -> None:
        self.gauge.level -= self.nbytes


class SimulatedCopy(Data, OffloadedCopy):
    """Its bytes count against the tier's room. The pool itself models the time."""

    def arrive(self) -> bool:
        return True

    def fetch(self, data: Any) -> None:
        """There are no bytes to copy."""

    def collect(self) -> None:
        """There are none to check."""

    def stop(self) -> None:
        """Nothing is under way."""


class SimulatedTier(Tier):
    name = "a simulated tier"

    def __init__(self, speed: Speed, nbytes: int) -> None:
        self._speed, self._nbytes, self._used = speed, nbytes, TensorBytes()
        self.parcel = SimulatedCopy

    def speed(self) -> Speed:
        return self._speed

    def send(self, data: Any) -> OffloadedCopy | None:
        fits = self._used.level + data.nbytes <= self._nbytes
        return self.parcel(self._used, data.nbytes) if fits else None


class Simulation(ParkingPool):
    def __init__(
        self, trace: Trace, room: int, cues: Iterable[Cue] = (), moves: Moves | None = None
    ) -> None:
        super().__init__()
        self.trace, self.room, self.tick = trace, room, 0
        self.gauge = gauge = TensorBytes()
        gauge.counts_pages = trace.counts_pages
        self._ceiling = Ceiling(gauge, room)
        tier = trace.tier and SimulatedTier(trace.tier, trace.tier_bytes)
        self.accounts.append(Account("cpu", [self._ceiling], gauge, trace.min_size, tier=tier))
        self.update_accounts()
        sends, self.headroom = moves or Moves()
        self._cues, self._sends = Cues(cues), Cues(sends)
        self._parks_made: list[Cue] = []
        count = max(trace.sizes, default=0) + 1
        self.values: list[Callable[[], Value | None]] = [nothing] * count
        self.program: dict[int, tuple[Value, Data]] = {}
        self._node: dict[int, Data] = {}
        """What the running backward node has loaded, by handle."""
        self.handles: dict[int, tuple[Value, Slot | Data, int]] = {}
        self._idle_since: dict[int, int] = {}
        self._absent: dict[int, int] = {}
        """For each evicted value, its place among the outcome's cues."""
        self._outcome = Outcome(0.0)
        self._other = self._clock = 0
        self._node_has_run = self.in_backward = False

    def play(self) -> Outcome:
        actions: dict[type, Callable[[Any], None]] = {
            Op: self.operator,
            Save: self.keep,
            Release: self.release,
            Load: self.load,
            Drop: self.drop,
        }
        try:
            for event in self.trace.events[: self.trace.turn]:
                actions[type(event)](event)
            self.begin_backward()
            for event in self.trace.events[self.trace.turn :]:
                actions[type(event)](event)
            self._outcome.peak = max(self._ceiling.peak, self.gauge.high)
            self._outcome.doubt = self._ceiling.doubt
            self._outcome.tolls, self._outcome.waits = self.tolls, self.waits
            self._outcome.cost += self.tolls + self.waits
            if self._parks_made:
                sends = sorted(self._parks_made, key=lambda cue: cue.since)
                self._outcome.moves = Moves(tuple(sends), self.headroom)
        except (BudgetExceeded, CannotRecompute):
            return Outcome()
        return self._outcome

    def begin_backward(self) -> None:
        self.in_backward = True

    def allocate(self, nbytes: int) -> Data:
        return Data(self.gauge, nbytes)

    def next_victim(self) -> Claim | None:
        return self._cues.take(self.tick, self.values) or super().next_victim()

    def count_eviction(self, value: Value) -> None:
        self._absent[value.number] = len(self._outcome.cues)
        since = min(self._idle_since.get(value.number, 0), self.tick)
        self._outcome.cues.append(Cue(value.number, since, _FOR_GOOD))
        if self.tier and (claim := value.claim()) and claim.parked:
            self.adopt(claim)
            self._parks_made.append(Cue(value.number, since, self.tick + 1))

    def may_park(self, value: Value) -> bool:
        return value.number in self.trace.offloadable

    def send_data(self, tier: Tier, value: Value, data: Any) -> Parked | None:
        return Parked(parcel) if (parcel := tier.send(data)) else None

    def fetch_data(self, value: Value, parked: Parked, ahead: bool) -> Any:
        return self.allocate(value.nbytes)

    def run(self, recipe: Recipe, inputs: list[Any]) -> list[Any]:
        self.count_replay(recipe)
        self._outcome.cost += recipe.cost
        for value in recipe.inputs:
            self._idle_since[value.number] = self.tick
        sizes = recipe.call
        if isinstance(recipe.call, Packing):
            sizes = (recipe.need.certain - recipe.call.scratch,)
        made = [self.allocate(nbytes) for nbytes in sizes]
        return made + [inputs[index] for index in recipe.overwrites]

    def house(self, value: Value, data: Any) -> None:
        value.home = ref(data)
        self._idle_since[value.number] = self.tick
        if (index := self._absent.pop(value.number, None)) is not None:
            cues = self._outcome.cues
            cues[index] = cues[index]._replace(until=self.tick + 1)

    def pack_data(self, value: Value, data: Any) -> Any:
        if (packing := value.packing) is None or not self.fits(packing.nbytes + packing.scratch):
            return None
        self._outcome.cost += packing.pack_cost
        return self.allocate(packing.nbytes)

    def duplicate(self, data: Any) -> Any:
        return self.allocate(data.nbytes)

    def isolate(self, value: Value) -> bool:
        return value.number not in self.program and value.home() not in self._node.values()

    def check(self, value: Value) -> None:
        """Nothing is written unseen here."""

    vouch = check

    def census(self, account: Account, pinned: bool) -> list[Kept]:
        return []

    def operator(self, op: Op) -> None:
        self._set_other(op.other)
        while self.tier and self._sends.take(self.tick, self.values, self.send):
            pass
        self.make_room(op.need)
        if self.tier and not self.in_backward:
            self.send_ahead(op.need, op.cost)
        self.count_operator(op.cost)
        if self.in_backward:
            self._node_has_run = True
            return
        inputs = tuple([self._known(number) for number in op.inputs])
        outputs = [self._new(number) for number in op.made]
        overwritten: dict[int, Value] = {}
        for before, after in op.written:
            old, data = self.program.pop(before, (None, None))
            if old is not None:
                self.preserve(old)
            new = self._new(after, data or self._claim_other(after))
            if old is not None:
                self.supersede(old, new)
                if old in inputs:
                    overwritten[inputs.index(old)] = new
        self.tick += 1
        if op.replay is not None:
            outputs += [overwritten[index] for index in sorted(overwritten)]
            self.position = self._clock = self._clock + 1
            sizes = tuple([self.trace.sizes[number] for number in op.made])
            Recipe(sizes, self._clock, inputs, outputs, op.replay, op.cost, (*sorted(overwritten),))
            for value in outputs:
                if packing := self.trace.packings.get(value.number):
                    self.allow_packing(value, packing)
                if (claim := value.claim()) is not None:
                    self.victims.offer(claim)

    def keep(self, event: Save) -> None:
        value = self._known(event.value)
        only_parks = value.recipe is None and self.tier is not None and self.may_park(value)
        self.position = self._clock = self._clock + only_parks
        kept = self.save(value) if value.recipe is not None or only_parks else value.home()
        self.handles[event.handle] = value, kept, self._clock

    def release(self, event: Release) -> None:
        self.program.pop(event.value, None)
        self._idle_since[event.value] = self.tick

    def load(self, event: Load) -> None:
        if self._node_has_run:
            self._node.clear()
            self._node_has_run = False
        self._set_other(event.other)
        self.tick += 1
        if event.handle in self.handles:
            value, kept, self.position = self.handles[event.handle]
            if isinstance(kept, Slot):
                value = kept.claim.value
                self._node[event.handle] = self.restore(kept.claim)
                self.drop_parcel(kept.claim)
            self._idle_since[value.number] = self.tick
            if self.tier:
                self.fetch_ahead()

    def drop(self, event: Drop) -> None:
        self.handles.pop(event.handle, None)
        self._node.pop(event.handle, None)

    def _set_other(self, nbytes: int) -> None:
        self.gauge.level += nbytes - self._other
        self._other = nbytes

    def _known(self, number: int) -> Value:
        value = self.values[number]()
        if value is not None and value.home() is not None:
            return value
        return self._new(number, self._claim_other(number))

    def _claim_other(self, number: int) -> Data:
        """No operator made the value, so its bytes have counted as `other` until now."""
        self._set_other(max(self._other - self.trace.sizes[number], 0))
        return self.allocate(self.trace.sizes[number])

    def _new(self, number: int, data: Data | None = None) -> Value:
        nbytes = self.trace.sizes[number]
        data = data or self.allocate(nbytes)
        value = Value(nbytes, Reason.EXISTING, ref(data))
        value.number, self.values[number] = number, ref(value)
        self.program[number] = value, data
        return value
