"""The text of `BudgetExceeded`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from heapq import nlargest

from elbowroom.core.sizes import format_at_least, format_size
from elbowroom.report.record import by_reason

_LISTED = 6


@dataclass(frozen=True)
class Kept:
    """One storage in memory."""

    nbytes: int
    what: str
    reason: str


def totals(kept: list[Kept]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for one in kept:
        sums[str(one.reason)] += one.nbytes
    return dict(sums)


def refusal(device: str, problem: str, least: int | None, kept: list[Kept]) -> str:
    # Batch-size finders look for "CUDA out of memory." or " out of memory.", with the full stop.
    lines = [f"{device.partition(':')[0].upper()} out of memory. {problem}"]
    if least is not None:
        lines.append(f"The least budget that gets past this point is {format_at_least(least)}.")
    if kept:
        lines.append("The largest tensors that could not be evicted:")
        for one in nlargest(_LISTED, kept, key=lambda one: one.nbytes):
            lines.append(f"  {format_size(one.nbytes):>12}  {one.what}: {one.reason}")
        lines += [f"All {len(kept):,} of them, by reason:", *by_reason(totals(kept))]
    return "\n".join(lines)
