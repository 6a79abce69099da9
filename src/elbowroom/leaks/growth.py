"""Telling a leak from what is made once, replaced, or kept within a bound.

Each reading charges tensors and graph nodes to places in the tree of paths. A place leaks if what
is charged to it, and to the children that come and go under it, rises steadily.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import ref

from elbowroom.leaks.census import total
from elbowroom.leaks.containers import Bound, Fill, bound_of
from elbowroom.leaks.places import TOP, Places
from elbowroom.leaks.survey import Survey

BYTES, TENSORS, NODES, SAVED = range(4)
_Changes = Counter[tuple[int, int]]
"""By what is counted, and by step."""


def changes_of(levels: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(levels)]


def steady(changes: Sequence[int]) -> bool:
    """It never fell, rose at least twice if it could, and has not paused for longer than usual."""
    rises = [step for step, change in enumerate(changes) if change > 0]
    if min(changes) < 0 or len(rises) < min(2, len(changes)):
        return False
    gap = max([later - earlier for earlier, later in pairwise(rises)], default=1)
    return len(changes) - rises[-1] <= gap


def rate(changes: Sequence[int]) -> int:
    """The first step may still be making what lasts."""
    later = changes[1:] or changes
    return max(round(sum(later) / len(later)), 0)


class Growth(NamedTuple):
    place: int
    nbytes: int
    """A step, as are the next three."""
    tensors: int
    nodes: int
    saved: int
    """Of the bytes, those that only graphs hold."""
    one_graph: bool
    example: str
    bound: Bound | None
    """Where the container stops, if that stops the growth."""


class Ledger:
    """Keeps only changes, so that its own size does not look like a leak."""

    def __init__(self) -> None:
        self.places = Places()
        self.steps = -1
        """The first reading is the baseline."""
        self.totals: list[int] = []
        self.stuck: set[int] = set()
        """The cycles that a collection did not free."""
        self.first_cycles: Counter[int] = Counter()
        self._changes: dict[int, _Changes] = defaultdict(Counter)
        self._last: Counter[tuple[int, int]] = Counter()
        self._in_cycles: list[tuple[int, int, ref[object] | None]] = []
        self._fills: dict[int, list[Fill]] = defaultdict(list)
        self._born: dict[int, int] = {}
        self._seen: Counter[int] = Counter()
        self._examples: dict[int, tuple[int, int, str]] = {}

    def add(self, survey: Survey, final: bool) -> None:
        self.steps += 1
        places = self.places
        now = Counter({(place, NODES): count for place, count in survey.nodes.items()})
        present = set(survey.nodes)
        for item in survey.items:
            nbytes = item.buffer.nbytes
            now[item.charged, BYTES] += nbytes
            now[item.charged, TENSORS] += 1
            if item.saved:
                now[item.charged, SAVED] += nbytes
            present.add(item.charged)
            if places.in_cycle(item.charged):
                owner = None if item.owner is None else ref(item.owner)
                self._in_cycles.append((item.charged, nbytes, owner))
            if final and nbytes >= self._examples.get(item.charged, (0,))[0]:
                self._examples[item.charged] = nbytes, item.place, survey.describe(item)
        by_device = defaultdict(list)
        for item in survey.items:
            by_device[item.buffer.device].append(item.buffer)
        self.totals.append(sum(map(total, by_device.values())))
        for place, fill in survey.fills():
            fills = self._fills[place]
            fills.append(fills[-1] if fills and fills[-1] == fill else fill)
        queue = list(present)
        for place in queue:
            self._born.setdefault(place, self.steps)
            self._seen[place] += 1
            if places.parents[place] not in present:
                present.add(places.parents[place])
                queue.append(places.parents[place])
        for place, what in now.keys() | self._last.keys() if self.steps else ():
            if change := now[place, what] - self._last[place, what]:
                self._changes[place][what, self.steps - 1] += change
        self._last = now

    def collected(self) -> None:
        """Call after a collection. What it freed is new again if the next step makes it again."""
        # What outlives a cycle that was freed is in another, and the next reading names that.
        freed = {place for place, _, owner in self._in_cycles if owner and owner() is None}
        for place, nbytes, owner in self._in_cycles:
            if owner is not None and owner() is not None and place not in freed:
                self.stuck.add(place)
                continue
            self._last[place, BYTES] -= nbytes
            self._last[place, TENSORS] -= 1
            self._last[place, NODES] = 0
            if not self.steps:
                self.first_cycles[place] += nbytes
        self._in_cycles = []

    def growing(self) -> tuple[list[Growth], Counter[int]]:
        """The places that rise steadily, and by variable the bytes that rose in some other way."""
        parents = self.places.parents
        # What has changed under each place and is not yet explained: in all, and in the children
        # that were not there at every reading.
        below: dict[int, _Changes] = defaultdict(Counter)
        passing: dict[int, _Changes] = defaultdict(Counter)
        examples = dict(self._examples)
        found, rest = [], Counter[int]()
        for place in range(len(parents) - 1, TOP - 1, -1):
            own, under = self._changes.get(place, Counter()), below.pop(place, Counter())
            pooled = passing.pop(place, Counter())
            pooled.update(own)
            under.update(own)
            if pooled and self._leaks(place, pooled):
                found.append(self._growth(place, own, pooled, examples.pop(place, None)))
                under.subtract(pooled)
            elif under and self._takes_turns(place, under):
                found.append(self._growth(place, under, under, None))
                under.clear()
            parent = parents[place]
            if under and place != TOP:
                below[parent].update(under)
                if parent == TOP:
                    rest[place] = sum(self._series(under, BYTES))
                if self._seen[place] <= self.steps:
                    passing[parent].update(under)
                    if place in examples:
                        examples[parent] = max(examples[place], examples.get(parent, (0, 0, "")))
        return found, Counter() if any([one.place == TOP for one in found]) else +rest

    def _series(self, changes: _Changes, what: int) -> list[int]:
        return [changes[what, step] for step in range(self.steps)]

    def _leaks(self, place: int, pooled: _Changes) -> bool:
        sizes, tensors, nodes = (self._series(pooled, what) for what in (BYTES, TENSORS, NODES))
        if place == TOP:  # unrelated variables meet here
            return min(tensors) > 0
        is_variable = self.places.parents[place] == TOP
        if not is_variable and self._born[place] > min(1, self.steps - 1):
            return False  # an item of something that grows
        if self.places.in_cycle(place):
            return steady(tensors)
        return steady(tensors) or steady(nodes) or self._swells(sizes, tensors)

    def _takes_turns(self, place: int, under: _Changes) -> bool:
        """Children that are always there, such as a sum for each class, can each grow rarely."""
        if place == TOP or self._born[place] or self.places.in_cycle(place):
            return False
        sizes, tensors, nodes = (self._series(under, what) for what in (BYTES, TENSORS, NODES))
        return steady(nodes) or self._swells(sizes, tensors)

    def _swells(self, sizes: list[int], tensors: list[int]) -> bool:
        # Among many tensors whose sizes vary, one is sure to rise by chance.
        return min(sizes) > 0 and min(tensors) >= 0 and steady(changes_of(self.totals))

    def _growth(
        self, place: int, own: _Changes, pooled: _Changes, example: tuple[int, int, str] | None
    ) -> Growth:
        nbytes, tensors, nodes, saved = (
            rate(self._series(pooled, what)) for what in (BYTES, TENSORS, NODES, SAVED)
        )
        fills = self._fills.get(place, [])
        bound = bound_of(fills, self.steps) if fills else None
        deepens = bound is not None and _rises([fill.depth for fill in fills])
        lengthens = steady(self._series(own, NODES)) and not _rises([one.graphs for one in fills])
        one_graph = (deepens or lengthens) and not self.places.in_cycle(place)
        text = f"{self.places.text(example[1])}, {example[2]}" if example and nbytes else ""
        bound = None if one_graph else bound
        return Growth(place, nbytes, tensors, nodes, saved, one_graph, text, bound)


def _rises(levels: Sequence[int]) -> bool:
    return steady(changes_of(levels) or [0])
