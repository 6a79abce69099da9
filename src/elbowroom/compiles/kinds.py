"""Classifying arguments for cache keys: as an array, a container, a value or an object.

Containers are those of optree, and of JAX and PyTorch once the program has imported them. They are
opened one level at a time, since the libraries' own tree definitions compare dictionary keys and
static fields with `==`, which takes `1` for `True`.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from functools import cache, cached_property, partial
from importlib import import_module
from operator import attrgetter
from types import BuiltinMethodType, MethodType, MethodWrapperType, ModuleType
from typing import Any
from weakref import finalize

import optree

from elbowroom.core.frameworks import require_torch

FRAMEWORKS = "jax", "torch"
KEPT_AS = "_elbowroom_compiled"
"""The attribute in which a function or an object keeps its entries. It is no part of a key."""
_SCALARS = frozenset([bool, int, float, complex, str, type(None)])
_LOOSELY_EQUAL = "Decimal", "datetime", "time", "PyTreeDef", "PyTreeSpec"
"""Their `==` takes -0 for 0, one time zone for another, or a key of 1 for one of True."""


class Role(Enum):
    ARRAY = auto()
    """`read` gives its shape, its dtype and what else `labels` names."""
    NODE = auto()
    """`read` gives its children, which `labels` names, and its static data."""
    METHOD = auto()
    """`read` gives the instance and the function."""
    VALUE = auto()
    """`read` gives something hashable that is equal only if the values are."""
    OBJECT = auto()
    """It is the same only as itself."""
    MODULE = auto()
    """So is this, and `read` gives the state that counts too, in a dictionary."""


def _nothing(value: object) -> tuple[()]:
    return ()


Extent = tuple[int, int, int]
"""A number for the memory that an array is in, and where in that it starts and ends."""


def _itself(array: object) -> Extent:
    return id(array), 0, 1


@dataclasses.dataclass(frozen=True, slots=True)
class Kind:
    role: Role
    read: Callable[[Any], Any] = _nothing
    labels: Callable[[Any], Sequence[str]] = _nothing
    is_real: bool = False
    """It is an array, and no mere description of one."""
    extent: Callable[[Any], Extent] = _itself
    holds: Callable[[Any], Sequence[object]] = _nothing
    """A module's tensors."""


known: dict[int, Kind] = {}
"""By the id of the type, so that a class made inside a function can die."""


def kind_of(value: object) -> Kind:
    cls = type(value)
    kind = known.get(id(cls))
    if kind is None:
        kind = known[id(cls)] = _array(value) or _callable(value) or _node(value) or _leaf(value)
        finalize(cls, known.pop, id(cls), None).atexit = False
    return kind


