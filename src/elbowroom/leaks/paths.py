"""The paths from roots to some objects."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from elbowroom.leaks.heap import Ancestry, held_from_outside, home_of
from elbowroom.leaks.names import Edge, Namer, is_machinery, module_of, type_name
from elbowroom.leaks.roots import Rank, Roots
from elbowroom.leaks.scans import Scan

ROOT = 0
"""Stands for the id of whatever holds the roots."""
CYCLE = "<cycle "
GRAD_CYCLE = f"{CYCLE}Tensor.grad.grad_fn, left by backward(create_graph=True)>"
"""One graph has many such rings. They share a name, so that readings can be compared."""
NATIVE = " held by native code>"
_BUSY = 4
"""Past this many referrers, a library's own object gets only its best path."""


class Arrival(NamedTuple):
    parent: int
    edge: Edge


class Paths:
    """Has the best path to each object above the targets, and can list all paths to one."""

    def __init__(self, scan: Scan, roots: Roots, ancestry: Ancestry) -> None:
        self._scan = scan
        self.objects, counts, sought = ancestry
        outside = held_from_outside(self.objects, counts, scan)
        starts = roots.leading_to(self.objects)
        for key in self.objects.keys() & roots.namespaces.keys():
            del self.objects[key]
        self._namer = Namer(scan, self.objects)
        self._edges: dict[int, list[Edge]] = {ROOT: []}
        self.best: dict[int, Arrival] = {}
        """Each object comes after its parent. An edge has the worst rank on the way to it."""
        self._start([Edge((root.label,), id(root.child), root.rank) for root in starts])

        lost = [key for key in self.objects if key not in self.best]
        native = [key for key in lost if key in outside]
        self._start_native([key for key in native if key not in sought])
        self._start_cycles([key for key in lost if key not in self.best])
        # Last, so that a storage which a tensor in a cycle holds is reported with that cycle.
        self._start_native([key for key in native if key not in self.best])

    def _from(self, key: int) -> list[Edge]:
        if key not in self._edges:
            self._edges[key] = self._namer.edges(self.objects[key])
        return self._edges[key]

    def _start(self, edges: list[Edge]) -> None:
        queues: list[deque[Arrival]] = [deque() for _ in Rank]
        for edge in edges:
            if edge.child in self.objects:
                self._edges[ROOT].append(edge)
                queues[edge.rank].append(Arrival(ROOT, edge))
        for rank, queue in zip(Rank, queues, strict=True):
            while queue:
                parent, (labels, key, _, pooled) = queue.popleft()
                if key not in self.best:
                    self.best[key] = Arrival(parent, Edge(labels, key, rank, pooled))
                    for edge in self._from(key):
                        queues[max(rank, edge.rank)].append(Arrival(key, edge))

    def _start_native(self, keys: list[int]) -> None:
        self._start([Edge((f"<{self._name(key)}{NATIVE}",), key, Rank.LIBRARY) for key in keys])

    def _name(self, key: int) -> str:
        return type_name(type(self.objects[key]))

    def _start_cycles(self, lost: list[int]) -> None:
        """What is left hangs from cycles. Start at each that no other leads to."""
        waiting = dict.fromkeys(lost, 0)
        for key in lost:
            for edge in self._from(key):
                if edge.child in waiting:
                    waiting[edge.child] += 1
        free = [key for key, count in waiting.items() if not count]
        for key in free:
            del waiting[key]
            for edge in self._from(key):
                if edge.child in waiting:
                    waiting[edge.child] -= 1
                    free += [edge.child] * (not waiting[edge.child])
        # The last to finish in a depth-first search lies in a component that has no way in.
        for key in reversed(self._finishing(waiting)):
            if key not in self.best and (ring := self._ring(key)):
                self._start([self._ring_edge(ring)])

    def _finishing(self, keys: dict[int, int]) -> list[int]:
        order, unseen = [], set(keys)
        stack = [(ROOT, iter(list(keys)))]
        while stack:
            child = next((key for key in stack[-1][1] if key in unseen), None)
            if child is None:
                order.append(stack.pop()[0])
            else:
                unseen.remove(child)
                stack.append((child, iter([edge.child for edge in self._from(child)])))
        return order[:-1]

    def _ring(self, start: int) -> list[Arrival]:
        """The shortest way from an object back to itself."""
        came: dict[int, Arrival] = {}
        queue = [start]
        for key in queue:
            for edge in self._from(key):
                if edge.child not in came and edge.child not in self.best:
                    came[edge.child] = Arrival(key, edge)
                    queue.append(edge.child)
            if start in came:
                ring = [came[start]]
                while ring[-1].parent != start:
                    ring.append(came[ring[-1].parent])
                return ring[::-1]
        return []

    def _ring_edge(self, ring: list[Arrival]) -> Edge:
        def preference(index: int) -> tuple[bool, str]:
            key = ring[index].parent
            cls = type(self.objects[key])
            return module_of(cls) in ("builtins", "collections", "torch"), type_name(cls)

        for parent, edge in ring:
            if self._scan.graph_gradient(parent) == edge.child:
                return Edge((GRAD_CYCLE,), parent, Rank.LIBRARY)
        first = min(range(len(ring)), key=preference)
        key, name = ring[first].parent, self._name(ring[first].parent)
        labels = [label for step in ring[first:] + ring[:first] for label in step.edge.labels]
        way = join(labels).removeprefix(f".<{name}>")
        return Edge((f"{CYCLE}{name}{way}>",), key, Rank.LIBRARY)

    @cached_property
    def _into(self) -> dict[int, list[Arrival]]:
        found = defaultdict(list)
        for key in (ROOT, *self.best):
            for edge in self._from(key):
                found[edge.child].append(Arrival(key, edge))
        return found

    def every(self, endings: dict[int, str]) -> list[str]:
        """For each reference that leads to one of these objects, the best path through it.

        All paths would be exponentially many, and name no further reference to cut.
        `endings` has the text that follows a path to each object.
        """
        # Text is kept as chains, so that the unlabelled steps of a long graph cost nothing.
        onward: dict[int, _Chain] = {key: (key, (), None) for key in endings}
        inward: dict[int, _Chain | None] = {ROOT: None}
        found: dict[str, tuple[int, int]] = {}
        queue = list(endings)
        for key in queue:
            for parent, edge in self._ways_in(key, key in endings):
                rest = (key, edge.labels, onward[key]) if edge.labels else onward[key]
                if parent not in onward and parent != ROOT:
                    onward[parent] = rest
                    queue.append(parent)
                    if self.best[key].parent == parent and key not in endings:
                        continue  # the path through this edge has been listed already
                steps = [*reversed([*_steps(self._inward(parent, inward))]), *_steps(rest)]
                *visited, end = [step[0] for step in steps]
                if len(set(visited)) == len(visited) and endings.keys().isdisjoint(visited[:-1]):
                    labels = [label for step in steps for label in step[1]]
                    rank = edge.rank if parent == ROOT else self.best[parent].edge.rank
                    text = join(labels) + endings[end]
                    found.setdefault(text, (max(rank, edge.rank), len(labels)))
        return sorted(found, key=found.__getitem__)

    def _ways_in(self, key: int, is_target: bool) -> list[Arrival]:
        ways = self._into.get(key, [])
        obj = self.objects[key]
        if is_target or not ways:
            return ways
        if self._scan.is_node(obj):  # a saved tensor's own node is in the same graph
            return [
                way
                for way in ways
                if way.edge.labels != (".grad_fn",)
                or self.best[way.parent].edge.rank is not Rank.GRAPH
                or way.parent == self.best[key].parent
            ]
        if self._scan.graph_gradient(key):  # each weight of a model leads to every other
            ways = [
                way
                for way in ways
                if way.parent in (ROOT, self.best[key].parent)
                or self.best[way.parent].edge.rank is not Rank.GRAPH
            ]
        busy = self.best[key].edge.rank is Rank.LIBRARY and len(ways) > _BUSY
        return [self.best[key]] if busy or is_machinery(obj) or home_of(obj) else ways

    def _inward(self, key: int, known: dict[int, _Chain | None]) -> _Chain | None:
        """The best path to an object, from its end."""
        missing = []
        while key not in known:
            missing.append(key)
            key = self.best[key].parent
        chain = known[key]
        for key in reversed(missing):
            labels = self.best[key].edge.labels
            chain = known[key] = (key, labels, chain) if labels else chain
        return chain


_Chain = tuple[int, tuple[str, ...], "_Chain | None"]


def _steps(chain: _Chain | None) -> Iterator[_Chain]:
    while chain is not None:
        yield chain
        chain = chain[2]


def join(labels: Iterable[str]) -> str:
    runs = [(label, len(list(run))) for label, run in groupby(labels)]
    return "".join([label * n if n < 5 else f"({label} {n:,} times)" for label, n in runs])
