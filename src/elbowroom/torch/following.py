"""The marks and the trace of a PyTorch step, and its script if it can have one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from elbowroom.planning.accounts import Account, Ceiling
from elbowroom.planning.routines import Follower, Routine, Routines
from elbowroom.planning.trace import Need, Op
from elbowroom.planning.values import Recipe, Value
from elbowroom.torch import private
from elbowroom.torch.ambient import Ambient, State
from elbowroom.torch.calls import Call
from elbowroom.torch.cells import BACKWARD, TRACED, Cell, Cells
from elbowroom.torch.forecast import Forecast
from elbowroom.torch.handles import Handle
from elbowroom.torch.layouts import is_compact, layout_of
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.scripted.script import Saving, Script

_gradient = attrgetter("grad")

Made = list[tuple[int, Cell, Tensor]]
Written = dict[Value, tuple[Cell, Tensor]]


class Following(Follower):
    def __init__(
        self,
        routines: Routines,
        account: Account,
        cells: Cells,
        is_released: Callable[[Value], bool],
        detail: bool,
    ) -> None:
        super().__init__(routines, is_released, detail)
        self.account, self._cells = account, cells
        self.from_start = not cells.in_step
        """False if tensors were saved for this step before it was followed."""
        self._waited_before = account.tier.waited if account.tier else 0.0
        self.in_backward = False
        self.foreseeable = True
        """So far, nothing but the marks decides what backward allocates."""
        self.first_node = private.next_node_number()
        self._hooks = private.hooks_ever()
        self.gradients = 0
        """How many of the leaves that have been met had a gradient already."""
        self._leaves: dict[int, ref[Tensor]] = {}
        self._leaf_on: dict[int, int] = {}
        """While tracing: for each value, the `id` of the first leaf that it was read through."""
        self._awaiting: list[Tensor] = []
        """The leaves that had no gradient as backward began."""
        self.handles = self._made = 0
        self._node_from = 0
        """The first load of the running backward node."""
        self._op = Op(Need(0, 0), 0.0, 0)
        self._script: Script | None = None

    def start_trace(self, ceilings: list[Ceiling], min_size: int, ambient: Ambient) -> None:
        assert self.tracer is not None
        self._cells.reset_tallies()
        self._script, trace = Script(ambient) if self.plans else None, self.tracer.trace
        trace.min_size = min_size
        trace.counts_pages = any([ceiling.gauge.counts_pages for ceiling in ceilings])
        for ceiling in ceilings:
            ceiling.rooms = self.tracer.rooms

    def resume(
        self, routine: Routine, tick: int, loads: int, values: list[Value], handles: int
    ) -> None:
        """Go on from where a script was left."""
        if not self.in_backward:
            self.skip(routine.marks[:tick])
        self.left, self.tick, self.handles = routine, tick + loads, handles
        for value in values:
            self.number(value)

    def before_operator(self, need: Need) -> None:
        """Only while tracing."""
        assert self.tracer is not None
        if not self.in_backward:
            self.tracer.before_operator()
        self._op, self._made = Op(need, 0.0, self._other_bytes()), self._cells.tallies[BACKWARD]

    def reads(self, call: Call, cells: list[Cell | None]) -> list[int]:
        numbers, first = [], self.first
        for cell, tensor in zip(cells, call.tensors, strict=True):
            if cell is not None:
                if cell.value.number < first:
                    self._meet(cell, tensor)
                if self.tracer is not None and cell.parameter:
                    self._check_leaf(cell, tensor)
                numbers.append(cell.value.number - first)
        return numbers

    def operator(
        self,
        call: Call,
        plan: Forecast,
        state: State,
        read: list[int],
        made: Made,
        written: Written,
        recipe: Recipe | None,
        followed: bool,
    ) -> None:
        for _, cell, _ in made:
            self.number(cell.value)
        for cell, _ in written.values():
            self.number(cell.value)
        counts = private.next_node_number() - self.first_node, self.handles, self.gradients
        self.mark(hash((plan.mark, counts, *read)))
        self.tick += 1
        if self.tracer is None:
            return
        self._trace_operator(plan, made, written, recipe)
        changes = [(old.number - self.first, cell.value) for old, (cell, _) in written.items()]
        places = [(place, cell) for place, cell, _ in made]
        if not (
            self._script
            and followed
            and self._script.add_line(
                call, plan, state, counts, read, places, changes, recipe, self.first
            )
        ):
            self._script = None

    def allocation(self, nbytes: int) -> None:
        """Compiled code is about to allocate. That counts as an operator that has no recipe."""
        self.foreseeable = False
        if self.tracer is not None:
            if self.in_backward:
                self.tracer.backward_operator(self._op, self._made)
            else:
                self.tracer.operator(self._op, (), (), ())
        if not self.in_backward:
            self.mark(nbytes)
            self.tick += 1

    def saved(self, handle: Handle, cell: Cell, ordinary: bool) -> None:
        """Not `ordinary`: a value that has a recipe is to be kept all the same."""
        if cell.value.number < self.first:
            self._meet(cell, handle.tensor)
        handle.number = self.first + self.handles
        self.handles += 1
        if self.tracer is not None:
            self._trace_cell(cell)
            self.tracer.save(handle, handle.number - self.first, cell.value)
            if self._script and ordinary:
                number = cell.value.number - self.first
                nodes = private.next_node_number() - self.first_node
                self._script.savings.append(Saving(self.tick, nodes, number, handle.original))
            else:
                self._script = None

    def notice_leaf(self, number: int, tensor: Tensor) -> bool:
        """The step has met a value that none of its operators made. True if it is a leaf."""
        base = private.base(tensor)
        if not base.requires_grad:
            return False
        if not base.is_leaf:
            self.foreseeable = False  # backward goes on into a graph that left no marks
            return False
        self._leaves[number] = ref(base)
        if base.grad is not None:
            self.gradients += 1
        return True

    def backward_mark(self, roots: Sequence[Any], given: Sequence[Any], how: object) -> int:
        """`given` are the gradients of the roots, and `how` all else that backward depends on."""
        leaves = [leaf for n in sorted(self._leaves) if (leaf := self._leaves[n]()) is not None]
        without = tuple([leaf.grad is None for leaf in leaves])
        self._awaiting = list(compress(leaves, without))
        tensors = [one for one in (*roots, *given) if isinstance(one, Tensor)]
        self.foreseeable = (
            self.foreseeable
            and len(tensors) == 2 * len(roots)
            and all([private.kind(tensor).dense for tensor in tensors])
            and private.hooks_ever() == self._hooks
            and not private.have_hooks(leaves)
            and not torch.is_anomaly_enabled()
        )
        ends: list[object] = []
        if self.foreseeable:
            ends += map(Tensor.numel, leaves)  # an operand may be only a part of its leaf
            ends += [layout_of(tensor) for tensor in tensors]
            ends += [private.node_number(root) - self.first_node for root in roots]
        return hash((how, without, *ends))

    def begin_backward(self, mark: int) -> None:
        self.mark(mark)
        self.in_backward = True
        if self.tracer is not None:
            self.tracer.begin_backward()

    def loaded(self, handle: Handle) -> None:
        if not self.in_backward:  # the program has looked at a saved tensor
            return
        self.tick += 1
        if self.tracer is not None:
            self.from_start = self.from_start and handle.number >= self.first
            self.foreseeable = self.foreseeable and handle.number >= self.first
            legs = self.tracer.trace.legs
            if legs[-1].need is not None:
                self._node_from = len(legs)
            made = self._cells.tallies[BACKWARD]
            self.tracer.load(handle.number - self.first, self._other_bytes(), made)

    def backward_operator(
        self, call: Call, plan: Forecast, made: Made, written: Written, followed: bool
    ) -> None:
        """Only while tracing. Not `followed`: it may do more than its schema and layouts say."""
        assert self.tracer is not None
        self.tracer.backward_operator(self._op._replace(cost=plan.cost), self._made)
        for _, cell, _ in made:
            self._cells.tally(cell, BACKWARD)
        unsure = (plan.guessed and not call.traits.opaque) or plan.from_data or _may_pin_more(call)
        if unsure or not followed or any([old.number >= self.first for old in written]):
            self.foreseeable = False

    def lifted_flags(self) -> None:
        """A backward kernel needed its operands' flags lifted, or cleared one itself."""
        if self.tracer is not None and self.in_backward and self._script is not None:
            self._script.lifting.update(range(self._node_from, len(self.tracer.trace.legs)))

    def end_backward(self, kept_to_script: bool, tier: MeasuredTier | None) -> Routine:
        """A bare backward can count only what it leaves in the leaves' gradients."""
        if tier is not None and tier.meter.probed:
            speed = tier.speed()
            if tier is self.account.tier:
                self.waited = (tier.waited - self._waited_before) / tier.pace.ratio()
            if self.tracer is not None:
                self.tracer.trace.tier, self.tracer.trace.tier_bytes = speed, tier.capacity()
        if self.tracer is not None and self._script is not None and self.foreseeable:
            self._script.finish()
            self._cells.sweep()
            kept = {id(storage): storage.nbytes() for storage in self.new_gradients()}
            self.foreseeable = sum(kept.values()) == self._cells.tallies[BACKWARD]
        return self.finish(kept_to_script, self._script if self.foreseeable else None)

    def new_gradients(self) -> list[torch.UntypedStorage]:
        found = map(_gradient, self._awaiting)
        return [g.untyped_storage() for g in found if g is not None and g.layout is torch.strided]

    def _meet(self, cell: Cell, tensor: Tensor) -> None:
        if self._script is not None and cell.parameter:
            self._script.weights.add(len(self.values))
            self._script.labels[len(self.values)] = cell.label
        self.notice_leaf(len(self.values), tensor)
        self.number(cell.value)

    def _check_leaf(self, cell: Cell, tensor: Tensor) -> None:
        """Only the first leaf on a storage is noticed, so others could get gradients unseen."""
        base = private.base(tensor)
        if base.requires_grad and self._leaf_on.setdefault(cell.value.number, id(base)) != id(base):
            self.foreseeable = False

    def _other_bytes(self) -> int:
        return self.account.tensors.level - self._cells.tallies[TRACED]

    def _trace_cell(self, cell: Cell) -> None:
        assert self.tracer is not None
        counted = cell.number >= self.account.first_storage
        if counted:
            self._cells.tally(cell, TRACED)
        self.tracer.meet(cell.value, cell.nbytes * counted, lasts=cell.parameter)
        if counted and cell.can_move:
            self.tracer.trace.offloadable.add(cell.value.number - self.first)

    def _trace_operator(
        self, plan: Forecast, made: Made, written: Written, recipe: Recipe | None
    ) -> None:
        assert self.tracer is not None
        inputs = recipe.inputs if recipe is not None else ()
        new = [cell for _, cell, _ in made]
        changed = [cell for cell, _ in written.values()]
        for cell in (*filter(None, map(self._cells.home_of, inputs)), *new, *changed):
            self._trace_cell(cell)
        self.tracer.operator(
            self._op._replace(cost=plan.cost, replay=recipe.need if recipe else None),
            inputs,
            [cell.value for cell in new],
            [(old, cell.value) for old, (cell, _) in written.items()],
        )


def _may_pin_more(call: Call) -> bool:
    """With no mode, autograd adds gradients in place. A sum left in a slice keeps all of it."""
    return call.traits.name == "add" and any(
        [t.untyped_storage().nbytes() > t.nbytes and is_compact(t) for t in call.tensors]
    )
