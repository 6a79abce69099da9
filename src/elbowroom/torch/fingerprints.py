"""A cheap digest of a storage, to tell a read through a raw pointer from a write."""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from elbowroom.torch.layouts import bytes_of

_COLUMNS = 61
"""Prime, so that rows of a matrix that change places change the sums."""

Fingerprint = int | Tensor


def fingerprint(storage: UntypedStorage) -> Fingerprint:
    """One read of the bytes. On a GPU the result stays there, so that nothing waits for it."""
    data = bytes_of(storage)
    whole = len(data) - len(data) % (8 * _COLUMNS)
    sums = data[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0)
    if data.is_cpu:
        return hash((len(data), bytes(data[whole:].tolist()), str(sums.tolist())))
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def matches(storage: UntypedStorage, known: Fingerprint) -> bool:
    now = fingerprint(storage)
    if isinstance(now, Tensor) and isinstance(known, Tensor):
        return torch.equal(now, known)
    return bool(now == known)
