"""Who refers to whom, in one pass over every object.

`gc.get_referrers` would make such a pass for each step of each path. It also misses what the
collector does not track, and references that are kept in C++.
"""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, repeat
from operator import is_not, not_
from types import CellType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

from elbowroom.core.objects import from_heap, untouchable
from elbowroom.devices.adapters import derives
from elbowroom.leaks.names import class_dict, module_of, type_name
from elbowroom.leaks.roots import Roots
from elbowroom.leaks.scans import Scan

_ATOMS = str, int, float, bool, NoneType, CodeType
_UNSEEN = object()


class Ancestry(NamedTuple):
    objects: dict[int, object]
    """The targets and all that leads to them, up to a root."""
    references: dict[int, int]
    """How many the heap has to each."""
    targets: set[int]


class Heap:
    def __init__(self, scan: Scan, names: Mapping[str, object] | None, sought: object = _UNSEEN):
        """`names` are further roots. `sought` is included even if nothing leads to it."""
        roots = Roots(names)
        tracked = from_heap(_all_but_tuples)  # what we make from here on is not in it
        self._scan, self.roots = scan, roots
        # Most objects have one referrer, and a list for each would double the memory.
        first: dict[int, object] = dict.fromkeys(map(id, tracked))
        more: dict[int, list[object]] = defaultdict(list)
        ours = {id(part) for one in (self, roots, scan, *scan.adapters) for part in _parts(one)}
        ours.update(map(id, (*roots.variables, *roots.extra, untouchable())))
        tracked = list(compress(tracked, map(not_, map(ours.__contains__, first))))
        first |= dict.fromkeys(ours)
        self._first, self._more, self._all = first, more, tracked
        starts = [root.child for root in (*roots.variables, *roots.extra)]
        for start in (*starts, *(space.names for space in roots.namespaces.values()), sought):
            if id(start) not in first:
                first[id(start)] = None
                tracked.append(start)
        atoms = set(map(id, _ATOMS)) - {id(type(sought))}
        special, referents, known = scan.by_type, gc.get_referents, first.get
        for obj in tracked:
            children = referents(obj)
            if id(type(obj)) in special:
                children += [link.child for link in scan.visit(obj)]
            for child in children:
                if id(type(child)) not in atoms:
                    key = id(child)
                    parent = known(key, _UNSEEN)
                    if parent is None:
                        first[key] = obj
                    elif parent is _UNSEEN:
                        first[key] = obj
                        tracked.append(child)
                    else:
                        more[key].append(obj)

    def holding_memory(self, nodes: bool = False) -> list[object]:
        """The objects that have memory of their own, and with `nodes` those of graphs too."""
        seen, owned, is_node = self._scan.hidden, self._scan.owned, self._scan.is_node
        special = [obj for obj in self._all if id(obj) in seen]
        return [obj for obj in special if id(obj) in owned or (nodes and is_node(obj))]

    def above(self, targets: Iterable[object]) -> Ancestry:
        """This empties the heap, so that it holds no reference itself."""
        found = {id(target): target for target in targets}
        sought = set(found)
        counts = {}
        queue = list(found.values())
        spaces = self.roots.namespaces
        for obj in queue:
            key = id(obj)
            parent = self._first.get(key)
            parents = [] if parent is None else [parent, *self._more.get(key, ())]
            counts[key] = len(parents)
            if key in spaces:
                continue
            if (home := home_of(obj)) is not None:  # or every instance would lead to its class
                parents = [home, *(one for one in parents if id(one) in spaces)]
            for parent in parents:
                if id(parent) not in found:
                    found[id(parent)] = parent
                    queue.append(parent)
        self._first, self._more, self._all = {}, {}, []
        return Ancestry(found, counts, sought)


def _all_but_tuples(objects: list[object]) -> Iterator[object]:
    """A finished tuple is found through what refers to it."""
    return compress(objects, map(is_not, map(type, objects), repeat(tuple)))


def _parts(owner: object) -> list[object]:
    return [owner, vars(owner), *(one for one in vars(owner).values() if type(one) in (dict, list))]


def held_from_outside(found: dict[int, object], counts: dict[int, int], scan: Scan) -> set[int]:
    """The objects with more references than the heap showed, as the collector would judge it.

    `found` must be the only container of ours that holds them. Tensors and nodes keep references
    to themselves in C++, so they count only if the heap showed none.
    """
    probe = {0: object()}
    ours = sys.getrefcount(probe[0])
    linked = {id(link.child) for links in scan.hidden.values() for link in links}
    outside = set()
    for key, count in counts.items():
        if key in scan.hidden or key in linked:
            if not count:
                outside.add(key)
        elif sys.getrefcount(found[key]) - ours > count and type(found[key]) is not CellType:
            outside.add(key)
    return outside


def home_of(obj: Any) -> dict[str, object] | None:
    """For a class or function that can be imported by its name, the globals that have it."""
    cls = type(obj)
    if cls is FunctionType:
        names, name = obj.__globals__, obj.__name__
    elif derives(type, cls):
        module = sys.modules.get(module_of(obj))
        if not derives(ModuleType, type(module)):
            return None
        names, name = class_dict(ModuleType)["__dict__"].__get__(module), type_name(obj)
    else:
        return None
    return names if dict.get(names, name) is obj else None
