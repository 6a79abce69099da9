"""Addresses that a custom function keeps for its backward. What they point into must not move."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from elbowroom.torch import private

_LONGEST = 4096
_DEEPEST = 3
_LOWEST = 1 << 16
"""No allocation lies below this."""


class Pointers:
    def __init__(self) -> None:
        self._savers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """The context of each tensor that is about to be saved, by the address of its storage."""
        self._tables: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()
        """What is in the tensors that a context saves. Its attributes are read last."""
        self._found: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()

    def expect(self, context: Any, tensors: tuple[object, ...]) -> None:
        """These are saved once the function's forward has returned."""
        with private.no_torch_function():
            self._tables[context] = _addresses(tensors)
            for tensor in tensors:
                if isinstance(tensor, Tensor) and private.kind(tensor).dense:
                    self._savers[private.address(tensor)] = context

    def point_into(self, tensor: Tensor) -> bool:
        """Whether the function that is saving this tensor keeps an address within its storage."""
        start = private.address(tensor)
        if (context := self._savers.pop(start, None)) is None:
            return False
        if context in self._tables:
            self._found[context] = self._tables.pop(context) + _addresses(vars(context))
        end = start + tensor.untyped_storage().nbytes()
        return any([start <= address < end for address in self._found[context]])


def _addresses(held: object) -> list[int]:
    return [number for number in _numbers(held, _DEEPEST) if number > _LOWEST]


def _numbers(held: object, depth: int) -> Iterator[int]:
    if type(held) is int:
        yield held
    elif isinstance(held, list | tuple | dict):
        if depth and len(held) <= _LONGEST:
            for item in held.values() if isinstance(held, dict) else held:
                yield from _numbers(item, depth - 1)
    elif isinstance(held, ctypes.c_void_p | ctypes._Pointer | ctypes.Array | ctypes.Structure):
        yield from _words(bytes(held))
    elif type(held) is Tensor and held.dtype in (torch.int64, torch.uint64) and held.is_cpu:
        dense = private.kind(held).dense
        if dense and (nbytes := held.untyped_storage().nbytes()) <= 8 * _LONGEST:
            yield from _words(ctypes.string_at(private.address(held), nbytes))


def _words(data: bytes) -> list[int]:
    return memoryview(data[: min(len(data) // 8, _LONGEST) * 8]).cast("Q").tolist()
