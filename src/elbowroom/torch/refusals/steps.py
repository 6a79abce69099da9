"""Where a refused step has got to, and which weights and optimizers are its own.

This runs inside an allocation that has no room, so it makes no tensor and runs no operator.
"""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterable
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
from elbowroom.torch.parts import parameters_in, weights_of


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
    doubt: str | None
    """Why its graph does not tell what it needs."""


class Step:
    def __init__(
        self, device: torch.device, settings: Settings, counts_all: bool, has_saved: bool
    ) -> None:
        """Unless the ceiling `counts_all`, what the step does not touch is not looked for."""
        self.device, self.counts_all = device, counts_all
        self.manages_all = bool(settings.offload and settings.call and settings.call.manages)
        trains = settings.trains and (has_saved or torch.is_grad_enabled())
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        calls = [frame for frame in frames if frame.f_code is private.MODULE_CALL]
        weights = parameters_in(calls[-1].f_locals["self"]) if calls else []
        self.backward: Backward | None = None
        if graph := native().running_graph(str(device)):
            self.backward = _backward(graph[0], graph[1], private.backward_depth(frames) > 1)
            weights = [leaf for *_, leaf in graph[0] if leaf is not None]
        self.update = None if calls or graph else updating.value
        self.is_running = not self.update and bool(has_saved or calls or graph)
        self.optimizers = [self.update.optimizer] if self.update else []
        self.all_weights, self.all_optimizers = _everything() if counts_all else ([], [])
        if not self.update:
            own = set(map(id, weights))
            self.optimizers = [
                one
                for one in self.all_optimizers
                if trains and not (own and own.isdisjoint(map(id, weights_of(one))))
            ]
        self.all_optimizers = _each_once([*self.all_optimizers, *self.optimizers])
        theirs = [weight for one in self.optimizers for weight in weights_of(one)]
        self.all_weights = _each_once([*self.all_weights, *weights, *theirs])
        # A teacher that runs under no_grad is often not frozen, and only an optimizer tells.
        trained = [*weights, *theirs] if self.backward else theirs or weights * trains
        self.trained = [one for one in _each_once(trained) if one.requires_grad]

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
    custom = [name for name, is_custom, *_ in rows[running:] if is_custom and name not in passed]
    doubt = None
    if is_nested or torch.is_grad_enabled():
        doubt = "this backward is inside another" if is_nested else "this backward builds a graph"
    elif custom:
        name = "compiled code" if custom[0] == private.COMPILED_BACKWARD else custom[0]
        doubt = f"nothing tells what {name} needs"
    elif any([nbytes < 0 for node in nodes for nbytes in node.sizes]):
        doubt = "the graph has sparse or nested tensors"
    nodes = [node._replace(sizes=[max(nbytes, 0) for nbytes in node.sizes]) for node in nodes]
    return Backward(nodes, running, doubt)


def _everything() -> tuple[list[Tensor], list[Optimizer]]:
    """An instance refers to its class. A list of all objects would itself take megabytes."""
    classes = family([nn.Parameter, Optimizer])
    wanted = set(map(id, classes))
    found = [one for one in gc.get_referrers(*classes) if id(type(one)) in wanted]
    # Accelerate and Lightning wrap the optimizer that has the state.
    optimizers = [
        one
        for one in found
        if isinstance(one, Optimizer)
        and {"state", "param_groups"} <= vars(one).keys()
        and not any([issubclass(type(inner), Optimizer) for inner in vars(one).values()])
    ]
    return [one for one in found if isinstance(one, Tensor)], optimizers


def _each_once(things: list[Any]) -> list[Any]:
    return list({id(one): one for one in things}.values())
