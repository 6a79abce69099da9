"""Flax NNX objects and Equinox modules as arguments and results, as under their own `jit`.

A compiled function takes and gives only arrays. So NNX objects cross as their states, and are
updated afterwards; and beside an Equinox module, what is no array crosses as static data.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from elbowroom.jax.marker import named_as
from elbowroom.jax.signatures import Arguments

Function = Callable[..., Any]

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
_TAG = "elbowroom"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    cls: type
    value: object


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """In the results: this leaf of the arguments, of which XLA would otherwise make a copy."""

    index: int


def _classes(module: str, *names: str) -> tuple[type, ...]:
    loaded = sys.modules.get(module)
    return tuple([getattr(loaded, name) for name in names if hasattr(loaded, name)])


def nnx_classes() -> tuple[type, ...]:
    return _classes("flax.nnx", "Pytree", "Object", "Variable")


def _found(tree: object, classes: tuple[type, ...]) -> list[Any]:
    """The `State` from `nnx.split` is plain data, though it holds variables."""
    ends = classes + _classes("flax.nnx", "State")
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, ends)) if classes else []
    return [leaf for leaf in leaves if isinstance(leaf, classes)]


def are_among(traced: Arguments, floats_only: bool) -> bool:
    """Whether a call needs this module. `floats_only`: JAX would refuse a module's integers."""
    if _found(traced, nnx_classes()):
        return True
    modules = _found(traced, _classes("equinox", "Module"))
    if not modules or len(jax.tree.leaves(_with_statics(traced))) < len(jax.tree.leaves(traced)):
        return bool(modules)
    return floats_only and not all(map(_is_inexact, jax.tree.leaves(modules)))


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and jax.numpy.issubdtype(leaf.dtype, np.inexact)


def _with_statics(tree: Any, numbers: tuple[type, ...] = (int, float, complex)) -> Any:
    """`numbers` are traced, except inside an Equinox module."""
    modules = _classes("equinox", "Module") if numbers else ()

    def wrap(leaf: object) -> object:
        if isinstance(leaf, modules):
            return _with_statics(leaf, ())
        is_traced = isinstance(leaf, (*_ARRAYS, *numbers, jax.core.Tracer, jax.Ref))
        return leaf if is_traced else Static(type(leaf), leaf)

    return jax.tree.map(wrap, tree, is_leaf=lambda node: isinstance(node, modules))


def _to_arrays(tree: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return _with_statics(nnx.to_tree(tree, ctxtag=_TAG) if nnx else tree)


def unwrapped(tree: Any, given: list[object]) -> Any:
    def unwrap(leaf: object) -> object:
        if isinstance(leaf, _Unchanged):
            return given[leaf.index]
        return leaf.value if isinstance(leaf, Static) else leaf

    return jax.tree.map(unwrap, tree, is_leaf=lambda node: isinstance(node, Static | _Unchanged))


def _from_arrays(tree: Any, given: list[object], is_inner: bool) -> Any:
    nnx, tree = sys.modules.get("flax.nnx"), unwrapped(tree, given)
    return nnx.from_tree(tree, ctxtag=_TAG, is_inner=is_inner) if nnx else tree


@contextmanager
def as_arrays(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Arguments]:
    """The arguments for a function from `on_arrays`, which has to be traced within this block."""
    nnx = sys.modules.get("flax.nnx")
    with nnx.update_context(_TAG) if nnx else nullcontext():
        yield _to_arrays((args, kwargs))


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function from `on_arrays`, and bring the NNX objects up to date."""
    with as_arrays(args, kwargs) as given:
        results = function(*given[0], **given[1])
        return _from_arrays(results, jax.tree.leaves(given), is_inner=False)[1]


def on_arrays(function: Function, donates: bool) -> Function:
    """It returns the NNX objects among its arguments, and then the results of `function`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        given = [] if donates else jax.tree.leaves((args, kwargs))
        places = {id(leaf): _Unchanged(index) for index, leaf in enumerate(given)}
        arguments = _from_arrays((args, kwargs), [], is_inner=True)
        classes = nnx_classes()
        leaves = jax.tree.leaves(arguments, lambda node: isinstance(node, classes))
        updated = [leaf for leaf in leaves if isinstance(leaf, classes)]
        updated, results = _to_arrays((updated, function(*arguments[0], **arguments[1])))
        return jax.tree.map(lambda leaf: places.get(id(leaf), leaf), updated), results

    return named_as(function, run)


def gradient(name: str, loss: Function, argnums: Any, **options: bool) -> Function:
    """JAX's function of that name, but of NNX's `Param`s, or else of the arrays of floats."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if _found((args, kwargs), nnx_classes()):
            own = getattr(sys.modules["flax.nnx"], name)
            return own(loss, argnums=argnums, **options)(*args, **kwargs)
        equinox = sys.modules["equinox"]
        places = [at % len(args) for at in np.ravel(argnums)]
        parts = [
            equinox.partition(one, _is_inexact) if at in places else (None, one)
            for at, one in enumerate(args)
        ]

        def of_floats(*floats: Any) -> Any:
            whole = [
                equinox.combine(one, rest) if at in places else rest
                for at, (one, (_, rest)) in enumerate(zip(floats, parts, strict=True))
            ]
            return loss(*whole, **kwargs)

        return getattr(jax, name)(of_floats, argnums, **options)(*[one for one, _ in parts])

    return named_as(loss, run)
