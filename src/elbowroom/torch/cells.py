"""The live storages of one device: which exist, which block made them, and when they die."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import count
from weakref import ref

from torch import UntypedStorage

from elbowroom.planning.accounts import Account
from elbowroom.planning.logbook import ACTIVATIONS, GRADIENTS, REBUILT, REST
from elbowroom.planning.values import Value
from elbowroom.report.reasons import Reason
from elbowroom.torch.fingerprints import Fingerprint

_numbers = count(1)
EXISTING = 0
"""The number of every storage that no open block made."""
TRACED, BACKWARD = 1, 2
"""Tallies that are kept while a step is traced: its numbered values, and what backward made."""
_ROLES = {Reason.GRADIENT: GRADIENTS} | dict.fromkeys(
    (Reason.ROOM, Reason.COPY, Reason.PACKED), REBUILT
)


class Cell(ref[UntypedStorage]):
    """A storage, held weakly, and the value that it has now."""

    __slots__ = (
        "checked_in", "doubted", "exposed", "fingerprint", "flagged", "key", "label", "nbytes",
        "number", "parameter", "role", "saved", "sealed", "stays", "tally", "untouched", "used_in",
        "value",
    )  # fmt: skip

    key: int
    number: int
    nbytes: int
    value: Value
    label: object
    """Prints as a description of the tensor."""
    flagged: bool
    """We set the copy-on-write flag, so a write by anyone leaves a trace."""
    exposed: bool
    """A pointer to it may be out there, so a flag would prove nothing."""
    used_in: int
    """The last step in which it was guarded or exposed."""
    doubted: bool
    """It had no flag for a while, so a pointer may have been taken unnoticed."""
    sealed: bool
    """Only the pool can reach it."""
    parameter: bool
    role: int
    saved: bool
    stays: bool
    """It cannot be parked: another stream may be using it, or its memory is not PyTorch's."""
    tally: int
    untouched: bool
    """Allocated or mapped, and perhaps not yet backed by real pages."""
    fingerprint: Fingerprint | None
    checked_in: int
    """The backward pass in which the fingerprint was last found to match."""

    @property
    def can_move(self) -> bool:
        return self.number != EXISTING and not (self.stays or self.parameter)


class Cells:
    """Deaths are queued by the interpreter itself, on any thread, and booked by `sweep`."""

    def __init__(self, accounts: list[Account]) -> None:
        self._accounts = accounts
        self._by_id: dict[int, Cell] = {}
        self._dead: deque[Cell] = deque()
        self._on_death = self._dead.append
        self.recorded: dict[int, Cell] = {}
        """Those that were given a recipe since the history was last cut."""
        self.tallies = [0, 0, 0]
        self.assumed = 0
        """Bytes that are counted though they have no cells: what a bare backward has made."""
        self.in_step = False
        """Something has been saved, and its backward is to come or under way."""

    def find(self, storage: UntypedStorage) -> Cell | None:
        cell = self._by_id.get(id(storage))
        return cell if cell is not None and cell() is storage else None

    def home_of(self, value: Value) -> Cell | None:
        storage = value.home()
        return None if storage is None else self.find(storage)

    def add(self, storage: UntypedStorage, why: Reason, label: object, new: bool = True) -> Cell:
        if self._dead:
            self.sweep()
        cell = Cell(storage, self._on_death)
        cell.key, cell.label, cell.nbytes = id(storage), label, storage.nbytes()
        cell.number = next(_numbers) if new else EXISTING
        cell.value = Value(cell.nbytes, why, ref(storage))
        cell.flagged = cell.exposed = cell.sealed = cell.parameter = cell.saved = False
        cell.untouched, cell.fingerprint, cell.checked_in = False, None, -1
        cell.doubted, cell.used_in, cell.tally = False, -1, 0
        cell.stays = why is Reason.SIDE_STREAM
        cell.role = _ROLES.get(why, ACTIVATIONS if new and self.in_step else REST)
        self._by_id[cell.key] = cell
        self._book(cell, cell.nbytes)
        return cell

    def resized(self, cell: Cell, nbytes: int) -> None:
        """A reallocation frees the old bytes and makes new ones."""
        if nbytes != cell.nbytes:
            self._book(cell, -cell.nbytes)
            cell.number, cell.nbytes = next(_numbers), nbytes
            cell.value.nbytes = nbytes
            self._book(cell, nbytes)

    def recognise(self, cell: Cell, role: int) -> None:
        if role != cell.role:
            for account in self._accounts:
                added = cell.number >= account.first_storage
                account.log.recognise(cell.role, role, cell.nbytes, added)
            cell.role = role

    def introduce(self, account: Account) -> None:
        """A block is about to open on storages that have cells already."""
        for cell in self._by_id.values():
            account.log.book(cell.role, cell.nbytes, added=False)

    def assume(self, nbytes: int) -> None:
        if nbytes != self.assumed:
            if self._dead:
                self.sweep()
            for account in self._accounts:
                account.tensors.add(nbytes - self.assumed)
            self.assumed = nbytes

    def tally(self, cell: Cell, tally: int) -> None:
        if not cell.tally:
            cell.tally = tally
            self.tallies[tally] += cell.nbytes

    def reset_tallies(self) -> None:
        if any(self.tallies):
            for cell in (*self._by_id.values(), *self._dead):
                cell.tally = 0
            self.tallies = [0, 0, 0]

    def sweep(self) -> None:
        while self._dead:
            cell = self._dead.popleft()
            self._book(cell, -cell.nbytes)
            if self._by_id.get(cell.key) is cell:
                del self._by_id[cell.key]
                self.recorded.pop(cell.key, None)

    def live(self) -> Iterator[tuple[Cell, UntypedStorage]]:
        self.sweep()
        for cell in list(self._by_id.values()):
            if (storage := cell()) is not None:
                yield cell, storage

    def _book(self, cell: Cell, nbytes: int) -> None:
        if cell.tally:
            self.tallies[cell.tally] += nbytes
        for account in self._accounts:
            if added := cell.number >= account.first_storage:
                account.tensors.add(nbytes)
            account.log.book(cell.role, nbytes, added)


def next_number() -> int:
    return next(_numbers)
