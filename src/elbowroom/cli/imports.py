"""Waiting for a program to import a module itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Waiter:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self.stop()
                self._then()

            loader.exec_module = exec_module
        return spec

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


@contextmanager
def after_import(name: str, then: Callable[[], None]) -> Iterator[None]:
    """Call `then` as soon as the module has been imported."""
    waiter = _Waiter(name, then)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, waiter)
    try:
        yield
    finally:
        waiter.stop()
