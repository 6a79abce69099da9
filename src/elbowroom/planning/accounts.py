"""One block's ceilings and counters, and the rule for making room under a ceiling."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from elbowroom.core.errors import ThresholdWarning
from elbowroom.core.sizes import format_size
from elbowroom.planning.gauges import Gauge, TensorBytes
from elbowroom.planning.logbook import Logbook
from elbowroom.planning.tiers import Tier
from elbowroom.planning.trace import Need
from elbowroom.report.record import Report

Evict = Callable[[int], int]

_REFRESH_SECONDS = 0.1
_CAPACITY_INTERVAL = 0.02
_MOST_UNREUSED = 32 << 20
LEEWAY = 0.02
"""The share of the room, or of the step's time, by which a plan may be out of date."""


class Breach(NamedTuple):
    """Why a ceiling cannot be kept."""

    problem: str
    least: int | None
    exhausted: bool = True
    """All that could be evicted has been."""
    missing: int = 0
    """Bytes, where they are known."""
    hopeless: bool = False
    """There is room, but too much has to be recomputed."""


class Ceiling:
    """A level that must not be passed."""

    def __init__(self, gauge: Gauge, size: int) -> None:
        self.gauge, self.size = gauge, size
        self.peak = 0
        self.doubt = 0
        """The most by which a workspace that the gauge cannot see may have passed the ceiling."""
        self.tensors = TensorBytes()
        """The block's own tensors. Its account shares this."""
        self.rooms: list[int] | None = None
        """While a step is traced: what was left for those each time that room had to be made."""
        self._room = size
        """What is left for those, as last seen. Margins take only a part of it."""

    def admit(self, need: Need, evict: Evict) -> Breach | None:
        """Evict until `need` fits. The last word on whether it does goes to what is certain."""
        gauge = self.gauge
        if gauge.shortfall(self.size, self._wanted(need)) > 0:
            level = self._squeeze(self.size, need, evict)
            if level + need.certain > self.size:
                least = level + max(need.certain, 1)
                return Breach(self._no_room(level, need), least, missing=least - self.size)
            if not gauge.sees_workspaces:
                self.doubt = max(self.doubt, level + need.cautious - self.size)
        gauge.expect(need)
        return None

    def fits(self, nbytes: int) -> bool:
        return self.gauge.shortfall(self.size, nbytes) <= 0

    def offers(self, need: Need) -> bool:
        """Take `need` if it fits with no eviction, and nothing has been over the ceiling."""
        gauge, wanted = self.gauge, self._wanted(need)
        if gauge.shortfall(self.size, wanted) > 0:
            gauge.settle(self.size)
            if gauge.shortfall(self.size, wanted) > 0:
                return False
        gauge.expect(need)
        return gauge.high <= self.size

    def spares(self, need: Need) -> bool:
        """Take the certain part of `need`, if all of it fits and leaves no cause to evict."""
        gauge, wanted = self.gauge, self._with_stride(need)
        if self.tensors.level + wanted > self._room:  # settling is slow, and would not help
            return False
        if gauge.shortfall(self.size, wanted) > 0:
            self._room = max(self.size - gauge.settle(self.size) + self.tensors.level, 0)
            if gauge.shortfall(self.size, wanted) > 0:
                return False
        gauge.expect(Need(need.certain, need.certain))
        return True

    def is_safe_for(self, peak: int) -> bool:
        """Whether no allocation will fail while tensors grow by `peak`, and none is retried."""
        gauge = self.gauge
        return not gauge.fragments or gauge.unused(self.size) >= self._wanted(Need(0, 2 * peak))

    def leaves_more_than(self, room: int) -> bool:
        """Whether the block's tensors clearly have more than `room` now."""
        gauge = self.gauge
        margins = self._wanted(Need(0, 0)) + gauge.stride + _MOST_UNREUSED * gauge.counts_pages
        return gauge.unused(self.size) + self.tensors.level > room * (1 + LEEWAY) + margins

    def overshoot(self) -> Breach | None:
        """A level above the ceiling that has been seen since the last call."""
        high, self.gauge.high = self.gauge.high, 0
        if high > self.peak:
            self.peak = high
        if high <= self.size:
            return None
        return Breach(
            f"Memory reached {format_size(high)}, which is {format_size(high - self.size)} over "
            f"{self}. No operator announced it.",
            high,
            exhausted=False,
        )

    def new_step(self) -> None:
        self._room, self.rooms = self.size, None

    def _no_room(self, level: int, need: Need) -> str:
        if need.certain:
            return (
                f"{format_size(need.certain)} more does not fit: {format_size(level)} of {self} "
                "is taken."
            )
        problem = f"{format_size(level)} is taken already, which is over {self}."
        if self.gauge.measure != self.tensors.measure:
            problem += " That counts the whole process, PyTorch and the weights included."
        return problem

    def _wanted(self, need: Need) -> int:
        gauge = self.gauge
        margin = gauge.margin + gauge.surprise
        if margin:
            margin = min(margin, self._room // 3)
        return margin + (self.for_kernel(need) if gauge.counts_pages else need.cautious)

    def _with_stride(self, need: Need) -> int:
        return self._wanted(need) + min(self.gauge.stride, self._room // 16)

    def for_kernel(self, need: Need) -> int:
        """Malloc may not reuse the pages that a kernel frees while it runs."""
        pages = need.unpaged + min(need.cautious // 2, _MOST_UNREUSED)
        return need.cautious + pages * self.gauge.counts_pages

    def _squeeze(self, size: int, need: Need, evict: Evict) -> int:
        gauge = self.gauge
        while True:
            level = gauge.settle(size)
            self._room = max(size - level + self.tensors.level, 0)
            short = gauge.shortfall(size, self._with_stride(need))
            if short > 0 and self.rooms is not None:
                self.rooms.append(self.tensors.level + self.for_kernel(need) - short)
            if short <= 0 or not evict(short):
                return level

    def __str__(self) -> str:
        return f"the budget of {format_size(self.size)} ({self.gauge.measure})"


class Capacity(Ceiling):
    """What the device can give. It moves as other processes come and go, so it promises nothing."""

    def __init__(self, gauge: Gauge, read: Callable[[], int]) -> None:
        super().__init__(gauge, read())
        self._read, self._read_at = read, monotonic()
        gauge.interval = _CAPACITY_INTERVAL

    def overshoot(self) -> None:
        super().overshoot()

    def new_step(self) -> None:
        self.rooms = None
        self._refresh()

    def _squeeze(self, size: int, need: Need, evict: Evict) -> int:
        self._refresh()
        return super()._squeeze(self.size, need, evict)

    def _refresh(self) -> None:
        if monotonic() - self._read_at > _REFRESH_SECONDS:
            self.size, self._read_at = self._read(), monotonic()

    def __str__(self) -> str:
        return f"the {format_size(self.size)} that the device can give ({self.gauge.measure})"


class Threshold(Ceiling):
    """A soft ceiling. One that cannot be kept gives way for the rest of the step, and warns once.

    Evicting all at every operator would make the step quadratic, so it gives way in doubling steps.
    """

    def __init__(self, gauge: Gauge, size: int) -> None:
        super().__init__(gauge, size)
        self._warned = False
        self._grace = self._stride = 0

    def admit(self, need: Need, evict: Evict) -> None:
        gauge, size = self.gauge, self.size + self._grace
        if self.size and gauge.shortfall(size, self._wanted(need)) > 0:
            over = self._squeeze(size, need, evict) + need.certain - size
            if over > 0:
                self.give_way(over + self._wanted(need), need)
        gauge.expect(need)

    def fits(self, nbytes: int) -> bool:
        return True

    def offers(self, need: Need) -> bool:
        return not self.size or super().offers(need)

    def spares(self, need: Need) -> bool:
        return not self.size or super().spares(need)

    def is_safe_for(self, peak: int) -> bool:
        return True

    def leaves_more_than(self, room: int) -> bool:
        return not self.size or super().leaves_more_than(room)

    def overshoot(self) -> None:
        super().overshoot()

    def new_step(self) -> None:
        super().new_step()
        self._grace = self._stride = 0

    def move(self, size: int) -> None:
        self.size, self._warned = size, False
        self.new_step()

    def give_way(self, nbytes: int, need: Need) -> None:
        self._stride = max(2 * self._stride, 4 * need.cautious)
        self._grace += nbytes + self._stride
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"eviction cannot keep this process under the threshold of "
                f"{format_size(self.size)} ({self.gauge.measure}); the step goes on above it",
                ThresholdWarning,
                stacklevel=2,
            )


@dataclass(eq=False)
class Account:
    """One block on one device. The first ceiling is the one that the report shows."""

    device: str
    ceilings: list[Ceiling]
    tensors: TensorBytes
    min_size: int = 0
    enforced: bool = True
    """False while it is not yet known that this is the device that the block computes on."""
    first_storage: int = 0
    """Storages numbered from here on were made in this block."""
    surprise: int = 0
    """What earlier blocks saw appear unannounced."""
    detail: bool = False
    tier: Tier | None = None
    training: bool = False
    evictions: int = 0
    recomputed_ops: int = 0
    packed_bytes: int = 0
    offloaded_bytes: int = 0
    planned_steps: int = 0
    scripted_steps: int = 0
    cost: float = 0.0
    recompute_cost: float = 0.0
    kept_bytes: dict[str, int] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for ceiling in self.ceilings:
            ceiling.tensors = self.tensors
        self._waited = self.tier.waited if self.tier else 0.0
        self.log = Logbook(self.ceilings[0].gauge, self.tensors, self.detail)

    def begin_training(self) -> None:
        """The first tensor is being saved. Loading a model is no guide to what a step allocates."""
        if not self.training:
            self.training = True
            for ceiling in self.ceilings:
                ceiling.gauge.shortfall(ceiling.size, 0)
                ceiling.gauge.surprise = self.surprise

    def close(self) -> Breach | None:
        for ceiling in self.ceilings:
            ceiling.gauge.close()
        self.log.close()
        return next(filter(None, [ceiling.overshoot() for ceiling in self.ceilings]), None)

    def report(self) -> Report:
        shown, notes, refused = self.ceilings[0], sorted(self.notes), self.log.refused
        if shown.doubt:
            notes.append(
                f"a kernel's workspace may have passed the ceiling by {format_size(shown.doubt)}"
            )
        return Report(
            device=self.device,
            measure=shown.gauge.measure,
            budget_bytes=shown.size or self.ceilings[-1].size,
            peak_bytes=max(shown.peak, shown.gauge.high),
            evictions=self.evictions,
            recomputed_ops=self.recomputed_ops,
            offloaded_bytes=self.offloaded_bytes,
            recompute_share=self.recompute_cost / ((self.cost + self.recompute_cost) or 1),
            kept_bytes=self.kept_bytes,
            notes=tuple(notes),
            packed_bytes=self.packed_bytes,
            planned_steps=self.planned_steps,
            refusal=refused.problem if refused else None,
            least_bytes=refused.least if refused else None,
            tier=str(self.tier) if self.tier else None,
            waited_seconds=self.tier.waited - self._waited if self.tier else 0.0,
        )
