"""What an optimizer will need, judged without running it: a refusal has no room for a trial."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from elbowroom.torch.parts import state_of

Rate = Callable[[dict[str, Any]], int]

PYTORCHS: dict[str, tuple[Rate, int]] = {
    "Adadelta": (lambda _: 2, 3),
    "Adafactor": (lambda _: 0, 3),
    "Adagrad": (lambda _: 1, 2),
    "Adam": (lambda group: 2 + group["amsgrad"], 2),
    "AdamW": (lambda group: 2 + group["amsgrad"], 2),
    "Adamax": (lambda _: 2, 2),
    "ASGD": (lambda _: 1, 2),
    "Muon": (lambda _: 1, 6),
    "NAdam": (lambda _: 2, 3),
    "RAdam": (lambda _: 2, 5),
    "RMSprop": (lambda group: 1 + group["centered"] + bool(group["momentum"]), 2),
    "Rprop": (lambda _: 2, 4),
    "SGD": (lambda group: bool(group["momentum"]), 2),
}
"""The tensors like a weight that each keeps as state, and the most that it makes in passing."""
_FORWARDING = "accelerate.", "lightning", "pytorch_lightning.", "torch.distributed."


class Needs(NamedTuple):
    state: int
    """The bytes that are still to be made."""
    scratch: int | None
    """None for an optimizer that is not PyTorch's own."""


def is_pytorchs(optimizer: Optimizer) -> bool:
    name = type(optimizer).__name__
    return name in PYTORCHS and type(optimizer) is getattr(torch.optim, name)


def only_forwards(wrapper: Optimizer) -> bool:
    """Whether it is known to keep no tensors beside those of the optimizer that it wraps."""
    return any([base.__module__.startswith(_FORWARDING) for base in type(wrapper).__mro__])


def needs(optimizer: Optimizer, trained: list[Tensor], size: Callable[..., int]) -> Needs:
    """Another optimizer is judged by the weights that have their state already."""
    known = PYTORCHS[type(optimizer).__name__] if is_pytorchs(optimizer) else None
    ours = set(map(id, trained))
    groups = [(g, [w for w in g["params"] if id(w) in ours]) for g in optimizer.param_groups]
    every = [weight for _, weights in groups for weight in weights]
    done = {id(weight): weight for weight in every if state_of(optimizer, [weight])}
    seen = size(*state_of(optimizer, done.values())) / (size(*done.values()) or 1)
    state = 0.0
    for group, weights in groups:
        new = sum([size(weight) for weight in weights if id(weight) not in done])
        state += new * (known[0](group) if known else seen)
    if known is None:
        return Needs(int(state), None)
    options = [bool(g.get("maximize")) + bool(g.get("weight_decay")) for g, _ in groups]
    return Needs(int(state), (known[1] + max(options)) * max(map(size, every), default=0))
