"""What a compiled function is specialised to, and which arguments it is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from elbowroom.jax import private

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Signature:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._numbers, self._names = private.static_places(function, options)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        """The traced arguments, and the static ones with their places and types."""
        if not self._numbers and not self._names:
            return (args, kwargs), ()
        places = {at + len(args) if at < 0 else at for at in self._numbers}
        static: list[Any] = [(at, one) for at, one in enumerate(args) if at in places]
        static += [(name, kwargs[name]) for name in self._names if name in kwargs]
        traced = (
            tuple([one for at, one in enumerate(args) if at not in places]),
            {name: one for name, one in kwargs.items() if name not in self._names},
        )
        return traced, tuple([(place, type(one), one) for place, one in static])

    def call(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> private.Call:
        return private.call_of(function, args, kwargs, self._numbers, self._names)


def key_of(traced: Arguments, static: Any) -> tuple[Any, ...]:
    """Equal for calls that can share an executable."""
    leaves, tree = private.TREES.flatten(traced)
    return tuple(map(_facts, leaves)), tree, static, private.settings()


def _facts(leaf: Any) -> tuple[Any, Any]:
    """The type of an argument, and its sharding if JAX is not free to move it."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.typeof(leaf), leaf.sharding
    if type(leaf) is private.ARRAY or isinstance(leaf, jax.Array):
        return leaf.aval, leaf.sharding if leaf.committed else None
    return jax.typeof(leaf), None
