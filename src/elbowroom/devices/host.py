"""The host's memory, as far as this process may use it."""

from __future__ import annotations

import resource
import sys
from pathlib import Path

import psutil

from elbowroom.devices import cgroups, malloc
from elbowroom.planning.gauges import Polled

_MIB = 1 << 20
_STATUS = Path("/proc/self/status")


def total() -> int:
    """The host's memory, or the tightest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(one.limit for one in cgroups.allowances())])


def capacity() -> int:
    """The resident size that this process could reach now."""
    free = min(
        [psutil.virtual_memory().available, *(one.available for one in cgroups.allowances())]
    )
    memory = psutil.Process().memory_info()
    # Mapped files are part of the resident size, but the kernel counts them as available too.
    return int(memory.rss - getattr(memory, "shared", 0) + free)


def resident_peak() -> int:
    """The kernel's high-water mark for this process. Reading it does not reset it."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here getrusage would never fall below the size of the process that started this one.
    return int(_STATUS.read_bytes().partition(b"VmHWM:")[2].split(None, 1)[0]) * 1024


class Resident(Polled):
    """The process's resident size."""

    measure = "resident size"
    # A kernel's first call pages in its code, and BLAS keeps buffers of its own for each thread.
    margin = 24 * _MIB
    stride = 16 * _MIB
    counts_pages = True

    def __init__(self, limit: int | None = None) -> None:
        super().__init__()
        self._process = psutil.Process()
        if limit is not None and self._process.memory_info().rss > limit:
            malloc.trim()
        self._mark = resident_peak()

    def read(self) -> tuple[int, int]:
        level, mark = self._process.memory_info().rss, resident_peak()
        # A mark that moved shows a peak between two readings.
        peak, self._mark = max(level, mark if mark > self._mark else 0), mark
        return level, peak

    def settle(self, size: int) -> int:
        malloc.trim()
        return self.poll()
