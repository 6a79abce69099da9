"""An identity on the loss. Its transpose shows where backward begins.

It lowers only in a compile of ours, so a budget cannot be lost inside another `jit` in silence.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from os.path import dirname
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir

from elbowroom.core.errors import CannotHold
from elbowroom.core.frameworks import disabled
from elbowroom.core.guards import Guard
from elbowroom.core.settings import Settings

MARK: Any = core.Primitive("elbowroom_mark")
GRADIENT = "elbowroom_gradient"
"""The name of the `jit` call that holds one forward and its backward."""

ours = Guard(False)
"""Set while a budgeted function lowers."""


def _lower(context: Any, value: Any, settings: Settings) -> list[Any]:
    if not ours:
        raise CannotHold(
            "a budget cannot hold inside jax.jit, jax.vmap or another transformation: only the "
            "outermost jit can set XLA's options and read its memory analysis. Compile the "
            "outermost function with elbowroom.jax.jit(step, limit=...) in place of jax.jit."
        )
    return [value]


def _same(value: Any, settings: Settings) -> Any:
    return value


source_info_util.register_exclusion(dirname(__file__))  # so that errors name the user's lines
_linear: Any = ad.deflinear2
_vectorized: Any = batching.defvectorized
MARK.def_impl(_same)
MARK.def_abstract_eval(_same)
mlir.register_lowering(MARK, _lower)
_linear(MARK, lambda cotangent, _, settings: [MARK.bind(cotangent, settings=settings)])
_vectorized(MARK)


def mark(value: Any, settings: Settings) -> Any:
    is_array = isinstance(value, jax.core.Tracer) and isinstance(value.aval, jax.core.ShapedArray)
    return MARK.bind(value, settings=settings) if is_array and not disabled() else value


def marked(loss: Callable[..., Any], has_aux: bool, settings: Settings) -> Callable[..., Any]:
    """A result of the wrong form passes through, for JAX to refuse in its own words."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = loss(*args, **kwargs)
        if has_aux and isinstance(result, tuple | list) and len(result) == 2:
            return mark(result[0], settings), result[1]
        return mark(result, settings)

    return named_as(loss, call)


def named_as(function: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A partial or a callable object has no name of its own to pass on."""
    inner = function.func if isinstance(function, partial) else function
    wrapper.__name__ = wrapper.__qualname__ = getattr(inner, "__name__", type(inner).__name__)
    return wraps(function)(wrapper)


def as_one_call(gradient: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    """Trace it as one equation. Arguments and results that are not traced stay as they are."""

    @wraps(gradient)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return gradient(*args, **kwargs)
        found: list[Any] = []

        def body() -> dict[int, Any]:
            if not disabled():  # the first mark tells this gradient's own from those it calls
                MARK.bind(0, settings=settings)
            leaves, tree = jax.tree.flatten(gradient(*args, **kwargs))
            traced = {at: one for at, one in enumerate(leaves) if isinstance(one, jax.core.Tracer)}
            found.extend([tree, [None if at in traced else one for at, one in enumerate(leaves)]])
            return traced

        body.__name__ = body.__qualname__ = GRADIENT
        traced = jax.jit(body)()
        tree, leaves = found
        return tree.unflatten([traced.get(at, one) for at, one in enumerate(leaves)])

    return call
