"""Gauges over PyTorch's CUDA caching allocator. They never reset its peak counters."""

from __future__ import annotations

import threading

import torch

from elbowroom.planning.gauges import Polled

_MIB = 1 << 20

_caps_lock = threading.Lock()
_caps: dict[int, tuple[float, list[int]]] = {}
"""By device index: the user's own memory fraction, and the limits of the open blocks."""


def total(index: int) -> int:
    return torch.cuda.mem_get_info(index)[1]


def capacity(index: int) -> int:
    """The reserved bytes that this process could reach now."""
    free, whole = torch.cuda.mem_get_info(index)
    with _caps_lock:
        own = _caps[index][0] if index in _caps else _fraction(index)
    return min(_bytes(index, "reserved")[0] + free, int(own * whole))


def _fraction(index: int) -> float:
    return torch.cuda.get_per_process_memory_fraction(index)


def _bytes(index: int, *kinds: str) -> list[int]:
    """The current and the peak count of each kind."""
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    return [stats[f"{kind}_bytes"]["all"][when] for kind in kinds for when in ("current", "peak")]


class Allocated(Polled):
    """The allocated bytes above those on entry, workspaces included."""

    measure = "tensor bytes added"
    margin = 2 * _MIB

    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self._start, self._mark = _bytes(index, "allocated")

    def read(self) -> tuple[int, int]:
        level, mark = _bytes(self._index, "allocated")
        peak, self._mark = mark if mark > self._mark else level, mark
        return level - self._start, peak - self._start

    def settle(self, size: int) -> int:
        return self.poll()


class Reserved(Polled):
    """The reserved bytes.

    Cached blocks serve later requests, so room is judged by the allocated bytes, with a margin for
    fragmentation. Under a hard limit the allocator itself is capped: it gives its cache back before
    it would pass the limit, and raises an out-of-memory error if that is not enough.
    """

    measure = "reserved bytes"
    margin = 64 * _MIB
    stride = 32 * _MIB
    fragments = True

    def __init__(self, index: int, cap: int | None = None) -> None:
        super().__init__()
        self._index, self._cap = index, cap
        self._allocated = self._reserved = 0
        if cap is not None and _bytes(index, "reserved")[0] > cap:
            torch.cuda.empty_cache()
        self._mark = _bytes(index, "reserved")[1]
        if cap is not None:
            _set_cap(index, add=cap)

    def read(self) -> tuple[int, int]:
        self._allocated, _, self._reserved, mark = _bytes(self._index, "allocated", "reserved")
        peak, self._mark = mark if mark > self._mark else self._reserved, mark
        return self._allocated, peak

    def shortfall(self, size: int, nbytes: int) -> int:
        short = super().shortfall(size, nbytes)
        return max(short, self._reserved - size) if self._reserved > size else short

    def unused(self, size: int) -> int:
        self.poll()
        return size - self._reserved

    def settle(self, size: int) -> int:
        self.poll()
        if self._reserved > size:
            torch.cuda.empty_cache()
            self.poll()
        return self._reserved if self._reserved > size else self._allocated

    def allocation_failed(self, size: int) -> None:
        self.poll()
        self.surprise = max(self.surprise, self._reserved - self._allocated)

    def close(self) -> None:
        cap, self._cap = self._cap, None
        if cap is not None:
            _set_cap(self._index, remove=cap)
        super().close()


def _set_cap(index: int, add: int | None = None, remove: int | None = None) -> None:
    """The cap is one setting for the whole process, so the tightest open block decides it."""
    with _caps_lock:
        own, limits = _caps.setdefault(index, (_fraction(index), []))
        if add is not None:
            limits.append(add)
        if remove is not None:
            limits.remove(remove)
        if not limits:
            del _caps[index]
        fractions = [limit / total(index) for limit in limits]
        torch.cuda.set_per_process_memory_fraction(min([own, *fractions]), index)
