"""The globals, closure variables and attributes that a function reads, as a key.

A trace holds the values that these had, so an entry is good only while they stay. Each path in the
function's code is followed to its end, and so are those of the functions that it leads to. What is
at the end counts as a bound argument does. It may be passed on to any of that code, so an object
there also counts by each attribute that any of it names. No code of the user's runs but `flatten`.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from elbowroom.compiles.keys import BARE, BOUND, EXACT, Key, spell
from elbowroom.compiles.kinds import Role, kind_of
from elbowroom.compiles.paths import Item, Root, Steps, is_library, reads_of

_MISSING: Any = object()
_CALLED = frozenset(["__call__", "forward", "__wrapped__"])
_CONTAINERS = dict, list, set, deque
_MUTATORS = frozenset("add append appendleft clear extend insert update".split())


class State(NamedTuple):
    key: Key
    bindings: list[tuple[dict[str, Any], str, object]] | None
    """If it reads only globals that cannot change in place: while these hold, so does `key`."""


def state_of(
    fn: object, others: Iterable[object], build: object, pinned: list[object]
) -> State | None:
    """None if there is nothing that could change.

    `others` are the call's objects that count by identity, whose attributes `build` may read too.
    """
    walk = _Walk(pinned)
    if type(build) is FunctionType:
        walk.names |= reads_of(build.__code__).names
    walk.start(fn)
    for one in others:
        walk.enter(one)
    walk.finish()
    if walk.objects or not walk.reads_only_constants:
        return State(tuple(walk.key), None)
    return State(tuple(walk.key), walk.bindings) if walk.key else None


class _Walk:
    def __init__(self, pinned: list[object]) -> None:
        self.key: list[object] = []
        self.names = set(_CALLED)
        self.objects: dict[int, object] = {}
        """Those whose attributes may be read by any name."""
        self.bindings: list[tuple[dict[str, Any], str, object]] = []
        self.reads_only_constants = True
        self._pinned = pinned
        self._calls: set[tuple[int, int]] = set()
        self._spelled: dict[int, tuple[int, object]] = {}

    def start(self, fn: Any) -> None:
        role = kind_of(fn).role
        if role is Role.METHOD:
            instance, function = kind_of(fn).read(fn)
            self._call(function, instance)
        elif _is_function(fn) or role is Role.MODULE or isinstance(fn, type):
            self.enter(fn)
        else:
            self.reads_only_constants = False
            for name in _CALLED & _names_on(fn):
                self._follow(fn, (name,))

    def enter(self, value: Any) -> None:
        if id(value) in self.objects or type(value) in BARE or _is_library_module(value):
            return
        role = kind_of(value).role
        if _is_function(value):
            self._call(value)
        elif type(value) is set:
            self._whole(frozenset(value))
        elif role is Role.MODULE:
            self.objects |= {id(layer): layer for layer in value.modules()}
        elif role is not Role.ARRAY and type(value) not in (*_CONTAINERS, tuple, float, bool):
            self.objects[id(value)] = value

    def finish(self) -> None:
        done: dict[int, set[str]] = {}
        size = None
        while size != (size := (len(self.objects), len(self.names))):
            for place, one in list(self.objects.items()):
                old = done.setdefault(place, set())
                for name in sorted(self.names.intersection(_names_on(one)) - old):
                    old.add(name)
                    self.key.append(name)
                    self._follow(one, (name,))

    def _call(self, function: Any, instance: object = _MISSING) -> None:
        if (id(function), id(instance)) in self._calls:
            return
        self._calls.add((id(function), id(instance)))
        if (inner := _own(function).get("__wrapped__")) is not None:
            self._call(inner, instance)
        if type(function) is not FunctionType:
            return None if _is_function(function) else self.enter(function)
        paths, names = reads_of(function.__code__)
        self.names |= names
        for root, name, steps in paths:
            if root is Root.GLOBAL:
                value = function.__globals__.get(name, _MISSING)
                self.bindings.append((function.__globals__, name, value))
                self.reads_only_constants &= _is_constant(value)
                self._follow(value, steps)
            elif root is Root.CLOSURE or instance is not _MISSING:
                self.reads_only_constants = False
                self._follow(instance if root is Root.SELF else _contents(function, name), steps)
        if instance is not _MISSING and "super" in function.__code__.co_names:
            for members in map(vars, _classes(instance)):
                for name in sorted(names & members.keys()):
                    if type(members[name]) is FunctionType:
                        self._call(members[name], instance)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            if defaults and not is_library(function.__code__.co_filename):
                values = defaults.values() if isinstance(defaults, dict) else defaults
                self.reads_only_constants &= all(map(_is_constant, values))
                self._whole(defaults)

    def _follow(self, value: Any, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, Item):
                found = _item(value, step.key)
            elif _is_library_module(value):
                break
            elif step in _MUTATORS and isinstance(value, _CONTAINERS):
                return  # the function only writes to it, as to a log
            else:
                found, is_bound = _attribute(value, step)
                if is_bound:
                    self._whole(found)
                    return self._call(found, value)
            if found is _MISSING:
                break
            value = found
        self._whole(value)

    def _whole(self, value: object) -> None:
        if type(value) in BARE or value is _MISSING:
            self.key.append(value)
        elif id(value) in self._spelled:
            self.key.append(("as at", self._spelled[id(value)][0]))
        elif (role := kind_of(value).role) is Role.OBJECT or (
            role is Role.MODULE and id(value) in self.objects  # its state is in the key already
        ):
            self._pinned.append(value)
            self.key.append(("object", id(value)))
            self.enter(value)
        else:
            self._spelled[id(value)] = len(self.key), value
            parts, pinned = [value], list[object]()
            try:
                hash(key := spell(parts, pinned, EXACT | BOUND))
            except (TypeError, RuntimeError):  # a function is never refused
                key, parts, pinned = (id(value),), [], [value]
            self.key.append(key)
            self._pinned += pinned
            for part in (*parts, *pinned):
                self.enter(part)


def holds(state: State, fn: object, others: Iterable[object], build: object) -> bool:
    if state.bindings is not None:
        for namespace, name, value in state.bindings:
            if namespace.get(name, _MISSING) is not value:
                break
        else:
            return True
    now = state_of(fn, others, build, [])
    return now is not None and now.key == state.key


def own_classes(values: Iterable[object]) -> list[object]:
    """Those of the program's own among the types. Their methods read what a function may."""
    classes = dict.fromkeys(map(type, values))
    return [cls for cls in classes if not _is_library_module(sys.modules.get(cls.__module__))]


