"""Three events reach no hook, so their functions are wrapped while any thread has a block open."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction, FunctionCtx

from elbowroom.torch import private, saving

_ABSENT = object()
_replaced: dict[tuple[type, str], object] = {}
"""What each class had under the name itself."""


def switch(engine: Any, on: bool) -> None:
    """This may be repeated, also after an interrupted call."""
    if on and len(_replaced) < len(_WRAPPERS):
        for (owner, name), wrap in _WRAPPERS.items():
            if (owner, name) not in _replaced:
                _replaced[owner, name] = vars(owner).get(name, _ABSENT)
                setattr(owner, name, wrap(engine, getattr(owner, name)))
    for (owner, name), before in [] if on else list(_replaced.items()):
        if before is not _ABSENT:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)
        del _replaced[owner, name]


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
