"""Finding the entries that no call can ask for again.

An entry goes when an object that it is keyed by dies, and a result that refers to that object keeps
it from dying. So references are counted, as the cycle collector does: an object is held from
outside if it has more references than the entries and their contents account for. An entry is in
use if all its objects can be reached from those, or from other entries in use.

A reference that is missed only keeps an entry, and one dropped in error is built again.
"""

from __future__ import annotations

import builtins
import gc
import sys
from collections import Counter
from collections.abc import Sequence
from types import FunctionType, ModuleType

from elbowroom.compiles.keys import BARE
from elbowroom.compiles.tables import Entry, Table

_MOST_OBJECTS = 5000
"""For each entry, the nearest first."""


def orphans(entries: Sequence[Entry]) -> list[Entry]:
    objects: dict[int, object] = {}
    edges: dict[int, list[int]] = {}
    for entry in entries:
        _explore(entry, objects, edges)
    inner = Counter([target for targets in edges.values() for target in targets])
    waiting = {id(entry): entry for entry in entries}
    # Two references are those of `objects` and of the call.
    todo = [at for at in objects if sys.getrefcount(objects[at]) - 2 > inner[at]]
    todo = [at for at in todo if at not in waiting]
    unreached = set(objects)
    while True:
        while todo:
            if (at := todo.pop()) in unreached:
                unreached.remove(at)
                todo += edges.get(at, ())
        todo = [at for at, one in waiting.items() if unreached.isdisjoint(map(id, one.pinned()))]
        if not todo:
            return list(waiting.values())
        for at in todo:
            del waiting[at]


def _explore(entry: Entry, objects: dict[int, object], edges: dict[int, list[int]]) -> None:
    objects[id(entry)] = entry
    queue: list[object] = [entry]
    for one in queue:
        parts = _parts(one)
        edges[id(one)] = list(map(id, parts))
        for part in parts:
            if id(part) not in objects and len(queue) < _MOST_OBJECTS:
                objects[id(part)] = part
                queue.append(part)


def _parts(value: object) -> list[object]:
    """What it refers to, but for what leads to the whole program or back to a cache."""
    ends = (value.__globals__, vars(builtins)) if type(value) is FunctionType else ()
    return [
        part
        for part in gc.get_referents(value)
        if type(part) not in BARE
        and not issubclass(type(part), type | ModuleType | Table | Entry)
        and id(part) not in map(id, ends)
    ]
