"""`verify`: a user's own step, plain and under a budget."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from elbowroom.budgets import Budget
from elbowroom.core.errors import BadType, BadValue
from elbowroom.core.frameworks import require_torch, suspended
from elbowroom.core.tracebacks import our_frames_hidden
from elbowroom.report.verdict import Verdict

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer


def verify(step: Callable[[], object], model: Module, fit: Budget) -> Verdict:
    """Run `step()` plain, plain again and under `fit`, each from the same state, and compare.

    It compares what `step` returns, the model's weights, gradients and buffers, its optimizers'
    state and the global generators, bit for bit. The plain step has to fit on the device. All state
    is restored afterwards, as by `largest_batch`.
    """
    require_torch()
    from torch.nn import Module
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from elbowroom.torch.blocks import open_blocks
    from elbowroom.torch.tools.comparing import digests, optimizers_of, require_initialized
    from elbowroom.torch.tools.state import snapshot

    if not (callable(step) and isinstance(model, Module) and isinstance(fit, Budget)):
        given = ", ".join(type(argument).__name__ for argument in (step, model, fit))
        raise BadType(f"verify takes a function, a torch.nn.Module and a budget, not {given}.")
    if open_blocks():
        raise BadValue("verify needs plain runs: call it outside any budget, and with dtr off.")
    require_initialized(model)

    def note(optimizer: Optimizer, *_: object) -> None:
        if optimizer not in optimizers:
            optimizers.append(optimizer)

    def run(scope: AbstractContextManager[object]) -> dict[str, object]:
        start.restore()
        with scope:
            returned = step()
        return digests(model, optimizers, returned)

    with our_frames_hidden, snapshot() as start, register_optimizer_step_pre_hook(note):
        optimizers = optimizers_of(model, start.optimizers)
        plain, again, ours = run(suspended(True)), run(suspended(True)), run(fit)

    def differences(other: dict[str, object]) -> tuple[str, ...]:
        return tuple(name for name in plain | other if plain.get(name) != other.get(name))

    return Verdict(differences(ours), differences(again), fit.report)
