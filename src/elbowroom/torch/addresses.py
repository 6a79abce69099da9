"""Finding, by their values, the addresses that a custom function keeps for its backward.

A rebuilt tensor has another address, so every tensor that one of these points into stays in place.
An address may be an integer, a float, or eight bytes of a buffer or of a small integer tensor.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.torch import private

_MOST_KEPT, _MOST_NAMED = 1 << 15, 1 << 12
"""References to follow, from a context and from the code of its function."""
_TABLE = 32 << 10

_on_cards: Any = WeakIdKeyDictionary()
"""Each table's version and bytes, since reading one waits for its card."""


def kept_by(engine: Any, context: Any, saved: Iterable[object]) -> tuple[list[int], bool]:
    """In order; and whether all that the context holds was searched."""
    function = private.function_of(context)
    if function.__module__.startswith(private.WRAPPING_FUNCTIONS):
        return [], True
    classes = [one for one in function.__mro__[:-1] if one.__module__ != "torch.autograd.function"]
    code = [member for one in classes for member in vars(one).values()]
    kept, tables, complete = engine.search([*saved, vars(context)], Tensor, _MOST_KEPT, False)
    named, others, _ = engine.search(code, Tensor, _MOST_NAMED, True)
    data = [part for table in tables + others for part in _read(table)]
    tabled, *_ = engine.search(data, Tensor, len(data) + 2, False)
    return sorted({*kept, *named, *tabled}), complete


def _read(table: Tensor) -> list[bytes]:
    """A descriptor holds its address among bytes. A long table of pointers is known by its ends."""
    if table.is_nested or not private.is_strided(table) or table.nbytes < 8:
        return []
    if private.extent(table)[1] > table.untyped_storage().nbytes():
        return []
    if table.nbytes > _TABLE and table.itemsize < 8:
        return []
    version = None if table.is_cpu or table.is_inference() else private.version_of(table)
    if version is not None and (known := _on_cards.get(table)) and known[0] == version:
        return list(known[1])
    with private.no_modes():
        dense = table if table.is_contiguous() else table.contiguous()
        count = _TABLE // 16
        ends = [dense.view(-1)[:count], dense.view(-1)[-count:]] * (table.nbytes > _TABLE)
        found = [_bytes(part.to("cpu", copy=True)) for part in ends or [dense]]
    if version is not None:
        _on_cards[table] = version, found
    return found


def _bytes(dense: Tensor) -> bytes:
    """Of a copy, since the table itself may be a managed weight that is in a tier."""
    return ctypes.string_at(private.address(dense) + private.extent(dense)[0], dense.nbytes)
