"""Context managers that are decorators too."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import ParamSpec, TypeVar

from elbowroom.core.errors import BadType
from elbowroom.core.tracebacks import our_frames_hidden

_P = ParamSpec("_P")
_R = TypeVar("_R")


def decorate(
    function: Callable[_P, _R], scope: AbstractContextManager[object, None], name: str
) -> Callable[_P, _R]:
    """`function`, with each call inside `scope`. `name` is what an error calls the scope."""
    return decorate_anew(function, lambda: scope, name)


def decorate_anew(
    function: Callable[_P, _R], make: Callable[[], AbstractContextManager[object]], name: str
) -> Callable[_P, _R]:
    """The same with a new scope for each call, since calls can overlap."""
    if (
        inspect.isgeneratorfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise BadType(
            f"{name} cannot decorate {function!r}, whose body runs after the call has "
            "returned. Use `with` around the step inside it."
        )

    @wraps(function)
    def scoped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with our_frames_hidden, make():
            return function(*args, **kwargs)

    return scoped
