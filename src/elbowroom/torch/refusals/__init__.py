"""From what the engine found to the `BudgetExceeded` that the user gets."""

from __future__ import annotations

from typing import Any

import torch

from elbowroom.core import errors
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
from elbowroom.torch.refusals.forecast import forecast
from elbowroom.torch.refusals.holdings import holdings
from elbowroom.torch.refusals.stacks import Stack, read_stack
from elbowroom.torch.refusals.steps import Step, read_step
from elbowroom.torch.reports import CHECKPOINT, OTHER_BACKEND, Refused, Unmanaged, unmanaged_in


class BudgetExceeded(errors.BudgetExceeded, torch.OutOfMemoryError):
    """`er.BudgetExceeded`, as code that handles PyTorch's own error expects it."""


def refuse(
    block: Any,
    settings: Settings,
    device: torch.device,
    ceilings: list[Ceiling],
    tier: MeasuredTier | None,
    thread: int,
    found: tuple[Any, Any, Any],
) -> tuple[BudgetExceeded, Refused]:
    """`block` is the engine's, and so is what it has `found`."""
    breach, kept = Breach(*found[0]), decode_kept(found[1], places.known)
    ceiling, remedies = ceilings[breach.ceiling], Remedies(*found[2])
    try:
        stack, counts_all = read_stack(thread), ceiling.measure != TENSOR_BYTES
        parts = _unmanaged(stack, block)
        step = read_step(stack, kept, device, settings, counts_all, block.training or bool(parts))
        held = holdings(step, kept, breach.level or ceiling.native.gauge.level)
        in_flight = sum([k.nbytes for k in kept if k.is_passing and k.reason == Reason.GRADIENT])
        in_flight = min(in_flight, held.activations)
        ahead = forecast(step, block, breach, held, in_flight)
        findings = Findings(step, breach, kept, held, ahead, remedies, in_flight)
        lines, least = _explain(findings, parts, settings, ceiling)
    except Exception as odd:  # reading the user's objects must not take the refusal's place
        doubt = f"The least budget is only a lower bound, as the step could not be read: {odd!r}."
        lines, least = [breach.problem(ceiling), doubt], breach.least
    text = "\n".join([*lines, *_remarks(device, tier, remedies)])
    error = BudgetExceeded(refusal(str(device), text, kept))
    error.least_bytes = least
    return error, Refused(text, least)


def _unmanaged(stack: Stack, block: Any) -> list[Unmanaged]:
    parts = [OTHER_BACKEND] * stack.in_other_backend + unmanaged_in(block)
    # What stands in for torch.func.grad cannot be mapped over a batch.
    return [part._replace(fix="") for part in parts] if stack.in_vmap else parts


def _explain(
    found: Findings, parts: list[Unmanaged], settings: Settings, ceiling: Ceiling
) -> tuple[list[str], int | None]:
    breach, held, ahead = found.breach, found.held, found.ahead
    problem, cause = breach.problem(ceiling), None
    if blamed := _cause(parts, found, ceiling.native.size):
        problem += f" The cause: {blamed.note}."
        kept = held.activations - found.in_flight
        effect = f"{blamed.how}: lets the budget evict most of {format_size(kept)}"
        cause = Change(blamed.fix, effect, kept) if blamed.fix else None
    is_full = ceiling.is_capacity or (breach.kind == ALLOCATOR and not ceiling.cap)
    most = 0 if is_full else _most(found.step, held.total)
    advice = changes(found, settings, ceiling.native.size, most, cause)
    coming = Holdings(gradients=ahead.gradients, state=ahead.state)
    lines = opening(problem, held.named(), coming.named(), advice)
    least = None if is_full and breach.least is None else ahead.needed
    lines += [_least(found)] * (least is not None)
    return [*lines, *[f"Note: {part.note}." for part in parts if part is not blamed]], least


def _cause(parts: list[Unmanaged], found: Findings, size: int) -> Unmanaged | None:
    """None if what is kept is no more than one operator may need, or is too little to matter."""
    matters = min(found.held.total // 4, found.ahead.floor - size)
    if found.held.activations - found.in_flight < max(matters, 3 * found.breach.nbytes):
        return None
    return next((part for part in parts if part != CHECKPOINT), None)


def _most(step: Step, level: int) -> int:
    """The largest budget of this kind that the device can give."""
    memory = memory_of(step.device)
    return memory.capacity() - (0 if step.counts_all else memory.level() - level)


def _least(found: Findings) -> str:
    floor, needed = format_at_least(found.ahead.floor), format_at_least(found.ahead.needed)
    if doubt := found.ahead.doubt:
        return f"The least budget to try is {needed}. That is only a lower bound: {doubt}."
    but = "" if found.step.optimizers else " No optimizer's step is counted."
    return f"{needed} is enough for {found.scope}, and the least budget is at least {floor}.{but}"


def _remarks(device: torch.device, tier: MeasuredTier | None, remedies: Remedies) -> list[str]:
    lines = []
    if tier is not None and tier.problem:
        lines.append(f"No more could be offloaded to {tier.name}: {tier.problem}.")
    if remedies.pinned:
        lines.append(
            f"{format_size(remedies.pinned)} of managed weights and state cannot move: code "
            "outside PyTorch's operators may have their address (a raw kernel, data_ptr, NumPy), "
            "or a view or a state_dict from before they were managed is still alive."
        )
    if remedies.making:
        lines.append(f"This is needed whole, and cannot be made by rows: {remedies.making}.")
    if device.type == "cuda" and torch.backends.cudnn.benchmark:
        lines.append(
            "With torch.backends.cudnn.benchmark on, a first convolution asks for cuDNN's largest "
            "workspace, and no convolution is recomputed. Try it switched off."
        )
    return lines
