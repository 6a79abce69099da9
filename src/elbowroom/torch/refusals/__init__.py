"""From what the engine found to the `BudgetExceeded` that the user gets."""

from __future__ import annotations

from typing import Any

import torch

from elbowroom.core.errors import BudgetExceeded
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import format_at_least, format_size
from elbowroom.planning.drawing import decode_kept
from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Change, Holdings, opening, refusal
from elbowroom.torch import places
from elbowroom.torch.ceilings import TENSOR_BYTES, Ceiling, memory_of
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.refusals.breaches import ALLOCATOR, Breach
from elbowroom.torch.refusals.changes import Findings, Remedies, changes
from elbowroom.torch.refusals.forecast import Forecast, forecast
from elbowroom.torch.refusals.holdings import holdings
from elbowroom.torch.refusals.steps import Step
from elbowroom.torch.reports import Refused, Unmanaged, unmanaged_in

_A_CAUSE = 0.25
"""The share of the memory that activations hold, for a part that is not managed to be blamed."""


class OutOfBudget(BudgetExceeded, torch.OutOfMemoryError):
    """`BudgetExceeded`, as code that handles PyTorch's own error expects it."""


def refuse(
    block: Any,
    settings: Settings,
    device: torch.device,
    ceilings: list[Ceiling],
    tier: MeasuredTier | None,
    found: tuple[Any, Any, Any],
) -> tuple[BudgetExceeded, Refused]:
    """`block` is the engine's, and so is what it has `found`."""
    breach, kept = Breach(*found[0]), decode_kept(found[1], places.known)
    ceiling = ceilings[breach.ceiling]
    step = Step(device, settings, ceiling.measure != TENSOR_BYTES, block.training)
    level, remedies = breach.level or ceiling.native.gauge.level, Remedies(*found[2])
    held = holdings(step, kept, level)
    passing = sum([one.nbytes for one in kept if one.reason == Reason.GRADIENT]) - held.gradients
    ahead = forecast(step, block, breach, held, max(passing, 0))

    problem, parts, cause = breach.problem(ceiling), unmanaged_in(block), None
    if blamed := held.activations >= _A_CAUSE * level and next(filter(_has_fix, parts), None):
        problem += f" The cause: {blamed.note}."
        effect = f"lets the budget evict most of {format_size(held.activations)}"
        cause = Change(blamed.fix, f"{blamed.how}: {effect}", held.activations)
    is_full = ceiling.is_capacity or (breach.kind == ALLOCATOR and not ceiling.cap)
    most = 0 if is_full else _most(step, level)
    advice = changes(
        Findings(step, breach, kept, held, ahead, remedies),
        settings,
        ceiling.native.size,
        most,
        cause,
    )

    least = None if is_full and breach.least is None else ahead.needed
    coming = Holdings(gradients=ahead.gradients, state=ahead.state)
    lines = opening(problem, held.named(), coming.named(), advice)
    lines += [_least(ahead)] * (least is not None)
    lines += _remarks(device, tier, remedies)
    lines += [f"Note: {part.note}." for part in parts if part is not blamed]
    error = OutOfBudget(refusal(str(device), text := "\n".join(lines), kept))
    error.least_bytes = least
    return error, Refused(text, least)


def _has_fix(part: Unmanaged) -> bool:
    return bool(part.fix)


def _most(step: Step, level: int) -> int:
    """The largest budget of this kind that the device can give."""
    memory = memory_of(step.device)
    return memory.capacity() - (0 if step.counts_all else memory.level() - level)


def _least(ahead: Forecast) -> str:
    floor, needed = format_at_least(ahead.floor), format_at_least(ahead.needed)
    if not ahead.doubt:
        return f"The whole step fits in {needed}. The least budget may be as low as {floor}."
    if needed == floor:
        return f"The least budget is {needed}. That is only a lower bound: {ahead.doubt}."
    return (
        f"The least budget to try is {needed}, and none under {floor} can fit. That is only a "
        f"lower bound: {ahead.doubt}."
    )


def _remarks(device: torch.device, tier: MeasuredTier | None, remedies: Remedies) -> list[str]:
    lines = []
    if tier is not None and tier.problem:
        lines.append(f"No more could be offloaded to {tier.name}: {tier.problem}.")
    if remedies.pinned:
        lines.append(
            f"{format_size(remedies.pinned)} of managed weights and state cannot move: code "
            "outside PyTorch's operators may have their address (a raw kernel, data_ptr, NumPy), or "
            "a view or a state_dict from before they were managed is still alive."
        )
    if remedies.making:
        lines.append(f"This tensor had been put off, and is needed whole: {remedies.making}.")
    if device.type == "cuda" and torch.backends.cudnn.benchmark:
        lines.append(
            "With torch.backends.cudnn.benchmark on, a first convolution asks for cuDNN's largest "
            "workspace, and no convolution is recomputed. Try it switched off."
        )
    return lines
