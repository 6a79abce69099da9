"""The graph of the backward in which a step is refused."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from elbowroom.planning.backward import Node
from elbowroom.torch import private
from elbowroom.torch.engine import native


class Backward(NamedTuple):
    nodes: list[Node]
    running: int
    leaves: list[Tensor]
    dense_leaves: list[Tensor]
    """Those whose gradient is not sparse."""
    in_custom: bool
    """Whether the running node is a custom function's, or compiled."""
    has_custom: bool
    """Whether it has nodes whose needs its sizes do not tell."""
    doubt: str | None
    """Why even the part that has run is no guide to the rest."""


def running_backward(device: torch.device, is_nested: bool) -> Backward | None:
    if not (graph := native().running_graph(str(device))):
        return None
    rows, running = graph
    nodes = [
        Node(name, sizes, edges, leaf is not None, leaf is not None and leaf.grad is not None)
        for name, _, sizes, edges, leaf in rows
    ]
    leaves = {at: leaf for at, (*_, leaf) in enumerate(rows) if leaf is not None}
    reached = {at for node in nodes for at, _ in node.edges}  # a sparse gradient has no edge
    custom = [name for name, is_custom, *_ in rows[running:] if is_custom or "Rnn" in name]
    return Backward(
        nodes=[node._replace(sizes=[max(nbytes, 0) for nbytes in node.sizes]) for node in nodes],
        running=running,
        leaves=list(leaves.values()),
        dense_leaves=[leaf for at, leaf in leaves.items() if at in reached],
        in_custom=rows[running][1],
        has_custom=bool(custom),
        doubt=_doubt(nodes, running, custom, is_nested),
    )


def _doubt(nodes: list[Node], running: int, custom: list[str], is_nested: bool) -> str | None:
    if is_nested:
        return "this backward is inside another"
    if torch.is_grad_enabled():
        return "this backward builds a graph"
    seen = {node.name for node in nodes[:running]} - {private.COMPILED_BACKWARD}
    if name := next((name for name in custom if name not in seen), None):
        what = "compiled code" if name == private.COMPILED_BACKWARD else name
        return f"nothing tells what {what} needs"
    if any([nbytes < 0 for node in nodes for nbytes in node.sizes]):
        return "the graph has sparse or nested tensors"
    return None
