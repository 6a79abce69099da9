"""What a function's code reads besides its arguments, found in its bytecode."""

from __future__ import annotations

import dis
import os
import sysconfig
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from types import CodeType
from typing import Any, NamedTuple
from weakref import finalize

_LIBRARIES = (
    "<frozen ",
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"


class Root(Enum):
    GLOBAL = auto()
    CLOSURE = auto()
    SELF = auto()


class Item(NamedTuple):
    key: Any


Steps = tuple[str | Item, ...]


class Reads(NamedTuple):
    paths: tuple[tuple[Root, Any, Steps], ...]
    """As for `config.sizes["width"]`. A global is given by its name, and a cell by its index."""
    names: frozenset[str]
    """The attributes that it may read of any object."""


_known: dict[int, Reads] = {}


@cache
def is_library(filename: str) -> bool:
    """Installed code is taken to read nothing that the program changes."""
    folders = filename.split(os.sep)
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return is_installed or filename.startswith(_LIBRARIES)


def reads_of(code: CodeType) -> Reads:
    found = _known.get(id(code))
    if found is None:
        is_own = not is_library(code.co_filename)
        found = _known[id(code)] = _read(code) if is_own else Reads((), frozenset())
        finalize(code, _known.pop, id(code), None).atexit = False
    return found


def _read(code: CodeType) -> Reads:
    """What the code itself writes, such as a count of its traces, is left out."""
    ops = [op for op in _instructions(code) if op.opname != "EXTENDED_ARG"]
    written = {op.argval for op in ops if op.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    first = code.co_varnames[0] if code.co_argcount else None
    paths: dict[tuple[Root, Any, Steps], None] = {}
    for at, op in enumerate(ops):
        if not any([load in op.opname for load in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")]):
            continue
        # One instruction can name two variables. What follows it applies to the second.
        *others, name = op.argval if type(op.argval) is tuple else [op.argval]
        if first in others:
            paths[Root.SELF, None, ()] = None
        if (steps := _steps(ops, at + 1)) is None or name in written:
            continue
        if op.opname == "LOAD_GLOBAL":
            paths[Root.GLOBAL, name, steps] = None
        elif name in code.co_freevars:
            paths[Root.CLOSURE, code.co_freevars.index(name), steps] = None
        elif name == first:
            paths[Root.SELF, None, steps] = None
    names = {op.argval for op in ops if op.opname in (*_ATTRIBUTES, "LOAD_CONST") and _is_name(op)}
    names -= {op.argval for op in ops if op.opname == "STORE_ATTR"}
    return Reads(tuple(paths), frozenset(names))


def _is_name(op: dis.Instruction) -> bool:
    return type(op.argval) is str and op.argval.isidentifier()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _steps(ops: list[dis.Instruction], at: int) -> Steps | None:
    """The attributes and constant subscripts that start here. None if they lead to a write."""
    steps: list[str | Item] = []
    while True:
        op, after = ops[at], ops[min(at + 1, len(ops) - 1)]
        is_constant = op.opname in _CONSTANTS
        if op.opname in _ATTRIBUTES:
            steps.append(op.argval)
            at += 1
        elif is_constant and (after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"):
            steps.append(Item(op.argval))
            at += 2
        else:
            return None if _is_write(ops, at + is_constant) else tuple(steps)


def _is_write(ops: list[dis.Instruction], at: int) -> bool:
    """`a.b += 1` and `a["b"] += 1` start with a copy, but so does `a or b`."""
    if ops[at].opname == "COPY":
        return ops[at + 1].opname in ("COPY", "LOAD_ATTR")
    if ops[at].opname == "STORE_SUBSCR":  # or else the path is that of the subscript
        return ops[at - 1].opname in _CONSTANTS
    return ops[at].opname in ("STORE_ATTR", "DELETE_ATTR")
