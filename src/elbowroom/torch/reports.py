"""From the engine's counts and event log to a block's report."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from elbowroom.planning.drawing import StepLog, draw, fullest
from elbowroom.report.picture import Point
from elbowroom.report.reasons import REASONS
from elbowroom.report.record import Report
from elbowroom.torch import places
from elbowroom.torch.ceilings import Ceiling
from elbowroom.torch.offload.base import MeasuredTier


class Unmanaged(NamedTuple):
    """A part of a step that a budget has no say in."""

    note: str
    fix: str = ""
    how: str = ""


HOOKS = Unmanaged("tensors saved under other saved-tensor hooks were left to those")
CHECKPOINT = Unmanaged(
    "torch.utils.checkpoint recomputed its parts whatever room there was. Without it, the budget "
    "recomputes only what does not fit"
)
OTHER_BACKEND = Unmanaged(
    "a graph that Inductor has not compiled keeps all that it saves until it returns",
    "torch.compile(model)",
    "with the default back end",
)
_PARTS = (
    HOOKS,
    Unmanaged(
        "what torch.func saved for backward was unmanaged, and was kept",
        "torch.autograd.grad(loss, weights)",
        "in place of torch.func.grad",
    ),
    Unmanaged(
        "sparse, nested and subclass tensors were saved, and were kept",
        "torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)",
        "around the layers that make them",
    ),
    Unmanaged(
        "a compiled graph ran whole, as a CUDA graph or from a C++ wrapper, so what it saved was "
        "kept",
        "torch.compile(model)",
        "with no mode or options",
    ),
    CHECKPOINT,
)
"""By bit, as in native/torch/blocks.h."""


class Refused(NamedTuple):
    problem: str
    least: int | None


def unmanaged_in(block: Any) -> list[Unmanaged]:
    parts = [part for bit, part in enumerate(_PARTS) if block.notes >> bit & 1]
    return [part for part in parts if part is not HOOKS or CHECKPOINT not in parts]


def report_of(
    block: Any,
    device: torch.device,
    ceilings: list[Ceiling],
    refused: Refused | None,
    tier: MeasuredTier | None,
    waited: float,
) -> Report:
    shown, refused = ceilings[0].native, refused if block.is_refused else None
    log = StepLog(*block.log())
    sample = fullest(log)
    report = Report(
        device=str(device),
        measure=ceilings[0].measure,
        budget_bytes=shown.size or ceilings[-1].native.size,
        peak_bytes=max(shown.peak, shown.gauge.high),
        evictions=block.evictions,
        recomputed_ops=block.recomputed_ops,
        offloaded_bytes=block.offloaded_bytes,
        recompute_share=block.recompute_cost / ((block.cost + block.recompute_cost) or 1),
        kept_bytes={str(REASONS[why]): nbytes for why, nbytes in block.kept_bytes().items()},
        notes=tuple([part.note for part in unmanaged_in(block)]),
        packed_bytes=block.packed_bytes,
        planned_steps=block.planned_steps,
        refusal=refused.problem if refused else None,
        least_bytes=refused.least if refused else None,
        tier=str(tier) if tier else None,
        waited_seconds=waited,
        row_ops=block.row_ops,
        reordered=tuple(block.reordered),
        device_bytes=sample.device_bytes if sample else {},
        tier_bytes=sample.tier_bytes if sample else {},
    )
    time = 1 + block.recompute_cost / (block.cost or 1)
    kept_to = report.peak_bytes <= report.budget_bytes
    worked = Point(report.budget_bytes, time, time) if kept_to else None
    known = places.known[: len(places.known) if block.detail else 1]
    return report.drawn_by(partial(draw, log, known, block.detail, refused is not None, worked))
