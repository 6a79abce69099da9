"""The values of a scripted step, and the actions of its schedule."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from elbowroom.planning.accounts import Account
from elbowroom.planning.schedule import Action, Evict, Free, Gone, Hold, Move, Pack, Replay, Unpack
from elbowroom.planning.trace import Need
from elbowroom.planning.values import Value, nothing
from elbowroom.torch import packing, private
from elbowroom.torch.ambient import State
from elbowroom.torch.calls import Form
from elbowroom.torch.cells import Cell
from elbowroom.torch.fingerprints import MOST_TO_READ, Fingerprint, fingerprint
from elbowroom.torch.handles import Handle, release
from elbowroom.torch.layouts import bytes_of, copy_of
from elbowroom.torch.private import is_flagged
from elbowroom.torch.randomness import Draw
from elbowroom.torch.replay import Record
from elbowroom.torch.scripted.parcels import Parcels
from elbowroom.torch.scripted.script import Script

if TYPE_CHECKING:
    from elbowroom.torch.engine import Engine


class Watch(ref[UntypedStorage]):
    """A storage that is counted until it dies."""

    __slots__ = ("nbytes",)

    nbytes: int


class Store:
    def __init__(self, engine: Engine, account: Account, script: Script) -> None:
        self.engine, self.account, self.script = engine, account, script
        self.homes: list[Callable[[], UntypedStorage | None]] = []
        """For each value met so far, its storage. Lent values are looked up in `lent` instead."""
        self.lent: dict[int, tuple[Cell, Value]] = {}
        self.unguarded: set[int] = set()
        """Values that nothing depends on, and that need neither a cell nor a flag."""
        self.held: dict[int, UntypedStorage] = {}
        self.parcels = Parcels()
        self.trifles: dict[int, Any] = {}
        self.fingerprints: dict[int, Fingerprint] = {}
        """Of what is held, and could be read through a pointer."""
        self.lifted: set[int] = set()
        """Values that have no flag, and that only backward's kernels have had since."""
        self.borrowed: list[tuple[int, Tensor]] = []
        """Of those, the ones that replays will read and that other threads can reach."""
        self.handles: list[ref[Handle]] = []
        self.forms: dict[int, Form] = {}
        self.offsets: dict[int, list[int]] = {}
        self.draws: dict[int, Draw] = {}
        """These three hold, by tick, what was particular to this run of an operator."""
        self.recompute_cost = 0.0
        self.tensors = account.tensors
        self._dead: deque[Watch] = deque()
        self._on_death = self._dead.append
        self._watches: list[Watch] = []
        self.watched: dict[int, Watch] = {}
        """By the storage's `id`, which may have been used again."""
        self._ambient: State | None = None
        """The settings during backward. No Python runs there, so they stay as they are."""
        ceiling, *others = account.ceilings
        counted = ceiling.gauge is self.tensors and not others and account.enforced
        self._size = ceiling.size if counted else -1
        """Up to this level, no ceiling has to be asked."""

    def watch(self, storage: UntypedStorage) -> Watch:
        watch = self.watched[id(storage)] = Watch(storage, self._on_death)
        watch.nbytes = nbytes = storage.nbytes()
        self.tensors.level += nbytes
        self._watches.append(watch)
        return watch

    def stop_counting(self) -> None:
        self.tensors.level -= sum([watch.nbytes for watch in self._watches])
        self._watches.clear()
        self._dead.clear()

    def unflag_all(self) -> None:
        for home in self.homes:
            if (storage := home()) is not None:
                private.unflag(storage)

    def has_room(self, need: Need) -> bool:
        tensors, dead = self.tensors, self._dead
        while dead:
            watch = dead.popleft()
            tensors.level -= watch.nbytes
            watch.nbytes = 0
        certain, cautious, _ = need
        level = tensors.level
        if level + cautious > self._size:
            return self.engine.offers(need)
        if level + certain > tensors.high:
            tensors.high = level + certain
        return True

    def perform(self, actions: Iterable[Action]) -> bool:
        """False as soon as the step is not as the schedule expects."""
        with private.backend_only():
            try:
                for action in actions:
                    if type(action) is Free:
                        self.held.pop(action[0], None)
                    elif not _ACTIONS[type(action)](self, action):
                        return False
            except torch.OutOfMemoryError:
                return False
        return True

    def record(self, tick: int) -> Record:
        """The record of this run of an operator."""
        record = self.script.lines[tick].record
        assert record is not None
        if tick in self.offsets:
            moved = zip(record.operands, self.offsets[tick], strict=True)
            record = record._replace(
                operands=[(source, layout._replace(offset=at)) for (source, layout), at in moved]
            )
        if tick in self.forms or tick in self.draws:
            form = self.forms.get(tick, record.form)
            record = record._replace(form=form, draw=self.draws.get(tick))
        return record

    def home(self, number: int) -> UntypedStorage | None:
        lent = self.lent.get(number)
        return self.homes[number]() if lent is None else lent[1].home()

    def lift(self, number: int, tensor: Tensor) -> None:
        """Kernels that the engine does not see could stumble on a flag, or clear it."""
        if is_flagged(tensor) and (storage := tensor.untyped_storage()) is self.home(number):
            private.unflag(storage)
            self.lifted.add(number)
            if number in self.held and number not in self.script.sizes:
                self.borrowed.append((number, tensor))

    def take_back(self) -> None:
        for number, tensor in self.borrowed:
            if number in self.held and number in self.lifted:
                private.flag(tensor)
                self.lifted.remove(number)
        self.borrowed.clear()

    def unchanged(self, number: int) -> UntypedStorage | None:
        """The storage of one of the step's own values, if that still holds it."""
        storage = self.homes[number]()
        intact = storage is not None and self._is_intact(number, bytes_of(storage))
        return storage if intact else None

    def _is_intact(self, number: int, tensor: Tensor) -> bool:
        if (lent := self.lent.get(number)) is None:
            return number in self.lifted or is_flagged(tensor)
        if number in self.lifted:
            self.lifted.remove(number)
            private.flag(tensor)
        self.engine.check(lent[1])
        return lent[0].value is lent[1]

    def _hold(self, action: Hold) -> bool:
        number = action.value
        if (storage := self.home(number)) is None:
            return False
        if not self._is_intact(number, data := bytes_of(storage)):
            return False
        if number in self.lent:
            self.engine.take_fingerprint(self.lent[number][0], storage)
        elif action.shared and storage.nbytes() <= MOST_TO_READ:
            self.fingerprints[number] = fingerprint(data)
        self.held[number] = storage
        return True

    def _gone(self, action: Gone) -> bool:
        return self.handles[action.handle]() is None

    def _evict(self, action: Evict) -> bool:
        number, home = action.value, self.homes[action.value]
        if (storage := home()) is not None:
            handles = [handle for one in action.handles if (handle := self.handles[one]())]
            tensor = handles[0].tensor if handles else None
            if tensor is None or tensor.untyped_storage() is not storage:
                tensor = bytes_of(storage)
            intact = self._is_intact(number, tensor)
            del tensor
            if not (intact and release(handles, storage)):
                return False
            del storage
        self.account.evictions += 1
        if ~number in self.held:
            self.account.packed_bytes += self.script.sizes[number]
        if number in self.parcels.parked:
            self.account.offloaded_bytes += self.script.sizes[number]
        return home() is None

    def _pack(self, action: Pack) -> bool:
        number, storage = action.value, self.unchanged(action.value)
        if storage is None or not self.has_room(action.need):
            return False
        self.held[~number] = packed = packing.pack(self.script.packings[number], storage)
        self.watch(packed)
        self.recompute_cost += self.script.packings[number].pack_cost
        return True

    def _unpack(self, action: Unpack) -> bool:
        if not self.has_room(action.need):
            return False
        how = self.script.packings[action.value]
        self.keep(action.value, packing.unpack(how, self.held[~action.value]).untyped_storage())
        self._count_replay(how.unpack_cost)
        return True

    def _replay(self, action: Replay) -> bool:
        tick, need, copied, kept = action
        line, record = self.script.lines[tick], self.record(tick)
        if not self.has_room(need):
            return False
        inputs = [self.held[number] for number in line.inputs]
        for index in line.overwrites:
            if not self._is_intact(line.inputs[index], bytes_of(inputs[index])):
                return False
            if index in copied:
                inputs[index] = copy_of(inputs[index])
        args, kwargs, operands = record.arguments(inputs, self.engine.device)
        flagged = []
        for index, place in line.places:
            if not self._is_intact(line.inputs[index], tensor := operands[place]):
                return False
            if is_flagged(tensor):
                flagged.append(tensor)
        for index in line.overwrites:
            if index not in copied:
                self._give_up(line.inputs[index])
        try:
            for tensor in () if line.traits.safe_on_flagged else flagged:
                private.unflag(tensor.untyped_storage())
            self._ambient = now = self._ambient or self.engine.ambient.read(False)
            returned = self.engine.ambient.run(
                record.ambient, partial(record.run, args, kwargs), now
            )
        finally:
            for tensor in flagged:
                if not is_flagged(tensor):
                    private.flag(tensor)
        made = [tensor.untyped_storage() for tensor in record.new_tensors(returned)]
        made += [inputs[index] for index in line.overwrites]
        for number, storage in zip(line.outputs, made):  # noqa: B905
            if number in kept:
                self.keep(number, storage)
        self._count_replay(line.cost)
        return True

    def _give_up(self, number: int) -> None:
        """A replay is about to overwrite the value. Its storage is then counted anew."""
        watch, self.homes[number] = self.homes[number], nothing
        assert isinstance(watch, Watch)
        self.tensors.level -= watch.nbytes
        watch.nbytes = 0
        del self.held[number]

    def keep(self, number: int, storage: UntypedStorage, watch: Watch | None = None) -> None:
        self.fingerprints.pop(number, None)
        self.homes[number], self.held[number] = watch or self.watch(storage), storage
        self.lifted.add(number)

    def _count_replay(self, cost: float) -> None:
        self.recompute_cost += cost
        self.account.recomputed_ops += 1
        self.account.recompute_cost += cost


_ACTIONS: dict[type, Callable[[Store, Any], bool]] = {
    Hold: Store._hold,
    Gone: Store._gone,
    Pack: Store._pack,
    Evict: Store._evict,
    Unpack: Store._unpack,
    Replay: Store._replay,
    Move: lambda store, move: store.parcels.perform(store, move),
}
