"""How full a container is, and where it will stop. Nothing here may run the user's code."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from elbowroom.devices.adapters import derives
from elbowroom.leaks.names import CACHED, class_dict

_QUEUES = ("queue", "queue", "maxsize"), ("asyncio.queues", "_queue", "_maxsize")
"""The module of a `Queue`, and the attributes that have its items and its bound."""


class Fill(NamedTuple):
    """A container at one reading."""

    size: int | None
    """The most items that it takes, or with `slots` its length."""
    slots: bool
    """It declares no bound, and has one only if it was made at its full length."""
    items: int
    graphs: int
    """The items that carry an autograd graph."""
    depth: int
    """The longest chain of nodes in those. No bound limits that."""


class Bound(NamedTuple):
    items: int
    steps: float | None
    """From empty to full. None if it has not been filling."""
    reached: bool
    slots: bool


def fill_of(obj: Any, holder: object, depths: Sequence[int]) -> Fill | None:
    """`depths` has the depth of graph under each item that leads to memory."""
    cls, graphs, depth = type(obj), sum(map(bool, depths)), max(depths)
    if cls is CACHED:
        _, _, most, items = CACHED.cache_info(obj)
        return Fill(most, False, items, graphs, depth)
    if (length := _length(obj)) is None:
        return None
    most = _queue_bound(holder, obj)
    if most is None and derives(deque, cls):
        most = class_dict(deque)["maxlen"].__get__(obj)
    if most is None:
        return Fill(length, True, len(depths), graphs, depth)
    return Fill(most, False, length, graphs, depth)


def _length(obj: Any) -> int | None:
    for cls in (list, dict, deque):
        if derives(cls, type(obj)):
            return cls.__len__(obj)
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return array.size.__get__(obj) if array and derives(array, type(obj)) else None


def _queue_bound(holder: object, items: object) -> int | None:
    for module, inner, bound in _QUEUES:
        cls = getattr(sys.modules.get(module), "Queue", None)
        if cls is not None and derives(cls, type(holder)):
            field = next(vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base))
            own = field.__get__(holder)
            most = dict.get(own, bound)
            if dict.get(own, inner) is items and type(most) is int and most > 0:
                return most
    return None


def bound_of(fills: Sequence[Fill], steps: int) -> Bound | None:
    """`fills` has the readings at which the container held memory, of the last `steps + 1`."""
    last = fills[-1]
    if last.size is None or any([one.size != last.size for one in fills]):
        return None
    span = max(steps - 1, 1)  # the steps that a rate of bytes is taken over
    first = fills[-1 - span] if len(fills) > span else last._replace(items=0, graphs=0)
    # One that starts full of plain tensors can still be filling with graphs.
    for before, now in ((first.items, last.items), (first.graphs, last.graphs)):
        if now > before and not (last.slots and len(fills) == 1):
            filling = last.size * span / (now - before)
            return Bound(last.size, filling, now >= last.size, last.slots)
    return None if last.slots else Bound(last.size, None, last.items >= last.size, False)
