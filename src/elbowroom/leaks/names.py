"""What to call each reference from an object, as a person would write it.

Nothing here may run the user's code: no `getattr`, `isinstance`, `repr`, hash or iteration of a
class that is not built in. Attributes are read through the descriptors that C code defines.
"""

from __future__ import annotations

import gc
import reprlib
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    NoneType,
    TracebackType,
)
from typing import Any, NamedTuple

from elbowroom.devices.adapters import derives
from elbowroom.leaks.roots import Rank, frame_label, local_variables
from elbowroom.leaks.scans import Scan

CACHE = ".<lru_cache of "
CACHED: Any = type(lru_cache(len))

class_dict: Callable[[type], Any] = vars(type)["__dict__"].__get__
type_name: Callable[[type], str] = vars(type)["__name__"].__get__
_mro: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__

_SIMPLE = set(map(id, (str, bytes, int, float, bool, NoneType)))
_PLAIN_GETTERS = {
    "builtins": (
        *("__traceback__", "__context__", "__cause__", "args", "__defaults__", "__kwdefaults__"),
        *("__self__", "cell_contents", "obj"),
    ),
    "torch": ("_backward_hooks", "_post_accumulate_grad_hooks"),
}
"""By package, the computed attributes of native types that only return a field."""
_FRAMES = {id(GeneratorType): "gi_frame", id(CoroutineType): "cr_frame"}
_FRAMES[id(AsyncGeneratorType)] = "ag_frame"
_LAYER_TABLES = "_modules", "_sub_layers", "_parameters", "_buffers"
_MACHINERY = {"IPython", "ipykernel", "traitlets", "_pytest", "pluggy", "logging", "threading"}
"""Packages whose objects lead everywhere."""

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class Edge(NamedTuple):
    labels: tuple[str, ...]
    """Empty for a step that a path leaves out, such as one between two nodes of a graph."""
    child: int
    rank: Rank = Rank.USER
    pooled: bool = False
    """The last label is a position that can change from one reading to the next."""


_Named = tuple[tuple[str, ...] | None, object]
"""Labels and a child. With None the child is a container whose contents have been named."""


