"""What one trial run of a step tells the batch search."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Demand(NamedTuple):
    """What a run asked of one ceiling."""

    levels: list[int]
    """The bytes needed up to each operator."""
    room: int
    """The level at which the ceiling is reached."""


@dataclass
class Trial:
    """One run. It holds no tensor."""

    n: int
    fitted: bool
    final: bool = False
    """It ran as a real step does, so it needs no confirmation."""
    demands: list[Demand] = field(default_factory=list)
    """The budget's first. Empty unless the run was profiled to its end."""
    missing: int | None = None
    """The bytes that were lacking where it was refused, if that is known."""
    grain: float = 0.0
    """The share of `n` within which the readings cannot tell two batches apart."""
