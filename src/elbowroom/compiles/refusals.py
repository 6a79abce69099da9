"""Finding the argument that cannot be part of a cache key, for the error message."""

from __future__ import annotations

from collections.abc import Iterable

from elbowroom.compiles.keys import spell
from elbowroom.compiles.kinds import Role, kind_of
from elbowroom.compiles.trees import opened
from elbowroom.core.errors import BadType, BadValue, Error


def refusal(build: str, arguments: Iterable[tuple[str, object]], error: Exception) -> Error:
    for path, value in arguments:
        if isinstance(fault := fault_in(value), RecursionError):
            why = "which contains itself or is nested too deeply"
            return BadValue(f"{build} cannot key its argument {path}, {why}.")
        if fault is not None:
            return BadType(f"{build} cannot key its argument {_explain(path, value)}")
    return BadType(f"{build} cannot key its function: {error}")


def fault_in(value: object) -> Exception | None:
    try:
        hash(spell([value], []))
    except (TypeError, RuntimeError) as error:
        return error.with_traceback(None)
    return None


def _explain(path: str, value: object) -> str:
    try:
        parts = opened(value)
    except (TypeError, RuntimeError):  # its own flatten function fails
        parts = None
    for label, child in parts[0] if parts else ():
        if fault_in(child) is not None:
            return _explain(path + label, child)
    text = f"{path}, of type {type(value).__name__} ({fault_in(value)})."
    if kind_of(value).role is not Role.VALUE:
        return text
    return f"{text} Pass something hashable, such as a frozenset or bytes, a dataclass or a pytree."
