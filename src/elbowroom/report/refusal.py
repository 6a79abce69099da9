"""The text of `BudgetExceeded`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple

from elbowroom.core.sizes import format_size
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
    address: int = 0
    is_passing: bool = False
    """Whether the running backward has made it."""


class Holdings(NamedTuple):
    weights: int = 0
    gradients: int = 0
    state: int = 0
    activations: int = 0
    rest: int = 0

    @property
    def total(self) -> int:
        return sum(self)

    def named(self) -> dict[str, int]:
        return dict(zip(_HOLDERS, self, strict=True))


class Change(NamedTuple):
    code: str
    effect: str
    saves: int = 0

    def __str__(self) -> str:
        return f"{self.code}  # {self.effect}"


_HOLDERS = "weights", "gradients", "optimizer state", "activations", "the rest"
_NO_CHANGE = Change(
    "print(er.release())", "gives back what is unused, and lists the largest of the rest"
)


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


def opening(
    problem: str, held: Mapping[str, int], coming: Mapping[str, int], changes: list[Change]
) -> list[str]:
    """Three lines: what did not fit, what holds the memory, and what to do. Then the other ways."""
    holders = f"Held by: {_listed(held) or 'nothing yet'}."
    if later := _listed(coming):
        holders += f" Still to come: {later}."
    best, *others = changes or [_NO_CHANGE]
    return [problem, holders, f"Try: {best}", *[f" or: {one}" for one in others]]


def refusal(device: str, text: str, kept: list[Kept]) -> str:
    # Batch-size finders look for "CUDA out of memory." or " out of memory.", with the full stop.
    lines = [f"{device.partition(':')[0].upper()} out of memory. {text}"]
    if kept:
        lines.append("The largest tensors that could not be evicted:")
        for one in nlargest(_LISTED, kept, key=lambda one: one.nbytes):
            lines.append(f"  {format_size(one.nbytes):>12}  {one.what}{one.place}: {one.reason}")
        lines += [f"All {len(kept):,} of them, by reason:", *by_reason(totals(kept))]
    return "\n".join(lines)


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join([f"{name} {format_size(nbytes)}" for name, nbytes in sizes.items() if nbytes])
