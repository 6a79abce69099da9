"""How a tensor views its storage, apart from the storage itself."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from elbowroom.torch import private
from elbowroom.torch.private import shared_empty

_ALIGNMENT = 64
_new = tuple.__new__


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    kind: private.Kind
    requires_grad: bool
    """A few kernels look at it, to skip work that only backward needs."""
    offset: int
    """Last, since no size depends on it."""

    def over(self, storage: UntypedStorage, requires_grad: bool = False) -> Tensor:
        dtype, shape, strides, kind, _, offset = self
        tensor = shared_empty(dtype, storage.device).data.set_(storage, offset, shape, strides)
        if kind.conj or kind.neg:
            private.set_bits(tensor, kind)
        if requires_grad:
            tensor.requires_grad = True
        return tensor

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


def layout_of(tensor: Tensor, kind: private.Kind | None = None) -> Layout:
    return _new(
        Layout,
        (
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            kind or private.kind(tensor),
            tensor.requires_grad,
            tensor.storage_offset(),
        ),
    )


def is_compact(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of the storage, with no gap or overlap."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def describe(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def bytes_of(storage: UntypedStorage) -> Tensor:
    return shared_empty(torch.uint8, storage.device).data.set_(storage)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    """A copy at the same alignment, on which the rounding of BLAS kernels can depend."""
    source = bytes_of(storage)
    skew = 0 if private.is_flagged(source) else storage.data_ptr() % _ALIGNMENT
    if not skew:
        return source.clone().untyped_storage()
    padded = source.new_empty(skew + len(source))
    padded[skew:].copy_(source)
    copy: UntypedStorage = padded.untyped_storage()[skew:]
    return copy
