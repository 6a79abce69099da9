"""The host's memory, as far as this process may use it."""

from __future__ import annotations

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from elbowroom.devices import cgroups


def total() -> int:
    """The host's memory, or the tightest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(one.limit for one in cgroups.allowances())])


def free() -> int:
    """What could still be taken, from the host and from every cgroup above this process."""
    return min(
        [psutil.virtual_memory().available, *(one.available for one in cgroups.allowances())]
    )


def capacity() -> int:
    """The resident size that this process could reach now."""
    memory = psutil.Process().memory_info()
    # Mapped files are part of the resident size, but the kernel counts them as available too.
    return int(memory.rss - getattr(memory, "shared", 0) + free())


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def ranks() -> int:
    """How many processes of a distributed job share this host, as torchrun tells them."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1


def resident() -> int:
    return _resident()[0]


def anonymous() -> int:
    """The resident size without mapped files, such as the code of libraries."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def workers() -> dict[int, int]:
    """The private bytes of each process below this one, by its id.

    A forked worker that touches its parent's pages copies them, which the resident size hides.
    """
    found = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended, or belongs to another user
            found[child.pid] = int(child.memory_full_info().uss)
    return found


def reset_resident_peak() -> bool:
    """Bring the high-water mark down to the resident size. Only Linux can."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def resident_peak() -> int:
    """The kernel's high-water mark for this process. Reading it does not reset it."""
    return _resident()[1]


def _resident() -> tuple[int, int]:
    """The resident size and its high-water mark."""
    if sys.platform != "linux":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return psutil.Process().memory_info().rss, peak
    # Here getrusage would never fall below the size of the process that started this one.
    file = os.open("/proc/self/status", os.O_RDONLY)
    try:
        peak, _, _, level = os.read(file, 1 << 16).partition(b"VmHWM:")[2].split(None, 4)[:4]
    finally:
        os.close(file)
    return int(level) * 1024, int(peak) * 1024
