"""What to change, read from a report."""

from __future__ import annotations

from collections.abc import Iterator

from elbowroom.core.sizes import format_at_least, format_size
from elbowroom.report.data import ReportData
from elbowroom.report.picture import Picture
from elbowroom.report.reasons import Reason

REMEDIES: dict[str, str] = {
    Reason.IN_USE: "Drop references that outlive their use: cached keys and values, hidden states "
    "in a list, logits kept beside the loss. Where one operator needs them all, lower the batch.",
    Reason.GRADIENT: "Those of activations shrink with the batch. For those of weights, call "
    "zero_grad before the forward, or freeze some.",
    Reason.WEIGHT: "Frozen ones can wait in a tier, with offload and fit.manage(model). Otherwise "
    "use a narrower dtype (see er.precision), or shard the model.",
    Reason.STATE: "It can wait in a tier, with offload and fit.manage(optimizer). Otherwise use an "
    "optimizer with less state, or shard it.",
    Reason.EXISTING: "These are inputs, buffers and earlier gradients. Keep on the device only "
    "what the step needs.",
    Reason.EARLIER: "Detach or delete what one step hands to the next.",
    Reason.UNANNOUNCED: "Compile block by block, and give the budget offload or checkpoint them.",
    Reason.NO_GRAD: "Delete them once they are used.",
    Reason.UNKNOWN_OPERATOR: "Give the budget offload, or checkpoint the block that calls it.",
    Reason.NOT_REPEATABLE: "Try offload, or torch.use_deterministic_algorithms(True).",
    Reason.EXPOSED: "Give the budget offload, or give NumPy or the kernel a clone of it.",
    Reason.INPUT_GONE: "Write out of place, or clone the input before it is overwritten.",
    Reason.SMALL: "Lower min_size.",
    Reason.COPY: "Write out of place, so that no copy is needed.",
    Reason.SIDE_STREAM: "Compute activations on the stream that trains.",
}

_LAYERS = {
    "weights": "A narrower dtype (see er.precision) or sharding makes them smaller. Frozen ones "
    "can wait in a tier, if the budget has offload and manages the model.",
    "state": "It is managed, so it goes to the tier where that is cheaper than recomputing.",
    "gradients": "Freezing weights, or training adapters, leaves fewer of them.",
    "activations": "They grow with the batch and the sequence. er.largest_batch finds a batch that "
    "fits, and gradient accumulation keeps the effective batch.",
    "rest": "That is optimizer state that is not managed, inputs, workspaces, and what the "
    "allocator and the libraries hold. The command elbowroom doctor lists settings that waste "
    "memory.",
}
_SUBJECTS = {"state": "Optimizer state takes", "rest": "The rest takes"}
_LARGE_SHARE, _SMALL_SHARE = 0.25, 0.05
"""Of the peak, for a layer to be named. Activations are the easiest to change."""
_DEAR = 0.2


def advise(report: ReportData) -> list[str]:
    picture = report.picture
    if report.device is None or report.refusal is not None:  # a refusal has its own advice
        return []
    dear = report.recompute_share > _DEAR
    return [*_move_budget(report), *(_shrink(picture) if dear else ())]


def _move_budget(report: ReportData) -> Iterator[str]:
    if frontier := report.picture.frontier:
        least, roomy = frontier[0], frontier[-1]
        if least.budget_bytes < min(report.budget_bytes, roomy.budget_bytes):
            yield (
                f"The least budget that would work is {format_at_least(least.budget_bytes)}. The "
                f"step would take about {least.planned:.2f} times as long as without a budget."
            )
        if report.evictions and roomy.budget_bytes > report.budget_bytes:
            yield f"With {format_at_least(roomy.budget_bytes)}, nothing would be evicted."
    if report.tier_bytes.get("weights") or report.tier_bytes.get("state"):
        yield (
            "Managed weights or state waited in the tier. Without a budget, the step would need "
            f"about {format_size(report.picture.plain_bytes)}."
        )
    elif not (
        report.evictions
        or report.recomputed_ops
        or report.offloaded_bytes
        or report.picture.uses_tier
    ):
        yield "Nothing was evicted, so there is room for a larger batch: see er.largest_batch."


def _shrink(picture: Picture) -> Iterator[str]:
    peak = picture.highest
    if peak is None or not peak.total:
        return
    for layer in sorted(_LAYERS, key=lambda layer: -getattr(peak, layer)):
        nbytes = getattr(peak, layer)
        if nbytes >= (_SMALL_SHARE if layer == "activations" else _LARGE_SHARE) * peak.total:
            name = _SUBJECTS.get(layer, f"{layer.capitalize()} take")
            yield (
                f"{name} {format_size(nbytes)}, {nbytes / peak.total:.0%} of the peak. "
                f"{_LAYERS[layer]}"
            )
