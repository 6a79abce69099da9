"""Tracing a graph again, with evicted values recomputed just before backward needs them.

Left alone, XLA would merge a replay with the first run or move it to the start, and would put off
the weights' gradients to the end. So each kernel of backward, and the replays before it, read their
inputs through a barrier, together with what backward has made since the last one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import jax

from elbowroom.jax import private
from elbowroom.jax.flow import Flow
from elbowroom.jax.graph import Env, Kind, Node, Value, bound, read, run


@dataclass
class _Phase:
    """Backward from one kernel up to and including the next, so that no fusion is cut."""

    tied: list[Value] = field(default_factory=list)
    replays: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class Schedule:
    def __init__(self, flow: Flow, out: Collection[Value]) -> None:
        self.flow, self.graph, self._out = flow, flow.graph, out
        graph = flow.graph
        self._order = {node: at for at, node in enumerate(graph.nodes)}
        self._rebuilt: set[Node] = set()
        self._given: dict[Value, None] = {}
        self._phases: list[_Phase] = []
        self._divide()
        self.results = [value for value in graph.outputs if self._is_backward(value)]
        self.kept = list(self._given)
        """What `backward` must be given: inputs of the graph, and values of forward's."""
        replays = [node for phase in self._phases for node in phase.replays]
        self.recomputed = sum([node.work for node in replays], graph.recomputed)
        self.evictions = sum([*map(flow.is_saved, out), *(node.evictions for node in graph.nodes)])

    def run(self, env: Env) -> list[Any]:
        """Forward and backward in one trace."""
        made = self.backward(self.forward(env))
        return read(env | {value: made[value] for value in self.results}, self.graph.outputs)

    def forward(self, env: Env) -> Env:
        """Add forward's values to `env`, and give those of `kept` that are there by then."""
        self._forward(env)
        kept = {value: env[value] for value in self.kept if value in env}
        if any([phase.replays for phase in self._phases]):
            tie(kept, [value for value in self.kept if value in self.graph.makers])
        return kept

    def _forward(self, env: Env) -> None:
        """Left alone, XLA puts off making a mask or a mean, and holds what it is made from."""
        graph, flow = self.graph, self.flow
        early: list[Value] = []
        for at, node in enumerate(graph.nodes[: graph.turn]):
            made = [value for value in node.inputs if value in graph.makers]
            if node.kind is Kind.KERNEL and made:
                early = [v for v in early if v in self._given or self._is_live(v, at)]
                if not set(early) <= set(made):
                    tie(env, list(dict.fromkeys(made + early)))
                early = []
            run([node], env)
            tie(env, [value for value in node.outputs if value in flow.running])
            if node.kind is not Kind.KERNEL:
                early += [
                    v for v in node.outputs if v in self._given or node.kind is Kind.REDUCTION
                ]

    def _is_live(self, value: Value, at: int) -> bool:
        """Whether a node from `at` on reads it, in the same half of the step."""
        end = self.graph.turn if at < self.graph.turn else len(self.graph.nodes)
        return value in self.flow.results or any([at <= n < end for n in self.flow.readers[value]])

    def backward(self, env: Env) -> Env:
        for phase in self._phases:
            tie(env, phase.tied)
            for node in phase.replays:
                made = bound(node.outputs, node.run(*read(env, node.inputs)))
                env |= {value: one for value, one in made.items() if self._is_rebuilt(value)}
            run(phase.nodes, env)
        return env

    def _divide(self) -> None:
        flow, graph = self.flow, self.graph
        nodes: list[Node] = []
        recent: list[Value] = []
        for at in range(graph.turn, len(graph.nodes)):
            nodes.append(node := graph.nodes[at])
            if node.kind is not Kind.KERNEL and at + 1 < len(graph.nodes):
                continue
            inputs = [value for one in nodes for value in one.inputs]
            phase = _Phase([], self._replays(inputs), nodes)
            own = {value for one in nodes for value in one.outputs}
            earlier = [
                v for v in inputs if v in flow.stored and v not in own and self._is_backward(v)
            ]
            if gates := self._sources(phase.replays) + earlier:
                start = at + 1 - len(nodes)
                live = [v for v in recent if self._is_live(v, start)]
                phase.tied, recent = list(dict.fromkeys(gates + live)), []
            self._phases.append(phase)
            recent += [value for one in nodes for value in one.outputs if value in flow.stored]
            nodes = []

    def _replays(self, wanted: Iterable[Value]) -> list[Node]:
        found, todo = [], list(wanted)
        while todo:
            value = todo.pop()
            if value.constant is not None or self._is_backward(value):
                continue
            if not self._is_rebuilt(value):
                self._given[value] = None
            elif (maker := self.graph.makers[value]) not in self._rebuilt:
                self._rebuilt.add(maker)
                found.append(maker)
                todo += maker.inputs
        # Each phase makes its own views, of what has come through its barrier.
        self._rebuilt -= {node for node in found if node.kind is Kind.VIEW}
        return sorted(found, key=self._order.__getitem__)

    def _sources(self, replays: list[Node]) -> list[Value]:
        """What these read from before them. An argument counts only where nothing else is read."""
        graph, made = self.graph, {value for node in replays for value in node.outputs}
        found: list[Value] = []
        for node in replays:
            bases = list(map(graph.base, node.inputs))
            if node.kind is not Kind.VIEW:
                own = [value for value in bases if value in graph.makers]
                found += [one for one in own or bases if one not in made and one.constant is None]
        return list(dict.fromkeys(found))

    def _is_backward(self, value: Value) -> bool:
        maker = self.graph.makers.get(value)
        return maker is not None and self._order[maker] >= self.graph.turn

    def _is_rebuilt(self, value: Value) -> bool:
        maker = self.graph.makers.get(value)
        return maker is not None and (maker.kind is Kind.VIEW or value in self._out)


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    estimate: int
    is_plain: bool


def tie(env: Env, values: list[Value]) -> None:
    """None of these can be read until all are made."""
    # In `shard_map`, one barrier would make all that it is given vary over the same axes.
    groups: defaultdict[object, list[Value]] = defaultdict(list)
    for value in filter(attrgetter("nbytes"), values):
        groups[private.manual_axes(value.aval)].append(value)
    for group in groups.values():
        env |= bound(group, jax.lax.optimization_barrier(read(env, group)))  # type: ignore[no-untyped-call]
