"""Undoing a trial run's changes to gradients, random generators and optimizer state."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elbowroom.torch import private
from elbowroom.torch.tools.state import generators


class Start:
    """The state before a search. No weight is copied, since a copy would take the step's room."""

    def __init__(self) -> None:
        self._generators = [(put, get()) for get, put in generators().values()]
        self._cuda_had_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._gradients = _gradients()

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        """Gradients that exist already are set aside, so that no run adds to them."""
        try:
            self.rewind(gradients=True)
            yield
        finally:
            self.rewind(gradients=True)
            for leaf, gradient in self._gradients:
                leaf.grad = gradient

    def rewind(self, gradients: bool) -> None:
        for put, state in self._generators:
            put(state)
        if not self._cuda_had_started:
            for generator in torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())
        if gradients:
            for leaf, _ in _gradients():
                leaf.grad = None


@contextmanager
def optimizers_kept_whole() -> Iterator[None]:
    """An optimizer that fails while it makes its state cannot step again, so that is dropped."""
    new: list[tuple[Optimizer, Tensor]] = []

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            new.extend([(optimizer, w) for w in group["params"] if not optimizer.state.get(w)])

    hook = register_optimizer_step_pre_hook(before_step)
    try:
        yield
    except BaseException:
        for optimizer, weight in new:
            optimizer.state.pop(weight, None)
        raise
    finally:
        hook.remove()


def weight_bytes(device: torch.device) -> int:
    """Of all the parameters in the process that are on this device."""
    with private.no_torch_function():
        return sum([one.numel() * one.itemsize for one in _all(Parameter) if one.device == device])


def _gradients() -> list[tuple[Tensor, Tensor]]:
    with private.no_torch_function():
        leaves = [tensor for tensor in _all(Tensor) if tensor.is_leaf]
        return [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]


def _all(kind: type[Tensor]) -> list[Tensor]:
    """Nothing leads from a function to the weights that it trains."""
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]
