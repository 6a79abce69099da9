"""Knowing whether a storage still holds the value that a recipe read from it.

Operators announce their writes. Triton, C++ and Inductor kernels and NumPy do not, but they all
have to ask for a writable pointer, and that clears a storage's copy-on-write flag. So we set the
flag on every storage that a recipe reads or makes. Where a flag cannot be set or proves too little,
a fingerprint stands in.

Invariant: a value that a recipe mentions lives in a flagged or fingerprinted storage, or in none.
"""

from __future__ import annotations

from weakref import ref

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from elbowroom.planning.parking import ParkingPool
from elbowroom.planning.trace import Need
from elbowroom.planning.values import Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import private
from elbowroom.torch.cells import Cell, Cells
from elbowroom.torch.fingerprints import MOST_TO_READ, fingerprint, matches
from elbowroom.torch.handles import release
from elbowroom.torch.layouts import bytes_of, copy_of

_MOST_TO_DOUBT = 32 << 20
_LARGE = 1 << 20
_SMALL = 64 << 10
_LASTING = (Reason.GRADIENT, Reason.UNANNOUNCED)


class WatchedPool(ParkingPool):
    def __init__(self) -> None:
        super().__init__()
        self.cells = Cells(self.accounts)
        self.copied = self.step = 0

    def make_room(self, need: Need, last_try: bool = True) -> bool:
        self.cells.sweep()
        return super().make_room(need, last_try)

    def offers(self, need: Need) -> bool:
        self.cells.sweep()
        return super().offers(need)

    def evict(self, nbytes: int) -> int:
        freed = super().evict(nbytes)
        self.cells.sweep()
        return freed

    def count_eviction(self, value: Value) -> None:
        self.cells.sweep()
        super().count_eviction(value)

    def arm(self, cell: Cell, tensor: Tensor) -> bool:
        """Start to guard a storage that a recipe is to read. False if that cannot be done."""
        # A slice of a large input, as in a loop over time, does not pay for reading all of it.
        self.look(cell, tensor, twice=cell.doubted and 4 * tensor.nbytes >= cell.nbytes)
        if cell.used_in != self.step:
            # Saving a checkpoint exposes every buffer. That must not count against them for ever.
            cell.used_in, cell.exposed = self.step, False
        if cell.flagged:
            return True
        storage = tensor.untyped_storage()
        cell.parameter = cell.parameter or is_parameter(tensor)
        if (cell.parameter or not cell.exposed) and storage.resizable():
            # A flag that is set already is somebody else's.
            cell.flagged = not private.is_flagged(tensor) and private.flag(tensor)
        cell.exposed = not cell.flagged
        if cell.exposed and not cell.parameter:
            return False
        cell.doubted = tensor.is_cpu and not cell.parameter and cell.nbytes <= _MOST_TO_DOUBT
        if cell.fingerprint is None and (cell.exposed or cell.doubted):
            cell.fingerprint = fingerprint(bytes_of(storage))
        return True

    def new_step(self) -> None:
        self.step += 1
        super().new_step()

    def look(self, cell: Cell, tensor: Tensor, twice: bool = False) -> None:
        """Make sure that `cell.value` is what the storage holds. `twice`: do not trust the flag."""
        if cell.flagged and private.is_flagged(tensor):
            if not twice:
                return
        elif cell.flagged:
            cell.flagged, cell.exposed = False, True
        elif cell.fingerprint is None:
            return
        if cell.fingerprint is None or not matches(tensor.untyped_storage(), cell.fingerprint):
            cell.exposed = cell.exposed or cell.flagged
            self.renew(cell, Reason.EXPOSED)

    def expose(self, cell: Cell, storage: UntypedStorage, for_good: bool = True) -> None:
        """The storage is going where we cannot follow, perhaps only to be read."""
        self._stop_watching(cell, storage, fingerprinted=bool(cell.value.waiters))
        if for_good:
            cell.exposed, cell.used_in, cell.stays = True, self.step, True

    def before_write(self, cell: Cell, tensor: Tensor, why: Reason) -> None:
        if cell.value.waiters:
            self.look(cell, tensor)
            self.copied += self.preserve(cell.value, self.copied)
        elif cell.flagged and not private.is_flagged(tensor):
            cell.exposed = True
        self.renew(cell, why)

    def renew(self, cell: Cell, why: Reason) -> None:
        """The storage has new contents, with no recipe so far and no guard."""
        storage, old = cell(), cell.value
        if cell.flagged and storage is not None:
            private.unflag(storage)
        cell.value = Value(cell.nbytes, old.why if old.why in _LASTING else why)
        cell.value.last_use = old.last_use
        cell.flagged = cell.sealed = cell.doubted = False
        cell.fingerprint, cell.checked_in = None, -1
        self.supersede(old, cell.value)

    def check(self, value: Value) -> None:
        cell, storage = self.cells.home_of(value), value.home()
        if cell is None:
            return
        # A large batch may be read by each of thousands of replays, so it is read through once a
        # backward. A weight may be stepped meanwhile, and an activation written by a node.
        backward = private.backward_id()
        settled = cell.nbytes > _LARGE and not cell.parameter and value.slot() is None
        again = settled and cell.checked_in == backward != -1
        if again and not cell.flagged:
            return
        self.look(cell, bytes_of(storage), twice=cell.doubted and not again)
        cell.checked_in = backward

    def vouch(self, value: Value) -> None:
        self.check(value)
        cell = self.cells.home_of(value)
        if cell and cell.fingerprint is None and (cell.parameter or not self.isolate(value)):
            self.take_fingerprint(cell, value.home())

    def take_fingerprint(self, cell: Cell, storage: UntypedStorage) -> None:
        """So that a pointer that is taken later, only to read, does not lose the value."""
        if cell.fingerprint is None and cell.nbytes <= MOST_TO_READ:
            cell.fingerprint = fingerprint(bytes_of(storage))

    def isolate(self, value: Value) -> bool:
        cell, storage = self.cells.home_of(value), value.home()
        if cell is None:
            return False
        if not cell.sealed:
            slot = value.slot()
            handles = [h for one in slot.handles if (h := one()) and h.slot is slot] if slot else []
            cell.sealed = release(handles, storage)
        return cell.sealed

    def duplicate(self, data: UntypedStorage) -> UntypedStorage:
        copy = copy_of(data)
        original = self.cells.find(data)
        self.cells.add(copy, Reason.COPY, original.label if original else "a tensor")
        return copy

    def house(self, value: Value, data: UntypedStorage) -> None:
        cell = self.cells.find(data)
        assert cell is not None
        cell.value, value.home = value, ref(data)
        cell.flagged, cell.sealed = private.flag(bytes_of(data)), True
        cell.fingerprint, cell.doubted = None, False

    def leave(self, backward_ran: bool, copy_inputs: bool) -> None:
        """The last block has ended and the graph lives on, where no write will be announced.

        Flags must go from all that the program can reach: resizing a flagged storage breaks it.
        """
        if copy_inputs:
            for cell, storage in self.cells.live():
                self._copy_if_rewritable(cell, storage)
        for cell, storage in self.cells.live():
            value = cell.value
            if value.claim() is None or not self.isolate(value):
                # After a forward alone, a later block may need to evict more for backward.
                self._stop_watching(cell, storage, bool(value.waiters) or not backward_ran)

    def unseal(self, value: Value) -> None:
        """The value is going back to the program."""
        cell = self.cells.home_of(value)
        if cell is not None:
            cell.sealed = False
            if not self.accounts:
                self._stop_watching(cell, value.home(), bool(value.waiters))

    def _copy_if_rewritable(self, cell: Cell, storage: UntypedStorage) -> None:
        """Plain PyTorch lets the program overwrite an unsaved input, and any through `.data`."""
        value = cell.value
        most = _SMALL if cell.parameter or cell.saved else MOST_TO_READ
        if not value.waiters or value.recipe is not None or cell.nbytes > most:
            return
        self.check(value)
        if value is not cell.value or self.isolate(value):
            return
        fits = self.make_room(Need(cell.nbytes, cell.nbytes), last_try=False)
        if fits and (claim := value.claim()) is not None and claim.data is storage:
            claim.data = self.duplicate(storage)
            self.renew(cell, value.why)

    def _stop_watching(self, cell: Cell, storage: UntypedStorage, fingerprinted: bool) -> None:
        if cell.flagged:
            self.look(cell, bytes_of(storage))
        if cell.flagged and cell.fingerprint is None:
            if not fingerprinted:
                self.renew(cell, Reason.EXPOSED)
                return
            cell.fingerprint = fingerprint(bytes_of(storage))
        if cell.flagged:
            private.unflag(storage)
        cell.flagged = cell.sealed = False
        cell.checked_in = -1


def is_parameter(tensor: Tensor) -> bool:
    base = private.base(tensor)
    return (base.requires_grad and base.is_leaf) or isinstance(base, Parameter)


def set_flag_again(cell: Cell | None, tensor: Tensor) -> bool:
    """True if it had been lifted: by us, or by a kernel that takes a pointer only to read."""
    if cell is None or not cell.flagged or private.is_flagged(tensor):
        return False
    lazy = tensor.is_complex() or tensor.is_neg()  # cloning these would resolve them
    return private.flag(bytes_of(tensor.untyped_storage()) if lazy else tensor)


def lift_flags(cells: list[Cell | None]) -> None:
    for cell in cells:
        if cell is not None and cell.flagged and (storage := cell()) is not None:
            private.unflag(storage)
