"""Where a refused step has got to, and which weights and optimizers are its own.

This runs inside an allocation that has no room, so it allocates no tensor.
"""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.core.guards import Guard
from elbowroom.core.settings import Settings
from elbowroom.devices.adapters import family
from elbowroom.planning.backward import Node
from elbowroom.torch import private
from elbowroom.torch.engine import native
from elbowroom.torch.parts import modules_in, parameters_in, weights_of

_TABLES = nn.Embedding, nn.EmbeddingBag
_WRAPPERS = "accelerate.", "lightning", "pytorch_lightning.", "torch.distributed."
"""Their optimizers only pass on to the one that has the state."""


class Update(NamedTuple):
    optimizer: Optimizer
    working: int
    """What the forward and backward before it took beside their gradients, in an earlier block."""


updating: Guard[Update | None] = Guard(None)
managers: Any = WeakIdKeyDictionary()
"""For each optimizer whose state may wait in a tier, a weak reference to its manager."""


class Backward(NamedTuple):
    nodes: list[Node]
    running: int
    has_custom: bool
    """Whether it has nodes whose needs its sizes do not tell."""
    doubt: str | None
    """Why even the part that has run is no guide to the rest."""

    @property
    def dense_leaves(self) -> set[int]:
        """Their places. No edge is given for a sparse gradient."""
        return {at for node in self.nodes for at, _ in node.edges if self.nodes[at].is_leaf}

    @property
    def has_sparse(self) -> bool:
        return len(self.dense_leaves) < sum([node.is_leaf for node in self.nodes])


class Step:
    def __init__(
        self,
        device: torch.device,
        settings: Settings,
        counts_all: bool,
        has_saved: bool,
        thread: int,
    ) -> None:
        """Unless the ceiling `counts_all`, what the step does not touch is not looked for.

        `thread` is the block's. On a card, backward runs on another.
        """
        self.device, self.counts_all = device, counts_all
        self.manages_all = bool(settings.offload and settings.call and settings.call.manages)
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        if thread != threading.get_ident() and thread in sys._current_frames():
            frames += [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
        calls = [frame for frame in frames if frame.f_code is private.MODULE_CALL]
        modules = list(modules_in(calls[-1].f_locals["self"])) if calls else []
        weights = parameters_in(modules[0]) if calls else []
        self.backward: Backward | None = None
        if graph := native().running_graph(str(device)):
            self.backward = _backward(graph[0], graph[1], private.backward_depth(frames) > 1)
            weights = [leaf for *_, leaf in graph[0] if leaf is not None]
        self.update = None if calls or graph else updating.value
        self.is_running = not self.update and bool(has_saved or calls or graph)
        self.all_weights, self.all_optimizers = _everything() if counts_all else ([], [])
        trains = settings.trains and (
            has_saved or torch.is_grad_enabled() or any(map(_is_custom_forward, frames))
        )
        self.optimizers = _stepping(frames) or self._optimizers_of(weights) * trains
        self.all_optimizers = _each_once([*self.all_optimizers, *self.optimizers])
        theirs = [weight for one in self.optimizers for weight in weights_of(one)]
        self.all_weights = _each_once([*self.all_weights, *weights, *theirs])
        if self.backward and not (self.backward.doubt or is_distributed()):
            trained = [graph[0][at][-1] for at in self.backward.dense_leaves]
        else:  # a teacher that runs under no_grad is often not frozen, and only an optimizer tells
            sparse = {id(one.weight) for one in modules if isinstance(one, _TABLES) and one.sparse}
            trained = [one for one in theirs or weights * trains if id(one) not in sparse]
        self.trained = [one for one in _each_once(trained) if one.requires_grad]
        """Those that get a dense gradient."""

    def _optimizers_of(self, weights: list[Tensor]) -> list[Optimizer]:
        """FSDP gives the step other weights than the optimizer has."""
        own = set(map(id, weights))
        found = [one for one in self.all_optimizers if own & set(map(id, weights_of(one)))]
        return found if own and (found or not is_distributed()) else self.all_optimizers

    def parts(self, tensors: Iterable[Tensor | None]) -> list[Tensor]:
        """Those that have bytes on the device, or in a tier."""
        real = [one for one in tensors if one is not None and not is_lazy(one)]
        parts = [part for one in real for part in private.dense_parts(one)]
        return [one for one in parts if one.device == self.device and private.is_strided(one)]

    def size(self, *tensors: Tensor | None) -> int:
        return sum([one.nbytes for one in self.parts(tensors)])


def _backward(rows: list[Any], running: int, is_nested: bool) -> Backward:
    nodes = [
        Node(name, sizes, edges, leaf is not None, leaf is not None and leaf.grad is not None)
        for name, _, sizes, edges, leaf in rows
    ]
    passed = {node.name for node in nodes[:running]} - {private.COMPILED_BACKWARD}
    rest = [name for name, is_custom, *_ in rows[running:] if is_custom or "Rnn" in name]
    custom = [name for name in rest if name not in passed]
    doubt = None
    if is_nested or torch.is_grad_enabled():
        doubt = "this backward is inside another" if is_nested else "this backward builds a graph"
    elif custom:
        name = "compiled code" if custom[0] == private.COMPILED_BACKWARD else custom[0]
        doubt = f"nothing tells what {name} needs"
    elif any([nbytes < 0 for node in nodes for nbytes in node.sizes]):
        doubt = "the graph has sparse or nested tensors"
    nodes = [node._replace(sizes=[max(nbytes, 0) for nbytes in node.sizes]) for node in nodes]
    return Backward(nodes, running, bool(rest), doubt)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_custom_forward(frame: FrameType) -> bool:
    """Grad mode is off in one, as in all compiled code, though the step trains."""
    return frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",)


def _stepping(frames: list[FrameType]) -> list[Optimizer]:
    """The optimizer that is updating, or whose closure this is."""
    if updating.value:
        return [updating.value.optimizer]
    steps = [frame for frame in frames if frame.f_code.co_name == "budgeted_step"]
    return [frame.f_locals["optimizer"] for frame in steps[:1]]


def _everything() -> tuple[list[Tensor], list[Optimizer]]:
    """An instance refers to its class. A list of all objects would itself take megabytes."""
    classes = family([nn.Parameter, Optimizer])
    wanted = set(map(id, classes))
    found = [one for one in gc.get_referrers(*classes) if id(type(one)) in wanted]
    optimizers = [
        one
        for one in found
        if isinstance(one, Optimizer)
        and {"state", "param_groups"} <= vars(one).keys()
        and not any([base.__module__.startswith(_WRAPPERS) for base in type(one).__mro__])
    ]
    return [one for one in found if isinstance(one, Tensor)], optimizers


def _each_once(things: list[Any]) -> list[Any]:
    return list({id(one): one for one in things}.values())