class Namer:
    """Names the references to the objects whose ids are in `wanted`."""

    def __init__(self, scan: Scan, wanted: Container[int]) -> None:
        self._scan, self._wanted = scan, wanted
        self._layers = [cls for one in scan.adapters if (cls := one.module_type()) is not None]
        self._fields: dict[int, list[tuple[str, Any]]] = {}

    def edges(self, obj: object) -> list[Edge]:
        wanted = self._wanted
        hidden = self._scan.hidden.get(id(obj), ())
        found = [
            Edge((label,) if label else (), id(child), Rank.GRAPH if in_graph else Rank.USER)
            for label, child, in_graph in hidden
            if id(child) in wanted
        ]
        named = {edge.child for edge in found}
        pooled = any([derives(cls, type(obj)) for cls in (set, frozenset, CACHED)])
        for labels, child in (*self._attributes(obj), *self._contents(obj)):
            named.add(id(child))
            if labels is not None and id(child) in wanted:
                found.append(Edge(labels, id(child), _rank(child), pooled))
        rest = [one for one in gc.get_referents(obj) if id(one) in wanted and id(one) not in named]
        for number, child in enumerate({id(one): one for one in rest}.values()):
            if child is type(obj):
                found.append(Edge((".__class__",), id(child), Rank.LIBRARY))
            else:
                label = f".<{type_name(type(child))} {number}>"
                found.append(Edge((label,), id(child), _rank(child), pooled))
        if self._scan.is_node(obj):
            own = f".<{type_name(type(obj))}>"
            return [e._replace(labels=(own, *e.labels)) if e.labels else e for e in found]
        return found

    def _attributes(self, obj: object) -> Iterator[_Named]:
        cls = type(obj)
        if id(cls) not in self._fields:
            self._fields[id(cls)] = _fields(cls)
        for name, descriptor in self._fields[id(cls)]:
            try:
                value = descriptor.__get__(obj)
            except (AttributeError, ValueError):  # an empty slot or cell
                continue
            if name != "__dict__":
                yield (f".{name}",), value
                continue
            if derives(type, cls):
                (value,) = gc.get_referents(value)  # the dictionary behind a class's proxy
            yield None, value
            is_layer = any([derives(layer, cls) for layer in self._layers])
            for key, child in list(dict.items(value)):
                if type(key) is not str or id(child) not in self._wanted:
                    continue
                if is_layer and key in _LAYER_TABLES and derives(dict, type(child)):
                    yield None, child
                    for inner, part in list(dict.items(child)):
                        yield (_layer_label(inner),), part
                else:
                    yield (f".{key}" if key.isidentifier() else f".__dict__[{key!r}]",), child

    def _contents(self, obj: Any) -> Iterator[_Named]:
        cls, wanted = type(obj), self._wanted
        if derives(dict, cls):
            for number, (key, value) in enumerate(list(dict.items(obj))):
                if id(value) in wanted:
                    yield (f"[{_key_text(key, number)}]",), value
                if id(key) in wanted:
                    yield (f".<key {number}>",), key
        for sequence in (list, tuple, deque):
            if derives(sequence, cls):
                # Native code can be filling a list, and only the collector skips its empty slots.
                items = gc.get_referents(obj)[::-1] if cls is list else sequence.__iter__(obj)
                yield from self._numbered("[{}]", list(items))
        if cls is FunctionType and obj.__closure__:
            yield None, obj.__closure__
            own = f".<closure of {obj.__name__}>"
            for name, cell in zip(obj.__code__.co_freevars, obj.__closure__, strict=True):
                yield from _variable((own, f".{name}"), cell)
        elif cls is CACHED:
            yield from self._cached(obj)
        elif cls is TracebackType:
            yield from (((), obj.tb_frame), ((), obj.tb_next))
        elif cls is FrameType:
            yield (), obj.f_back
            yield from _locals(obj, obj)
        elif id(cls) in _FRAMES and (frame := getattr(obj, _FRAMES[id(cls)])) is not None:
            yield from _locals(obj, frame)

    def _numbered(self, form: str, items: Iterable[object], *before: str) -> list[_Named]:
        return [
            ((*before, form.format(number)), item)
            for number, item in enumerate(items)
            if id(item) in self._wanted
        ]

    def _cached(self, cached: Any) -> Iterator[_Named]:
        own = vars(cached)
        name = own.get("__qualname__")
        name = name.replace(".<locals>", "") if type(name) is str else "a function"
        parts = [one for one in gc.get_referents(cached) if one is not own]
        table = [one for one in parts if type(one) is dict][-1]
        skipped = id(table), id(own.get("__wrapped__"))
        entries = {id(one): one for one in (*gc.get_referents(table), *parts)}
        kept = [one for key, one in entries.items() if key in self._wanted and key not in skipped]
        yield None, table
        yield from self._numbered("[{}]", kept, f"{CACHE}{name}>")


def module_of(cls: type) -> str:
    try:
        name = class_dict(type)["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def is_machinery(obj: object) -> bool:
    return module_of(type(obj)).partition(".")[0] in _MACHINERY


def _rank(child: object) -> Rank:
    return Rank.LIBRARY if is_machinery(child) else Rank.USER


def _fields(cls: type) -> list[tuple[str, Any]]:
    if cls is TracebackType or cls is FrameType:
        return []
    found: dict[str, Any] = {}
    for base in _mro(cls):
        plain = _PLAIN_GETTERS.get(module_of(base).partition(".")[0], ())
        for name, field in list(class_dict(base).items()):
            computed = type(field) is GetSetDescriptorType and (name == "__dict__" or name in plain)
            stored = type(field) is MemberDescriptorType and name != "__closure__"
            if (computed or stored) and derives(field.__objclass__, cls):
                found.setdefault(name, field)
    return list(found.items())


def _variable(labels: tuple[str, ...], cell: CellType) -> Iterator[_Named]:
    yield None, cell
    with suppress(ValueError):  # not bound yet
        yield labels, cell.cell_contents


def _locals(owner: object, frame: FrameType) -> Iterator[_Named]:
    own = f".{frame_label(frame)}"
    for name, value in local_variables(frame).items():
        yield (own, f".{name}"), value
    for inner in gc.get_referents(owner):  # cells, and the copy that `locals()` makes
        if type(inner) is CellType or type(inner) is dict:
            yield None, inner


def _layer_label(name: object) -> str:
    if type(name) is not str:
        return "[?]"
    return f".{name}" if name.isidentifier() else f"[{name if name.isdigit() else repr(name)}]"


def _key_text(key: Any, number: int) -> str:
    parts = key if type(key) is tuple else (key,)
    if all([id(type(part)) in _SIMPLE for part in parts]):
        with suppress(ValueError):  # an integer too long to print
            return _brief.repr(key)
    return f"<{type_name(type(key))} {number}>"
