"""Refusing a function whose changes to its arguments would be lost.

JAX traces a function once, on copies of its arguments. A step that updates one in place, and does
not return it, would give a loss at every call and never train.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jax
from jax.tree_util import GetAttrKey, keystr

from elbowroom.core.errors import BadValue
from elbowroom.jax.marker import named_as

Path = tuple[Any, ...]


def checked(function: Callable[..., Any], updated: Callable[[], tuple[type, ...]]) -> Any:
    """`updated` gives the classes whose changes do reach the caller."""

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = {f"args[{index}]": one for index, one in enumerate(args)} | kwargs
        classes = updated()
        before = {name: _flat(one, classes) for name, one in arguments.items()}
        results = function(*args, **kwargs)
        after = {name: _flat(one, classes) for name, one in arguments.items()}
        kept = [one for flat, _ in after.values() for one in flat.values()]
        returned = _nodes([results, [one for one in kept if isinstance(one, classes)]])
        for name, argument in arguments.items():
            for where in _lost(argument, before[name], after[name], returned):
                raise BadValue(
                    f"{run.__name__} changes {name}{where} in place, and that change would be "
                    "lost: a compiled function gets copies of its arguments. Return the new "
                    "value, or change a copy, as in batch = dict(batch)."
                )
        return results

    return named_as(function, run)


def _flat(argument: object, ends: tuple[type, ...]) -> tuple[dict[Path, object], object]:
    """Its leaves by path, with the tracers on any static object; and its structure."""
    leaves, structure = jax.tree.flatten_with_path(argument, lambda node: isinstance(node, ends))
    flat = dict(leaves)
    for path, leaf in leaves:
        is_static = not isinstance(leaf, (*ends, jax.core.Tracer))
        for name, value in list(getattr(leaf, "__dict__", {}).items()) if is_static else ():
            with suppress(Exception):  # it is no pytree, and was not given as one
                for inner, one in jax.tree.leaves_with_path(value):
                    if isinstance(one, jax.core.Tracer):
                        flat[*path, GetAttrKey(name), *inner] = one
    return flat, structure


def _nodes(tree: object) -> dict[int, object]:
    found: dict[int, object] = {}
    jax.tree.leaves(tree, lambda node: found.update({id(node): node}) or False)
    return found


def _lost(
    argument: object,
    before: tuple[dict[Path, object], object],
    after: tuple[dict[Path, object], object],
    returned: dict[int, object],
) -> Iterator[str]:
    for path, leaf in after[0].items():
        is_new = path not in before[0] or before[0][path] is not leaf
        if is_new and id(leaf) not in returned:
            yield keystr(path)
    has_new_static_data = before[0].keys() == after[0].keys() and before[1] != after[1]
    if has_new_static_data and returned.keys().isdisjoint(
        _nodes(argument).keys() - set(map(id, after[0].values()))
    ):
        yield ""
