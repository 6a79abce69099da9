"""Looking at tensors and autograd nodes through their frameworks' adapters."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from elbowroom.devices.adapters import Adapter, Link, Owned, family


class Scan:
    """Remembers what it has seen, since a framework may make a new wrapper each time it is asked.

    Objects and classes are keyed by id throughout, so that no `__hash__` or `__eq__` runs.
    """

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters
        self.by_type: dict[int, Adapter] = {}
        self._node_types: set[int] = set()
        for adapter in adapters:
            nodes = set(map(id, family(adapter.node_types())))
            self._node_types |= nodes
            self.by_type |= dict.fromkeys(map(id, family(adapter.tensor_types())), adapter)
            self.by_type |= dict.fromkeys(nodes, adapter)
        self.owned: dict[int, Sequence[Owned]] = {}
        """The memory of each object that has any."""
        self.hidden: dict[int, Sequence[Link]] = {}
        """The references from each object that the collector cannot see."""

    def is_node(self, obj: object) -> bool:
        return id(type(obj)) in self._node_types

    def visit(self, obj: object) -> Sequence[Link]:
        """Look at an object whose type is in `by_type`. The caller keeps it alive."""
        adapter = self.by_type[id(type(obj))]
        if self.is_node(obj):
            links: Sequence[Link] = list(adapter.follow(obj))
        else:
            owned, links = adapter.look(obj)
            if owned:
                self.owned[id(obj)] = owned
        for link in links:
            kind = id(type(link.child))
            if kind not in self.by_type and link.label in ("", ".grad_fn"):  # a C++ extension's
                self.by_type[kind] = adapter
                self._node_types.add(kind)
        self.hidden[id(obj)] = links
        return links

    def graph_gradient(self, key: int) -> int | None:
        """The id of a tensor's gradient, if that has a graph of its own."""
        gradient = self._linked(key, ".grad")
        return gradient if gradient and self._linked(gradient, ".grad_fn") else None

    def _linked(self, key: int, label: str) -> int | None:
        return next((id(one.child) for one in self.hidden.get(key, ()) if one.label == label), None)

    def describe(self, tensor: object) -> str:
        return self.by_type[id(type(tensor))].describe(tensor)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def scanning(adapters: Sequence[Adapter]) -> Iterator[Scan]:
    """With the collector paused: it would be slow, and take away cycles that should be reported."""
    with collector_paused(), ExitStack() as stack:
        for adapter in adapters:
            stack.enter_context(adapter.quietly())
        yield Scan(adapters)
