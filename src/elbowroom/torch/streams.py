"""The CUDA streams on which a tensor that is being offloaded may still be in use.

What an operator touches on a side stream is never offloaded. A raw kernel there is not seen, so a
copy out waits for every stream that the program has entered during a block.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch

_entered: WeakSet[Any] = WeakSet()
_pooled: set[Any] = set()
"""PyTorch's own streams are few, and outlive their objects. Any other may be destroyed."""


def note(stream: Any) -> None:
    if type(stream) is torch.cuda.Stream:
        _pooled.add(stream)
    if type(stream).__weakrefoffset__:
        _entered.add(stream)


def in_use(device: torch.device, writes: bool, own: Any) -> list[Any]:
    """What a transfer on the stream `own` has to wait for. A copy back fills a new storage."""
    current = torch.cuda.current_stream(device)
    others = [one for one in list(_entered) if writes and one.device == current.device]
    return [current, *[one for one in others if one not in (current, own)]]
