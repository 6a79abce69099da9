"""The room that the rest of a backward needs, from the sizes in its graph alone.

A graph does not say what a node has saved, or what workspace its kernels take. Unless it is one of
a few common kinds, it is taken to save all its inputs and results, and to need as much again as the
larger. What is saved may have to be replayed, in the room that forward needed for it.
"""

from __future__ import annotations

from math import sqrt
from statistics import median
from typing import NamedTuple

_VIEWS = set("T Transpose Permute Squeeze Unsqueeze Alias View UnsafeView ReshapeAlias".split())
_LEAN = {
    **dict.fromkeys(["Add", "Sub", "Clone", "ToCopy", "Slice", "Select"], (False, False)),
    **dict.fromkeys(["Mm", "Addmm", "NllLoss"], (True, False)),
    **dict.fromkeys(["LogSoftmax", "Softmax"], (False, True)),
}
"""These take no workspace. Whether each saves its inputs, and whether its results."""


class Node(NamedTuple):
    name: str
    sizes: list[int]
    """The bytes of each gradient that it is given."""
    edges: list[tuple[int, int]]
    """Where each of its own goes: the place of a node, and that of one of its sizes."""
    is_leaf: bool
    has_gradient: bool

    @property
    def kind(self) -> str:
        return self.name.partition("Backward")[0]


class Moment(NamedTuple):
    gradients: int
    """The bytes of the new gradients that leaves have got by then."""
    working: int


class _Run(NamedTuple):
    """One node's turn."""

    gradients: int
    waiting: int
    """Gradients for other nodes. In forward, as many bytes waited for other operators."""
    results: int
    inputs: int
    """These two are those of its forward operator, without weights."""
    made: int
    saved: int
    workspace: int


def moments(nodes: list[Node], first: int) -> list[Moment]:
    """For the nodes from `first` on. They are in the order in which they run, leaves apart."""
    runs = _runs(nodes)
    activations = sum([run.results for run in runs.values()])
    rest = [run for at, run in runs.items() if at >= first]
    # With no room to keep anything, each node would replay all that came before it.
    kept = int(sqrt(activations * median([run.waiting + run.results for run in rest] or [0])) / 2)
    found, replay = [], 0
    for run in reversed(rest):
        own = run.made + run.workspace
        replay = max(replay, run.waiting + run.inputs + run.workspace)
        beside = min(max(own, replay) + run.saved + kept, own + activations)
        found.append(Moment(run.gradients, run.waiting + run.results + beside))
        replay = max(replay, run.waiting + run.inputs + run.workspace + run.results)
    return found or [Moment(0, 0)]


def _runs(nodes: list[Node]) -> dict[int, _Run]:
    """By place, for the nodes that compute."""
    weights = _weights(nodes)
    last_sender = {edge: at for at, node in enumerate(nodes) for edge in node.edges}
    sent: dict[tuple[int, int], int] = {}
    runs, gradients, waiting = {}, 0, 0
    for at, node in enumerate(nodes):
        if node.is_leaf:
            continue
        waiting -= sum([sent.pop((at, place), 0) for place in range(len(node.sizes))])
        sizes = [(edge, nodes[edge[0]].sizes[edge[1]]) for edge in node.edges]
        if node.kind not in _VIEWS:
            results, made = sum(node.sizes), sum([nbytes for _, nbytes in sizes])
            inputs = sum([nbytes for edge, nbytes in sizes if edge[0] not in weights])
            saves_inputs, saves_results = _LEAN.get(node.kind, (True, True))
            saved = inputs * saves_inputs + results * saves_results
            workspace = 0 if node.kind in _LEAN else max(results, inputs)
            runs[at] = _Run(gradients, waiting, results, inputs, made, saved, workspace)
        for edge, nbytes in sizes:
            target = nodes[edge[0]]
            if edge not in sent:
                stays = target.is_leaf and not target.has_gradient
                sent[edge] = 0 if stays else nbytes
                gradients, waiting = gradients + nbytes * stays, waiting + sent[edge]
            if target.is_leaf and last_sender[edge] == at:
                waiting, sent[edge] = waiting - sent[edge], 0
    return runs


def _weights(nodes: list[Node]) -> set[int]:
    """The places of the leaves, and of their views and casts."""
    found = {at for at, node in enumerate(nodes) if node.is_leaf}
    for at, node in reversed(list(enumerate(nodes))):
        passes_on = node.kind in _VIEWS or node.kind == "ToCopy"
        if passes_on and all([target in found for target, _ in node.edges]):
            found.add(at)
    return found
