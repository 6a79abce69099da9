"""`measure`: the change in memory over a block."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, Self, TypeVar

from elbowroom.core.errors import BadType
from elbowroom.core.scopes import decorate_anew
from elbowroom.core.sizes import format_change
from elbowroom.leaks.frameworks import uncompiled
from elbowroom.leaks.readings import device_name, snapshot
from elbowroom.report.readings import Snapshot

_P = ParamSpec("_P")
_R = TypeVar("_R")
_log = logging.getLogger("elbowroom")


class Measure:
    """A reusable context manager and decorator. Its figures are those of the last block."""

    def __init__(self, label: str | None, device: str | None) -> None:
        self.label, self._device = label, device
        self.before: Snapshot | None = None
        self.after: Snapshot | None = None
        self._starts: list[Snapshot] = []

    @property
    def change_bytes(self) -> int | None:
        """The signed change in tensor bytes, or in the resident size where there are no tensors."""
        before, after = self.before, self.after
        if before is None or after is None:
            return None
        if before.allocated or after.allocated:
            return (after.allocated or 0) - (before.allocated or 0)
        return (after.resident or 0) - (before.resident or 0)

    @uncompiled
    def __enter__(self) -> Self:
        self.before, self.after = snapshot(self._device), None
        self._starts.append(self.before)
        return self

    @uncompiled
    def __exit__(self, *error: object) -> None:
        before = self._starts.pop()
        after = snapshot(self._device or (before.device if before.device != "cpu" else None))
        if after.device != before.device:  # the block was the first to use the accelerator
            before = Snapshot(after.device, allocated=0, resident=before.resident)
        self.before, self.after = before, after
        _log.info("%s", self)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        if self.label is None:
            self.label = getattr(function, "__qualname__", None)
        return decorate_anew(function, self._one_call, "measure")

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        """A decorated function can be running in several threads."""
        own = Measure(self.label, self._device)
        try:
            with own:
                yield
        finally:
            self.before, self.after = own.before, own.after

    def __str__(self) -> str:
        label = "block" if self.label is None else self.label
        before, after = self.before, self.after
        if before is None or after is None:
            return f"{label}: not measured yet"
        parts = [f"{format_change((after.resident or 0) - (before.resident or 0))} resident"]
        if before.allocated or after.allocated:
            parts.insert(0, f"{format_change(self.change_bytes or 0)} of tensors on {after.device}")
        return f"{label}: {', '.join(parts)}"


def measure(label: str | None = None, *, device: object = None) -> Measure:
    """Log the change in memory over a block or a call, at level INFO of the logger "elbowroom".

    It has `before`, `after` and `change_bytes`: the change in `allocated`, or in `resident` where
    there are no tensors.
    """
    if callable(label):
        raise BadType(
            "measure decorates with its parentheses: write @measure() or @measure(label)."
        )
    return Measure(label, device_name(device))
