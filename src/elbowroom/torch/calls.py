"""An operator call taken apart into its tensors and the rest, and put together again."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from elbowroom.torch import private
from elbowroom.torch.layouts import Layout, bytes_of, layout_of
from elbowroom.torch.operators import Traits

_HOLE = object()
_SEQUENCES = (list, tuple)
ORDINARY = frozenset([Tensor, torch.nn.Parameter])


class Arguments:
    """`form` is a call's arguments with a hole for each tensor."""

    __slots__ = ("form", "owners", "tensors")

    def __init__(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor]
        self.owners: list[int]
        """For each tensor, the index in the schema of the argument that it came in."""
        if not kwargs and ORDINARY.issuperset(map(type, args)):
            self.tensors = list(args)
            self.form, self.owners = _only_tensors(len(args))
        else:
            self.tensors, self.owners = [], []
            form = [self._hollow(value, index) for index, value in enumerate(args)]
            for name, value in kwargs.items():
                form.append(self._hollow(value, traits.arguments.get(name, -1)))
            self.form = Form((tuple(form), tuple(kwargs)))

    def _hollow(self, value: Any, owner: int) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.owners.append(owner)
            return _HOLE
        if isinstance(value, _SEQUENCES):
            return tuple([self._hollow(item, owner) for item in value])
        return value


class Call(Arguments):
    """A call that is about to run."""

    __slots__ = ("args", "dense", "fresh", "kwargs", "layouts", "traits")

    def __init__(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(traits, args, kwargs)
        self.traits, self.args, self.kwargs = traits, args, kwargs
        self.fresh = traits.lifts
        """Its operands were allocated just now, by no operator."""
        self.dense = traits.name != "set"
        self.layouts: list[Layout] = []
        """One for each tensor, if all are dense."""
        for tensor in self.tensors:
            kind = private.kind(tensor)
            if kind.dense:
                self.layouts.append(layout_of(tensor, kind))
            else:
                self.dense = False
        if not self.dense:
            self._add_hidden_operands()

    def argument(self, name: str) -> Any:
        return self.traits.argument(name, self.args, self.kwargs)

    def device(self) -> torch.device | None:
        """Where the results go. None: the default, which is the CPU."""
        if self.kwargs and isinstance(asked := self.kwargs.get("device"), torch.device):
            if asked.type == "cuda" and asked.index is None:
                return torch.device("cuda", torch.cuda.current_device())
            return asked if asked.type != "cpu" else None
        for tensor, owner in zip(self.tensors, self.owners, strict=True):
            if not tensor.is_cpu:
                return tensor.device
            if owner in self.traits.writes and not self.traits.opaque:
                break
        return None

    def _add_hidden_operands(self) -> None:
        """The storages behind sparse tensors, and bare ones. Such a call cannot be filled again."""
        self.owners = list(self.owners)
        for tensor, owner in list(zip(self.tensors, self.owners, strict=True)):
            parts = private.dense_parts(tensor)
            self.tensors += parts
            self.owners += [owner] * len(parts)
        for value in self.args:
            if isinstance(value, UntypedStorage):
                self.fresh = not private.holders(value)  # as when a tensor is unpickled
                self.tensors.append(bytes_of(value))
                self.owners.append(-1)


class Form(tuple[tuple[Any, ...], tuple[str, ...]]):
    """The values of a call's arguments, and the names of the last few."""

    __slots__ = ()
    has_others = True
    """It holds more than tensors."""

    def fill(self, tensors: Iterable[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        values, names = self
        filled = _fill(values, iter(tensors))
        split = len(filled) - len(names)
        return filled[:split], dict(zip(names, filled[split:], strict=True))

    def sizes_key(self, numbers_matter: bool) -> tuple[Any, ...]:
        """Equal for two calls whose results have equal sizes, given equal tensor layouts."""
        return _key(self[0], numbers_matter), self[1]


class _OnlyTensors(Form):
    __slots__ = ()
    has_others = False

    def fill(self, tensors: Iterable[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        return list(tensors), {}

    def sizes_key(self, numbers_matter: bool) -> tuple[Any, ...]:
        return ()


@cache
def _only_tensors(count: int) -> tuple[Form, list[int]]:
    return _OnlyTensors(((_HOLE,) * count, ())), list(range(count))


def _fill(values: tuple[Any, ...], tensors: Any) -> list[Any]:
    return [
        next(tensors)
        if value is _HOLE
        else _fill(value, tensors)
        if type(value) is tuple
        else value
        for value in values
    ]


_BY_VALUE = {object, str, bool, torch.dtype, torch.device, torch.layout, torch.memory_format}


def _key(values: tuple[Any, ...], numbers_matter: bool) -> tuple[Any, ...]:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is tuple:
            key.append(_key(value, numbers_matter))
        elif kind in _BY_VALUE:
            key.append(value)
        elif (kind is int or kind is float) and (numbers_matter or value in (0, 1)):
            key.append((kind, value))  # backward formulas take shortcuts for 0 and 1
        else:
            key.append(kind)
    return tuple(key)


def results(returned: Any) -> list[Tensor]:
    """The tensors that an operator returned."""
    if isinstance(returned, Tensor):
        return [returned]
    if isinstance(returned, _SEQUENCES):
        return [tensor for item in returned for tensor in results(item)]
    return []


def is_direct(call: Call) -> bool:
    """Whether the operator does the same inside a mode's handler as outside."""
    traits = call.traits
    if traits.inner_writes or traits.pointwise:
        return not traits.inner_writes
    if not (traits.self_contained and call.dense) or call.kwargs:
        return False
    return not any([layout.dtype.is_complex or layout.kind.neg for layout in call.layouts])


def run_guarded(traits: Traits, args: Any, kwargs: Any) -> Any:
    """Call any operator from a mode's handler, to the same effect as without the mode."""
    with private.as_without_mode(traits.inner_writes, traits.inner_autocast):
        return traits.call(*args, **kwargs)
