"""`compile_cache`: memoize what is built for a function, for as long as the function lives.

An entry has one settled key, in which arguments are bound to their names. It also answers to the
keys of calls just as they were written, which are quicker to make. A hit on one of those takes no
lock. Either way, an entry is used only if what its function reads is as it was.
"""

from __future__ import annotations

import inspect
import operator
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast, overload
from weakref import WeakSet, WeakValueDictionary, finalize, ref

from elbowroom.compiles.keys import BARE, BOUND, EXACT, STATELESS, Key, spell
from elbowroom.compiles.kinds import Role, adapter_for, kind_of, settings
from elbowroom.compiles.orphans import orphans
from elbowroom.compiles.refusals import fault_in, refusal
from elbowroom.compiles.sharing import overlap
from elbowroom.compiles.state import State, holds, own_classes, state_of
from elbowroom.compiles.tables import Entry, Table, locate, unpinned
from elbowroom.compiles.trees import spread, title
from elbowroom.core import registry
from elbowroom.core.errors import BadType, BadValue

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)
_ABSENT = object()
_SETTLED = object()
_WORTH_UNROLLING = 8


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Cached(Protocol[_P, _R_co]):
    """What `compile_cache` makes of a function."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...

    def delete(self, fn: object, /) -> None:
        """Drop the entries for `fn`, and warn if there were none."""

    def clear(self) -> None:
        """Drop all entries, and set the counts to zero."""

    def info(self) -> CacheInfo: ...


class _Cache:
    def __init__(self, build: Callable[..., Any], maxsize: int | None) -> None:
        self.build, self.maxsize = build, maxsize
        self.signature = _signature(build)
        self.defaults = _changeable_defaults(self.signature)
        """They are part of every written key, since a call that leaves one out still gets it."""
        self.hits = self.misses = 0
        self.tables: dict[int, ref[Table]] = {}
        """By the id of the owner."""
        self.order: OrderedDict[ref[Entry], None] = OrderedDict()
        """All entries, with the least recently used first."""
        self._suspects: WeakSet[Entry] = WeakSet()
        """The entries that may keep alive an object that they are keyed by."""
        self._until_sweep = 0
        # Reentrant, since the collector can run a finalizer of the user's at any point.
        self._lock = threading.RLock()
        self._building: WeakValueDictionary[Key, Any] = WeakValueDictionary()
        finalize(self, _drop_all, self.tables).atexit = False
        registry.register(self)

    def fetch(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """Look an entry up by its settled key, and build it if it is not there."""
        bound = self._bind(args, kwargs)
        fn, *rest = bound.args
        pinned: list[object] = []
        arrays: list[object] = []
        try:
            owner, state = locate(fn, pinned)
            function = locate(fn, [], STATELESS)[1]
            parts = [*rest, bound.kwargs]
            key = _SETTLED, state, *settings(), spell(parts, pinned, 0, arrays)
            pinned += own_classes([one for one in parts if kind_of(one).role is Role.NODE])
            written = None
            if arrays and overlap(arrays, _held(fn, pinned)):
                # Its trace could not tell the argument from what the function has anyway.
                key += (spell(arrays, pinned, EXACT),)
            elif args:
                queue = [len(args) - 1, *args[1:], *kwargs, *kwargs.values(), *self.defaults]
                written = state, spell(queue, pinned), *settings()
            hash(key)
        except (TypeError, RuntimeError) as error:
            raise refusal(title(self.build), spread(bound), error) from None
        with self._lock:
            building = self._building.setdefault((id(owner), key), threading.RLock())
        with building:
            with self._lock:
                table = self._table(owner)
                if table is not None and (entry := table.entries.get(key)) is not None:
                    if self.is_current(entry, fn):
                        self.hits += 1
                        return self._use(entry, written)
                    entry.drop()
                self.misses += 1
            table = entry = None
            self._sweep()
            result = self.build(*args, **kwargs)
            others = _besides(fn, pinned)
            reads = state_of(fn, others, self.build, pinned)
            with self._lock:
                entry = self._add(result, owner, function, key, pinned, others, reads)
                return self._use(entry, written)

    def is_current(self, entry: Entry, fn: object) -> bool:
        return entry.state is None or holds(entry.state, fn, unpinned(entry.others), self.build)

    def _sweep(self) -> None:
        """Drop the orphans. The more entries a search leaves, the longer until the next."""
        with self._lock:
            self._until_sweep -= 1
            if self._until_sweep < 0 and self._suspects:
                for entry in (found := orphans(suspects := list(self._suspects))):
                    entry.drop()
                self._until_sweep = (len(suspects) - len(found)) // 2

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> inspect.BoundArguments:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BadType(f"{title(self.build)}(): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        # A default that cannot be keyed is the same in every call, and so need not be.
        for name in bound.arguments.keys() - given:
            if fault_in(bound.arguments[name]) is not None:
                bound.arguments[name] = _ABSENT
        if not bound.args or not callable(bound.args[0]):
            found = f"of type {type(bound.args[0]).__name__}" if bound.args else "missing"
            raise BadType(
                f"the first argument of {title(self.build)} is the function that its result is "
                f"cached for, and this one is {found}."
            )
        return bound

    def _table(self, owner: object) -> Table | None:
        table = self.tables.get(id(owner), type(None))()
        return table if table is not None and table.attached else None

    def _add(
        self,
        result: object,
        owner: object,
        function: Key,
        key: Key,
        pinned: list[object],
        others: list[object],
        state: State | None,
    ) -> Entry:
        while True:
            table = self._table(owner)
            if table is None:
                table = Table(owner)
                self.tables[id(owner)] = ref(table, partial(_forget_table, self.tables, id(owner)))
            entry = Entry(result, table, function, pinned)
            entry.others, entry.state = [entry.pins[id(one)] for one in others], state
            entry.answer_to(key)
            if table.attached:  # or its last entry has expired just now
                break
        if table.owner is None or entry.pins.keys() != {id(owner)}:
            self._suspects.add(entry)
        entry.handle = ref(entry, partial(_forget_entry, self.order))
        self.order[entry.handle] = None
        while self.maxsize is not None and len(self.order) > self.maxsize:
            if (oldest := self.order.popitem(last=False)[0]()) is not None:
                oldest.drop()
        return entry

    def _use(self, entry: Entry, written: Key | None) -> Any:
        if written is not None:
            entry.answer_to(written)
        if entry.handle in self.order:
            self.order.move_to_end(entry.handle)
        return entry.result

    def forget(self, fn: object, /) -> bool:
        if fn is self.build:  # as in `release(build)`
            self.clear()
            return True
        return self._drop(fn)

    def _drop(self, fn: object) -> bool:
        try:
            owner, function = locate(fn, [], STATELESS)
            hash(function)
        except (TypeError, RuntimeError):  # so it was never let in
            return False
        with self._lock:
            table = self._table(owner)
            entries = [] if table is None else list(table.entries.values())
            entries = [entry for entry in entries if entry.function == function]
            for entry in entries:
                entry.drop()
        return bool(entries)

    def delete(self, fn: object, /) -> None:
        if not self._drop(fn):
            warnings.warn(f"{title(self.build)} has nothing cached for {title(fn)}.", stacklevel=2)

    def clear(self) -> None:
        with self._lock:
            _drop_all(self.tables)
            self.order.clear()
            self.hits = self.misses = 0

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, self.maxsize, len(self.order))


def _held(fn: object, pinned: list[object]) -> list[object]:
    """The arrays that are bound in a call's functions, in its modules, or in `fn`'s closure."""
    parts = pinned.copy()
    for cell in getattr(fn, "__closure__", None) or ():
        with suppress(ValueError, TypeError, RuntimeError):  # it is empty, or no tree
            spell([cell.cell_contents], parts, EXACT | BOUND | STATELESS)
    parts += [tensor for part in parts for tensor in kind_of(part).holds(part)]
    return [part for part in parts if kind_of(part).is_real]


def _besides(fn: object, pinned: list[object]) -> list[object]:
    """The objects other than `fn` and its `self`, but for arrays, which have nothing to read."""
    own = kind_of(fn).read(fn) if kind_of(fn).role is Role.METHOD else [fn]
    others = {id(one): one for one in pinned if kind_of(one).role is not Role.ARRAY}
    return [one for place, one in others.items() if place not in map(id, own)]


def _forget_table(tables: dict[int, ref[Table]], owner: int, dead: ref[Table]) -> None:
    if tables.get(owner) is dead:
        del tables[owner]


def _forget_entry(order: OrderedDict[ref[Entry], None], dead: ref[Entry]) -> None:
    order.pop(dead, None)


def _drop_all(tables: dict[int, ref[Table]]) -> None:
    for handle in tables.copy().values():
        if (table := handle()) is not None:
            for entry in list(table.entries.values()):
                entry.drop()


def _signature(build: Callable[..., object]) -> inspect.Signature:
    if (
        inspect.iscoroutinefunction(build)
        or inspect.isgeneratorfunction(build)
        or inspect.isasyncgenfunction(build)
    ):
        raise BadType(f"compile_cache cannot keep what {title(build)} returns, which runs once.")
    try:
        # A wrapper may take other arguments, or give other defaults, than what it wraps.
        return inspect.signature(build, follow_wrapped=False)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def _changeable_defaults(signature: inspect.Signature) -> list[object]:
    fixed = {*BARE, bool, float, type, FunctionType}
    defaults = [one.default for one in signature.parameters.values()]
    return [one for one in defaults if type(one) not in fixed and fault_in(one) is None]


def _hide_from_dynamo(cached: Callable[..., object]) -> None:
    """Inside `torch.compile` a cache runs as plain Python. Its keys would not survive tracing."""
    vars(cached)["_torchdynamo_disable"] = True
    if sys.modules.get("torch") is not None:
        adapter_for("torch").never_compiled(cached)


def _memoize(build: Callable[_P, _R], maxsize: int | None) -> Cached[_P, _R]:
    if not callable(build):
        advice = f" Write @compile_cache(maxsize={build})." if type(build) is int else ""
        raise BadType(f"compile_cache decorates a function, and got {build!r}.{advice}")
    cache = _Cache(build, maxsize)
    tables, touch, defaults = cache.tables, cache.order.move_to_end, cache.defaults

    def cached(fn: object = _ABSENT, /, *args: object, **kwargs: object) -> Any:
        try:
            owner, head = (fn, ()) if type(fn) is FunctionType else locate(fn, [])
            table: Any = tables[id(owner)]()
            queue = [len(args), *args, *kwargs, *kwargs.values()] if kwargs else [len(args), *args]
            if defaults:
                queue += defaults
            key = table.unrolled and table.unrolled(queue)
            if not key:
                key = spell(queue, [])
                if len(queue) > _WORTH_UNROLLING:
                    table.walked(queue, 1 + len(args) + 2 * len(kwargs) + len(defaults))
            entry = table.entries[head, key, *settings()]
            if entry.state is not None and not cache.is_current(entry, fn):
                raise KeyError
            if maxsize is not None:
                touch(entry.handle)
        except (KeyError, AttributeError, TypeError, RuntimeError):
            pass  # the slow way finds it, builds it or says what is wrong
        else:
            cache.hits += 1
            return entry.result
        entry = None  # one that is out of date goes before the build
        _hide_from_dynamo(cached)
        return cache.fetch(args if fn is _ABSENT else (fn, *args), kwargs)

    update_wrapper(cached, build)
    _hide_from_dynamo(cached)
    vars(cached).update(delete=cache.delete, clear=cache.clear, info=cache.info)
    return cast("Cached[_P, _R]", cached)


@overload
def compile_cache(build: Callable[_P, _R], /, *, maxsize: int | None = None) -> Cached[_P, _R]: ...
@overload
def compile_cache(
    *, maxsize: int | None = None
) -> Callable[[Callable[_P, _R]], Cached[_P, _R]]: ...
def compile_cache(build: Any = None, /, *, maxsize: int | None = None) -> Any:
    """Memoize `build(fn, *args, **kwargs)` for as long as `fn` lives, even if the result refers to
    it.

    Threads that ask for one key cause one build, and a build that raises caches nothing. The cache
    has `delete(fn)`, which warns if there was nothing, `clear()` and `info()`. Entries are kept on
    `fn` as `_elbowroom_compiled`, which pickles and deep copies leave out.

    | Argument | Counts by |
    |---|---|
    | Containers, dataclasses, pytrees | Type, static data and children, in order |
    | Hashable values | Type and value: `1`, `1.0` and `True` differ, and all NaNs are one |
    | Arrays | Shape, dtype, device, strides, sharding, `requires_grad` and shared memory |
    | Arrays that `fn` or a partial holds | Identity |
    | A `torch.nn.Module` | Identity, with its layers, their modes and its tensors |
    | Functions, and objects with no `==` | Identity, and what is read of them |
    | Bound methods and partials | What they are made of, so an equal fresh one hits |
    | Anything else | An error that names it |

    The frameworks' own settings count too, such as autocast and `jax_enable_x64`. So do the
    globals, closure variables and attributes that `fn` reads, found in its bytecode and that of its
    callees outside installed packages. `jax.jit` keeps its own trace, so give it what changes as an
    argument.

    Args:
        maxsize: The most entries to keep, over all functions. The least recently used goes first.
            Set it if shapes or numbers are ever new.
    """
    maxsize = count_or_none("maxsize", maxsize)
    return partial(_memoize, maxsize=maxsize) if build is None else _memoize(build, maxsize)


def count_or_none(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise BadType(f"{name} is a whole number or None, and this is {value!r}.")
    if value < 0:
        raise BadValue(f"{name} cannot be negative, and this is {value}.")
    return operator.index(value)
