"""Storing cache entries on the function that they belong to.

Python has no table that holds a value for only as long as something else holds the key. In a
`WeakKeyDictionary`, a result that refers to its function keeps both for ever. So the function owns
its table, and the cache has only weak references. Function and result then form an ordinary cycle.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from weakref import ref

from elbowroom.compiles.keys import BOUND, EXACT, Key, spell
from elbowroom.compiles.kinds import KEPT_AS, Role, binds_arguments, kind_of
from elbowroom.compiles.state import State
from elbowroom.compiles.unrolled import Unrolled, unroll

UNROLL_AFTER = 256
"""Unrolling costs about as much as it saves in this many hits."""
_MOST_UNROLLED = 20_000
_MOST_SPELLINGS = 16
_ownerless: set[Table] = set()
"""The tables of owners that take no attributes."""


class _StoredKey(tuple[object, ...]):
    """A key that keeps its hash, so that it can be removed after a value in it has changed."""

    def __init__(self, key: Key) -> None:
        self._hash = hash(key)

    def __hash__(self) -> int:
        return self._hash


class Entry:
    """A result. It leaves its table when one of the pinned objects dies."""

    __slots__ = (
        "__weakref__",
        "function",
        "handle",
        "keys",
        "others",
        "pins",
        "result",
        "state",
        "table",
    )
    handle: ref[Entry]
    state: State | None
    """What the function read when it was built."""
    others: list[object]
    """The pins of the objects besides the function that `state` starts from."""

    def __init__(self, result: Any, table: Table, function: Key, pinned: Iterable[object]) -> None:
        self.result, self.table, self.function = result, ref(table), function
        self.keys: list[Key] = []
        myself = ref(self)

        def expire(_: object) -> None:
            if (entry := myself()) is not None:
                entry.drop()

        self.pins = {id(one): _pin(one, expire) for one in pinned}

    def pinned(self) -> Iterator[object]:
        return unpinned(self.pins.values())

    def answer_to(self, key: Key) -> None:
        table = self.table()
        if table is not None and key not in table.entries and len(self.keys) < _MOST_SPELLINGS:
            self.keys.append(key := _StoredKey(key))
            table.entries[key] = self

    def drop(self) -> None:
        if (table := self.table()) is not None:
            keys, self.keys, self.table = self.keys, [], _GONE
            for key in keys:
                table.entries.pop(key, None)
            if not table.entries:
                table.detach()


def _pin(thing: object, expire: Callable[[object], None]) -> object:
    try:
        return ref(thing, expire)
    except TypeError:
        return thing  # held, so that nothing else gets its id


def unpinned(pins: Iterable[object]) -> Iterator[object]:
    return (pin() if type(pin) is ref else pin for pin in pins)


class Table:
    """One cache's entries for one owner. Each is there under every key that it answers to."""

    __slots__ = ("__weakref__", "attached", "entries", "owner", "shelf", "unrolled", "walks")

    def __init__(self, owner: object) -> None:
        self.entries: dict[Key, Entry] = {}
        self.attached = True
        self.unrolled: Unrolled | None = None
        self.walks = 0
        shelf = _shelf_of(owner)
        self.shelf = ref(_ownerless if shelf is None else shelf)
        self.owner = None if shelf is None else _weakly(owner)
        (_ownerless if shelf is None else shelf).add(self)

    def walked(self, queue: list[object], roots: int) -> None:
        """Count a key that was made the slow way. `queue` is as `spell` has left it."""
        self.walks += 1
        # Only at powers of two, so that calls that keep changing shape pay ever less for it.
        due = self.walks >= UNROLL_AFTER and self.walks.bit_count() == 1
        if due and len(queue) < _MOST_UNROLLED:
            self.unrolled = unroll(queue[:roots])

    def detach(self) -> None:
        self.attached = False
        if (shelf := self.shelf()) is not None:
            shelf.discard(self)
            owner = self.owner and self.owner()
            if not shelf and owner is not None and vars(owner).get(KEPT_AS) is shelf:
                if isinstance(owner, type):
                    type.__delattr__(owner, KEPT_AS)
                else:
                    vars(owner).pop(KEPT_AS, None)


_GONE: Any = type(None)
"""Stands in for a dead reference."""


def _weakly(owner: object) -> ref[object] | None:
    with suppress(TypeError):
        return ref(owner)
    return None


class _Shelf(set[Table]):
    """An owner's tables, one for each cache. A pickle or a deep copy of the owner leaves it out."""

    __slots__ = ("owner_id",)
    owner_id: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __repr__(self) -> str:
        return "<entries of compile caches>"


class _Attributes(dict[str, object]):
    """An instance dictionary that holds a shelf beside its items."""

    __slots__ = ("shelf",)
    shelf: _Shelf

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _shelf_of(owner: object) -> _Shelf | None:
    attributes = getattr(owner, "__dict__", None)
    if type(attributes) is _Attributes:
        return attributes.shelf
    if attributes is None or not (type(attributes) is dict or isinstance(owner, type)):
        return None
    shelf = attributes.get(KEPT_AS)
    if type(shelf) is _Shelf and shelf.owner_id == id(owner):  # `functools.wraps` copies it
        return shelf
    shelf = _Shelf()
    shelf.owner_id = id(owner)
    if isinstance(owner, type):
        with suppress(TypeError):  # a built-in one
            type.__setattr__(owner, KEPT_AS, shelf)
            return shelf
        return None
    role = kind_of(owner).role
    # An instance's attributes are its value: one more would change its tree structure, its `==`,
    # its copies or what it saves. So its dictionary is swapped, unless someone else has that too.
    is_function = type(owner) is FunctionType or "__wrapped__" in attributes
    is_code = role is Role.MODULE or (role is Role.OBJECT and is_function)
    if not is_code and sys.getrefcount(attributes) <= _references_if_unshared():
        swapped = _Attributes(attributes)
        swapped.shelf = shelf
        with suppress(AttributeError, TypeError):
            object.__setattr__(owner, "__dict__", swapped)
            return shelf
    if role not in (Role.OBJECT, Role.MODULE):
        return None
    attributes[KEPT_AS] = shelf
    return shelf


def _references_if_unshared() -> int:
    def owner() -> None: ...

    attributes = owner.__dict__
    return sys.getrefcount(attributes)


def locate(function: object, pinned: list[object], mode: int = 0) -> tuple[object, Key]:
    """The object that owns a callable's entries, and what tells them from its other ones.

    Methods and partials are made afresh for each use, so what they are made of is their owner.
    """
    if kind_of(function).role not in (Role.METHOD, Role.MODULE) and not binds_arguments(function):
        pinned.append(function)
        return function, ()
    parts: list[object] = []
    key = spell([function], parts, mode | EXACT | BOUND)
    # A callable object's own `==` is not trusted here either, and a record may have no other part.
    if type(function) is partial and (not parts or kind_of(function.func).role is Role.VALUE):
        parts.append(function.func)
        key += (id(function.func),)
    pinned += parts or [function]
    return min(parts, key=_lifetime, default=function), key


def _lifetime(part: object) -> int:
    """Least for what is likely to die first, since it cannot die before the owner does."""
    if isinstance(part, type | Enum | ModuleType) or not hasattr(part, "__dict__"):
        return 4
    if kind_of(part).role in (Role.ARRAY, Role.MODULE):
        return 0
    if type(part) is FunctionType or "__wrapped__" in vars(part):
        return 2 if "<" in getattr(part, "__qualname__", "") else 3
    return 1
