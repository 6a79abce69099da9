"""Keeping a fused optimizer right after a weight's memory format has changed.

Its kernels pair the elements of a weight, its gradient and its state by position in memory, and on
a CPU nothing checks that the three agree. State in another layout may be older than the change or
loaded from a checkpoint after it, and DDP's buckets keep theirs. So each step looks.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elbowroom.torch import private


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        if group.get("fused"):
            _align(optimizer, group["params"])


@private.never_compiled
def _align(optimizer: Optimizer, weights: list[Tensor]) -> None:
    for weight in weights:
        if weight.dim() == 4:
            if _differs(weight.grad, weight):
                weight.grad = _laid_out_as(weight, weight.grad)
            state = optimizer.state.get(weight, {})
            for name in [name for name in state if _differs(state[name], weight)]:
                state[name] = _laid_out_as(weight, state[name])


def _differs(other: Any, weight: Tensor) -> bool:
    if type(other) is not Tensor or other.layout != torch.strided or other.shape != weight.shape:
        return False
    formats = torch.contiguous_format, torch.channels_last
    own = [one for one in formats if weight.is_contiguous(memory_format=one)]
    return bool(own) and not other.is_contiguous(memory_format=own[0])


def _laid_out_as(weight: Tensor, other: Any) -> Tensor:
    return torch.empty_like(weight, dtype=other.dtype, device=other.device).copy_(other.detach())
