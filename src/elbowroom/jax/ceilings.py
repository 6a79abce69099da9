"""What a budget allows one executable, on each of its devices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from elbowroom.core.errors import CannotHold
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Share
from elbowroom.devices import host, malloc
from elbowroom.devices.adapters import CPU
from elbowroom.jax import private
from elbowroom.jax.memory import name_of

_HOST_MARGIN = 24 << 20
"""A kernel's first call pages in its code, and BLAS keeps buffers for each thread."""
_COMPILES = 64 << 20


@dataclass(frozen=True)
class Reading:
    """An executable against one ceiling."""

    measure: str
    budget: int
    peak: int
    own: int
    """XLA's temporary and output bytes on one device: the part that a plan changes."""
    copies: int = 1
    """How many devices share the ceiling."""
    pardon: int = 0
    """An excess of this much is not worth refusing the step for."""
    counts_compiles: bool = False

    @property
    def doubt(self) -> int:
        """How much higher `peak` may be in another run."""
        return _COMPILES * self.counts_compiles

    @property
    def allowed(self) -> int:
        """The most that `own` may be."""
        return self.own + (self.budget - self.peak) // self.copies

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


class Ceiling:
    def __init__(self, settings: Sequence[Settings], lowered: Any, leaves: list[Any]) -> None:
        """All of `settings` hold. `leaves` are the arguments, which need not be arrays yet."""
        self._extra = min([one.extra for one in settings if one.extra is not None], default=None)
        self._limits = [one.limit for one in settings if one.limit is not None]
        devices = private.devices_of(lowered)
        self._local = [one for one in devices if one.process_index == one.client.process_index()]
        self.device, self.devices = name_of(self._local[0]), len(devices)
        self.on_host = self.device == CPU
        self._to_come = sum([_nbytes(one) for one in leaves if not isinstance(one, jax.Array)])

    def read(self, analysis: Any = None) -> Reading:
        """The tightest ceiling. With no analysis, for an executable that takes nothing."""
        temporary = analysis.temp_size_in_bytes if analysis else 0
        own = temporary + (analysis.output_size_in_bytes if analysis else 0)
        readings = []
        if self._extra is not None:
            readings.append(Reading("temporaries and outputs", self._extra, own, own))
        if self._limits or not readings:
            made = own - temporary - (analysis.alias_size_in_bytes if analysis else 0)
            readings.append(self._of_process(own, temporary, made))
        return min(readings, key=lambda one: one.allowed)

    def _of_process(self, own: int, temporary: int, made: int) -> Reading:
        copies = len(self._local) if self.on_host else 1
        if self.on_host:
            malloc.trim()
            level, capacity = host.resident() + _HOST_MARGIN, host.capacity()
            measure, whole = "resident size", host.total()
        else:
            level, capacity = _counts(self._local)
            measure, whole = "bytes in use", capacity
        limits = [one.of(whole) if isinstance(one, Share) else one for one in self._limits]
        # In a loop, the results of one call are still held during the next.
        peak = level + copies * (self._to_come + temporary + 2 * made)
        pardon = 0 if limits else copies * made
        return Reading(measure, min([capacity, *limits]), peak, own, copies, pardon, self.on_host)


def _counts(devices: Sequence[Any]) -> tuple[int, int]:
    """The bytes in use and the most that JAX may take, on the fullest device."""
    stats = [device.memory_stats() or {} for device in devices]
    if not all([one.get("bytes_limit") for one in stats]):
        raise CannotHold(
            f"JAX does not say how much of {devices[0]} is in use, as with "
            "XLA_PYTHON_CLIENT_ALLOCATOR=platform. Give the budget as extra=SIZE."
        )
    return max([one["bytes_in_use"] for one in stats]), min([one["bytes_limit"] for one in stats])


def _nbytes(leaf: Any) -> int:
    aval = jax.typeof(leaf)
    sharding = getattr(leaf, "sharding", None)
    shape = aval.shape if sharding is None else sharding.shard_shape(aval.shape)
    return int(math.prod(shape) * aval.dtype.itemsize)
