"""Masks, at one bit an element.

A mask holds nothing but zero and one other number. That is known from how it was made, and never
guessed from its data. It is cut into eight planes, and plane `k` becomes bit `k` of the packed
bytes. After those come the other number, and the few elements that fill no plane.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from elbowroom.planning.trace import Packing
from elbowroom.torch import costs
from elbowroom.torch.calls import Call
from elbowroom.torch.layouts import bytes_of, is_compact

_SMALLEST = 32 << 10
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOW_BITS = 0x0101010101010101
_PLANES = _WORD = 8
_SCALARS = 256


class Mask(NamedTuple):
    dtype: torch.dtype
    scaled: bool
    plane: int
    """Elements in each plane."""


def packing_of(call: Call, result: Tensor, source: Packing | None) -> Packing | None:
    """How to pack the storage of a result. `source` is the packing of the call's first operand."""
    scaled = call.traits.name in ("mul", "div")
    if scaled:
        if source is None or source.codec[:2] != (result.dtype, False):
            return None
        if not _scales(call) or call.args[0].dtype is not result.dtype:
            return None
    elif call.traits.name != "bernoulli" and result.dtype is not torch.bool:
        return None
    nbytes = result.untyped_storage().nbytes()
    if nbytes < _SMALLEST or result.nbytes != nbytes or not is_compact(result):
        return None
    words, tail = divmod(result.numel(), _PLANES * _WORD)
    cost = costs.passes(5 * _PLANES, 2 * nbytes, result.device)
    mask = Mask(result.dtype, scaled, _WORD * words)
    return Packing(_WORD * (words + 1 + tail), mask.plane + _SCALARS, cost, cost, mask)


def _scales(call: Call) -> bool:
    """Whether the call multiplies or divides by a modest positive number, as dropout does."""
    mask, factor = call.args[:2]
    if type(factor) not in (int, float) or call.kwargs or not isinstance(mask, Tensor):
        return False
    return mask.is_floating_point() and bool(1e-4 < factor < 1e4)


def pack(packing: Packing, storage: UntypedStorage) -> UntypedStorage:
    elements = bytes_of(storage).view(_INTEGERS[packing.codec.dtype.itemsize])
    packed = elements.new_zeros(packing.nbytes // _WORD, dtype=torch.int64)
    words = packing.codec.plane // _WORD
    ones = elements.new_empty(packing.codec.plane, dtype=torch.bool)
    for bit, plane in _planes(packing, elements):
        packed[:words].add_(ones.copy_(plane).view(torch.int64), alpha=1 << bit)
    packed[words] = elements.amax()  # the bits of a positive number are a positive integer
    packed[words + 1 :] = elements[_PLANES * packing.codec.plane :]
    return packed.untyped_storage()


def unpack(packing: Packing, storage: UntypedStorage) -> Tensor:
    packed = bytes_of(storage).view(torch.int64)
    words, integers = packing.codec.plane // _WORD, _INTEGERS[packing.codec.dtype.itemsize]
    tail, other = packed[words + 1 :], packed[words].to(integers)
    elements = packed.new_empty(_PLANES * packing.codec.plane + len(tail), dtype=integers)
    ones = packed.new_empty(words)
    for bit, plane in _planes(packing, elements):
        torch.bitwise_right_shift(packed[:words], bit, out=ones).bitwise_and_(_LOW_BITS)
        plane.copy_(ones.view(torch.uint8)).mul_(other)
    elements[_PLANES * packing.codec.plane :] = tail
    return elements.view(packing.codec.dtype)


def _planes(packing: Packing, elements: Tensor) -> Iterator[tuple[int, Tensor]]:
    return enumerate(elements[: _PLANES * packing.codec.plane].view(_PLANES, -1))
