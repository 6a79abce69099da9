"""A step's peak as PyTorch's allocator saw it, with no help from the engine's own counts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from elbowroom.torch import private


def allocator_peak(step: Callable[[], object], device: str = "cpu") -> int:
    """The most bytes that `step` held above its start, workspaces included.

    On CUDA this resets the peak counters, so it is for the demo, tests and benchmarks only.
    """
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - start
    with host_peak() as found:
        step()
    return found[0]


@contextmanager
def host_peak() -> Iterator[list[int]]:
    """Gives a list, and puts in it at the end the most bytes that this thread added on the CPU."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    found: list[int] = []
    run = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with ExitStack() as profiling:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # torch 2.11, at start
            profiling.enter_context(run)
        yield found
    found.append(max(accumulate(private.allocations(run)), default=0))
