"""What a call looked like, in a form that keeps nothing alive, and how two calls differ."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import ref

from elbowroom.compiles.keys import EXACT, spell
from elbowroom.compiles.kinds import Role, is_a, kind_of
from elbowroom.compiles.trees import opened, title
from elbowroom.devices.adapters import shaped, unwrapped

_LISTED = 3
_NUMBERS = bool, int, float, complex
_WITH_SHAPE = "strides", "its parts"
"""Facts that are not worth naming beside a new shape."""
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


@dataclass(frozen=True)
class Look:
    """One array, value, object or container. `text` is for people, and the rest is compared."""

    text: str
    fingerprint: object
    facts: Mapping[str, str] = field(default_factory=dict)
    shape: tuple[object, ...] | None = None
    objects: tuple[ref[object], ...] = ()
    place: str = ""
    """Where it is defined, if it is a function."""

    def is_same(self, other: Look) -> bool:
        # An id says nothing once its object is gone.
        return self.fingerprint == other.fingerprint and all(
            [one() is not None for one in self.objects]
        )


def _code_of(function: object) -> Any:
    """The user's code behind a callable, through decorators, partials and methods."""
    inner: Any = [*unwrapped(function)][-1]
    if not inspect.isfunction(inner):
        inner = inspect.unwrap(getattr(type(inner), "forward", type(inner).__call__))
    return getattr(inner, "__code__", None)


def place_of(function: object) -> str:
    code = _code_of(function)
    return "" if code is None else f"{code.co_filename}:{code.co_firstlineno}"


def looks(path: str, value: object, static: bool) -> dict[str, Look]:
    """By path. Numbers count by their value only if `static`."""
    try:
        return dict(_walk(path, value, static))
    except Exception:  # it has a cycle, say. Watching must not break a call that works
        return {path: Look(f"a {type(value).__name__}", type(value).__name__)}


def _walk(path: str, value: Any, static: bool) -> Iterator[tuple[str, Look]]:
    kind, name = kind_of(value), type(value).__name__
    if kind.role is Role.ARRAY:
        yield path, _array(value, dict(zip(kind.labels(value), kind.read(value), strict=True)))
    elif type(value) in _NUMBERS and not static:
        yield path, Look(f"a Python {name}", name)
    elif is_a(value, "numpy", "generic") and not static:
        yield path, Look(f"a NumPy {name}", name)
    elif type(value) is not partial and (parts := opened(value)) is not None:
        children, data = parts
        size = f" of {len(children)}" if isinstance(value, list | tuple) else ""
        yield path, Look(f"a {name}{size}", (name, size))
        for label, child in children:
            yield from _walk(path + label, child, static)
        if data is not None:
            yield f"the static part of {path}", whole(data)
    else:
        yield path, whole(value)
        for label, state in dict(kind.read(value) if kind.role is Role.MODULE else ()).items():
            yield path + (label or " itself"), Look(state, state)


def _array(array: object, facts: dict[str, Any]) -> Look:
    shape, dtype = tuple(facts.pop("shape")), facts.pop("dtype")
    traced = facts.pop("aval", None) is not None
    texts = {name.lstrip("_"): str(fact) for name, fact in facts.items()}
    texts |= {"dtype": str(dtype).removeprefix("torch."), "being traced": str(traced)}
    if "sharding" in facts and (committed := getattr(array, "committed", None)) is not None:
        texts["being committed to its device"] = str(committed)
    return Look(shaped(dtype, shape), (shape, texts), texts, shape)


def whole(value: object) -> Look:
    """Something that is not taken apart."""
    pinned: list[object] = []
    try:
        fingerprint: object = hash(spell([value], pinned, EXACT))
    except (TypeError, RuntimeError):
        fingerprint = None
    objects = []
    for one in pinned:
        with suppress(TypeError):
            objects.append(ref(one))
    if kind_of(value).role is Role.MODULE:  # its state is compared piece by piece
        fingerprint = id(value)
    inner = [*unwrapped(value)][-1] if callable(value) else None
    if inspect.isfunction(inner):
        return Look(title(inner), fingerprint, objects=(*objects,), place=place_of(value))
    if kind_of(value).role is Role.MODULE or type(value).__repr__ is object.__repr__:
        return Look(f"a {type(value).__name__}", fingerprint, objects=(*objects,))
    text = _short.repr(value)
    # Different values can have one hash, as -1 and -2 do.
    return Look(text, (fingerprint, "" if " at 0x" in text else text), objects=(*objects,))


def the_function(function: object) -> Look:
    """To JAX an equal partial is another function, and so is a method once the last has died."""
    if isinstance(function, partial):
        return Look(title(function), id(function), objects=(ref(function),))
    look = whole(function)
    return replace(look, objects=(ref(function),)) if inspect.ismethod(function) else look


def differences(old: Mapping[str, Look], new: Mapping[str, Look]) -> list[str]:
    """The first few. Nothing is said of what is inside something that was added or replaced."""
    found: list[str] = []
    covered: tuple[str, ...] = ()
    for path in {**new, **old}:
        if path.removeprefix("the static part of ").startswith(covered):
            continue
        if path not in old or path not in new:
            found.append(f"{path} is {'new' if path in new else 'gone'}")
        elif not old[path].is_same(new[path]):
            found.append(f"{path}: {_difference(old[path], new[path])}")
        else:
            continue
        covered += (f"{path}.", f"{path}[", f"{path} ")
    if len(found) > _LISTED:
        found[_LISTED:] = [f"and {len(found) - _LISTED} more"]
    return found


def _difference(old: Look, new: Look) -> str:
    if old.shape is not None and new.shape is not None:
        return ", ".join(_array_differences(old, new))
    if old.place and old.place == new.place:
        return f"same code, new function object ({new.place})"
    if old.text == new.text:
        return f"a new object that looks the same ({new.text})"
    return f"went from {old.text} to {new.text}"


def _array_differences(old: Look, new: Look) -> Iterator[str]:
    before, after = old.shape or (), new.shape or ()
    if len(before) != len(after):
        yield f"went from {old.text} to {new.text}"
    else:
        for axis, (was, now) in enumerate(zip(before, after, strict=True)):
            if was != now:
                yield f"dimension {axis} went from {was} to {now}"
    for name, fact in new.facts.items():
        if old.facts.get(name, fact) != fact and (before == after or name not in _WITH_SHAPE):
            yield f"{name} went from {old.facts[name]} to {fact}"
