"""Telling the logbooks of the open blocks what an engine does. It changes no decision."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Module, Parameter, UninitializedParameter

from elbowroom.planning.accounts import Account
from elbowroom.planning.logbook import (
    BACKWARD,
    FORWARD,
    GRADIENTS,
    OUTSIDE,
    REST,
    WEIGHTS,
    StepLog,
    Tally,
)
from elbowroom.planning.trace import Need
from elbowroom.planning.values import Recipe, Slot, Value
from elbowroom.report.places import NOWHERE, Place
from elbowroom.report.reasons import Reason
from elbowroom.torch import private
from elbowroom.torch.cells import EXISTING, Cell, Cells
from elbowroom.torch.following import Made, Written
from elbowroom.torch.forecast import Label
from elbowroom.torch.places import Places


class _Evicted(ref[Slot]):
    """A saved storage that has been evicted. Plain PyTorch would hold it until the slot dies."""

    __slots__ = ("nbytes",)

    nbytes: int


class Scribe:
    def __init__(self, device: torch.device, accounts: list[Account], cells: Cells) -> None:
        self._device, self._accounts, self._cells = device, accounts, cells
        self._places: Places | None = None
        self._evicted: set[_Evicted] = set()
        self._dropped: deque[_Evicted] = deque()
        self._evicted_bytes = 0

    @property
    def detail(self) -> bool:
        return self._places is not None

    def update(self) -> None:
        """The open blocks have changed."""
        if not any([account.log.detail for account in self._accounts]):
            self._places = None
        elif self._places is None:
            self._places = Places(self._meet_module)

    def begin_step(self, skipped: int = 0, stand_in: StepLog | None = None) -> None:
        self._cells.in_step = True
        if self._places is not None:
            self._places.forget()
        for account in self._accounts:
            account.log.begin(skipped, stand_in)

    def end_step(self) -> None:
        self._cells.in_step = False

    def end_backward(self, keeps_graph: bool) -> None:
        for account in self._accounts:
            account.log.step.backwards += 1
        if not keeps_graph:
            self.end_step()

    def before_operator(self, cells: list[Cell | None], tensors: list[Tensor]) -> Place:
        if torch.is_grad_enabled() or not self._cells.in_step:
            for cell, tensor in zip(cells, tensors):  # noqa: B905
                if cell is not None and cell.role != WEIGHTS:
                    self._meet(cell, private.base(tensor))
        return NOWHERE if self._places is None else self._places.here()

    def operator(self, need: Need, made: Made, written: Written, place: Place) -> None:
        workspace = need.certain
        for _, cell, _ in made:
            workspace -= cell.nbytes
            cell.value.place = place
        for old, (cell, _) in written.items():
            cell.value.place = old.place if cell.role in (REST, WEIGHTS) else place
        while self._dropped:
            self._evicted.discard(gone := self._dropped.popleft())
            self._evicted_bytes -= gone.nbytes
        self._read(max(workspace, 0), self._evicted_bytes, place)

    def saved(self, cell: Cell, tensor: Tensor) -> None:
        if not self._cells.in_step and private.backward_id() == -1:
            self.begin_step()
        if cell.role != WEIGHTS:
            self._meet(cell, private.base(tensor))
        if self._places is not None and not cell.saved and cell.role not in (REST, WEIGHTS):
            place = cell.value.place
            for tally in self._tallies(self._places.here() if place is NOWHERE else place):
                tally.saved_bytes += cell.nbytes

    def absent(self, value: Value) -> None:
        if (slot := value.slot()) is not None and ref(slot) not in self._evicted:
            self._evicted.add(evicted := _Evicted(slot, self._dropped.append))
            evicted.nbytes = value.nbytes
            self._evicted_bytes += value.nbytes

    def evicted(self, value: Value) -> None:
        self.absent(value)
        for tally in self._tallies(value.place):
            tally.evictions += 1
            tally.evicted_bytes += value.nbytes

    def replayed(self, recipe: Recipe, made: int) -> None:
        outputs: Iterable[Callable[[], Value | None]] = recipe.outputs if self.detail else ()
        place = next((value.place for one in outputs if (value := one())), NOWHERE)
        for tally in self._tallies(place):
            tally.recomputed_ops += 1
            tally.recompute_seconds += recipe.cost
        self._read(max(recipe.need.certain - made, 0), None, place)

    def _read(self, workspace: int, evicted: int | None, place: Place) -> None:
        name = FORWARD if self._cells.in_step else OUTSIDE
        if private.backward_id() != -1:
            name = BACKWARD
        for account in self._accounts:
            account.log.read(name, workspace, evicted, place)

    def _tallies(self, place: Place) -> list[Tally]:
        return [one.log.step.tallies[place] for one in self._accounts if one.log.detail]

    def _meet(self, cell: Cell, base: Tensor) -> None:
        """A leaf that the block made, as checkpointing or a gradient penalty does, is no weight."""
        if isinstance(base, Parameter) or (
            cell.number == EXISTING and base.requires_grad and base.is_leaf
        ):
            self._cells.recognise(cell, WEIGHTS)
            if base.is_leaf and base.grad is not None and (other := self._cell_of(base.grad)):
                self._cells.recognise(other, GRADIENTS)

    def _meet_module(self, module: Module) -> None:
        """A step that is refused never meets the weights of its later layers."""
        for weight in private.parameters_of(module).values():
            if weight is None or isinstance(weight, UninitializedParameter):
                continue
            if (cell := self._cell_of(weight)) is not None and cell.role != WEIGHTS:
                self._meet(cell, weight)

    def _cell_of(self, tensor: Tensor) -> Cell | None:
        if tensor.device != self._device or not private.kind(tensor).dense:
            return None
        storage = tensor.untyped_storage()
        if (cell := self._cells.find(storage)) is None:
            label = Label(("", tensor.dtype, tensor.shape))
            cell = self._cells.add(storage, Reason.EXISTING, label, new=False)
            cell.untouched, cell.parameter = not storage.resizable(), tensor.requires_grad
            cell.parameter = cell.parameter or isinstance(tensor, Parameter)
        return cell
