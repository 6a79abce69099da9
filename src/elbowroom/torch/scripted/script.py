"""The operators and saves of a traced step. A script holds no tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from elbowroom.planning.trace import Packing
from elbowroom.planning.values import Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.torch.ambient import Ambient, State
from elbowroom.torch.calls import Call, Form, is_direct
from elbowroom.torch.cells import Cell
from elbowroom.torch.forecast import Forecast
from elbowroom.torch.layouts import Layout
from elbowroom.torch.operators import Traits
from elbowroom.torch.replay import Record


class Use(Enum):
    """What a call does with an operand."""

    READ = "its recipe reads it"
    WRITTEN = "it overwrites it"
    PASSED = "neither"


class Operand(NamedTuple):
    value: int
    use: Use
    look: tuple[Any, ...]
    """Dtype, shape, strides, whether it needs a gradient, and the negative bit."""
    offset: int


class Result(NamedTuple):
    place: int
    value: int
    label: object


class Saving(NamedTuple):
    tick: int
    nodes: int
    value: int
    original: bool


class Usual(NamedTuple):
    """A call's arguments in the trace, where a quick comparison tells that they are the same."""

    types: tuple[type, ...]
    others: Callable[[Any], Any]
    expected: Any
    tensors: list[int]


@dataclass(eq=False, slots=True)
class Line:
    traits: Traits
    key: tuple[Any, ...] | None
    """What decides the sizes among the other arguments. None if there are only tensors."""
    operands: tuple[Operand, ...]
    getters: list[Callable[[], Any]]
    settings: State
    """The settings that its kernel obeys."""
    counts: tuple[int, int, int]
    """Backward nodes, handles, and leaves that have a gradient already, so far in the step."""
    direct: bool
    cost: float
    made: tuple[Result, ...]
    written: tuple[tuple[int, int], ...]
    why: Reason
    """Why its results have no recipe, if they have none."""
    usual: Usual | None = None
    record: Record | None = None
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    overwrites: tuple[int, ...] = ()
    places: tuple[tuple[int, int], ...] = ()
    """For each input that is only read: its index, and a place where it is among the operands."""
    trifles: tuple[int, ...] = ()
    simple: bool = False
    """It returns one new tensor that has a recipe, and has no other effect."""
    packs_if: Form | None = None
    """The very arguments with which it is known to give a mask."""

    @property
    def form(self) -> Form | None:
        return self.record.form if self.record else None

    def same_as(self, other: Line) -> bool:
        return _identity(self) == _identity(other)


_identity = attrgetter(
    "traits", "key", "operands", "settings", "packs_if", "form", "outputs", "trifles"
)


