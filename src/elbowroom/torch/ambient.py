"""The state outside its arguments that decides what a kernel computes."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from operator import call, eq
from typing import Any, TypeVar

import torch

from elbowroom.torch.operators import MATMULS
from elbowroom.torch.private import DETERMINISM, GRAD_MODE, LIBRARY_SETTINGS, Setting

State = tuple[Any, ...]
_R = TypeVar("_R")

(_SUBNORMAL,) = struct.unpack("<d", (1).to_bytes(8, "little"))
_ALWAYS = [
    GRAD_MODE,
    Setting(torch.get_default_dtype, torch.set_default_dtype),
]
_ON_CPU = [
    Setting(torch.get_num_threads, torch.set_num_threads),
    # There is no getter, but Python's own arithmetic obeys the same processor flag.
    Setting(partial(eq, _SUBNORMAL, 0.0), torch.set_flush_denormal),
]


class Ambient:
    """The settings for one kind of device. Pointwise kernels call no library, so read fewer."""

    def __init__(self, device_type: str) -> None:
        basic = _ALWAYS + _ON_CPU * (device_type == "cpu")
        self._settings = [*basic, *DETERMINISM, *LIBRARY_SETTINGS[device_type]]
        self._getters = {
            True: [setting.get for setting in basic],
            False: [setting.get for setting in self._settings],
        }

    def read(self, pointwise: bool) -> State:
        return tuple(map(call, self._getters[pointwise]))

    def obeyed(self, state: State, name: str) -> tuple[list[Callable[[], Any]], State]:
        """Of the settings in `state`, the getters and values of those that an operator may obey."""
        pairs = [
            (setting.get, value)
            for setting, value in zip(self._settings, state, strict=False)
            if not (name in MATMULS and setting.not_for_matmul)
        ]
        return [get for get, _ in pairs], tuple([value for _, value in pairs])

    def run(self, state: State, function: Callable[[], _R], now: State | None = None) -> _R:
        """Call a function under the settings that `read` gave. `now` are the present ones."""
        now = now or self.read(len(state) < len(self._settings))
        if not (changed := _differences(state, now)):
            return function()
        try:
            for index in changed:
                self._settings[index].set(state[index])
            return function()
        finally:
            for index in reversed(changed):
                self._settings[index].set(now[index])


@lru_cache(maxsize=64)
def _differences(state: State, now: State) -> list[int]:
    return [index for index, wanted in enumerate(state) if now[index] != wanted]
