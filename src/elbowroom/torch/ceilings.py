"""The ceilings that a budget's settings mean on a device."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from elbowroom.core.errors import ThresholdWarning
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Share, format_size
from elbowroom.devices import host, malloc
from elbowroom.torch import cuda
from elbowroom.torch.engine import native

TENSOR_BYTES = "tensor bytes added"


class Ceiling(NamedTuple):
    native: Any
    measure: str
    is_capacity: bool = False
    cap: tuple[int, int] | None = None
    """A card's index, and the reserved bytes at which its allocator is to stop."""

    def named(self, show: Callable[[int], str] = format_size) -> str:
        size = show(self.native.size)
        if self.is_capacity:
            return f"the {size} that the device can give ({self.measure})"
        return f"the budget of {size} ({self.measure})"


class Memory(NamedTuple):
    """All that the process holds on one device."""

    measure: str
    total: Callable[[], int]
    capacity: Callable[[], int]
    level: Callable[[], int]
    trim: Callable[[], None]
    card: int | None = None


def memory_of(device: torch.device) -> Memory:
    if device.type == "cpu":
        return Memory("resident size", host.total, host.capacity, host.resident, malloc.trim)
    index = device.index
    total, capacity, level = (
        partial(read, index) for read in (cuda.total, cuda.capacity, cuda.reserved)
    )
    return Memory("reserved bytes", total, capacity, level, torch.cuda.empty_cache, index)


def of_settings(block: Any, settings: Settings, device: torch.device) -> list[Ceiling]:
    """The first is the one that the report shows."""
    engine = native()
    if settings.extra is not None:
        return [Ceiling(engine.Ceiling(block.tensors, settings.extra), TENSOR_BYTES)]
    memory, limit, found = memory_of(device), settings.limit, []
    if limit is not None:
        found.append(
            hard(block, memory, limit.of(memory.total()) if isinstance(limit, Share) else limit)
        )
    elif settings.threshold is not None:
        gauge, warn = block.process(memory.trim, True), partial(_warn, settings, memory.measure)
        found.append(Ceiling(engine.Threshold(gauge, settings.threshold, warn), memory.measure))
    capacity = engine.Capacity(block.process(memory.trim, False), memory.capacity)
    return [*found, Ceiling(capacity, memory.measure, is_capacity=True)]


def hard(block: Any, memory: Memory, limit: int, trims: bool = True) -> Ceiling:
    """Without `trims`, the allocator keeps what it likes, as it does where no limit watches."""
    if memory.level() > limit:
        memory.trim()
    ceiling = native().Ceiling(block.process(memory.trim if trims else None, True), limit)
    return Ceiling(
        ceiling, memory.measure, cap=None if memory.card is None else (memory.card, limit)
    )


def _warn(settings: Settings, measure: str) -> None:
    warnings.warn(
        "eviction cannot keep this process under the threshold of "
        f"{format_size(settings.threshold or 0)} ({measure}); the step goes on above it",
        ThresholdWarning,
        stacklevel=3,
    )
