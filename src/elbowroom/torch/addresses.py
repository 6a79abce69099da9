"""Finding, by their values, the addresses that a custom function keeps for its backward."""

from __future__ import annotations

import ctypes
import gc
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.torch import private

_ADDRESSES = range(1 << 22, 1 << 57)
_LARGEST_TABLE = 32 << 10
_MOST_KEPT, _MOST_NAMED = 4096, 512
"""Objects to look at, from a context and from the code of its backward."""
_BARREN = (str, NoneType, type, ModuleType, CodeType, FrameType)

_on_cards: Any = WeakIdKeyDictionary()
"""Each table's version and numbers, since reading one waits for its card."""


def kept_by(context: Any, saved: Iterable[object]) -> tuple[list[int], bool]:
    """In order; and whether all that the context holds was searched."""
    function = private.function_of(context)
    kept, complete = _search([*saved, *vars(context).values()], _MOST_KEPT)
    named, _ = _search([*vars(function).values()], _MOST_NAMED, follows_names=True)
    return sorted({number for number in kept + named if number in _ADDRESSES}), complete


def _search(roots: list[object], most: int, follows_names: bool = False) -> tuple[list[int], bool]:
    """The nearest objects first. It runs none of the user's code."""
    numbers: list[int] = []
    todo, complete = deque(roots), True
    seen: dict[int, object] = {}
    while todo:
        thing: Any = todo.popleft()
        kind = type(thing)
        if issubclass(kind, int):
            numbers.append(int.__int__(thing))
        elif issubclass(kind, float):
            numbers += [float.__int__(thing)] if float.is_integer(thing) else []
        elif not (issubclass(kind, _BARREN) or id(thing) in seen):
            if len(seen) == most:
                return numbers, False
            seen[id(thing)] = thing
            if kind in (dict, list, tuple) and len(thing) > most:
                complete = False
                todo += islice(thing.values() if kind is dict else thing, most)
            else:
                todo += _parts(thing, follows_names)
    return numbers, complete


def _parts(thing: Any, follows_names: bool) -> Iterable[object]:
    kind = type(thing)
    if issubclass(kind, Tensor):
        return [*_table(thing), *vars(thing).values()]
    if kind is FunctionType:
        names = thing.__code__.co_names if follows_names else ()
        named = [thing.__globals__.get(name) for name in names]
        data = [one for one in named if type(one) is FunctionType or not callable(one)]
        return thing.__closure__, thing.__defaults__, thing.__kwdefaults__, *data
    parts = gc.get_referents(thing)
    if kind not in (dict, list, tuple):
        with suppress(TypeError, ValueError, BufferError), memoryview(thing) as view:
            if view.nbytes <= _LARGEST_TABLE:  # of NumPy, ctypes, `array` or `struct`
                parts += thing.flat if view.format == "O" else _words(view.tobytes())
    return parts


def _table(tensor: Tensor) -> list[int]:
    """A descriptor holds its address among bytes."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        return []
    if tensor.is_nested or not private.is_strided(tensor) or tensor.nbytes > _LARGEST_TABLE:
        return []
    start, end = private.extent(tensor)
    if end - start < 8 or end > tensor.untyped_storage().nbytes():
        return []
    if tensor.is_cpu and tensor.is_contiguous():
        return _words(ctypes.string_at(private.address(tensor) + start, end - start))
    version = None if tensor.is_cpu or tensor.is_inference() else private.version_of(tensor)
    if version is None or _on_cards.get(tensor, [None])[0] != version:
        with private.no_modes():
            _on_cards[tensor] = version, _table(tensor.detach().cpu().contiguous())
    numbers: list[int] = _on_cards[tensor][1]
    return numbers


def _words(data: bytes) -> list[int]:
    """A packed structure may have one after a field of four bytes."""
    views = [memoryview(data)[at:][: max(len(data) - at, 0) // 8 * 8].cast("Q") for at in (0, 4)]
    return [word for view in views for word in view if word in _ADDRESSES]
