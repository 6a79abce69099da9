"""Checking each operator and each save against the script."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import Tensor

from elbowroom.planning.routines import Routine
from elbowroom.planning.values import nothing
from elbowroom.torch import private
from elbowroom.torch.calls import ORDINARY, Arguments, results, run_guarded
from elbowroom.torch.cells import Cell
from elbowroom.torch.following import Following
from elbowroom.torch.handles import Handle
from elbowroom.torch.private import flag_ours, has_storage, is_flagged, next_node_number
from elbowroom.torch.randomness import Draw
from elbowroom.torch.scripted.script import Line, Use
from elbowroom.torch.scripted.store import Store
from elbowroom.torch.watch import is_parameter

if TYPE_CHECKING:
    from elbowroom.torch.engine import Engine, Graph

DIFFERS: Any = object()
"""In place of a result: nothing has been run, and the engine must."""


def _unmet() -> None:
    """The home of a weight that has its number, and is yet to be met."""


class Forward(Store):
    def __init__(self, engine: Engine, following: Following, routine: Routine) -> None:
        super().__init__(engine, following.account, routine.script)
        self.following, self.first = following, following.first
        self.tick = 0
        self.has_acted = False
        self.is_stuck = False
        """No script can go on from here."""
        self._views_only = private.views_only()
        self._graph: Callable[[], Graph | None] = nothing
        self.take(routine)

    def take(self, routine: Routine) -> None:
        self.routine, self.script, self.schedule = routine, routine.script, routine.schedule
        self._lines, self._savings = self.script.lines, self.script.savings

    def operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tick, engine, following = self.tick, self.engine, self.following
        if tick >= len(self._lines) or func is not (line := self._lines[tick]).traits.operator:
            return DIFFERS
        traits, tensors = line.traits, self._tensors(line, args, kwargs) if line.key else args
        if tensors is None or len(tensors) != len(line.operands) or (kwargs and not line.key):
            return DIFFERS
        flagged = self._check_operands(tensors, line)
        nodes = next_node_number() - following.first_node
        if (
            flagged is None
            or (nodes, len(self.handles), following.gradients) != line.counts
            or tuple(map(call, line.getters)) != line.settings
            or (engine.stream and engine.on_side_stream())
        ):
            return DIFFERS
        draw = None
        if traits.random and traits.draws(args, kwargs):
            self.draws[tick] = draw = Draw(traits, engine.device, args, kwargs)
            if line.record is not None and not draw.repeats:
                return DIFFERS
        actions, need = self.schedule.forward[tick]
        if actions:
            self.has_acted = True
        if (actions and not self.perform(actions)) or not self.has_room(need):
            self.is_stuck = True
            return DIFFERS
        if line.written:
            self._before_writes(tensors, line)
        try:
            for tensor in () if traits.safe_on_flagged else flagged:
                private.unflag(tensor.untyped_storage())
            if draw is not None:
                returned = draw.first(partial(run_guarded, traits), args, kwargs)
            elif line.direct:
                returned = traits.call(*args, **kwargs)
            else:
                returned = run_guarded(traits, args, kwargs)
        except BaseException as error:
            if self._may_retry(line, flagged) and isinstance(error, torch.OutOfMemoryError):
                if draw is not None:
                    draw.undo()
                self.is_stuck = True
                return DIFFERS
            raise
        for tensor in flagged:
            if not is_flagged(tensor):
                private.flag(tensor)
        if line.simple:
            self.homes.append(self.watch(returned.untyped_storage()))
            flag_ours(returned)
        else:
            self._adopt(line, results(returned))
        self.tick = tick + 1
        return returned

    def pack(self, tensor: Tensor) -> Handle | None:
        """None if the script expects something else."""
        number, homes = len(self.handles), self.homes
        if number >= len(self._savings) or type(tensor) not in ORDINARY:
            return None
        tick, nodes, value, original = self._savings[number]
        if tick != self.tick or nodes != next_node_number() - self.following.first_node:
            return None
        if self.engine.stream and self.engine.on_side_stream():
            return None
        if value in self.script.sizes:
            if not has_storage(tensor) or homes[value]() is not tensor.untyped_storage():
                return None
        elif value == len(homes) and value in self.script.weights:
            homes.append(_unmet)  # its handle is never evicted, so its operator can check it
        elif not self._saves_lent(value, tensor):
            return None
        if not original:
            with self._views_only:
                tensor = tensor.detach()
        handle = Handle(tensor, original, self._graph() or self._new_graph(), self.first + number)
        self.handles.append(ref(handle))
        return handle

    def _new_graph(self) -> Graph:
        self._graph = ref(graph := self.engine.graph())
        return graph

    def _saves_lent(self, number: int, tensor: Tensor) -> bool:
        if not private.kind(tensor).dense:
            return False
        if number >= len(self.homes) or self.homes[number] is _unmet:
            with private.backend_only():
                if not self._meet(number, tensor):
                    return False
        if (cell := self._lent_cell(number, tensor)) is not None:
            cell.saved = True
        return self.home(number) is tensor.untyped_storage()

    def _tensors(self, line: Line, args: Any, kwargs: Any) -> Sequence[Tensor] | None:
        """The operands of a call that has other arguments too. None if those differ."""
        usual = line.usual
        if usual and not kwargs and tuple(map(type, args)) == usual.types:  # noqa: SIM102
            if usual.others(args) == usual.expected:
                self.forms.pop(self.tick, None)
                return [args[index] for index in usual.tensors]
        given = Arguments(line.traits, args, kwargs)
        self.forms[self.tick] = form = given.form
        if form.sizes_key(line.traits.numbers_matter) != line.key:
            return None
        return given.tensors if line.packs_if is None or form == line.packs_if else None

    def _check_operands(self, tensors: Sequence[Tensor], line: Line) -> list[Tensor] | None:
        """The operands that have flags. None if any operand is not the expected one."""
        flagged, homes, unguarded, moved = [], self.homes, self.unguarded, False
        try:
            for t, (value, use, look, offset) in zip(tensors, line.operands):  # noqa: B905
                if type(t) not in ORDINARY:
                    return None
                if (t.dtype, t.shape, t.stride(), t.requires_grad, t.is_neg()) != look:
                    return None
                if (value >= len(homes) or homes[value] is _unmet) and not self._meet(value, t):
                    return None
                if homes[value]() is t.untyped_storage():
                    if (guarded := is_flagged(t)) == (value in unguarded):
                        return None
                    if guarded:
                        flagged.append(t)
                elif (cell := self._lent_cell(value, t)) is None or not self._guard(cell, t, use):
                    return None
                elif cell.flagged and use is not Use.WRITTEN:
                    flagged.append(t)
                if t.storage_offset() != offset:
                    moved = True
        except RuntimeError:  # a sparse or nested tensor, which has no strides or no storage
            return None
        if moved:
            self.offsets[self.tick] = [int(tensor.storage_offset()) for tensor in tensors]
        elif self.offsets:
            self.offsets.pop(self.tick, None)
        return flagged

    def _meet(self, number: int, tensor: Tensor) -> bool:
        """Give this number to a value that the step did not make, if it has none yet."""
        engine, homes = self.engine, self.homes
        if number == len(homes):
            homes.append(_unmet)
        elif number > len(homes):
            return False
        storage = tensor.untyped_storage()
        cell = engine.cells.find(storage)
        if is_flagged(tensor) if cell is None else cell.value.number >= self.first:
            return False  # it has another number
        if self.watched.get(id(storage), nothing)() is storage:
            return False  # the step's own, exposed since
        is_leaf = self.following.notice_leaf(number, tensor)
        if cell is None:
            is_weight = number in self.script.weights and (is_leaf or is_parameter(tensor))
            usual = storage.device == engine.device and storage.resizable()
            if is_weight and usual and private.flag(tensor):
                homes[number] = ref(storage)
                return True
            lifts = self.tick < len(self._lines) and self._lines[self.tick].traits.lifts
            if number in self.script.unread and usual and not (lifts or tensor.requires_grad):
                homes[number] = ref(storage)
                self.unguarded.add(number)
                return True
            cell = engine.cell_of(tensor, fresh=lifts, dense=False)
        if cell is not None:
            self._lend(cell, number)
        return cell is not None

    def _lent_cell(self, number: int, tensor: Tensor) -> Cell | None:
        """The cell of a lent value, if the tensor holds that value."""
        cell, value = self.lent.get(number, (None, None))
        same = cell is not None and cell() is tensor.untyped_storage() and cell.value is value
        return cell if same else None

    def _guard(self, cell: Cell, tensor: Tensor, use: Use) -> bool:
        if use is Use.READ:
            value = cell.value
            return self.engine.arm(cell, tensor) and cell.value is value
        return not cell.flagged or is_flagged(tensor)

    def _lend(self, cell: Cell, number: int) -> None:
        cell.value.number = self.first + number
        self.lent[number] = cell, cell.value
        self.homes[number : number + 1] = [nothing]

    def _before_writes(self, tensors: Sequence[Tensor], line: Line) -> None:
        for tensor, operand in zip(tensors, line.operands, strict=True):
            if operand.use is Use.WRITTEN and operand.value in self.lent:
                cell, value = self.lent[operand.value]
                if cell.value is value:
                    self.engine.before_write(cell, tensor, line.why)

    def _adopt(self, line: Line, returned: list[Tensor]) -> None:
        homes = self.homes
        for place, number, label in line.made:
            storage = returned[place].untyped_storage()
            if line.record is None:
                self._lend(self.engine.cells.add(storage, line.why, label), number)
            else:
                homes.append(self.watch(storage))
                flag_ours(returned[place])
        for old, new in line.written:
            if old in self.lent:
                self._lend(self.lent[old][0], new)
            else:
                homes.append(homes[old])
                homes[old] = nothing
                if old in self.unguarded:
                    self.unguarded.add(new)
        for number in line.trifles:
            self.trifles[number] = self.home(number)

    def _may_retry(self, line: Line, flagged: list[Tensor]) -> bool:
        """The kernel has raised. What it may have written loses its flag, and so its recipe."""
        written = [self.home(old) for old, _ in line.written]
        for tensor in flagged:
            if any([tensor.untyped_storage() is storage for storage in written]):
                private.unflag(tensor.untyped_storage())
            elif not is_flagged(tensor):
                private.flag(tensor)
        return len(line.written) <= 1 + len(line.traits.statistics)
