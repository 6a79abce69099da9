"""The C allocator: getting freed memory back from it, and finding a better one."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes.util import find_library
from functools import cache, partial

_JEMALLOC_PURGE_ALL = b"arena.4096.purge"


def trim() -> None:
    """Hand the allocator's free pages back to the kernel."""
    for call in _trimmers():
        call()


def could_be_better() -> bool:
    """Whether this process runs on glibc's own malloc, which is slow to give memory back."""
    process = ctypes.CDLL(None)
    replaced = any(hasattr(process, name) for name in ("mallctl", "tc_malloc", "mi_malloc"))
    return sys.platform == "linux" and not replaced


def better_allocator() -> str | None:
    """The file name of jemalloc or tcmalloc, if one is installed."""
    return next(filter(None, map(find_library, ("jemalloc", "tcmalloc_minimal", "tcmalloc"))), None)


@cache
def _trimmers() -> list[Callable[[], object]]:
    process = ctypes.CDLL(None)
    zero = ctypes.c_size_t(0)
    arguments = {
        "mallctl": (_JEMALLOC_PURGE_ALL, None, None, None, zero),
        "MallocExtension_ReleaseFreeMemory": (),
        "malloc_trim": (zero,),
        "malloc_zone_pressure_relief": (None, zero),
    }
    return [
        partial(getattr(process, name), *args)
        for name, args in arguments.items()
        if hasattr(process, name)
    ]
