"""PyTorch's CUDA caching allocator: whether the engine can follow it, and capping it."""

from __future__ import annotations

import os
from typing import Any

import torch

from elbowroom.core.errors import BadValue
from elbowroom.torch import private, selftest

_NO_CACHING = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING")

_own_fractions: dict[int, float] = {}
"""By the index of each card that is capped: the user's own memory fraction."""
_proven = False


def prepare(engine: Any, device: torch.device) -> None:
    """A block is about to open on a card, or on a CPU from which it may move to one."""
    global _proven
    if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        _require_native_allocator()
    if is_capturing():
        raise BadValue(
            "a budget cannot be entered while a CUDA graph is captured, since a graph repeats its "
            "kernels and no eviction. Enter it around the capture, or around the eager code."
        )
    if device.type != "cuda":
        return
    torch.cuda.init()  # type: ignore[no-untyped-call]
    if not _proven:
        try:
            with private.no_modes(), private.no_torch_function():
                selftest.check_allocator(engine, device)
        except RuntimeError as error:
            raise BadValue(f"a budget cannot follow this CUDA allocator: {error}.") from None
        _proven = True


def _require_native_allocator() -> None:
    backend = torch.cuda.get_allocator_backend()
    if backend == "cudaMallocAsync":
        cause = "backend:cudaMallocAsync in PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF"
    elif backend != "native":
        cause = "the call to torch.cuda.memory.change_current_allocator"
    elif uncached := [name for name in _NO_CACHING if os.environ.get(name) == "1"]:
        cause = " and ".join(uncached)
    elif torch.cuda.is_initialized() and not private.is_caching():  # type: ignore[no-untyped-call]
        cause = "the call to torch.cuda.memory.caching_allocator_enable(False)"
    else:
        return
    raise BadValue(
        f"a budget needs PyTorch's native caching allocator on a GPU. Remove {cause}, or give the "
        'budget device="cpu" if it is for the CPU.'
    )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def total(index: int) -> int:
    return torch.cuda.mem_get_info(index)[1]


def reserved(index: int) -> int:
    return torch.cuda.memory_reserved(index)


def capacity(index: int) -> int:
    """The reserved bytes that this process could reach now."""
    free, whole = torch.cuda.mem_get_info(index)
    own = _own_fractions.get(index) or torch.cuda.get_per_process_memory_fraction(index)
    return min(reserved(index) + free, int(own * whole))


def cap(limits: list[tuple[int, int]]) -> None:
    """Given the card and the limit of each open block. The tightest decides, for the process.

    A capped allocator gives its cache back before it would pass the limit, and if that is not
    enough it fails, which the engine answers by evicting.
    """
    for index in {*_own_fractions, *dict(limits)}:
        own = _own_fractions.setdefault(index, torch.cuda.get_per_process_memory_fraction(index))
        shares = [limit / total(index) for card, limit in limits if card == index]
        torch.cuda.set_per_process_memory_fraction(min([own, *shares]), index)
        if not shares:
            del _own_fractions[index]


def forget_caps() -> None:
    _own_fractions.clear()
