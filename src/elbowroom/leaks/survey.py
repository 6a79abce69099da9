"""Who holds each tensor and each autograd node."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from elbowroom.devices.adapters import CPU, Buffer
from elbowroom.leaks import frameworks
from elbowroom.leaks.containers import Fill, fill_of
from elbowroom.leaks.heap import Heap
from elbowroom.leaks.paths import GRAD_CYCLE, NATIVE, ROOT, Paths
from elbowroom.leaks.places import TOP, Places
from elbowroom.leaks.roots import Rank
from elbowroom.leaks.scans import Scan, scanning
from elbowroom.report.leaks import Held

GRAD_GRAPH = ".<graph of .grad>"
_SHARED = " (same memory)"


class Item(NamedTuple):
    """A buffer, with the object that has the best path to it."""

    buffer: Buffer
    owner: object
    key: int
    place: int
    charged: int
    """The same, but what a graph, a cycle, a set or a cache holds counts for that as a whole."""
    saved: bool
    """Only a graph leads to it."""


class Survey:
    """Holds the objects, so it must not outlive the scan."""

    def __init__(self, scan: Scan, paths: Paths, places: Places) -> None:
        self._scan, self._paths, self.places = scan, paths, places
        self.nodes: Counter[int] = Counter()
        """By the place charged."""
        self._sharing: dict[tuple[object, ...], list[int]] = defaultdict(list)
        self.items: list[Item] = []
        self._holding: dict[int, int] = {}
        """By object, the place under which what it holds is charged."""
        at, charged, closed = {ROOT: TOP}, {ROOT: TOP}, set()
        gradients = set(map(scan.graph_gradient, paths.best))
        for key, (parent, edge) in paths.best.items():
            obj, place = paths.objects[key], places.below(at[parent], edge.labels)
            is_node = scan.is_node(obj)
            inside = parent in closed or (is_node and parent in scan.hidden)
            at[key], charged[key] = place, charged[parent] if inside else place
            if edge.pooled and not inside:
                charged[key] = places.parents[place]
            elif is_node and parent in gradients and parent not in closed:
                # The gradients of a model share one graph, and no part of it is any one's own.
                charged[key] = places.below(places.roots[place], [GRAD_GRAPH])
            if inside or is_node or edge.pooled or places.in_cycle(place):
                closed.add(key)
            if not inside:
                self._holding[parent] = charged[key] if edge.pooled else at[parent]
            if is_node:
                self.nodes[charged[key]] += 1
            for buffer, owner in scan.owned.get(key, ()):
                sharing = self._sharing[buffer[1:]]  # frameworks can share memory too
                if not sharing:
                    saved = edge.rank is Rank.GRAPH
                    self.items.append(Item(buffer, owner, key, place, charged[key], saved))
                sharing.append(key)

    def fills(self) -> Iterator[tuple[int, Fill]]:
        """Each container that leads to memory, with its place."""
        objects, known = self._paths.objects, dict[int, int]()
        under: dict[int, list[int]] = defaultdict(list)
        for key, (parent, _) in reversed(self._paths.best.items()):
            depths = under.pop(key, [0])
            if key in self._holding and (
                fill := fill_of(objects[key], objects.get(parent), depths)
            ):
                yield self._holding[key], fill
            is_node = self._scan.is_node(objects[key])
            under[parent].append(self._depth(key, known) if is_node else max(depths))

    def _depth(self, node: int, known: dict[int, int]) -> int:
        """The longest chain of nodes that starts here."""
        stack = [node]
        while stack:
            links = self._scan.hidden.get(stack[-1], ())
            earlier = [id(link.child) for link in links if not link.label]
            if missing := [key for key in earlier if key not in known]:
                stack += missing
            else:
                known[stack.pop()] = 1 + max([known[key] for key in earlier], default=0)
        return known[node]

    def describe(self, item: Item) -> str:
        text = self._scan.describe(self._paths.objects[item.key])
        return text if item.buffer.device == CPU else f"{text} on {item.buffer.device}"

    def group(self, items: Iterable[Item], split: bool = False) -> list[list[Item]]:
        """By variable, largest first. With `split`, a large attribute stands apart."""
        items = list(items)
        homes = self._homes(items) if split else self.places.roots
        groups = defaultdict(list)
        for item in items:
            groups[homes[item.charged]].append(item)
        return sorted(groups.values(), key=lambda group: -_bytes(group))

    def _homes(self, items: list[Item]) -> list[int]:
        parents, roots = self.places.parents, self.places.roots
        weights = [0] * len(parents)
        for item in items:
            weights[item.charged] += item.buffer.nbytes
        for place in range(len(parents) - 1, TOP, -1):
            weights[parents[place]] += weights[place]
        homes = list(roots)
        for place, label in enumerate(self.places.labels):
            if roots[place] != place:
                parent = parents[place]
                named = label.startswith((".", "['")) and homes[parent] == parent
                large = 5 * weights[place] >= weights[roots[place]]
                homes[place] = place if named and large else homes[parent]
        return homes

    def held(self, group: list[Item], every_path: bool) -> Held:
        top = largest(group)
        what = self.describe(top)
        if len(group) > 1:
            what = f"{len(group):,} tensors, up to {what}"
        paths = [self.places.text(top.place)]
        if every_path and not paths[0].startswith(GRAD_CYCLE):  # the rest only go round it
            sharing = dict.fromkeys(self._sharing[top.buffer[1:]], "")
            paths = [path for path in self._paths.every(sharing) if not path.endswith(NATIVE)]
        path = self.places.text(self.places.common([item.charged for item in group]))
        return Held(path, _bytes(group), what, tuple(paths))


def largest(items: Iterable[Item]) -> Item:
    return max(items, key=lambda item: item.buffer.nbytes)


def _bytes(items: list[Item]) -> int:
    return sum([item.buffer.nbytes for item in items])


@contextmanager
def surveying(
    places: Places | None = None, names: Mapping[str, object] | None = None
) -> Iterator[Survey]:
    """`names` are further roots, for objects that no variable of the user's may have."""
    with scanning([*frameworks.loaded(), frameworks.HostArrays()]) as scan:
        heap = Heap(scan, names)
        paths = Paths(scan, heap.roots, heap.above(heap.holding_memory(nodes=True)))
        yield Survey(scan, paths, places or Places())


