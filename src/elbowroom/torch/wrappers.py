"""Three events reach no hook, so their functions are wrapped while any thread has a block open."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction, FunctionCtx

from elbowroom.torch import private, saving

_ABSENT = object()
_beneath: dict[int, tuple[object, object]] = {}
"""By the id of each wrapper that may still be in use: itself, and what its class had before."""
_wrapped: set[tuple[type, str]] = set()


def switch(engine: Any, on: bool) -> None:
    """This may be repeated, also after an interrupted call.

    A wrapper that another library has wrapped in turn cannot be taken out. It only forwards, and
    goes at the next switch after that library has put it back.
    """
    for (owner, name), wrap in _WRAPPERS.items():
        if on and (owner, name) in _wrapped:
            continue
        _wrapped.discard((owner, name))
        while (ours := id(vars(owner).get(name))) in _beneath:
            before = _beneath[ours][1]
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)
            del _beneath[ours]
        if on:
            wrapper = wrap(engine, getattr(owner, name))
            _beneath[id(wrapper)] = wrapper, vars(owner).get(name, _ABSENT)
            setattr(owner, name, wrapper)
            _wrapped.add((owner, name))


def _resize(engine: Any, plain: Any) -> object:
    @private.never_compiled
    def resize_(storage: UntypedStorage, size: int) -> Any:
        """FSDP frees weights this way."""
        if engine.is_managing() and storage.device.type in ("cpu", "cuda"):
            engine.before_resize(private.bytes_of(storage))
        return plain(storage, size)

    return resize_


def _saved_tensors(engine: Any, plain: Any) -> object:
    @private.never_compiled
    def saved_tensors(context: Any) -> tuple[Any, ...]:
        """Under hooks these would be new objects, without the `.grad` and attributes of the old."""
        tensors, originals = plain.__get__(context), map(engine.original, private.packed(context))
        return tuple(
            tensor if original is None else original
            for tensor, original in zip(tensors, originals, strict=True)
        )

    return property(saved_tensors)


def _save_for_backward(engine: Any, plain: Any) -> object:
    @private.never_compiled
    def save_for_backward(context: Any, *tensors: Tensor) -> None:
        """No hook is told which function a tensor is saved for."""
        if isinstance(context, BackwardCFunction) and engine.is_managing():
            saving.expect(context, tensors)
        plain(context, *tensors)

    return save_for_backward


_WRAPPERS = {
    (torch.UntypedStorage, "resize_"): _resize,
    (BackwardCFunction, "saved_tensors"): _saved_tensors,
    (FunctionCtx, "save_for_backward"): _save_for_backward,
}
