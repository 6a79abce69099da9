"""Tensors that Python code saves for backward: those of custom functions and of checkpoints.

The engine asks about each. A Python backward can tell a rebuilt tensor from the one that it saved
by its type, its attributes or its address, so such a tensor has to stay.
"""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from torch import Tensor

from elbowroom.torch import addresses, private

_savers: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The context that is about to save each tensor, by the address of its storage."""
_saved: WeakKeyDictionary[Any, list[ref[Tensor]]] = WeakKeyDictionary()
_found: WeakKeyDictionary[Any, tuple[list[int], bool]] = WeakKeyDictionary()


def expect(context: Any, given: list[Any]) -> None:
    """A custom function will save these, once its forward has returned."""
    with private.no_torch_function():
        tensors = [one for one in given if isinstance(one, Tensor) and private.is_strided(one)]
        _saved[context] = list(map(ref, tensors))
        for tensor in tensors:
            _savers[private.address(tensor)] = context


def how_saved(engine: Any, tensor: Tensor) -> tuple[bool, bool, bool] | None:
    """Whether it is an input of what saves it, whether it stays, and whether that has a context.

    None if an operator saves it.
    """
    frame = sys._getframe(1).f_back
    code = frame.f_code if frame else None
    if private.saves_checkpoint_inputs(code):
        engine.note_checkpoint()
        return True, False, False
    context = _savers.get(private.address(tensor)) if private.is_strided(tensor) else None
    if context is None and not private.applies_function(code):
        return None
    if context is not None and private.function_of(context).__module__ == private.CHECKPOINTING:
        engine.note_checkpoint()
    is_result = private.is_latest_result(tensor) or (context and tensor.grad_fn is context)
    stays = type(tensor) is not Tensor or private.is_marked(tensor)
    return not is_result, stays, context is not None


def kept_addresses(engine: Any, tensor: Tensor) -> tuple[list[int], bool]:
    """Those of the function that is saving this tensor, and whether there can be no others."""
    context = _savers.get(private.address(tensor))
    if context is None:
        return [], True
    if context not in _found:
        _found[context] = addresses.kept_by(engine, context, [one() for one in _saved[context]])
    return _found[context]
