"""Refusing other threads' training, while the state of the whole process is to be put back."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elbowroom.core.errors import BadValue
from elbowroom.torch import private

_barred: dict[object, tuple[set[threading.Thread], list[str]]] = {}
"""For each use of `training_alone`, the threads that may not train, and the refusals so far."""


@contextmanager
def training_alone() -> Iterator[None]:
    """An optimizer's step on an older thread raises there, and here too at the end."""
    _watch()
    key = object()
    refusals: list[str] = []
    try:
        _barred[key] = set(threading.enumerate()) - {threading.current_thread()}, refusals
        yield
    finally:
        _barred.pop(key, None)
    if refusals:
        raise BadValue(refusals[0])


@cache
def _watch() -> None:
    """The hook stays, since another thread may be going through the hooks."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: object, *_: object) -> None:
    if torch.compiler.is_compiling() or private.backward_id() != -1:  # on autograd's own threads
        return
    for threads, refusals in tuple(_barred.values()):
        if (thread := threading.current_thread()) in threads:
            refusals.append(
                f"the thread {thread.name!r} tried a step of {type(optimizer).__name__} during "
                "largest_batch or verify. They put back the training state of the whole process, "
                "which would undo that step. Call them while no other thread trains."
            )
            raise BadValue(refusals[-1])
