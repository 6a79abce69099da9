"""Finding the process's live objects by type, safely while other threads run.

The collector's list has tuples that another thread is still filling. Reading one crashes, and while
the list holds one its builder cannot resize it. So the list is made, filtered and dropped within
one call into C, during which no other thread runs.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, filterfalse, starmap, tee
from operator import is_not
from typing import Any

_FROZEN_AT_START = 5000  # Python 3.12 starts with a few hundred objects frozen


def is_frozen() -> bool:
    """Whether `gc.freeze` hides objects from the collector's list."""
    return gc.get_freeze_count() > _FROZEN_AT_START


@contextmanager
def thawed() -> Iterator[None]:
    """The list has every live object meanwhile. All that is alive afterwards is frozen again."""
    was_frozen = is_frozen()
    try:
        gc.collect()
        gc.unfreeze()
        yield
    finally:
        if was_frozen:
            gc.freeze()


def untouchable() -> object:
    """Before Python 3.12.5 this module lists freed objects as its own, and asking frees them again.

    The collector then loops for ever.
    """
    return sys.modules.get("_asyncio")


def from_heap(choose: Callable[[list[object]], Iterator[Any]]) -> list[Any]:
    """`choose` gets the list before it is filled. It must return an iterator that is all in C."""
    tracked: list[object] = []
    safe: Any = partial(filter, partial(is_not, untouchable()))
    fill: Iterator[Any] = filter(
        None, map(tracked.extend, map(safe, starmap(gc.get_objects, [()])))
    )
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


def untracked(cls: type) -> list[Any]:
    """The objects of a type that the collector does not track, in whatever holds them."""
    wanted = {id(cls), id(dict), id(tuple)}  # nor does it track a container of only such objects

    def held(tracked: list[object]) -> Iterator[Any]:
        once, twice = tee(chain.from_iterable(map(gc.get_referents, tracked)))
        is_wanted = map(wanted.__contains__, map(id, map(type, twice)))
        return filterfalse(gc.is_tracked, compress(once, is_wanted))

    seen: dict[int, object] = {}  # containers share their parts, as often as they are deep
    level = from_heap(held)
    while new := {id(one): one for one in level if id(one) not in seen}:
        seen |= new
        level = list(of_types(wanted, gc.get_referents(*new.values())))
    return list(of_types({id(cls)}, list(seen.values())))