def is_a(value: object, module: str, name: str) -> bool:
    """Whether it is of a class in a module that may never have been imported."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(value), cls)


def adapter_for(framework: str) -> ModuleType:
    if framework == "torch":
        require_torch()
        return import_module("elbowroom.torch.tools.compiles")
    return import_module(f"elbowroom.{framework}.compiles")


def _adapters() -> list[ModuleType]:
    return [adapter_for(name) for name in FRAMEWORKS if sys.modules.get(name) is not None]


@cache
def _settings_reader(framework: str) -> Callable[[], object]:
    reader: Callable[[], object] = adapter_for(framework).settings
    return reader


def settings() -> list[object]:
    """Those of each framework in use that change a trace, such as autocast."""
    return [sys.modules.get(name) and _settings_reader(name)() for name in FRAMEWORKS]


# Arrays


def _array(value: object) -> Kind | None:
    if is_a(value, "numpy", "ndarray"):
        facts = "shape", "dtype", "strides"
        return Kind(Role.ARRAY, attrgetter(*facts), lambda _: facts, True, _numpy_extent)
    for adapter in _adapters():
        if found := adapter.array_readers(value):
            labels, read, is_real, extent = found
            return Kind(Role.ARRAY, read, partial(_always, labels), is_real, extent or _itself)
    if all([hasattr(type(value), name) for name in ("__dlpack__", "shape", "dtype")]):
        return Kind(
            Role.ARRAY, _foreign_array, lambda _: ("shape", "dtype", "device", "strides"), True
        )
    return None


def _always(labels: Sequence[str], _: object) -> Sequence[str]:
    return labels


def _numpy_extent(array: Any) -> Extent:
    start = array.__array_interface__["data"][0]
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    low, high = (sum([bound(reach, 0) for reach in reaches]) for bound in (min, max))
    return 0, start + low, start + high + array.itemsize


def _foreign_array(array: Any) -> tuple[object, ...]:
    device = array.place if hasattr(array, "place") else getattr(array, "device", None)
    return tuple(array.shape), str(array.dtype), str(device), str(getattr(array, "strides", ""))


# Callables


def _callable(value: object) -> Kind | None:
    cls = type(value)
    if cls is MethodType or (cls.__name__ == "BoundMethod" and is_a(value, "equinox", "Module")):
        return Kind(Role.METHOD, attrgetter("__self__", "__func__"))
    if cls in (BuiltinMethodType, MethodWrapperType):
        return Kind(Role.METHOD, _built_in)
    if cls is partial:
        return Kind(Role.NODE, _partial)
    if is_a(value, "torch.nn", "Module"):
        adapter = adapter_for("torch")
        return Kind(Role.MODULE, adapter.module_state, holds=adapter.module_tensors)
    return Kind(Role.OBJECT) if issubclass(cls, type) else None


def binds_arguments(value: object) -> bool:
    """Whether it is a kind of partial. A subclass of one may do anything, so it is not."""
    makers = ("jax.tree_util", "equinox")
    others = [getattr(sys.modules.get(name), "Partial", None) for name in makers]
    return any([type(value) is cls for cls in (partial, *others)])


def _built_in(method: Any) -> tuple[object, object]:
    """A method is made anew each time it is looked up, and a function is not."""
    owner = method.__self__
    is_function = owner is None or isinstance(owner, ModuleType)
    return (method, None) if is_function else (owner, method.__qualname__)


def _partial(bound: partial[object]) -> tuple[Collection[object], object]:
    return (), (bound.func, bound.args, bound.keywords)  # what it binds is no mere shape


# Containers


def _node(value: object) -> Kind | None:
    cls = type(value)
    if cls is defaultdict:  # optree's static data for it cannot be hashed
        return Kind(Role.NODE, lambda one: ([dict(one)], one.default_factory), lambda _: [""])
    if (entry := optree.register_pytree_node.get(cls)) is not None:
        if optree.is_namedtuple_class(cls) and hasattr(value, "__dict__"):
            return Kind(Role.NODE, lambda one: (one, attributes(one) or None), _optree_labels)
        return Kind(Role.NODE, partial(_listed, entry.flatten_func), _optree_labels)
    for adapter in _adapters():
        if found := adapter.node_readers(value):
            flatten, labels = found
            children, static = flatten(value)
            if static is not value:  # it is with `jax.tree_util.register_static`
                sized = isinstance(children, tuple | list)
                return Kind(Role.NODE, flatten if sized else partial(_listed, flatten), labels)
    if dataclasses.is_dataclass(cls):
        return Kind(Role.NODE, _record, lambda one: [f".{name}" for name in _fields(one)])
    if issubclass(cls, tuple):
        return Kind(Role.NODE, lambda one: (one, attributes(one) or None), _indices)
    if cls in (slice, range):
        return Kind(Role.NODE, lambda one: ((), (one.start, one.stop, one.step)))
    return None


def _listed(flatten: Callable[[Any], Any], node: object) -> tuple[list[object], object]:
    children, static, *_ = flatten(node)
    return list(children), None if static is type(node) else static


def _optree_labels(node: Any) -> list[str]:
    children = optree.tree_accessors(node, lambda one: one is not node, none_is_leaf=True)
    return [child.codify("") for child in children]


def _indices(items: Sequence[object]) -> list[str]:
    return [f"[{index}]" for index in range(len(items))]


def _record(record: object) -> tuple[Collection[object], object]:
    fields = _fields(record)
    return fields.values(), tuple(fields)


def _fields(record: Any) -> dict[str, object]:
    """Its fields, even those that `==` ignores, and what `__post_init__` has added."""
    names = [field.name for field in dataclasses.fields(record)]
    fields = {name: getattr(record, name, dataclasses.MISSING) for name in names}
    if is_a(record, "flax.linen", "Module"):  # the rest is bookkeeping, with a serial number
        return fields | {"scope": record.scope}
    if isinstance(record, dict | list):
        fields["copy()"] = dict(record) if isinstance(record, dict) else list(record)
    return fields | attributes(record)


def attributes(value: object) -> dict[str, object]:
    """What is in its dictionary and in its slots."""
    cls = type(value)
    state: Any = object.__getstate__(value)
    return {
        name: item
        for part in (state if type(state) is tuple else [state])
        for name, item in (part or {}).items()
        if name != KEPT_AS and not isinstance(getattr(cls, name, None), cached_property)
    }


# Leaves


def _leaf(value: object) -> Kind:
    cls: Any = type(value)
    if is_a(value, "numpy", "generic"):
        return Kind(Role.VALUE, _numpy_scalar)
    if issubclass(cls, float | complex):
        return Kind(Role.VALUE, lambda number: (repr(complex(number)), *attributes(number).items()))
    if cls.__name__ in _LOOSELY_EQUAL:
        return Kind(Role.VALUE, lambda one: (one, repr(one)))
    if cls.__eq__ is object.__eq__ and cls.__hash__ is not None:
        return Kind(Role.OBJECT)
    if not issubclass(cls, Enum) and (hasattr(value, "__dict__") or hasattr(cls, "__slots__")):
        return Kind(Role.VALUE, _with_settings)
    return Kind(Role.VALUE, lambda one: one)


def _with_settings(value: object) -> tuple[object, ...]:
    """Its own `==` takes 1 for True, and misses a change in place, as the key holds the object.

    Private attributes are left out: they are often filled in on first use.
    """
    public = [item for item in attributes(value).items() if not str(item[0]).startswith("_")]
    return value, frozenset([(name, repr(one)) for name, one in public if _is_literal(one)])


def _is_literal(value: Any, depth: int = 8) -> bool:
    if type(value) in (tuple, list, dict) and depth:
        items = value.items() if type(value) is dict else value
        return all([_is_literal(item, depth - 1) for item in items])
    return type(value) in _SCALARS


def _numpy_scalar(scalar: Any) -> tuple[object, ...]:
    # A long double's bytes end in padding, and NaN's have a sign that means nothing.
    inexact = scalar != scalar or scalar.dtype.char in "gG"
    return scalar.dtype, repr(scalar) if inexact else scalar.tobytes()
