"""Some events reach no hook, so their functions are wrapped while any thread has a block open."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction, FunctionCtx

from elbowroom.planning.trace import Need
from elbowroom.torch import private
from elbowroom.torch.handles import Handle
from elbowroom.torch.pointers import Pointers


class Listener(Protocol):
    """The mode on the calling thread."""

    pointers: Pointers

    def resizing(self, storage: UntypedStorage, nbytes: int) -> Any: ...
    def during_backward(self, roots: Any, args: Any, kwargs: Any) -> Any: ...
    def expect_hook(self) -> None: ...
    def forget_step(self) -> None: ...
    def suspend_hooks(self) -> None: ...
    def resume_hooks(self) -> None: ...
    def allocating(self, device_name: str, need: Need) -> None: ...
    def allocated(self, tensor: Tensor) -> None: ...


class _Backward(ExitStack):
    """Keeps Dynamo out of what comes before and after a backward, but not out of its hooks."""

    @private.never_compiled
    def __init__(self, roots: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        if listener := _listener():
            self.enter_context(listener.during_backward(roots, args, kwargs))

    @private.never_compiled
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)


_lock = threading.Lock()
_users = 0
_undo = ExitStack()


def acquire(current: Callable[[], Listener]) -> None:
    """`current` gives the calling thread's listener, even while its mode is off."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _wrap(current)


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _undo.close()


def reset_after_fork() -> None:
    global _lock, _users
    _lock, _users = threading.Lock(), 0
    _undo.close()


@private.never_compiled
def _listener() -> Listener | None:
    private.trip_wires()
    listener: Listener | None = private.our_mode()
    return listener


def _wrap(current: Callable[[], Listener]) -> None:
    plain_resize = UntypedStorage.resize_
    plain_saved = getattr(BackwardCFunction, "saved_tensors").__get__  # noqa: B009
    plain_save = FunctionCtx.save_for_backward
    plain_backward = getattr(*private.BACKWARD_ENTRY)
    plain_swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors
    plain_state, plain_retain = torch.get_rng_state, Tensor.retain_grad

    @private.never_compiled
    def resize_(storage: UntypedStorage, size: int) -> Any:
        """FSDP frees weights this way."""
        listener = _listener()
        if listener is None:
            if storage.device.type != "meta":
                private.unflag(storage)  # another thread's block may have flagged it
            return plain_resize(storage, size)
        with listener.resizing(storage, size):
            return plain_resize(storage, size)

    @private.never_compiled
    def get_rng_state() -> Tensor:
        """Checkpointing keeps one of these for each region, and no operator makes it."""
        state = plain_state()
        if (listener := _listener()) is not None:
            listener.allocated(state)
        return state

    @private.never_compiled
    def saved_tensors(context: Any) -> tuple[Any, ...]:
        """Under hooks these would be new objects, without the `.grad` and attributes of the old."""
        return tuple(
            handle.tensor
            if isinstance(handle, Handle) and handle.original and handle.layout is None
            else tensor
            for tensor, handle in zip(plain_saved(context), private.packed(context), strict=True)
        )

    @private.never_compiled
    def save_for_backward(context: Any, *tensors: Tensor) -> None:
        """No hook is told which function a tensor is saved for."""
        if isinstance(context, BackwardCFunction) and (listener := private.our_mode()):
            listener.pointers.expect(context, tensors)
        plain_save(context, *tensors)

    @private.never_compiled
    def retain_grad(tensor: Tensor) -> None:
        """It changes what backward keeps, and leaves no other sign."""
        if listener := _listener():
            listener.expect_hook()
        plain_retain(tensor)

    @private.never_compiled
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        """It refuses a tensor that has weak references, and a step keeps those to its leaves."""
        if listener := _listener():
            listener.forget_step()
        plain_swap(t1, t2)

    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        with _Backward(roots, args, kwargs):
            return plain_backward(roots, *args, **kwargs)

    _replace(private.BACKWARD_ENTRY[0], run_backward, private.BACKWARD_ENTRY[1])
    _replace(UntypedStorage, resize_)
    _wrap_hook_switches(current)
    _replace(Tensor, retain_grad)
    _replace(FunctionCtx, save_for_backward)
    _replace(torch.utils, swap_tensors)
    _replace(torch, get_rng_state)
    _replace(BackwardCFunction, property(saved_tensors), "saved_tensors")
    for device_type, name in private.INDUCTOR_ALLOCATORS.items():
        _wrap_inductor(device_type, name)


def _wrap_hook_switches(current: Callable[[], Listener]) -> None:
    """`torch.func` forbids saved-tensor hooks, and raises if any are on.

    Dynamo knows the public context manager by identity, so this wraps the two calls beneath it.
    """
    owner, off, on = private.HOOK_SWITCHES
    plain_off, plain_on = getattr(owner, off), getattr(owner, on)

    @private.never_compiled
    def forbid_hooks(*args: Any, **kwargs: Any) -> None:
        current().suspend_hooks()
        plain_off(*args, **kwargs)

    @private.never_compiled
    def allow_hooks() -> None:
        plain_on()
        current().resume_hooks()

    _replace(owner, forbid_hooks, off)
    _replace(owner, allow_hooks, on)


def _wrap_inductor(device_type: str, name: str) -> None:
    """Compiled code allocates its buffers past the dispatcher."""
    plain = getattr(private.INDUCTOR_RUNTIME, f"_{name}")

    @private.never_compiled
    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
        listener = _listener()
        if listener is None:
            return plain(shape, strides, dtype)
        last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
        nbytes = (last + 1) * dtype.itemsize * all(shape)
        listener.allocating(device_type, Need(nbytes, nbytes))
        listener.allocated(tensor := plain(shape, strides, dtype))
        return tensor

    def swap(old: object, new: object) -> None:
        setattr(private.INDUCTOR_RUNTIME, f"_{name}", new)
        for module in private.inductor_modules():
            if vars(module).get(name) is old:
                setattr(module, name, new)

    _undo.callback(swap, allocate, plain)
    swap(plain, allocate)


def _replace(owner: Any, wrapper: Any, name: str = "") -> None:
    name = name or wrapper.__name__
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, wrapper)
