"""The module and the source line that an operator was called from, read off the stack."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from weakref import ref

import torch
from torch.nn import Module, UninitializedParameter

from elbowroom.report.places import NOWHERE, Place
from elbowroom.torch import private

_PASSED_OVER = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sys.modules["contextlib"].__file__ or "contextlib",
)


known = [NOWHERE]
"""Every place that has been met. The engine has only their numbers."""
_numbers = {NOWHERE: 0}
_lock = threading.Lock()


class Places:
    """No hook is put on any module, and the locals of the user's own frames are never read."""

    def __init__(self, on_weight: Callable[[torch.Tensor], None]) -> None:
        self._on_weight = on_weight
        self._local = threading.local()

    def here(self, step: int) -> int:
        """The number of this thread's place. A model may change from one `step` to the next."""
        if getattr(self._local, "step", None) != step:
            self._local.step, self._local.names = step, {}
        frame: FrameType | None = sys._getframe(1)
        calls, file, number = [], "", 0
        while frame is not None:
            code = frame.f_code
            if code is private.MODULE_CALL:
                calls.append(frame)
            elif not (file or code.co_filename.startswith(_PASSED_OVER)):
                file, number = code.co_filename, frame.f_lineno
            frame = frame.f_back
        names = self._names_in(calls[-1].f_locals["self"]) if calls else {}
        found = (names.get(id(call.f_locals["self"])) for call in calls)
        return _number(Place(next(filter(None, found), ""), file, number))

    def _names_in(self, model: Module) -> dict[int, str]:
        """For an outermost module, the names of those in it. Both are known by `id`."""
        cached: dict[int, tuple[ref[Module], dict[int, str]]] = self._local.names
        found = cached.get(id(model))
        if found is None or found[0]() is not model:
            found = cached[id(model)] = ref(model), self._walk(model)
        return found[1]

    def _walk(self, model: Module) -> dict[int, str]:
        names: dict[int, str] = {}
        todo = [(type(model).__name__, model)]
        while todo:
            name, module = todo.pop()
            if module is not None and id(module) not in names:
                names[id(module)] = name if module is model else f"{name} ({type(module).__name__})"
                # A step that is refused never meets the weights of its later layers.
                for weight in private.parameters_of(module).values():
                    if weight is not None and not isinstance(weight, UninitializedParameter):
                        self._on_weight(weight)
                children = private.children_of(module).items()
                todo += reversed([(f"{name}.{key}", child) for key, child in children])
        return names


def _number(place: Place) -> int:
    if place not in _numbers:
        with _lock:
            known.append(place)
            _numbers[place] = len(known) - 1
    return _numbers[place]
