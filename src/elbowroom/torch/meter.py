"""A step's peak as PyTorch's allocator saw it, with no help from the engine's own counts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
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
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    run = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with ExitStack() as profiling:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # torch 2.11, at start
            profiling.enter_context(run)
        step()
    return max(accumulate(private.allocations(run)), default=0)
