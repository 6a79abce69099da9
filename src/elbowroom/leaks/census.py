"""Every live tensor's memory, found quickly and with no paths."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, filterfalse, starmap
from operator import itemgetter

from elbowroom.core.objects import from_heap, is_frozen, of_types
from elbowroom.devices.adapters import Adapter, Buffer
from elbowroom.leaks.heap import Heap
from elbowroom.leaks.roots import Roots
from elbowroom.leaks.scans import Scan, scanning


def census(adapters: Sequence[Adapter]) -> dict[Buffer, object]:
    """Each buffer with its owner, those that only a graph or a `.grad` holds included."""
    if not adapters:
        return {}
    with scanning(adapters) as scan:
        found: dict[Buffer, object] = {}
        if is_frozen():
            Heap(scan, None)
        else:
            queue = _candidates(scan)
            for adapter in adapters:
                owned, queue = adapter.in_bulk(queue)
                found.update(owned)
            for obj in queue:
                if id(obj) not in scan.hidden and id(type(obj)) in scan.by_type:
                    queue += [link.child for link in scan.visit(obj)]
        found.update(chain.from_iterable(scan.owned.values()))
        return found


def _candidates(scan: Scan) -> list[object]:
    types = set(scan.by_type)
    found = from_heap(partial(of_types, types))
    if any([adapter.untracked for adapter in scan.adapters]):
        variables = [root.child for root in Roots().variables]
        level = from_heap(_untracked_in) + list(_untracked_in([variables]))
        # What the collector does not track holds nothing that it does, and so forms no cycle.
        while level:
            found += of_types(types, level)
            level = list(_untracked_in(level))
    return found


def _untracked_in(objects: list[object]) -> Iterator[object]:
    return filterfalse(gc.is_tracked, chain.from_iterable(starmap(gc.get_referents, [objects])))


def total(buffers: Iterable[Buffer]) -> int:
    """The bytes that these cover on one device. Memory borrowed from NumPy can overlap."""
    covered = end = 0
    for _, _, address, nbytes in sorted(buffers, key=itemgetter(2)):
        stop = address + nbytes
        if stop > end:
            covered, end = covered + (nbytes if address >= end else stop - end), stop
    return covered
