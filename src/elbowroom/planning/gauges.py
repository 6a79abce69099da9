"""Ways to measure how full a budget is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from math import inf
from time import monotonic

from elbowroom.planning.trace import Need


class Gauge(ABC):
    """One measure of memory, for one block."""

    measure: str
    margin = 0
    """Room to leave free, where possible, for what no operator announces."""
    surprise = 0
    """The most that has appeared unannounced at one time. It is added to the margin."""
    counts_pages = False
    fragments = False
    """A request can fail though the level leaves room for it."""
    sees_workspaces = True
    stride = 0
    """Once room has to be made, make this much more: for gauges on which that is slow."""
    interval = 0.001
    """Seconds for which a reading serves, on a gauge that has to take readings."""
    high = 0
    """The highest level since this was last reset."""

    @abstractmethod
    def shortfall(self, size: int, nbytes: int) -> int:
        """Bytes to free so that `nbytes` more stay within `size`. Cheap while they clearly do."""

    @abstractmethod
    def settle(self, size: int) -> int:
        """Give back freed memory as far as `size` calls for it, and return the exact level."""

    @abstractmethod
    def expect(self, need: Need) -> None:
        """An operator is about to run."""

    @abstractmethod
    def sample(self, workspace: int, afresh: bool) -> tuple[int, int]:
        """For a chart: the level during the last operator, and the highest since the last call."""

    def unused(self, size: int) -> int:
        """The part of `size` that can surely be had."""
        return -self.shortfall(size, 0)

    def close(self) -> None:  # noqa: B027
        """The block has ended."""

    def allocation_failed(self, size: int) -> None:  # noqa: B027
        """The allocator refused a request that this gauge had allowed."""


class TensorBytes(Gauge):
    """The bytes of the storages that a block has made, as counted by the engine."""

    measure = "tensor bytes added"
    sees_workspaces = False

    def __init__(self) -> None:
        self.level = 0

    def add(self, nbytes: int) -> None:
        self.level += nbytes
        if self.level > self.high:
            self.high = self.level

    def shortfall(self, size: int, nbytes: int) -> int:
        return self.level + nbytes - size

    def settle(self, size: int) -> int:
        return self.level

    def expect(self, need: Need) -> None:
        if self.level + need.certain > self.high:
            self.high = self.level + need.certain

    def sample(self, workspace: int, afresh: bool) -> tuple[int, int]:
        return self.level + workspace, self.level + workspace


class Polled(Gauge):
    """A level that is slow to read. Between readings, it is taken to grow by all that is asked."""

    def __init__(self) -> None:
        self._bound = self._latest = self._crest = 0
        self._read_at = -inf

    @abstractmethod
    def read(self) -> tuple[int, int]:
        """The level now, and the highest that is known since the last reading."""

    def poll(self) -> int:
        level, peak = self.read()
        self.high = max(self.high, peak)
        self._latest, self._crest = peak, max(self._crest, peak)
        if self.counts_pages and self._read_at > 0:
            self.surprise = max(self.surprise, peak - self._bound)
        self._bound, self._read_at = level, monotonic()
        return level

    def shortfall(self, size: int, nbytes: int) -> int:
        if self._bound + nbytes > size or monotonic() - self._read_at > self.interval:
            self.poll()
        return self._bound + nbytes - size

    def expect(self, need: Need) -> None:
        self._bound += need.cautious + need.unpaged * self.counts_pages

    def sample(self, workspace: int, afresh: bool) -> tuple[int, int]:
        if afresh:
            self.poll()
        crest, self._crest = max(self._crest, self._latest), 0
        return self._latest, crest

    def close(self) -> None:
        self.poll()
