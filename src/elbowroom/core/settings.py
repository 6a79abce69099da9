"""The settings of a budget: its ceiling, its device and where it may offload."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elbowroom.core.calls import Call
from elbowroom.core.sizes import Share


@dataclass(eq=False)
class Settings:
    """With none of `limit`, `extra` and `threshold`, the ceiling is what the device can give."""

    limit: int | Share | None = None
    extra: int | None = None
    threshold: int | None = None
    """A soft limit; 0 is none."""
    device: str | None = None
    min_size: int = 0
    offload: Literal["host"] | Path | None = None
    offload_limit: int | None = None
    detail: bool = False
    exact: bool = True
    trains: bool = True
    """False for a block of inference."""
    has_update: bool = False
    """Whether the optimizer is known to step inside the block."""
    call: Call | None = None
    surprise: int = 0
    """The most that earlier blocks saw appear unannounced."""
