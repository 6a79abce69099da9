"""Making each trial run start alike, and undoing what they have all changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elbowroom.torch import private
from elbowroom.torch.tools.state import everything, generators, snapshot


class Start:
    """The state before a search. Optimizer state lasts from run to run, as it does in training."""

    def __init__(self) -> None:
        self._generators = [(put, get()) for get, put in generators().values()]
        self._cuda_had_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._weights: list[Tensor] = []

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        """Gradients that exist already are set aside, so that no run adds to them."""
        with snapshot() as start:
            self._weights = start.weights
            try:
                self.rewind(gradients=True)
                yield
            finally:
                self.rewind(gradients=True)

    def weight_bytes(self, device: torch.device) -> int:
        """Of all the parameters in the process that were on this device."""
        with private.no_torch_function():
            found = [one for one in self._weights if isinstance(one, Parameter)]
            return sum([one.numel() * one.itemsize for one in found if one.device == device])

    def rewind(self, gradients: bool) -> None:
        for put, state in self._generators:
            put(state)
        if not self._cuda_had_started:
            for generator in torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())
        if gradients:
            with private.no_torch_function():
                for weight in [*self._weights, *everything(Tensor)]:
                    if weight.is_leaf and weight.requires_grad and weight.grad is not None:
                        weight.grad = None


@contextmanager
def optimizers_kept_whole() -> Iterator[None]:
    """An optimizer that fails while it makes its state cannot step again, so that is dropped.

    A budget refuses a step whole, but the allocator and the cap on the process do not.
    """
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