@frameworks.uncompiled
def holders(obj: object) -> list[str]:
    """Every path that keeps `obj` alive, such as `trainer.history['loss'][3]`, the best first.

    There is a path through each reference that leads to it, but only the best to a class, a
    function or a library's shared object. What you could not type is in angle brackets:

    | In a path | Means |
    |---|---|
    | `<locals of train>.x` | A variable of a call, running or kept by a traceback or generator |
    | `.<closure of f>.x`, `.<lru_cache of f>[n]` | What `f` has captured, or its cache keeps |
    | `.grad_fn.<MulBackward0>.saved_self` | Saved by that node, anywhere in the graph |
    | `.<graph of .grad>` | The graphs of all gradients under that variable |
    | `.<key 0>`, `[<Parameter 0>]` | A dictionary's first key, and the value under it |
    | `<cycle A.b.a>` | Nothing leads here but the cycle itself |
    | `<T held by native code>` | C code, or an expression in progress, holds it |
    | `(same memory)` | Another tensor over the same storage |
    """
    with scanning([*frameworks.loaded(), frameworks.HostArrays()]) as scan:
        heap = Heap(scan, None, obj)
        own = {buffer[1:] for buffer, _ in scan.owned.get(id(obj), ())}
        sharing = [key for key, owned in scan.owned.items() for b, _ in owned if b[1:] in own]
        endings = dict.fromkeys(sharing, _SHARED) | {id(obj): ""}
        above = heap.above([obj, *(one for one in heap.holding_memory() if id(one) in endings)])
        in_ring = scan.graph_gradient(id(obj)) in above.objects
        found = Paths(scan, heap.roots, above).every(endings)
        found += [GRAD_CYCLE] * (in_ring and GRAD_CYCLE not in found)
    return [path for path in found if not path.removesuffix(_SHARED).endswith(NATIVE)]