def _is_constant(value: object) -> bool:
    is_scalar = type(value) in (*BARE, float, bool) or value is _MISSING
    return is_scalar or _is_function(value) or _is_library_module(value)


def _is_function(value: object) -> bool:
    """A function, or what a library such as JAX has made of one."""
    if type(value) is FunctionType:
        return True
    is_wrapper = kind_of(value).role is Role.OBJECT and "__wrapped__" in _own(value)
    return is_wrapper and _is_library_module(sys.modules.get(type(value).__module__))


def _is_library_module(value: object) -> bool:
    if not issubclass(type(value), ModuleType):
        return False
    own = _own(value)
    return own.get("__name__") != "__main__" and is_library(own.get("__file__") or "<frozen >")


def _contents(function: Any, index: int) -> object:
    with suppress(ValueError):  # the cell is empty
        return function.__closure__[index].cell_contents
    return _MISSING


def _item(value: Any, key: object) -> object:
    if type(value) in (dict, list, tuple):
        with suppress(LookupError, TypeError):
            return value[key]
    return _MISSING


def _own(value: object) -> Mapping[str, Any]:
    with suppress(AttributeError, TypeError):
        own: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
        return own
    return {}


def _classes(value: Any) -> tuple[type, ...]:
    cls: type = value if issubclass(type(value), type) else type(value)
    return cls.__mro__[:-1]


def _names_on(value: object) -> set[str]:
    return set(_own(value)).union(*map(vars, _classes(value)))


def _attribute(value: object, name: str) -> tuple[Any, bool]:
    """It, or else the function that computes it; and whether that gets `value` as its `self`."""
    is_class = issubclass(type(value), type)
    if not is_class and name in (own := _own(value)):
        return own[name], False
    found = next((vars(cls)[name] for cls in _classes(value) if name in vars(cls)), _MISSING)
    if isinstance(found, staticmethod | classmethod):
        return found.__func__, isinstance(found, classmethod)
    if isinstance(found, property | cached_property):
        return found.fget if isinstance(found, property) else found.func, True
    if type(found) is MemberDescriptorType and not is_class:
        with suppress(AttributeError):
            return found.__get__(value), False
    if type(found) is FunctionType:  # a library's may read any attribute
        is_own = not is_library(found.__code__.co_filename) or "__wrapped__" in vars(found)
        return (found, True) if is_own else (_MISSING, False)
    if hasattr(type(found), "__get__"):
        return (found, True) if "__wrapped__" in _own(found) else (_MISSING, False)
    return found, False
