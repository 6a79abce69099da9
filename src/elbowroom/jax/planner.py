"""The plan for one gradient: what is saved inside its loops and branches, and around them.

All loops and branches are given the same share of their plain memory. The share is searched for.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from elbowroom.jax.branches import BranchPlanner
from elbowroom.jax.choosing import Chooser, Selection
from elbowroom.jax.graph import Graph, Node, needed, total
from elbowroom.jax.loops import LoopPlanner
from elbowroom.jax.pairs import Pair, find_pairs
from elbowroom.jax.regions import RegionPlanner
from elbowroom.jax.schedule import Plan, Schedule

_TRIFLE = 0.002
"""A loop or branch that hands over less than this share of the peak is left as it is."""
_HALVINGS = 8
_INNER_SHARES = 1.0, 0.75, 0.5, 0.25, 0.0


class Planner:
    def __init__(self, graph: Graph, results_apart: bool = False) -> None:
        self._graph, self._results_apart = graph, results_apart
        self.plain = Chooser(graph, results_apart)
        self._variants: dict[float | None, Chooser] = {1.0: self.plain}
        self._pairs = [
            _planner_of(pair)
            for pair in find_pairs(graph)
            if total(pair.residuals) > _TRIFLE * self.plain.plain.peak
        ]

    def within(self, room: float) -> Plan:
        """The cheapest plan found whose estimate is within `room`, or else the smallest."""
        chooser, choice = self.plain, self.plain.plain
        is_plain = choice.peak <= room
        if not is_plain:
            limit = int(room)
            options = [(one, one.within(limit)) for one in map(self.variant, self._shares(limit))]
            chooser, choice = min(options, key=lambda two: two[0].rank(two[1], limit))
        return Plan(Schedule(chooser.flow, choice.out), choice.peak, is_plain)

    @cached_property
    def layerwise(self) -> Plan:
        if all([isinstance(one, BranchPlanner) for one in self._pairs]):
            return self.within(0)
        chooser = self.variant(None)
        choice = chooser.within(chooser.least.peak)
        return Plan(Schedule(chooser.flow, choice.out), choice.peak, False)

    def for_share(self, share: float | None) -> Plan:
        """The plan for this share of the plain peak. With no share, the layerwise one."""
        return self.layerwise if share is None else self.within(share * self.plain.plain.peak)

    def variants(self) -> list[Chooser]:
        return [*map(self.variant, _INNER_SHARES if self._pairs else [1.0])]

    def variant(self, share: float | None) -> Chooser:
        """With no share, each loop stacks the least that it can on one level."""
        if share not in self._variants:
            graph = self._graph
            swaps: dict[Node, Node] = {}
            for one in self._pairs:
                swaps[one.pair.forward], swaps[one.pair.backward] = one.rewritten(share)
            nodes = [swaps.get(node, node) for node in graph.nodes]
            forward, nodes = set(nodes[: graph.turn]), needed(nodes, graph.outputs)
            turn = sum([node in forward for node in nodes])
            changed = Graph(graph.inputs, nodes, graph.outputs, turn)
            self._variants[share] = Chooser(changed, self._results_apart)
        return self._variants[share]

    def _shares(self, room: int) -> list[float]:
        """From the largest that fits with nothing else recomputed, to the largest that can fit."""
        if not self._pairs:
            return [1.0]
        low = self._largest(lambda chooser: chooser.plain, room)
        high = self._largest(lambda chooser: chooser.least, room)
        between = [low + (high - low) * part for part in (0, 0.1, 0.3, 0.6, 1)]
        return list(dict.fromkeys([*between, 1.0]))

    def _largest(self, choose: Callable[[Chooser], Selection], room: int) -> float:
        low, high = 0.0, 1.0
        if choose(self.variant(low)).peak > room:
            return low
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if choose(self.variant(middle)).peak <= room else (low, middle)
            )
        return low


def _planner_of(pair: Pair) -> LoopPlanner | BranchPlanner | RegionPlanner:
    if pair.forward.region:
        return RegionPlanner(pair, Planner)
    return LoopPlanner(pair, _variants) if pair.forward.loop else BranchPlanner(pair, _variants)


def _variants(step: Graph) -> list[Chooser]:
    return Planner(step).variants()
