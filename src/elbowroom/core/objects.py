"""Finding the process's live objects by type, safely while other threads run.

The collector's list has tuples that another thread is still filling. Reading one crashes, and while
the list holds one its builder cannot resize it. So the list is made, filtered and dropped within
one call into C, during which no other thread runs.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, starmap
from typing import Any


def from_heap(choose: Callable[[list[object]], Iterator[Any]]) -> list[Any]:
    """`choose` gets the list before it is filled. It must return an iterator that is all in C."""
    tracked: list[object] = []
    fill: Iterator[Any] = filter(None, map(tracked.extend, starmap(gc.get_objects, [()])))
    drop: Iterator[Any] = filter(None, map(list.clear, [tracked]))
    chosen = list(chain(fill, choose(tracked), drop))
    try:
        return chosen.copy()
    finally:
        chosen.clear()  # it may have chosen itself


def of_types(type_ids: set[int], objects: list[object]) -> Iterator[Any]:
    return compress(objects, map(type_ids.__contains__, map(id, map(type, objects))))


def instances(classes: Iterable[type]) -> list[Any]:
    """The objects that the collector tracks, and whose type is exactly one of these."""
    wanted = set(map(id, classes))
    return from_heap(lambda tracked: of_types(wanted, tracked))
