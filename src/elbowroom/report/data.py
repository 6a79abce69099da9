"""The fields and the text of a report. Pages and files are made from these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from elbowroom.core.sizes import format_size
from elbowroom.report.picture import KINDS, Picture
from elbowroom.report.tables import table


@dataclass(frozen=True)
class ReportData:
    """All of `Report` but saving, loading and showing it."""

    device: str | None = None
    """None if no block has run."""
    measure: str = ""
    """What `budget_bytes` and `peak_bytes` count."""
    budget_bytes: int = 0
    peak_bytes: int = 0
    """The highest level seen, workspaces included."""
    evictions: int = 0
    """Storages that were dropped, packed or offloaded."""
    recomputed_ops: int = 0
    offloaded_bytes: int = 0
    recompute_share: float = 0.0
    """The modelled share of operator time that went to recomputation."""
    kept_bytes: dict[str, int] = field(default_factory=dict)
    """The block's tensors in memory as backward began, by the reason each was there."""
    notes: tuple[str, ...] = ()
    """Parts of the block that the budget had no say in."""
    packed_bytes: int = 0
    """The size of the evicted tensors that were kept in a smaller form."""
    planned_steps: int = 0
    """Steps that were recognised, and followed a plan."""
    refusal: str | None = None
    """What did not fit and what to change, if the block's last step was refused."""
    least_bytes: int | None = None
    """As that of `BudgetExceeded`."""
    tier: str | None = None
    """The tier that tensors could be offloaded to, and its measured speed."""
    waited_seconds: float = 0.0
    """How long the block waited for that tier, as measured."""
    row_ops: int = 0
    """Operators that ran a few rows at a time."""
    reordered: tuple[str, ...] = ()
    """Those of them that summed in another order, as `exact=False` allows."""
    device_bytes: dict[str, int] = field(default_factory=dict)
    tier_bytes: dict[str, int] = field(default_factory=dict)
    """These two are by kind, at the operator with the most tensor bytes in both places together.

    The kinds are "weights", "gradients", "state" and "activations", and on the device also "rest".
    Under `extra`, only activations are told apart in the tier. Both are empty for JAX.
    """

    @cached_property
    def picture(self) -> Picture:
        """The block's heaviest step, or the one that was refused. It is worked out on first use."""
        draw: Callable[[], Picture] = vars(self).get("_draw", Picture)
        return draw()

    def drawn_by(self, draw: Callable[[], Picture]) -> Self:
        vars(self)["_draw"] = draw
        return self

    def __str__(self) -> str:
        if not self.kept_bytes:
            return self.summary()
        return "\n".join([self.summary(), "  kept in memory:", *by_reason(self.kept_bytes)])

    def summary(self) -> str:
        """The printed report, without the table of what was kept."""
        if self.device is None:
            return "elbowroom: nothing has run under this budget"
        lines = [
            f"elbowroom: peak {format_size(self.peak_bytes)} of {format_size(self.budget_bytes)} "
            f"({self.measure}, {self.device})",
            f"  {self.evictions:,} evictions, {self.recomputed_ops:,} operators recomputed "
            f"(about {self.recompute_share:.0%} of the time)",
        ]
        if self.offloaded_bytes and self.tier is None:
            lines.append(
                f"  {format_size(self.offloaded_bytes)} offloaded to an outer block's tier"
            )
        elif self.offloaded_bytes:
            lines.append(
                f"  {format_size(self.offloaded_bytes)} offloaded to {self.tier} "
                f"({self.waited_seconds:.2f} s of waiting)"
            )
        if rows := self.placement():
            lines += table([("at its fullest", "on the device", "in the tier"), *rows], "<>>")
        if self.row_ops:
            lines.append(f"  {self.row_ops:,} operators ran a few rows at a time")
        lines += [f"  summed in another order: {one}" for one in self.reordered]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])

    def placement(self) -> list[tuple[str, str, str]]:
        """Each kind, with its size on the device and in the tier. Empty if no tier was used."""
        if not (self.device_bytes and (self.offloaded_bytes or any(self.tier_bytes.values()))):
            return []
        here, away = self.device_bytes, self.tier_bytes
        return [(kind, _cell(here.get(kind)), _cell(away.get(kind))) for kind in KINDS]


def _cell(nbytes: int | None) -> str:
    return format_size(nbytes) if nbytes else "-"


def by_reason(kept: dict[str, int]) -> list[str]:
    rows = sorted(kept.items(), key=lambda row: -row[1])
    return [f"  {format_size(nbytes):>12}  {reason}" for reason, nbytes in rows]
