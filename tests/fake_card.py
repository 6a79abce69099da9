"""A card for a machine that has none: caching_allocator.cpp, behind the calls of `torch.cuda`."""

import ctypes
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from elbowroom.native import SOURCES, compiler
from elbowroom.native.sources import Target

MIB, GIB = 1 << 20, 1 << 30
CARD = torch.device("cuda", 0)


class Counts(NamedTuple):
    allocated: int
    reserved: int
    peak_reserved: int
    failures: int


def compiled(name, folder):
    """The C++ file of this name beside the tests, as a loaded library."""
    target, source = Target.current(), Path(__file__).with_name(f"{name}.cpp")
    flags = [*target.compile_flags(SOURCES), "-fvisibility=default", "-Wall", "-Wextra", "-Werror"]
    library = folder / f"{name}.so"
    command = [*compiler.find(target), *flags, source, *target.link_flags(), "-o", library]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


class Card:
    """Serves the CPU's tensors from now on, for the rest of the process."""

    TOTAL = 8 * GIB
    CALLS = (
        *("mem_get_info", "memory_reserved", "empty_cache"),
        *("get_per_process_memory_fraction", "set_per_process_memory_fraction"),
    )

    def __init__(self, library, expandable):
        self._library, self.expandable, self.fraction = library, expandable, 1.0
        library.ask_for_workspace.restype = ctypes.c_char_p
        library.plug_in(expandable)
        self.leave(self.TOTAL)

    def leave(self, nbytes):
        """Other processes take all of the card but this much."""
        self._ours = nbytes
        self._library.stop_at(ctypes.c_size_t(min(nbytes, int(self.fraction * self.TOTAL))))

    def counts(self):
        counts = (ctypes.c_int64 * len(Counts._fields))()
        self._library.read_counts(counts)
        return Counts(*counts)

    def ask_for_workspace(self, nbytes, hooked=True):
        """What a library's kernel makes of the answer."""
        return self._library.ask_for_workspace(ctypes.c_size_t(nbytes), hooked).decode()

    def mem_get_info(self, index):
        return self._ours - self.counts().reserved, self.TOTAL

    def memory_reserved(self, index):
        return self.counts().reserved

    def empty_cache(self):
        self._library.empty_cache()

    def get_per_process_memory_fraction(self, index):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, index):
        self.fraction = fraction
        self.leave(self._ours)
