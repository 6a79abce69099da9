"""One listener on each framework, there only while a watch is open."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from elbowroom.compiles.changes import Look, looks, place_of, the_function
from elbowroom.compiles.kinds import FRAMEWORKS, adapter_for
from elbowroom.compiles.trees import by_name, title
from elbowroom.core.errors import Error
from elbowroom.core.imports import once_imported
from elbowroom.devices.adapters import unwrapped


@dataclass(frozen=True)
class Sighting:
    """A compile, as any watch sees it."""

    identity: object
    """The same for all compiles of one piece of code."""
    framework: str
    name: str
    place: str
    seconds: float
    function: Look | None
    arguments: dict[str, Look]
    inputs: dict[str, Look]
    """Those of the program. Under `vmap` they have a dimension that the arguments lack."""
    cause: str
    can_raise: bool


Listener = Callable[[Sighting], Error | None]
"""It returns the error to raise, so that every listener hears first."""

_lock = threading.RLock()
_listeners: list[Listener] = []
_hooks = ExitStack()
_hooked: set[ModuleType] = set()


def add(listener: Listener) -> None:
    with _lock:
        _listeners.append(listener)
        if len(_listeners) == 1:
            try:
                for name in FRAMEWORKS:
                    _hooks.enter_context(once_imported(name, partial(_await_compiler, name)))
            except BaseException:
                remove(listener)
                raise


def remove(listener: Listener) -> None:
    with _lock:
        _listeners.remove(listener)
        if not _listeners:
            _hooked.clear()
            _hooks.close()


def _await_compiler(framework: str) -> None:
    """PyTorch imports its compiler on first use, which takes seconds. That is left to it."""
    adapter = adapter_for(framework)
    with _lock:
        if _listeners:
            _hooks.enter_context(once_imported(adapter.COMPILER, partial(_hook, adapter)))


def _hook(adapter: ModuleType) -> None:
    with _lock:
        if _listeners and adapter not in _hooked:
            _hooks.enter_context(adapter.listening(_report))
            _hooked.add(adapter)


def _report(
    framework: str,
    seconds: float,
    *,
    function: Callable[..., object] | None = None,
    source: tuple[str, str] = ("", ""),
    args: Sequence[tuple[object, bool]] = (),
    kwargs: Mapping[str, tuple[object, bool]],
    inputs: Mapping[str, object] | None = None,
    cause: str = "",
    can_raise: bool = True,
) -> None:
    """What the adapters call. Each argument comes with whether numbers in it count by value.

    `source` is the name and the place, for when the function itself is not known.
    """
    name, place = source
    codes: list[object] = []
    if function is not None:
        layers = [*unwrapped(function)]
        name, place = title(layers[-1]), place_of(function)
        if inspect.ismethod(function) and not isinstance(function.__self__, type):
            # Or an inherited one, such as Flax's `apply`, would be one function for all models.
            name = f"{type(function.__self__).__name__}.{name.rpartition('.')[2]}"
        # These tell `jax.grad(loss)` from `loss`, and two lambdas on one line.
        codes = [one.__code__ if inspect.isfunction(one) else type(one).__name__ for one in layers]
        # JAX puts one wrapper around `grad`, `vmap` and the rest, which hides them in its closure.
        codes += [code for one in layers[:-1] for code in _enclosed(one)]
    arguments: dict[str, Look] = {}
    for path, (value, static) in by_name(function, args, kwargs, lambda one: (one, True)):
        arguments |= looks(path, value, static)
    program = {path: looks(path, value, False)[path] for path, value in (inputs or {}).items()}
    seen = None if function is None else the_function(function, name, arguments)
    identity = framework, name, place, *codes
    sighting = Sighting(
        identity, framework, name, place, seconds, seen, arguments, program, cause, can_raise
    )
    errors = [listener(sighting) for listener in list(_listeners)]
    for error in filter(None, reversed(errors)):
        raise error


def _enclosed(wrapper: object) -> Iterator[object]:
    for cell in (wrapper.__closure__ or ()) if inspect.isfunction(wrapper) else ():
        with suppress(ValueError):  # it is empty
            if inspect.isfunction(cell.cell_contents):
                yield cell.cell_contents.__code__
