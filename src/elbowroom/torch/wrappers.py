"""A few events reach no hook, so their functions are wrapped while any thread has a block open."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction, FunctionCtx

from elbowroom.torch import compiled, private, saving, streams

_ABSENT = object()
_SUBCLASS = "_elbowroom_context"
_beneath: dict[int, tuple[object, object]] = {}
"""By the id of each wrapper that may still be in use: itself, and what its class had before."""
_wrapped: set[tuple[object, str]] = set()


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
            engine.before_write(private.bytes_of(storage))
        return plain(storage, size)

    return resize_


def _save_for_backward(engine: Any, plain: Any) -> object:
    @private.never_compiled
    def save_for_backward(context: Any, *tensors: Tensor) -> None:
        """No hook is told which function a tensor is saved for."""
        if isinstance(context, BackwardCFunction) and engine.is_managing():
            compiled.settle(engine, tensors)
            saving.expect(context, [one for one in tensors if not _stands_in(engine, one)])
            context.__class__ = _giving_originals(engine, type(context))
        plain(context, *tensors)

    return save_for_backward


def _stands_in(engine: Any, thing: object) -> bool:
    return isinstance(thing, Tensor) and engine.is_stand_in(thing)


def _giving_originals(engine: Any, plain: Any) -> Any:
    """A class for one context, which needs it for as long as its graph lives."""

    @private.never_compiled
    def saved_tensors(context: Any) -> tuple[Any, ...]:
        """Under hooks these would be new objects, without the `.grad` and attributes of the old."""
        tensors = plain.saved_tensors.__get__(context)
        # In `jvp`, nothing is packed yet, and these are what was saved for it.
        originals = [*map(engine.original, private.packed(context))] or [None] * len(tensors)
        return tuple(
            tensor if original is None else original
            for tensor, original in zip(tensors, originals, strict=True)
        )

    if _SUBCLASS not in vars(plain):
        names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
        members = {"__slots__": (), "saved_tensors": property(saved_tensors)}
        subclass = type(plain.__name__, (plain,), names | members)
        setattr(subclass, _SUBCLASS, subclass)
        setattr(plain, _SUBCLASS, subclass)
    return getattr(plain, _SUBCLASS)


def _enter_stream(engine: Any, plain: Any) -> object:
    @private.never_compiled
    def enter(stream: Any) -> Any:
        """A raw kernel on a side stream shows in nothing else."""
        if not torch.compiler.is_compiling():
            streams.note(stream)
        return plain(stream)

    return enter


_WRAPPERS: dict[tuple[object, str], Callable[[Any, Any], object]] = {
    (torch.UntypedStorage, "resize_"): _resize,
    (FunctionCtx, "save_for_backward"): _save_for_backward,
}
if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
    _WRAPPERS[torch.cuda, "set_stream"] = _enter_stream
    _WRAPPERS[torch.cuda.Stream, "__enter__"] = _enter_stream
