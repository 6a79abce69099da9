"""JAX's arrays and pytrees for compile caches, and its compiles for the watch."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import jax

from elbowroom.core.errors import BadValue
from elbowroom.core.guards import Guard
from elbowroom.devices.adapters import unwrapped
from elbowroom.jax import objects, private

COMPILER = "jax"
_HOME = os.path.dirname(inspect.getfile(jax)) + os.sep


settings = private.settings
graph_statics = private.graph_statics

fitting: Guard[tuple[private.Call, str] | None] = Guard(None)
"""The call that a budget is compiling for, and any cause that its arguments do not show."""


def array_readers(value: object) -> tuple[list[str], Callable[[Any], Any], bool, None] | None:
    """For an array: the names of the facts that a trace depends on, and what reads them."""
    if not (facts := _facts(value)):
        return None
    labels = [fact.rpartition(".")[2] for fact in facts]
    return labels, attrgetter(*facts), type(value) is not jax.ShapeDtypeStruct, None


def _facts(value: object) -> Sequence[str]:
    if type(value) is jax.ShapeDtypeStruct:
        return private.STRUCT_FACTS
    if issubclass(type(value), jax.core.Tracer):
        return "aval.shape", "aval.dtype", "aval"
    if isinstance(value, jax.Array):
        weak = ["weak_type"] if hasattr(value, "weak_type") else []  # a PRNG key has none
        return "shape", "dtype", "sharding", *weak
    return ()


def node_readers(value: object) -> tuple[Callable[[Any], Any], Callable[[Any], list[str]]] | None:
    """For a registered type, what gives its children and static data, and the children's names."""
    flatten = private.flattener(value)
    return None if flatten is None else (flatten, _labels)


def held_static(value: object) -> list[object]:
    """What it stands for, if it is a node with nothing but itself as static data."""
    if isinstance(value, objects.Static):
        return [value.value]
    parts = private.TREES.flatten_one_level(value)
    return [value] if parts is not None and parts[1] is value else []


def _labels(node: object) -> list[str]:
    return [str(key) for key, _ in private.TREES.flatten_one_level_with_keys(node)[0]]


class _Stages(threading.local):
    """How long the last function took to trace and to lower, by event and name."""

    def __init__(self) -> None:
        self.last: dict[str, tuple[str, float]] = {}

    def take(self, name: str) -> float:
        last, self.last = self.last, {}
        return sum([seconds for one, seconds in last.values() if name in (one, f"jit({one})")])


@contextmanager
def listening(report: Callable[..., None]) -> Iterator[None]:
    """Call `report` after each compile, but for those of JAX's own operations."""
    stages = _Stages()

    def listener(event: str, duration_secs: float, **details: str | int) -> None:
        name = str(details.get("fun_name"))
        if event in (private.TRACED, private.LOWERED):
            stages.last[event] = name, duration_secs
        elif event == private.COMPILED:
            _tell(report, name, duration_secs + stages.take(name))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        try:
            jax.monitoring.unregister_event_duration_listener(listener)
        except (AssertionError, ValueError):
            raise BadValue(
                "the watch may have missed compiles, since JAX's listeners were cleared while it "
                "was open. Call jax.monitoring.clear_event_listeners() outside the block."
            ) from None


def _tell(report: Callable[..., None], name: str, seconds: float) -> None:
    try:
        call, programs = private.compiling_call(), private.compiling_programs()
    except (AttributeError, KeyError):  # a JAX or an Equinox that is laid out in another way
        call, programs = None, []
    call, cause = fitting.value or (call, "")
    if call is not None and not _is_built_in(call.function):
        inputs = {label: _struct(aval) for one in programs[:1] for label, aval in one.inputs}
        report("jax", seconds, **call._asdict(), inputs=inputs, cause=cause)
        return
    for source, avals in programs if programs or call else [private.Program(name, [])]:
        title, _, place = source.partition(" at ")
        # Outside `jit`, `shard_map` compiles each operation as a program with no name.
        if not place.startswith(_HOME) and (place or call is None):
            kwargs = {label: (_struct(aval), False) for label, aval in avals}
            report("jax", seconds, source=(title, place), kwargs=kwargs)
            return


def _is_built_in(function: object) -> bool:
    inner = [*unwrapped(function)][-1]
    body = inner if inspect.isfunction(inner) else inspect.unwrap(type(inner).__call__)
    code = getattr(body, "__code__", None)
    return code is not None and code.co_filename.startswith(_HOME)


def _struct(aval: Any) -> object:
    if not isinstance(aval, jax.core.ShapedArray):
        return str(aval)
    make: Any = jax.ShapeDtypeStruct
    return make(aval.shape, aval.dtype, weak_type=aval.weak_type)
