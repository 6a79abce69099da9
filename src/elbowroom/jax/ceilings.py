"""What a budget allows one executable, on each of its devices."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from elbowroom.core.errors import CannotHold
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Share
from elbowroom.devices import host, malloc
from elbowroom.devices.adapters import CPU
from elbowroom.jax import private
from elbowroom.jax.memory import JaxAdapter, name_of

XLA_BYTES = "temporaries and outputs"
_HOST_MARGIN = 24 << 20
"""A kernel's first call pages in its code, and BLAS keeps buffers for each thread."""
COMPILES = 64 << 20
"""How much more of the host's memory the compiles may take in another run."""
_SAMPLE_SECONDS = 0.002
_SETTLE_SECONDS = 0, 0.002, 0.02
"""XLA frees a call's temporaries a moment after its results are ready."""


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
        return COMPILES * self.counts_compiles

    @property
    def allowed(self) -> int:
        """The most that `own` may be."""
        return self.own + (self.budget - self.peak) // self.copies

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


@dataclass(frozen=True)
class Room:
    """What each call of an executable needs under a ceiling on the whole process."""

    devices: Sequence[Any]
    on_host: bool
    budget: int
    needed: int
    """The temporaries and the new results, on one device."""
    is_shared: bool
    """Other processes run the same executable."""

    def is_free(self, arguments: object) -> bool:
        added = self.needed + _to_come(arguments)
        if self.on_host:
            return host.resident() + len(self.devices) * added <= self.budget
        return _counts(self.devices)[0] + added <= self.budget

    def comes_free(self, arguments: object) -> bool:
        """Whether it is free once earlier calls have ended and given their memory back."""
        if self.is_free(arguments):
            return True
        JaxAdapter().wait()
        for seconds in _SETTLE_SECONDS:
            time.sleep(seconds)
            if self.on_host:
                malloc.trim()
            if self.is_free(arguments):
                return True
        return False


class Ceiling:
    def __init__(
        self, settings: Sequence[Settings], lowered: Any, arguments: object, is_first: bool
    ) -> None:
        """All of `settings` hold. The leaves of `arguments` need not be arrays yet.

        In a loop, the results of one call are still held during the next. A first plan leaves room
        for them. For a later one they are among what is in use.
        """
        self._extra = min([one.extra for one in settings if one.extra is not None], default=None)
        self._limits = [one.limit for one in settings if one.limit is not None]
        devices = private.devices_of(lowered)
        self._local = [one for one in devices if one.process_index == one.client.process_index()]
        self.device, self.devices = name_of(self._local[0]), len(devices)
        self.on_host = self.device == CPU
        self._to_come, self._results = _to_come(arguments), 1 + is_first
        self._bounds_process = bool(self._limits) or self._extra is None
        self.limits_host = self.on_host and bool(self._limits)
        self.compiler_peak = 0
        """The highest resident size in `compiling`, if a limit on the host makes it count."""

    def read(self, analysis: Any = None) -> Reading:
        """The tightest ceiling. With no analysis, for an executable that takes nothing."""
        own, temporary, made = _sizes(analysis)
        readings = []
        if self._extra is not None:
            readings.append(Reading(XLA_BYTES, self._extra, own, own))
        if self._bounds_process:
            readings.append(self._of_process(own, temporary, made))
        return min(readings, key=lambda one: one.allowed)

    def room(self, analysis: Any) -> Room | None:
        """None if the ceiling does not depend on what else the process holds."""
        if not self._bounds_process:
            return None
        own, temporary, made = _sizes(analysis)
        budget = self._of_process(own, temporary, made).budget
        is_shared = self.devices > len(self._local)
        return Room(self._local, self.on_host, budget, temporary + made, is_shared)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Measure `compiler_peak`.

        The kernel's high-water mark is exact, but may stand higher from earlier, and a reset would
        spoil a measurement of the user's. So the resident size is sampled too.
        """
        if not self.limits_host:
            yield
            return
        mark, done = host.resident_peak(), threading.Event()

        def sample() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                self.compiler_peak = max(self.compiler_peak, host.resident())

        sampler = threading.Thread(target=sample, name="elbowroom-compile", daemon=True)
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()
        if (top := host.resident_peak()) > mark:
            self.compiler_peak = max(self.compiler_peak, top)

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
        peak = level + copies * (self._to_come + temporary + self._results * made)
        pardon = 0 if limits else copies * (self._results - 1) * made
        return Reading(measure, min([capacity, *limits]), peak, own, copies, pardon, self.on_host)


def _sizes(analysis: Any) -> tuple[int, int, int]:
    """Temporaries and outputs; temporaries; and the outputs that replace no donated argument."""
    if not analysis:
        return 0, 0, 0
    temporary, output = analysis.temp_size_in_bytes, analysis.output_size_in_bytes
    return temporary + output, temporary, output - analysis.alias_size_in_bytes


def _to_come(arguments: object) -> int:
    """The bytes of the arguments that are not on a device yet."""
    others = [one for one in jax.tree.leaves(arguments) if type(one) is not private.ARRAY]
    return sum([_nbytes(one) for one in others if not isinstance(one, jax.Array)])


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
