"""Tensors that Python code saves for backward: those of custom functions and of checkpoints.

The engine asks about each. A Python backward can tell a rebuilt tensor from the one that it saved
by its type, its attributes or its address, so such a tensor has to stay.
"""

from __future__ import annotations

import ctypes
import sys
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

_savers: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The context that is about to save each tensor, by the address of its storage."""
_tables: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()
"""The addresses in the tensors that a context saves. Its attributes are read last."""
_found: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


def expect(context: Any, tensors: tuple[object, ...]) -> None:
    """A custom function will save these, once its forward has returned."""
    with private.no_torch_function():
        _tables[context] = _addresses(tensors)
        for tensor in tensors:
            if isinstance(tensor, Tensor) and private.is_strided(tensor):
                _savers[private.address(tensor)] = context


def how_saved(tensor: Tensor) -> tuple[bool, bool] | None:
    """Whether it is an input of what saves it, and whether it stays. None if an operator does."""
    frame = sys._getframe(1).f_back
    code = frame.f_code if frame else None
    if private.saves_checkpoint_inputs(code):
        return True, False
    context = _savers.get(private.address(tensor)) if private.is_strided(tensor) else None
    if context is None and not private.applies_function(code):
        return None
    if context is None:
        is_result, pointed_at = private.is_latest_result(tensor), False
    else:
        is_result = tensor.grad_fn is context or private.is_latest_result(tensor)
        pointed_at = _points_into(context, tensor)
    return not is_result, pointed_at or type(tensor) is not Tensor or private.is_marked(tensor)


def _points_into(context: Any, tensor: Tensor) -> bool:
    """Whether a function keeps an address within the storage of a tensor that it saves."""
    if context in _tables:
        _found[context] = _tables.pop(context) + _addresses(vars(context))
    start = private.address(tensor)
    return any([0 <= at - start < tensor.untyped_storage().nbytes() for at in _found[context]])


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
        dense = private.is_strided(held)
        if dense and (nbytes := held.untyped_storage().nbytes()) <= 8 * _LONGEST:
            yield from _words(ctypes.string_at(private.address(held), nbytes))


def _words(data: bytes) -> list[int]:
    return memoryview(data[: min(len(data) // 8, _LONGEST) * 8]).cast("Q").tolist()