@dataclass
class Script:
    ambient: Ambient
    lines: list[Line] = field(default_factory=list)
    savings: list[Saving] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)
    """The bytes of the step's own values."""
    packings: dict[int, Packing] = field(default_factory=dict)
    weights: set[int] = field(default_factory=set)
    """Parameters that recipes read, and that the step does not write to."""
    unread: set[int] = field(default_factory=set)
    """Values that no recipe makes or reads, even once overwritten, such as running statistics."""
    lifting: set[int] = field(default_factory=set)
    """The loads whose kernels cannot be given a storage that has a flag, or would clear it."""
    labels: dict[int, object] = field(default_factory=dict)
    _read: set[int] = field(default_factory=set)
    """Values with no recipe of their own that recipes read."""

    def add_line(
        self,
        call: Call,
        plan: Forecast,
        state: State,
        counts: tuple[int, int, int],
        read: list[int],
        made: list[tuple[int, Cell]],
        written: list[tuple[int, Value]],
        recipe: Recipe | None,
        first: int,
    ) -> bool:
        """Values are numbered from `first`. False if the call is not one that a script can hold."""
        traits, record = call.traits, recipe and recipe.call
        if traits.may_resize or plan.guessed or plan.from_data or len(read) < len(call.tensors):
            return False
        if any([layout.dtype.is_complex or layout.kind.neg for layout in call.layouts]):
            return False
        if record and not all([isinstance(source, int) for source, _ in record.operands]):
            return False
        inputs = tuple([value.number - first for value in recipe.inputs]) if recipe else ()
        changed = dict(written)
        for old, new in written:
            if (old in self.sizes) != (new.recipe is not None) or old in self._read:
                return False
        self.weights -= changed.keys()
        self._read.update([number for number in inputs if number not in self.sizes])
        operands = [
            Operand(number, _use(number, inputs, changed), _look(layout), layout.offset)
            for number, layout in zip(read, call.layouts, strict=True)
        ]
        line = Line(
            traits,
            call.form.sizes_key(traits.numbers_matter) if call.form.has_others else None,
            tuple(operands),
            *self.ambient.obeyed(state, traits.name),
            counts,
            is_direct(call),
            plan.cost,
            tuple([Result(place, cell.value.number - first, cell.label) for place, cell in made]),
            tuple([(old, new.number - first) for old, new in written]),
            next((cell.value.why for _, cell in made), Reason.UNKNOWN_OPERATOR),
        )
        line.usual = _usual(call) if call.form.has_others else None
        if recipe is not None:
            self._add_recipe(line, recipe, first, inputs)
        self.labels |= {number: label for _, number, label in line.made}
        self.labels |= {new: self.labels.get(old, "a tensor") for old, new in line.written}
        self.lines.append(line)
        return True

    def finish(self) -> None:
        """The trace shows how kernels treat a flag only on the weights that had one."""
        self.weights &= self._read
        writes = [pair for line in self.lines for pair in line.written]
        met = {operand.value for line in self.lines for operand in line.operands}
        self.unread = (met | {new for _, new in writes}) - self._read - self.sizes.keys()
        for old, new in reversed(writes):
            if new not in self.unread:
                self.unread.discard(old)

    def _add_recipe(self, line: Line, recipe: Recipe, first: int, inputs: tuple[int, ...]) -> None:
        record: Record = recipe.call
        outputs = [value for output in recipe.outputs if (value := output()) is not None]
        # The arguments of this run may hold a generator, and are not those of the next.
        form = record.form if line.usual or not record.form.has_others else Form(((), ()))
        line.record = record._replace(form=form, draw=None, trifles=[])
        if line.direct:  # such kernels ask neither for the grad mode nor for what needs a gradient
            operands = [(s, layout._replace(requires_grad=False)) for s, layout in record.operands]
            line.record = line.record._replace(
                operands=operands, ambient=(False, *record.ambient[1:])
            )
        line.inputs, line.overwrites = inputs, recipe.overwrites
        line.outputs = tuple([value.number - first for value in outputs])
        trifles = list(map(id, record.trifles))
        line.trifles = tuple([v.number - first for v in recipe.inputs if id(v.home()) in trifles])
        sources = {s: at for at, (s, _) in enumerate(record.operands) if isinstance(s, int)}
        line.places = tuple(
            [p for p in sources.items() if p[0] >= 0 and p[0] not in line.overwrites]
        )
        line.simple = (
            line.traits.returns_one and not (line.written or line.trifles) and bool(line.made)
        )
        for number, value in zip(line.outputs, outputs, strict=True):
            self.sizes[number] = value.nbytes
            if value.packing is not None:
                self.packings[number] = value.packing
                line.packs_if = record.form if value.packing.codec.scaled else None


def _use(number: int, inputs: tuple[int, ...], written: dict[int, Value]) -> Use:
    return Use.WRITTEN if number in written else Use.READ if number in inputs else Use.PASSED


def _usual(call: Call) -> Usual | None:
    args = call.args
    tensors = [index for index, value in enumerate(args) if isinstance(value, Tensor)]
    others = [index for index in range(len(args)) if index not in tensors]
    if call.kwargs or not others or not all([_is_plain(args[index]) for index in others]):
        return None
    return Usual(tuple(map(type, args)), itemgetter(*others), itemgetter(*others)(args), tensors)


def _is_plain(value: object) -> bool:
    """Whether all that equals it and has its type is the same. Not so for 0.0 and -0.0."""
    if type(value) is list:
        return all([type(item) is int for item in value])
    return value is None or type(value) in (int, bool) or (type(value) is float and value != 0)


def _look(layout: Layout) -> tuple[Any, ...]:
    return layout.dtype, layout.shape, layout.strides, layout.requires_grad, False
