"""A cheap digest of a storage, to tell a read through a raw pointer from a write."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor, UntypedStorage

from elbowroom.torch import private
from elbowroom.torch.layouts import bytes_of

MOST_TO_READ = 256 << 20
"""Larger storages, such as a whole data set, are fingerprinted only if there is no other guard."""
_COLUMNS = 251
"""Prime, so that rows of a matrix that change places change the sums."""
_SMALL = 32 << 10
"""Up to this size, launching kernels would take longer than hashing."""

Fingerprint = int | Tensor


def fingerprint(data: Tensor) -> Fingerprint:
    """One read of a storage's bytes. On a GPU the result stays there, so that nothing waits."""
    nbytes = data.nbytes
    if data.is_cpu and nbytes <= _SMALL:
        return hash(_read(data, 0))
    whole = nbytes - nbytes % (8 * _COLUMNS)
    sums = data[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0)
    if data.is_cpu:
        return hash((nbytes, _read(sums, 0), _read(data, whole)))
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def _read(whole_storage: Tensor, start: int) -> bytes:
    return ctypes.string_at(private.address(whole_storage) + start, whole_storage.nbytes - start)


def matches(storage: UntypedStorage, known: Fingerprint) -> bool:
    now = fingerprint(bytes_of(storage))
    if isinstance(now, Tensor) and isinstance(known, Tensor):
        return torch.equal(now, known)
    return bool(now == known)
