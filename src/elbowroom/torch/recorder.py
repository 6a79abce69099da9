"""Running one operator under a budget: make room, guard what it overwrites, write its recipe."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from elbowroom.core.errors import BudgetExceeded
from elbowroom.planning.accounts import Breach
from elbowroom.planning.values import Need, Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import private
from elbowroom.torch.ambient import Ambient, State
from elbowroom.torch.calls import Call, results
from elbowroom.torch.cells import Cell
from elbowroom.torch.forecast import Forecast, Label, forecast
from elbowroom.torch.layouts import copy_of, layout_of
from elbowroom.torch.randomness import Draw
from elbowroom.torch.replay import SCRATCH, Record, Source
from elbowroom.torch.watch import WatchedPool, is_parameter

_TRIFLE_BYTES = 64
_TRIFLE_RATIO = 128
_FIRST_RETRY_BYTES = 32 << 20
_RECENT_EMPTIES = 8


class OutOfBudget(BudgetExceeded, torch.OutOfMemoryError):
    """`BudgetExceeded`, as code that handles PyTorch's own error expects it."""


class Recorder(WatchedPool):
    exceeded = OutOfBudget

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.lock = threading.RLock()
        """Backward may run on another thread. It is never held while the user's kernel runs."""
        self.ambient = Ambient(device.type)
        self.clock = 0
        self.first_node = private.next_node_number()
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._unannounced = 0
        self._empties: deque[Cell] = deque(maxlen=_RECENT_EMPTIES)

    def execute(self, call: Call, not_recorded: Reason | None) -> Any:
        """`not_recorded` says why this stretch of the program needs no recipes, if it does not."""
        traits = call.traits
        with self.lock:
            state = self.ambient.read(traits.pointwise)
            plan = forecast(call, self.device, state)
            writes = traits.writes
            if traits.statistics and traits.trains(call.args, call.kwargs):
                writes = writes | traits.statistics
            cells = [
                self.cell_of(tensor, call.fresh and owner not in writes, call.dense)
                for tensor, owner in zip(call.tensors, call.owners, strict=True)
            ]
            self.make_room(self._need(call, cells, plan))
            self.count_operator(plan.cost)
            unfollowed = self._unfollowed(call)
            draft = unfollowed or not_recorded or self._draft(call, cells, writes, plan, state)
            why = draft if isinstance(draft, Reason) else Reason.UNKNOWN_OPERATOR
            written = self._guard_inputs(call, cells, writes, why, unfollowed)
            if written:  # what was copied or brought back has taken some of the room
                self.make_room(plan.need)
        draw = None if isinstance(draft, Reason) else draft[0].draw
        if not (draw or unfollowed) and self.stream and traits.draws(call.args, call.kwargs):
            draw = Draw(traits, self.device, call.args, call.kwargs)
        repeatable = not unfollowed and len(written) <= 1 + len(traits.statistics)
        try:
            if self.stream is None and not traits.safe_on_flagged:
                _lift_flags(cells)
            returned = self.launch(partial(_run, call, draw), plan.need, repeatable, draw)
        finally:
            with self.lock:
                self._settle_inputs(call, cells)
        with self.lock:
            made = self._adopt_results(call, returned, plan, why)
            if not isinstance(draft, Reason):
                self._record(call, *draft, made, written, plan)
        return returned

    def cell_of(self, tensor: Tensor, fresh: bool, dense: bool = True) -> Cell | None:
        """`fresh`: a storage that is met for the first time here was probably made in the block."""
        if not (dense or private.kind(tensor).dense) or tensor.device != self.device:
            return None
        storage = tensor.untyped_storage()
        if (cell := self.cells.find(storage)) is not None:
            return cell
        owned = storage.resizable()
        new = owned and not is_parameter(tensor)
        new = new and (fresh or private.node_number(private.base(tensor)) >= self.first_node)
        why = Reason.UNANNOUNCED if new else Reason.EXISTING
        cell = self.cells.add(storage, why, Label(("", tensor.dtype, tensor.shape)), new)
        cell.untouched = not owned
        self._unannounced += cell.nbytes * new
        return cell

    def note_empty(self, cell: Cell) -> None:
        cell.untouched = True
        self._empties.append(cell)

    def unpaged(self) -> int:
        """Bytes of the latest uninitialized tensors: a raw kernel may be about to fill them."""
        waiting = [cell for cell in self._empties if cell.untouched and cell() is not None]
        self._empties = deque(waiting, _RECENT_EMPTIES)
        return sum([cell.nbytes for cell in waiting])

    def on_side_stream(self) -> bool:
        stream = self.stream
        return stream is not None and private.raw_stream(self.device) != stream.cuda_stream

    def launch(
        self, kernel: Callable[[], Any], need: Need, repeatable: bool, draw: Draw | None = None
    ) -> Any:
        """Run a kernel. If the allocator refuses it, evict and try again where that is safe."""
        nbytes = max(need.cautious, _FIRST_RETRY_BYTES)
        while True:
            try:
                return kernel()
            except torch.OutOfMemoryError as error:
                if isinstance(error, BudgetExceeded):
                    raise
                with self.lock:
                    if not (repeatable and self.allocation_failed(nbytes)):
                        if not self.accounts:
                            raise
                        account = self.accounts[-1]
                        problem = f"The allocator found no room within {account.ceilings[0]}."
                        raise self.refuse(account, Breach(problem, None)) from error
            if draw is not None:
                draw.undo()
            nbytes *= 2

    def _need(self, call: Call, cells: list[Cell | None], plan: Forecast) -> Need:
        if self._unannounced:
            self.surprised(self._unannounced)
            self._unannounced = 0
        unpaged = 0
        for cell, tensor in zip(cells, call.tensors, strict=True):
            if cell is not None and cell.untouched:
                cell.untouched = False
                unpaged += min(cell.nbytes, tensor.nbytes)
        if self._empties:
            unpaged += self.unpaged()
        return plan.need._replace(unpaged=unpaged) if unpaged else plan.need

    def _unfollowed(self, call: Call) -> Reason | None:
        """Why there is no telling what the call does with its inputs, or when."""
        if call.traits.opaque or not call.dense:
            return Reason.UNKNOWN_OPERATOR
        return Reason.SIDE_STREAM if self.on_side_stream() else None

    def _draft(
        self,
        call: Call,
        cells: list[Cell | None],
        writes: frozenset[int],
        plan: Forecast,
        state: State,
    ) -> tuple[Record, list[Value]] | Reason:
        """The record of a call and the values that it reads, or why it can have no recipe."""
        traits, args, kwargs = call.traits, call.args, call.kwargs
        if not (traits.returns_new or writes):
            return Reason.EXISTING
        draw = Draw(traits, self.device, args, kwargs) if traits.draws(args, kwargs) else None
        if not traits.repeats(self.device, args, kwargs) or (draw and not draw.repeats):
            return Reason.NOT_REPEATABLE
        operands = list(zip(call.tensors, cells, call.owners, strict=True))
        for _, cell, owner in operands:
            if owner in traits.writes and (cell is None or cell.value.recipe is None):
                return cell.value.why if cell is not None else Reason.UNKNOWN_OPERATOR
        record = Record(traits, call.form, [], state, draw, [], [])
        inputs: dict[Value, int] = {}
        trifle = max(_TRIFLE_BYTES, plan.outputs // _TRIFLE_RATIO)
        for tensor, cell, owner in operands:
            storage = tensor.untyped_storage()
            source: Source
            if owner in traits.statistics and owner in writes:
                source = SCRATCH
            elif cell is not None and self.arm(cell, tensor):
                if owner in writes and cell.value.recipe is None:
                    return cell.value.why
                source = inputs.setdefault(cell.value, len(inputs))
                if cell.value.recipe is None and cell.nbytes <= trifle:
                    record.trifles.append(storage)
            elif owner in writes or storage.nbytes() > trifle:
                return Reason.INPUT_GONE
            elif cell is None:
                source = copy_of(storage)
            else:
                self.make_room(plan.need.plus(cell.nbytes))
                source = self.duplicate(storage)
            record.operands.append((source, layout_of(tensor)))
        return record, list(inputs)

    def _guard_inputs(
        self,
        call: Call,
        cells: list[Cell | None],
        writes: frozenset[int],
        why: Reason,
        unfollowed: Reason | None,
    ) -> dict[Value, tuple[Cell, Tensor]]:
        """Returns what the call overwrites, by the value that each storage had."""
        written: dict[Value, tuple[Cell, Tensor]] = {}
        done: set[int] = set()
        for tensor, cell, owner in zip(call.tensors, cells, call.owners, strict=True):
            if cell is None:
                continue
            if owner in writes and cell.key not in done:
                done.add(cell.key)
                written[cell.value] = cell, tensor
                self.before_write(cell, tensor, why)
            elif cell.flagged and not private.is_flagged(tensor):
                self.look(cell, tensor)
            if unfollowed:
                for_good = call.traits.asynchronous or unfollowed is Reason.SIDE_STREAM
                self.expose(cell, tensor.untyped_storage(), for_good)
        return written

    def _settle_inputs(self, call: Call, cells: list[Cell | None]) -> None:
        for cell, tensor in zip(cells, call.tensors, strict=True):
            # Lifted by us, or by a kernel that asks for a writable pointer only to read.
            if cell is not None and cell.flagged and not private.is_flagged(tensor):
                private.flag(tensor)
        if call.traits.writes or not call.dense:
            for cell in cells:
                if cell is not None and (storage := cell()) is not None:
                    self.cells.resized(cell, storage.nbytes())

    def _adopt_results(
        self, call: Call, returned: Any, plan: Forecast, why: Reason
    ) -> list[tuple[int, Cell, Tensor]]:
        """Count the new storages, and return them with their places among the results."""
        made, total = [], 0
        for place, result in enumerate(results(returned)):
            dense = private.kind(result).dense
            if not dense and (result.is_mkldnn or result.is_quantized):
                for account in self.accounts:
                    account.notes.add("MKLDNN and quantized tensors were made, and not counted")
            for tensor in [result] if dense else private.dense_parts(result):
                storage = tensor.untyped_storage()
                if tensor.device == self.device and self.cells.find(storage) is None:
                    label = Label((call.traits.name, tensor.dtype, tensor.shape))
                    cell = self.cells.add(storage, why, label)
                    total += cell.nbytes
                    if call.traits.uninitialized:
                        self.note_empty(cell)
                    if dense:
                        made.append((place, cell, tensor))
        if total > plan.outputs or (total < plan.outputs and not call.traits.may_resize):
            plan.correct(total)
        return made

    def _record(
        self,
        call: Call,
        record: Record,
        inputs: list[Value],
        made: list[tuple[int, Cell, Tensor]],
        written: dict[Value, tuple[Cell, Tensor]],
        plan: Forecast,
    ) -> None:
        if written:  # a write may also resize, and such a call is not replayed
            for tensor, (_, layout) in zip(call.tensors, record.operands, strict=True):
                if layout_of(tensor) != layout or call.traits.name.startswith("resize"):
                    return
        overwrites = tuple([index for index, value in enumerate(inputs) if value in written])
        targets = [(cell, tensor) for _, cell, tensor in made]
        targets += [written[inputs[index]] for index in overwrites]
        for cell, tensor in targets:
            cell.flagged, cell.used_in = private.flag(tensor), self.step
        if not all([cell.flagged for cell, _ in targets]):
            return
        for place, cell, tensor in made:
            record.made.append((place, cell.nbytes, tensor.stride()))
        self.position = self.clock = self.clock + 1
        outputs = [cell.value for cell, _ in targets]
        Recipe(record, self.clock, tuple(inputs), outputs, plan.need, plan.cost, overwrites)
        for cell, _ in targets:
            self.cells.recorded[cell.key] = cell
            if (claim := cell.value.claim()) is not None:
                self.victims.offer(claim)

    def run(self, recipe: Recipe, inputs: list[Any]) -> list[Any]:
        record: Record = recipe.call
        self.count_replay(recipe)
        cells = [self.cells.find(data) for data in inputs]
        args, kwargs = record.arguments(inputs, self.device)
        kernel = partial(record.kernel(), args, kwargs)
        try:
            if self.stream is None and not record.traits.safe_on_flagged:
                _lift_flags(cells)
            with private.backend_only(), self.ambient.restored(record.ambient), self._own_stream():
                returned = self.launch(kernel, recipe.need, len(recipe.overwrites) <= 1)
        finally:
            for cell, data in zip(cells, inputs, strict=True):
                if cell is not None and cell.flagged:
                    self.reflag(data)
        outputs = []
        for tensor in record.new_tensors(returned):
            outputs.append(tensor.untyped_storage())
            label = Label((record.traits.name, tensor.dtype, tensor.shape))
            self.cells.add(outputs[-1], Reason.ROOM, label)
        return outputs + [inputs[index] for index in recipe.overwrites]

    def _own_stream(self) -> Any:
        return torch.cuda.stream(self.stream) if self.on_side_stream() else nullcontext()


def _lift_flags(cells: list[Cell | None]) -> None:
    for cell in cells:
        if cell is not None and cell.flagged and (storage := cell()) is not None:
            private.unflag(storage)


def _run(call: Call, draw: Draw | None) -> Any:
    if draw is not None:
        return draw.first(partial(kernel, call), call.args, call.kwargs)
    return kernel(call, call.args, call.kwargs)


def kernel(call: Call, args: Any, kwargs: Any) -> Any:
    """Call the operator from a mode's handler, to the same effect as without the mode."""
    traits = call.traits
    if traits.pointwise and not traits.inner_writes:
        return traits.operator(*args, **kwargs)
    with private.as_without_mode(traits.inner_writes, traits.inner_autocast):
        return traits.operator(*args, **kwargs)
