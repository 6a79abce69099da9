"""How a tensor views its storage, apart from the storage itself."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from elbowroom.torch import private

_ALIGNMENT = 64


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    kind: private.Kind
    requires_grad: bool
    """A few kernels look at it, to skip work that only backward needs."""

    def over(self, storage: UntypedStorage, requires_grad: bool = False) -> Tensor:
        tensor = torch.empty(
            0, dtype=self.dtype, device=storage.device, requires_grad=requires_grad
        )
        tensor.set_(storage, self.offset, self.shape, self.strides)
        if self.kind.conj or self.kind.neg:
            private.set_bits(tensor, self.kind)
        return tensor

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


def layout_of(tensor: Tensor) -> Layout:
    offset = int(tensor.storage_offset())
    kind = private.kind(tensor)
    return Layout(tensor.dtype, tensor.shape, tensor.stride(), offset, kind, tensor.requires_grad)


def describe(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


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
