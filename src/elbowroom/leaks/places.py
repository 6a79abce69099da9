"""Paths as numbers in a tree, so that readings can be compared and sizes added up."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from elbowroom.leaks.paths import CYCLE, join

TOP = 0


class Places:
    """A place has a higher number than its parent. This holds only text."""

    def __init__(self) -> None:
        self.parents, self.labels, self.roots = [TOP], [""], [TOP]
        self._numbers: dict[tuple[int, str], int] = {}

    def below(self, place: int, labels: Iterable[str]) -> int:
        for label in labels:
            child = self._numbers.setdefault((place, label), len(self.parents))
            if child == len(self.parents):
                self.parents.append(place)
                self.labels.append(label)
                self.roots.append(self.roots[place] or child)
            place = child
        return place

    def text(self, place: int) -> str:
        labels = []
        while place != TOP:
            labels.append(self.labels[place])
            place = self.parents[place]
        return join(reversed(labels))

    def in_cycle(self, place: int) -> bool:
        return self.labels[self.roots[place]].startswith(CYCLE)

    def common(self, places: Iterable[int]) -> int:
        """The deepest place that all of these are at or under."""
        members = set(places)
        deepest = sorted([-place for place in members])
        while len(deepest) > 1:
            parent = self.parents[-heapq.heappop(deepest)]
            if parent not in members:
                members.add(parent)
                heapq.heappush(deepest, -parent)
        return -deepest[0]
