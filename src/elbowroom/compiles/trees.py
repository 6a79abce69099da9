"""Going through arguments by name, for messages. Keys are made elsewhere, and faster."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from elbowroom.compiles.kinds import Role, kind_of

_T = TypeVar("_T")


def opened(value: Any) -> tuple[list[tuple[str, object]], object] | None:
    """A container's children, each with the text that reaches it, and its static data."""
    if type(value) is dict:
        return [(f"[{name!r}]", item) for name, item in value.items()], None
    if type(value) in (tuple, list):
        return [(f"[{index}]", item) for index, item in enumerate(value)], None
    kind = kind_of(value)
    if kind.role is not Role.NODE or value is None:
        return None
    children, static = kind.read(value)
    return list(zip(kind.labels(value), children, strict=True)), static


def refuse_cycles(trees: Iterable[object]) -> None:
    """Raises RecursionError if a container holds itself."""
    sound: dict[int, object] = {}

    def visit(value: object) -> None:
        if id(value) not in sound and (parts := opened(value)) is not None:
            for _, child in parts[0]:
                visit(child)
            sound[id(value)] = value

    for tree in trees:
        visit(tree)


def by_name(
    function: Any, args: Sequence[_T], kwargs: Mapping[str, _T], default: Callable[[object], _T]
) -> Iterator[tuple[str, _T]]:
    """A call's arguments with their names, or their places where the signature does not help."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        yield from [(f"args[{index}]", value) for index, value in enumerate(args)]
        yield from kwargs.items()
    else:
        for name, parameter in bound.signature.parameters.items():
            if parameter.default is not parameter.empty:
                bound.arguments.setdefault(name, default(parameter.default))
        yield from spread(bound)


def spread(bound: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            yield from value.items()
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            yield from [(f"{name}[{index}]", item) for index, item in enumerate(value)]
        else:
            yield name, value


def title(function: object) -> str:
    name = getattr(function, "__qualname__", None)
    return (name if isinstance(name, str) else type(function).__name__).rpartition("<locals>.")[2]
