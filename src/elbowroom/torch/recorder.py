"""Running one operator under a budget: make room, guard what it overwrites, write its recipe."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

import torch
from torch import Tensor

from elbowroom.planning.trace import Need
from elbowroom.planning.values import Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import packing, private
from elbowroom.torch.ambient import State
from elbowroom.torch.calls import Call, is_direct, results, run_guarded
from elbowroom.torch.cells import Cell
from elbowroom.torch.forecast import Forecast, Label, forecast
from elbowroom.torch.layouts import Layout, copy_of, is_compact, layout_of
from elbowroom.torch.randomness import Draw
from elbowroom.torch.replay import BLANK, SCRATCH, Record, Source
from elbowroom.torch.shipper import Shipper
from elbowroom.torch.watch import is_parameter, lift_flags, set_flag_again

_TRIFLE_BYTES = 64
_TRIFLE_RATIO = 128
_RECENT_EMPTIES = 8


class Recorder(Shipper):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.clock = 0
        self.first_node = private.next_node_number()
        self._unannounced = 0
        self._empties: deque[Cell] = deque(maxlen=_RECENT_EMPTIES)

    def execute(self, call: Call, not_recorded: Reason | None) -> Any:
        """`not_recorded` says why this stretch of the program needs no recipes, if it does not."""
        traits, step = call.traits, self.following
        with self.lock:
            state = self.ambient.read(traits.pointwise)
            plan = forecast(call, self.device, state)
            writes = traits.writes
            if traits.statistics and traits.trains(call.args, call.kwargs):
                writes = writes | traits.statistics
            cells = [
                self.cell_of(tensor, call.fresh and owner not in writes, call.dense)
                for tensor, owner in zip(call.tensors, call.owners)  # noqa: B905
            ]
            place = self.scribe.before_operator(cells, call.tensors)
            need = self._need(call, cells, plan)
            if step is not None and step.tracer is not None:
                step.before_operator(need)
            self.prepare_for(need, plan.cost)
            self.count_operator(plan.cost)
            unfollowed = self._unfollowed(call)
            draft = unfollowed or not_recorded or self._draft(call, cells, writes, plan, state)
            record, inputs = (None, ()) if isinstance(draft, Reason) else draft
            why = draft if isinstance(draft, Reason) else Reason.UNKNOWN_OPERATOR
            read = step.reads(call, cells) if step is not None and not step.in_backward else []
            guarded = unfollowed and any([cell and cell.flagged for cell in cells])
            written = self._guard_inputs(call, cells, writes, why, unfollowed, plan)
        draw = record and record.draw
        if traits.random and self.stream and not (draw or unfollowed):
            draws = traits.draws(call.args, call.kwargs)
            draw = Draw(traits, self.device, call.args, call.kwargs) if draws else None
        repeatable = not unfollowed and len(written) <= 1 + len(traits.statistics)
        try:
            if not traits.safe_on_flagged and self.stream is None:
                lift_flags(cells)
            run = partial(_run, call, draw)
            if (tier := self.tier) is not None and not (unfollowed or plan.guessed):
                run = partial(tier.pace.run, run, plan.cost)
            returned = self.launch(run, plan.need, repeatable, draw)
        except BaseException:
            with self.lock:
                self._settle_inputs(call, cells)
            raise
        with self.lock:
            self._settle_inputs(call, cells)
            made = self._adopt_results(call, returned, plan, why)
            self.scribe.operator(need, made, written, place)
            recipe = record and self._record(call, record, inputs, made, written, plan)
            if step is not None and not step.in_backward:
                step.operator(call, plan, state, read, made, written, recipe, not unfollowed)
            elif step is not None and step.tracer is not None:
                # DistributedDataParallel reduces its own buckets from inside backward.
                reduces = traits.name.startswith("c10d::") and not guarded
                step.backward_operator(call, plan, made, written, reduces or not unfollowed)
        return returned

    def cell_of(self, tensor: Tensor, fresh: bool, dense: bool = True) -> Cell | None:
        """`fresh`: a storage that is met for the first time here was probably made in the block."""
        if not (dense or private.kind(tensor).dense):
            return None
        storage, cells = tensor.untyped_storage(), self.cells
        if (cell := cells.find(storage)) is not None or tensor.device != self.device:
            return cell
        owned, parameter = storage.resizable(), is_parameter(tensor)
        new, why = False, Reason.EXISTING
        if owned and not parameter:
            if fresh or private.node_number(private.base(tensor)) >= self.first_node:
                new, why = True, Reason.UNANNOUNCED
                self._unannounced += storage.nbytes()
            elif 0 < storage.nbytes() <= cells.assumed:  # from a backward that was bare until now
                new, why = True, Reason.GRADIENT
                cells.assume(cells.assumed - storage.nbytes())
        cell = cells.add(storage, why, Label(("", tensor.dtype, tensor.shape)), new)
        cell.untouched, cell.parameter = not owned, parameter
        return cell

    def note_empty(self, cell: Cell) -> None:
        cell.untouched = True
        self._empties.append(cell)

    def unpaged(self) -> int:
        """Bytes of the latest uninitialized tensors: a raw kernel may be about to fill them."""
        waiting = [cell for cell in self._empties if cell.untouched and cell() is not None]
        self._empties = deque(waiting, _RECENT_EMPTIES)
        return sum([cell.nbytes for cell in waiting])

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
    ) -> tuple[Record, tuple[Value, ...]] | Reason:
        """The record of a call and the values that it reads, or why it can have no recipe."""
        traits, args, kwargs = call.traits, call.args, call.kwargs
        if not (traits.returns_new or writes):
            return Reason.EXISTING
        draw = None
        if traits.random and traits.draws(args, kwargs):
            draw = Draw(traits, self.device, args, kwargs)
        if not traits.repeats(self.device, args, kwargs) or (draw and not draw.repeats):
            return Reason.NOT_REPEATABLE
        if writes:
            for cell, owner in zip(cells, call.owners, strict=True):
                if owner in traits.writes and (cell is None or cell.value.recipe is None):
                    return cell.value.why if cell is not None else Reason.UNKNOWN_OPERATOR
        inputs: dict[Value, int] = {}
        operands: list[tuple[Source, Layout]] = []
        trifles, need = [], plan.need
        trifle = max(_TRIFLE_BYTES, plan.outputs // _TRIFLE_RATIO)
        for tensor, cell, owner, layout in zip(call.tensors, cells, call.owners, call.layouts):  # noqa: B905
            source: Source
            if writes and owner in traits.statistics and owner in writes:
                source = SCRATCH
            elif traits.reads_shape and not owner and cell and _can_be_blank(tensor, layout):
                source = BLANK
                if traits.name.startswith("new_"):
                    layout = layout._replace(shape=torch.Size([0]), strides=(1,))
                need = need.plus(layout.shape.numel() * tensor.itemsize)
            elif cell is not None and self.arm(cell, tensor):
                value = cell.value
                if value.recipe is None:
                    if owner in writes:
                        return value.why
                    if cell.nbytes <= trifle and not cell.parameter:
                        trifles.append(tensor.untyped_storage())
                source = inputs.setdefault(value, len(inputs))
            elif owner in writes or tensor.untyped_storage().nbytes() > trifle:
                return Reason.INPUT_GONE
            elif cell is None:
                source = copy_of(tensor.untyped_storage())
            else:
                self.make_room(plan.need.plus(cell.nbytes))
                source = self.duplicate(tensor.untyped_storage())
            operands.append((source, layout))
        return Record(traits, call.form, operands, state, draw, trifles, [], need), tuple(inputs)

    def _guard_inputs(
        self,
        call: Call,
        cells: list[Cell | None],
        writes: frozenset[int],
        why: Reason,
        unfollowed: Reason | None,
        plan: Forecast,
    ) -> dict[Value, tuple[Cell, Tensor]]:
        """Returns what the call overwrites, by the value that each storage had."""
        written: dict[Value, tuple[Cell, Tensor]] = {}
        done: set[int] = set()
        crowded = False
        for tensor, cell, owner in zip(call.tensors, cells, call.owners):  # noqa: B905
            if cell is None:
                continue
            if owner in writes and cell.key not in done:
                done.add(cell.key)
                written[cell.value] = cell, tensor
                crowded = crowded or bool(cell.value.waiters)
                self.before_write(cell, tensor, why)
            elif cell.flagged and not private.is_flagged(tensor):
                self.look(cell, tensor)
            if unfollowed:
                for_good = call.traits.asynchronous or unfollowed is Reason.SIDE_STREAM
                self.expose(cell, tensor.untyped_storage(), for_good)
        if crowded:  # what was copied or brought back has taken some of the room
            self.make_room(plan.need)
        return written

    def _settle_inputs(self, call: Call, cells: list[Cell | None]) -> None:
        for cell, tensor in zip(cells, call.tensors):  # noqa: B905
            if set_flag_again(cell, tensor) and self.following is not None:
                self.following.lifted_flags()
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
        inputs: tuple[Value, ...],
        made: list[tuple[int, Cell, Tensor]],
        written: dict[Value, tuple[Cell, Tensor]],
        plan: Forecast,
    ) -> Recipe | None:
        targets = [(cell, tensor) for _, cell, tensor in made]
        overwrites: tuple[int, ...] = ()
        if written:  # a write may also resize, and such a call is not replayed
            now = list(map(layout_of, call.tensors))
            if call.traits.name.startswith("resize") or now != call.layouts:
                return None
            overwrites = tuple([index for index, value in enumerate(inputs) if value in written])
            targets += [written[inputs[index]] for index in overwrites]
        outputs = []
        for cell, tensor in targets:
            cell.flagged, cell.used_in = private.flag(tensor), self.step
            if cell.flagged:
                outputs.append(cell.value)
        if len(outputs) < len(targets):
            return None
        for place, cell, tensor in made:
            record.made.append((place, cell.nbytes, tensor.stride()))
        self.position = self.clock = self.clock + 1
        recipe = Recipe(record, self.clock, inputs, outputs, record.need, plan.cost, overwrites)
        for cell, tensor in targets:
            self.cells.recorded[cell.key] = cell
            if call.traits.makes_masks:
                source = inputs[0].packing if inputs else None
                if how := packing.packing_of(call, tensor, source):
                    self.allow_packing(cell.value, how)
            if (claim := cell.value.claim()) is not None:
                self.victims.offer(claim)
        return recipe


def _can_be_blank(tensor: Tensor, layout: Layout) -> bool:
    return not (layout.kind.conj or layout.kind.neg) and is_compact(tensor)


def _run(call: Call, draw: Draw | None) -> Any:
    if draw is not None:
        return draw.first(partial(kernel, call), call.args, call.kwargs)
    return kernel(call, call.args, call.kwargs)


def kernel(call: Call, args: Any, kwargs: Any) -> Any:
    if is_direct(call):
        return call.traits.call(*args, **kwargs)
    return run_guarded(call.traits, args, kwargs)
