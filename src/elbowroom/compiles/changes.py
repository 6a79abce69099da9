"""What a call looked like, in a form that keeps nothing alive, and how two calls differ."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import ref

from elbowroom.compiles import statics
from elbowroom.compiles.keys import EXACT, spell
from elbowroom.compiles.kinds import Role, attributes, is_a, kind_of
from elbowroom.compiles.trees import title
from elbowroom.devices.adapters import shaped, unwrapped

_LISTED = 3
_NUMBERS = bool, int, float, complex
_WITH_SHAPE = "strides", "its parts"
"""Facts that are not worth naming beside a new shape."""
_TRANSFORMATION = "optax.GradientTransformation"
_MAKE_IT_ONCE = "each new object compiles again, so make it once, outside the loop"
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
    by_identity: bool = False
    parts: Mapping[str, Look] = field(default_factory=dict)
    """What is inside it, by path. They only serve to say more exactly what changed."""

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
    elif statics.is_code(value):
        yield path, _closure(value, path)
    elif statics.is_graphdef(value):
        yield path, _with_parts(value, path, statics.in_static_data(None, value))
    elif not static and (held := statics.held_static(value)):
        yield from _walk(path, held[0], True)
    elif (parts := statics.taken_apart(value)) is not None:
        children, data = parts
        size = f" of {len(children)}" if isinstance(value, list | tuple) else ""
        yield path, Look(f"a {name}{size}", (name, size))
        for label, child in children:
            yield from _walk(path + label, child, static)
        if data is not None:
            # A small number may be the very object that is in the static data too.
            labels = {label for label, _ in children}
            named = [one for one in statics.in_static_data(value, data) if one[0] not in labels]
            yield f"the static part of {path}", _with_parts(data, path, named)
    elif kind.role is Role.VALUE:
        own = [(f".{name}", one) for name, one in attributes(value).items() if statics.is_code(one)]
        yield path, _with_parts(value, path, own)
    else:
        yield path, whole(value)
        for label, state in dict(kind.read(value) if kind.role is Role.MODULE else ()).items():
            yield path + (label or " itself"), Look(state, state)


def _with_parts(value: object, path: str, named: Iterable[tuple[str, object]]) -> Look:
    parts: dict[str, Look] = {}
    for label, part in named:
        parts |= looks(path + label, part, True)
    return replace(whole(value), parts=parts)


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
    look = partial(Look, fingerprint=fingerprint, objects=(*objects,))
    inner = [*unwrapped(value)][-1] if callable(value) else None
    if statics.is_transformation(value):
        return look(_TRANSFORMATION, by_identity=True)
    if inspect.isfunction(inner):
        return look(title(inner), place=place_of(value), by_identity=True)
    role = kind_of(value).role
    if role is Role.MODULE or type(value).__repr__ is object.__repr__:
        return look(f"a {type(value).__name__}", by_identity=role is Role.OBJECT)
    text = _short.repr(value)
    # Different values can have one hash, as -1 and -2 do.
    return look(text, fingerprint=(fingerprint, "" if " at 0x" in text else text))


def _code(code: object) -> Look:
    """To JAX an equal partial is another function."""
    look = whole(code)
    if isinstance(code, partial):
        return replace(look, fingerprint=id(code), objects=(ref(code),), by_identity=True)
    return look


def _closure(function: object, path: str, but: Container[str] = ()) -> Look:
    held = [(name, one) for name, one in statics.in_function(function) if name not in but]
    return replace(_code(function), parts={f"{name} in {path}": _code(one) for name, one in held})


def the_function(function: object, name: str, arguments: Container[str]) -> Look:
    """To JAX a method is another once the last has died. A partial's keywords are `arguments`."""
    look = _closure(function, name, arguments)
    return replace(look, objects=(ref(function),)) if inspect.ismethod(function) else look


def differences(old: Mapping[str, Look], new: Mapping[str, Look], advise: bool) -> list[str]:
    """The first few. With `advise`, what to do about an object that is made again."""
    found = [*_differences(old, new, {**new, **old})]
    texts = [text for text, _ in found[:_LISTED]]
    if len(found) > _LISTED:
        texts.append(f"and {len(found) - _LISTED} more")
    if advise and any([is_remade for _, is_remade in found[:_LISTED]]):
        texts.append(_MAKE_IT_ONCE)
    return texts


def _differences(
    old: Mapping[str, Look], new: Mapping[str, Look], paths: Iterable[str]
) -> Iterator[tuple[str, bool]]:
    """Nothing is said of what is inside something that was added or replaced."""
    covered: tuple[str, ...] = ()
    for path in paths:
        if path.removeprefix("the static part of ").startswith(covered):
            continue
        if path in old and path in new:
            found = _changes(path, old[path], new[path])
        else:
            found = [(f"{path} is {'new' if path in new else 'gone'}", False)]
        yield from found
        covered += (f"{path}.", f"{path}[", f"{path} ") if found else ()


def _changes(path: str, old: Look, new: Look) -> list[tuple[str, bool]]:
    """Each with whether it is an object that was made again."""
    inner = [*_differences(old.parts, new.parts, filter(old.parts.__contains__, new.parts))]
    if old.is_same(new):
        return [] if new.by_identity else inner
    if inner and not new.by_identity:
        return inner
    is_remade = new.by_identity and (old.text, old.place) == (new.text, new.place)
    return [(f"{path}: {_difference(old, new)}", is_remade), *inner]


def _difference(old: Look, new: Look) -> str:
    if old.shape is not None and new.shape is not None:
        return ", ".join(_array_differences(old, new))
    if old.place and old.place == new.place:
        return f"same code, new function object ({new.place})"
    if old.text == new.text == _TRANSFORMATION:
        return f"a new {_TRANSFORMATION}"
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
