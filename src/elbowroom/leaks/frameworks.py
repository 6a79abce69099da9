"""The adapters of the frameworks that the program has imported. No other is ever loaded."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from elbowroom.core.frameworks import require_torch
from elbowroom.core.sizes import format_size
from elbowroom.devices.adapters import CPU, Adapter, Buffer, Link, Owned, derives, shaped

_P = ParamSpec("_P")
_R = TypeVar("_R")
_ADAPTERS = {
    "torch": ("elbowroom.torch.tools.memory", "TorchAdapter"),
    "jax": ("elbowroom.jax.memory", "JaxAdapter"),
    "paddle": ("elbowroom.paddle.memory", "PaddleAdapter"),
}
_LEAST_BYTES = 1024
_CAPSULE = type(datetime.datetime_CAPI)


def loaded() -> list[Adapter]:
    names = [name for name in _ADAPTERS if sys.modules.get(name) is not None]
    if "torch" in names:
        require_torch()
    homes = [_ADAPTERS[name] for name in names]
    return [getattr(import_module(module), cls)() for module, cls in homes]


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For an entry point that a hook may call inside `torch.compile`, which must not trace it."""

    @wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if sys.modules.get("torch") is not None:
            require_torch()
            import_module("elbowroom.torch.private").never_compiled(_call)
        return _call(function, args, kwargs)

    vars(entry)["_torchdynamo_disable"] = True
    return entry


def _call(function: Callable[..., _R], args: tuple[object, ...], kwargs: dict[str, object]) -> _R:
    return function(*args, **kwargs)


class HostArrays(Adapter):
    """NumPy arrays and long byte strings. They are no tensors, but leak alike, and can hold one."""

    name = "python"
    untracked = True

    def __init__(self) -> None:
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)

    def tensor_types(self) -> list[type]:
        return [bytes, bytearray, *filter(None, [self._array])]

    def look(self, tensor: Any) -> tuple[Sequence[Owned], Sequence[Link]]:
        array = self._array
        if (nbytes := _length(tensor)) is not None:
            found = Buffer(self.name, CPU, id(tensor), nbytes), None
            return [found] * (nbytes >= _LEAST_BYTES), ()
        base = array.base.__get__(tensor)
        # A capsule is all that shows of a native owner, as in the result of `jax.device_get`.
        if base is not None and type(base) is not _CAPSULE:
            return (), [Link(".base", base)]
        address = array.__array_interface__.__get__(tensor)["data"][0]
        nbytes = array.nbytes.__get__(tensor)
        items = array.flat.__get__(tensor) if array.dtype.__get__(tensor).kind == "O" else ()
        links = [Link(f".flat[{n}]", one) for n, one in enumerate(items) if type(one) is not str]
        return [(Buffer(self.name, CPU, address, nbytes), tensor)] * bool(nbytes), links

    def describe(self, tensor: Any) -> str:
        if (nbytes := _length(tensor)) is not None:
            return f"{format_size(nbytes)} of bytes"
        array = self._array
        return f"NumPy {shaped(array.dtype.__get__(tensor), array.shape.__get__(tensor))}"


def _length(data: Any) -> int | None:
    for cls in (bytes, bytearray):
        if derives(cls, type(data)):
            return cls.__len__(data)
    return None
