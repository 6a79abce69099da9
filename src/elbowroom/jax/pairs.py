"""Matching each `scan`, `cond` and `shard_map` with its backward, and joining their bodies.

Differentiation makes two nodes of each: one in forward with further outputs, the residuals, and one
in backward that reads them. Their bodies, end to end, are a step like any other. So a pair can hand
over other values than the residuals, and rebuild those inside the backward body.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from elbowroom.jax.flow import Flow
from elbowroom.jax.graph import Graph, Kind, Node, Origin, Value, needed, total
from elbowroom.report.reasons import Reason

GIVEN = "given"
"""A node that stands for an input, so that keeping the input counts."""


@dataclass(eq=False)
class Pair:
    forward: Node
    backward: Node
    residuals: list[Value]
    """Forward's outputs that nothing else reads."""
    free: set[Value]
    """Forward's inputs that stay in memory whether or not backward reads them."""

    @property
    def results(self) -> list[Value]:
        return [value for value in self.forward.outputs if value not in self.residuals]

    @property
    def own(self) -> list[Value]:
        """Backward's other inputs."""
        return [value for value in self.backward.inputs if value not in self.residuals]


def find_pairs(graph: Graph) -> Iterator[Pair]:
    readers: defaultdict[Value, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for place, value in enumerate(node.inputs):
            readers[value].append((node, place))
    waiting = dict.fromkeys([node for node in graph.nodes[graph.turn :] if _is_open(node)])
    for forward in filter(_is_open, graph.nodes[: graph.turn]):
        found: defaultdict[Node, list[Value]] = defaultdict(list)
        for value in forward.outputs[forward.loop.carries if forward.loop else 0 :]:
            uses = readers[value] if value not in graph.outputs else []
            has_one_reader = len({node for node, _ in uses}) == 1 and uses[0][0] in waiting
            if has_one_reader and all([_in_step(graph, forward, *use) for use in uses]):
                found[uses[0][0]].append(value)
        if found:
            backward = max(found, key=lambda node: total(found[node]))
            del waiting[backward]
            free = {one for one in forward.inputs if graph.base(one) not in graph.makers}
            yield Pair(forward, backward, found[backward], free | set(backward.inputs))


def _is_open(node: Node) -> bool:
    """A mutable reference may be a loop's constant, as any body can close over it."""
    passed = node.inputs[node.loop.constants if node.loop else 0 :]
    return bool(node.bodies) and all([one.is_array for one in (*passed, *node.outputs)])


def _in_step(graph: Graph, forward: Node, backward: Node, place: int) -> bool:
    """Whether this input of `backward` gives each run of its body what the matching run made."""
    if forward.loop and backward.loop:
        sliced = place >= backward.loop.constants + backward.loop.carries
        return sliced and forward.loop.length == backward.loop.length
    if forward.region and backward.region:
        made = forward.region.out_specs[forward.outputs.index(backward.inputs[place])]
        return forward.region == backward.region and made == backward.region.in_specs[place]
    if forward.name != "cond" or backward.name != "cond":
        return False
    same = graph.base(forward.inputs[0]) is graph.base(backward.inputs[0])
    return same and len(forward.bodies) == len(backward.bodies) and place > 0


def origins(
    pair: Pair, flow: Flow, outer: Iterable[Value], inner: Iterable[Value]
) -> dict[Value, Origin]:
    """Where in the body, whose flow this is, each output of the forward node comes from."""
    found = zip(outer, map(flow.origin, inner), strict=True)
    return {v: one if one and one[0].name != GIVEN else (pair.forward, None) for v, one in found}


class Joined:
    """One body of a pair's forward node, then the matching one of its backward node."""

    def __init__(self, pair: Pair, branch: int = 0) -> None:
        first, second = pair.forward.bodies[branch], pair.backward.bodies[branch]
        made = dict(zip(pair.forward.outputs, first.outputs, strict=True))
        self.results = [made[value] for value in pair.results]
        """What the forward body returns, without the residuals."""
        self.inputs: list[Value] = []
        """What it takes."""
        self.places: dict[Value, int] = {}
        """For the values that the forward node is given, and need not return: which input."""
        nodes, known = [], {}
        for place, role, outer, inner in _operands(pair.forward, first):
            if role != "carried":
                self.places[inner], known[role, outer] = place, inner
            if role == "carried" or (outer not in pair.free and role != "constant"):
                nodes.append(_same(GIVEN, Value(inner.aval), inner))
                self.inputs += nodes[-1].inputs
            else:
                self.inputs.append(inner)
        nodes += first.nodes
        forward = set(nodes)
        links: dict[Value, Value] = {}
        self.own: dict[Value, int] = {}
        """What only the backward body takes: which of the backward node's inputs."""
        for place, role, outer, inner in _operands(pair.backward, second):
            if outer in pair.residuals:
                links[inner] = made[outer]
            elif (role, outer) in known:
                links[inner] = known[role, outer]
            else:
                self.own[inner] = place
        self.outside = {value: (pair.forward, place) for value, place in self.places.items()}
        """Both of those: the node outside that is given the value, and which of its inputs."""
        self.outside |= {value: (pair.backward, place) for value, place in self.own.items()}
        nodes += [replace(n, inputs=[links.get(v, v) for v in n.inputs]) for n in second.nodes]
        self.gradients = [Value(value.aval) for value in second.outputs]
        """What the backward body returns."""
        for value, result in zip(second.outputs, self.gradients, strict=True):
            nodes.append(_same("result", links.get(value, value), result))
        outputs = [*self.results, *self.gradients]
        nodes = needed(nodes, outputs)
        turn = sum([node in forward for node in nodes])
        self.graph = Graph([*self.inputs, *self.own], nodes, outputs, turn)

    def given(self, kept: Sequence[Value]) -> list[tuple[Value, Node, int]]:
        """Of the values that backward is to be given, those that it can take from `outside`."""
        return [(value, *self.outside[value]) for value in kept if value in self.outside]

    def handed_over(self, kept: Sequence[Value]) -> list[Value]:
        """Of the values that backward is to be given, those that forward must return."""
        return [value for value in kept if value not in self.outside]


def _operands(node: Node, body: Graph) -> Iterator[tuple[int, str, Value, Value]]:
    """Each input of the body, with its place and role among the node's."""
    if node.loop:
        roles = ["constant"] * node.loop.constants + ["carried"] * node.loop.carries
        roles += ["sliced"] * (len(node.inputs) - len(roles))
    elif node.region:
        roles = list(map(repr, node.region.in_specs))
    else:
        roles = ["operand"] * len(body.inputs)
    for at, (role, inner) in enumerate(zip(roles, body.inputs, strict=True)):
        place = at + len(node.inputs) - len(roles)
        yield place, role, node.inputs[place], inner


def _same(name: str, source: Value, result: Value) -> Node:
    def run(array: Any) -> list[Any]:
        return [array]

    if name == GIVEN:
        return Node(name, [source], [result], run, pinned=Reason.CUT)
    return Node(name, [source], [result], run, Kind.VIEW)
