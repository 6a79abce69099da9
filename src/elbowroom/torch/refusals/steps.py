"""Where a refused step has got to, and which weights and optimizers are its own.

This runs inside an allocation that has no room, so it allocates no tensor.
"""

from __future__ import annotations

import gc
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from elbowroom.core.guards import Guard
from elbowroom.core.settings import Settings
from elbowroom.devices.adapters import family
from elbowroom.report.refusal import Kept
from elbowroom.torch import private
from elbowroom.torch.engine import is_absent
from elbowroom.torch.parts import innermost, modules_in, parameters_in, weights_of
from elbowroom.torch.refusals.graphs import Backward, running_backward
from elbowroom.torch.refusals.stacks import Stack


class Update(NamedTuple):
    optimizer: Optimizer
    working: int
    """What the forward and backward before it took beside their gradients, in an earlier block."""
    gradients: Container[Tensor]
    """Those that were made in that block."""


updating: Guard[Update | None] = Guard(None)


@dataclass(frozen=True)
class Step:
    device: torch.device
    counts_all: bool
    """Whether the ceiling counts what was there on entry."""
    manages_all: bool
    backward: Backward | None
    update: Update | None
    is_running: bool
    """Whether it is in forward or backward."""
    in_custom: bool
    """Whether it is in a custom function or in compiled code, which take their inputs whole."""
    trained: list[Tensor]
    """The weights that are known to get a dense gradient."""
    knows_weights: bool
    """In the loss, which is in no module, only an optimizer could tell them."""
    optimizers: list[Optimizer]
    wrappers: list[Optimizer]
    """Those that wrap one of them."""
    all_weights: list[Tensor]
    all_optimizers: list[Optimizer]
    """These two include those of other steps."""

    def on_device(self, tensors: Iterable[Tensor | None]) -> list[Tensor]:
        """The dense tensors behind these whose bytes are on the device, or in its tier."""
        real = [one for one in tensors if one is not None and not is_lazy(one)]
        parts = [part for one in real for part in private.dense_parts(one)]
        return [one for one in parts if one.device == self.device and private.is_strided(one)]

    def size(self, *tensors: Tensor | None) -> int:
        return sum([one.nbytes for one in self.on_device(tensors)])


def read_step(
    stack: Stack,
    kept: list[Kept],
    device: torch.device,
    settings: Settings,
    counts_all: bool,
    has_saved: bool,
) -> Step:
    backward = running_backward(device, is_nested=stack.backward_depth > 1)
    is_inside = backward is not None or stack.model is not None
    update = None if is_inside else updating.value
    trains = settings.trains and (has_saved or torch.is_grad_enabled() or stack.in_custom_forward)
    if backward:
        used = backward.leaves
    else:
        used = [] if stack.model is None else parameters_in(stack.model)
    stepping = updating.value.optimizer if updating.value else stack.optimizer
    is_hooked = backward is not None and any(map(private.has_gradient_hooks, used))
    counts_optimizers = counts_all or settings.has_update or is_hooked or stepping is not None
    live_weights, live_optimizers, wrappers = _everything() if counts_optimizers else ([], [], [])
    optimizers = _optimizers_of(used, live_optimizers) if trains and (used or not stepping) else []
    if stepping:
        optimizers = _each_once([stepping, *optimizers, *_fed(live_optimizers, kept, update)])
    optimized = [weight for one in optimizers for weight in weights_of(one)]
    if backward and not (backward.doubt or is_distributed()):
        trained = backward.dense_leaves
    else:  # a teacher that runs under no_grad is often not frozen, and only an optimizer tells
        trained = _dense(optimized or (used if trains else []), stack.model)
    return Step(
        device=device,
        counts_all=counts_all,
        manages_all=bool(settings.offload and settings.call and settings.call.manages),
        backward=backward,
        update=update,
        is_running=not update and (has_saved or is_inside),
        in_custom=backward.in_custom if backward else stack.in_custom_forward,
        trained=[one for one in _each_once(trained) if one.requires_grad],
        knows_weights=bool(backward or used or optimized),
        optimizers=optimizers,
        wrappers=[one for one in wrappers if any([each in optimizers for each in innermost(one)])],
        all_weights=_each_once([*live_weights, *used, *optimized]),
        all_optimizers=_each_once([*live_optimizers, *optimizers]),
    )


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _optimizers_of(weights: list[Tensor], live: list[Optimizer]) -> list[Optimizer]:
    """All, if the weights cannot tell. FSDP gives the step others than its optimizer has."""
    ids = set(map(id, weights))
    found = [one for one in live if ids & set(map(id, weights_of(one)))]
    return found if ids and (found or not is_distributed()) else live


def _dense(weights: list[Tensor], model: nn.Module | None) -> list[Tensor]:
    """Without the tables whose gradients are sparse."""
    modules = () if model is None else modules_in(model)
    tables = [one for one in modules if isinstance(one, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(one.weight) for one in tables if one.sparse}
    return [one for one in weights if id(one) not in sparse]


def _fed(live: list[Optimizer], kept: list[Kept], update: Update | None) -> Iterator[Optimizer]:
    """Those that have gradients from this step. Others may be left over from an earlier run."""
    addresses, earlier = {one.address for one in kept}, update.gradients if update else ()
    for optimizer in live:
        gradients = [one.grad for one in weights_of(optimizer) if one.is_leaf]
        parts = [part for one in gradients if one is not None for part in private.dense_parts(one)]
        dense = [one for one in parts if not is_absent(one) and private.is_strided(one)]
        if any([private.address(one) in addresses or one in earlier for one in dense]):
            yield optimizer


def _everything() -> tuple[list[Tensor], list[Optimizer], list[Optimizer]]:
    """The live weights, the optimizers, and the optimizers that wrap those.

    An instance refers to its class. A list of all objects would itself take megabytes.
    """
    classes = family([nn.Parameter, Optimizer])
    wanted = set(map(id, classes))
    found = [one for one in gc.get_referrers(*classes) if id(type(one)) in wanted]
    every = [one for one in found if isinstance(one, Optimizer)]
    inner = _each_once([each for one in every for each in innermost(one)])
    return (
        [one for one in found if isinstance(one, Tensor)],
        [one for one in inner if {"state", "param_groups"} <= vars(one).keys()],
        [one for one in every if innermost(one)[0] is not one],
    )


def _each_once(things: list[Any]) -> list[Any]:
    return list({id(one): one for one in things}.values())
