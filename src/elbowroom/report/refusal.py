"""The text of `BudgetExceeded`."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from heapq import nlargest

from elbowroom.core.sizes import format_at_least, format_size
from elbowroom.report.data import by_reason
from elbowroom.report.picture import Pinned
from elbowroom.report.places import NOWHERE, Place

_LISTED = 6
_MOST_PINNED = 500


@dataclass(frozen=True)
class Kept:
    """One storage in memory."""

    nbytes: int
    what: str
    reason: str
    place: Place = NOWHERE


def totals(kept: list[Kept]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for one in kept:
        sums[str(one.reason)] += one.nbytes
    return dict(sums)


def pinned(kept: list[Kept]) -> tuple[Pinned, ...]:
    """The largest groups of like tensors."""
    groups: defaultdict[tuple[str, str, Place], list[int]] = defaultdict(list)
    for one in kept:
        groups[one.what, str(one.reason), one.place].append(one.nbytes)
    largest = nlargest(_MOST_PINNED, groups.items(), key=lambda group: sum(group[1]))
    return tuple(
        Pinned(what, reason, place.module, place.line, len(sizes), sum(sizes))
        for (what, reason, place), sizes in largest
    )


def refusal(device: str, problem: str, least: int | None, kept: list[Kept]) -> str:
    # Batch-size finders look for "CUDA out of memory." or " out of memory.", with the full stop.
    lines = [f"{device.partition(':')[0].upper()} out of memory. {problem}"]
    if least is not None:
        lines.append(f"The least budget that gets past this point is {format_at_least(least)}.")
    if kept:
        lines.append("The largest tensors that could not be evicted:")
        for one in nlargest(_LISTED, kept, key=lambda one: one.nbytes):
            lines.append(f"  {format_size(one.nbytes):>12}  {one.what}{one.place}: {one.reason}")
        lines += [f"All {len(kept):,} of them, by reason:", *by_reason(totals(kept))]
    return "\n".join(lines)
