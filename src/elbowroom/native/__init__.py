"""The engine's C++ sources, and the Python that builds and loads them.

Importing this package loads no framework and compiles nothing.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Literal, NamedTuple

from elbowroom.core.errors import CannotBuild
from elbowroom.native import cache, compiler
from elbowroom.native.sources import Sources, Target

SOURCES = Path(__file__).parent
PREBUILT = "prebuilt"
"""The folder beside the sources in which a platform wheel carries its binary."""

_MODULE = f"{__name__}._engine"
_lock = threading.Lock()
_loaded: Any = None


class State(NamedTuple):
    state: Literal["prebuilt", "cached", "not built", "no compiler"]
    path: str | None = None
    problem: str | None = None
    """A sentence on what a build lacks, and another with the command that installs it."""


def load() -> Any:
    """The extension module for this torch and Python, compiled first if there is no binary."""
    global _loaded
    if _loaded is None:
        # Before the lock: importing torch may wait for another thread, or call this from a hook.
        target = Target.current()
        with _lock:
            if _loaded is None:
                _loaded = sys.modules[_MODULE] = load_from(SOURCES, target)
    return _loaded


def load_from(folder: Path, target: Target) -> Any:
    """Load the extension that the sources in `folder` make. Not for two threads at once."""
    sources = Sources.read(folder)
    key = sources.key(target)
    path = _prebuilt(folder, key) or cache.find(target, key) or _build(sources, target, key)
    try:
        spec: Any = spec_from_file_location(_MODULE, path)
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise CannotBuild(
            f"the engine was compiled for {target}, but does not load: {error}\n"
            f"To compile it again, perhaps with another compiler in CXX, delete {path.parent}."
        ) from error
    return module


def state(folder: Path = SOURCES) -> State:
    """What `load` would find. Imports torch, and builds nothing."""
    target = Target.current()
    key = Sources.read(folder).key(target)
    if path := _prebuilt(folder, key):
        return State("prebuilt", str(path))
    if path := cache.find(target, key):
        return State("cached", str(path))
    try:
        compiler.find(target)
    except CannotBuild as error:
        return State("no compiler", problem=str(error))
    return State("not built")


def _prebuilt(folder: Path, key: str) -> Path | None:
    """The wheel's binary, which is trusted as far as the Python beside it."""
    for path in (folder / PREBUILT).glob(f"{key}-*.so"):
        with suppress(OSError):  # it may need a newer C library than this system's
            if cache.is_whole(path):
                ctypes.CDLL(str(path))
                return path
    return None


def _build(sources: Sources, target: Target, key: str) -> Path:
    command = compiler.find(target)
    try:
        folder = cache.writable_folder(target, key)
        with cache.locked(folder):
            if path := cache.find(target, key):  # another process held the lock
                return path
            with suppress(OSError, ValueError):  # stderr may be closed
                print(
                    f"elbowroom: compiling the engine for {target}, once (up to a minute)",
                    file=sys.stderr,
                    flush=True,
                )
            with cache.scratch(folder) as scratch:
                return cache.store(compiler.build(command, sources, target, scratch), folder, key)
    except OSError as error:
        raise CannotBuild(f"the engine could not be built for {target}: {error}") from error


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)  # the thread that held it is not in the child
