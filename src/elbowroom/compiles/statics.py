"""Names for what is inside static data, which a pytree gives without any."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from elbowroom.compiles.kinds import adapter_for, attributes, is_a
from elbowroom.compiles.trees import opened, title
from elbowroom.devices.adapters import unwrapped

Named = Iterator[tuple[str, object]]


def is_transformation(value: object) -> bool:
    return is_a(value, "optax", "GradientTransformation")


def is_graphdef(value: object) -> bool:
    return is_a(value, "flax.nnx", "GraphDef")


def is_code(value: object) -> bool:
    """Whether it is a function or made of functions, so that an equal one is another to JAX."""
    return inspect.isroutine(value) or isinstance(value, partial) or is_transformation(value)


def held_static(value: object) -> list[object]:
    """What it stands for, if JAX takes all of it as static."""
    return adapter_for("jax").held_static(value) if sys.modules.get("jax") else []


def taken_apart(value: object) -> tuple[list[tuple[str, object]], object] | None:
    """As `opened`. Flax NNX passes an object in a wrapper, whose graphdef is its static data."""
    parts = opened(value)
    if parts is None or type(value).__module__ != "flax.nnx.extract":
        return parts
    children, data = parts
    graphdefs = [child for _, child in children if is_graphdef(child)]
    return [one for one in children if not is_graphdef(one[1])], (*graphdefs, data)


def in_static_data(node: object, data: object) -> Named:
    """The parts of a node's static data, each with the text that reaches it from the node."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, value in attributes(node).items():
        names[id(value)].append(f".{name}")

    def visit(part: object) -> Named:
        if is_graphdef(part):
            yield from adapter_for("jax").graph_statics(part)
        elif id(part) in names:
            yield from [(label, part) for label in names[id(part)]]
        elif is_code(part):
            yield f"'s static {title(part)}", part
        elif (inside := opened(part)) is not None:
            for child in [*(child for _, child in inside[0]), inside[1]]:
                yield from visit(child)

    return visit(data)


def in_function(function: object) -> Named:
    """The code that it closes over or binds, by name."""
    layers, found = [*unwrapped(function)], {}
    if inspect.isfunction(inner := layers[-1]):
        for name, cell in zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                found[name] = cell.cell_contents
    for layer in layers:
        if isinstance(layer, partial):
            found |= {f"args[{at}]": one for at, one in enumerate(layer.args)} | layer.keywords
    return ((name, one) for name, one in found.items() if is_code(one) and one is not function)
