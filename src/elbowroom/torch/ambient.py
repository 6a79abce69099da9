"""The state outside its arguments that decides what a kernel computes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from elbowroom.torch.private import DETERMINISM, LIBRARY_SETTINGS, Setting

State = tuple[Any, ...]

_SMALLEST_NORMAL = sys.float_info.min
_ALWAYS = [
    Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    Setting(torch.get_default_dtype, torch.set_default_dtype),
]
_ON_CPU = [
    Setting(torch.get_num_threads, torch.set_num_threads),
    # There is no getter, but Python's own arithmetic obeys the same processor flag.
    Setting(lambda: _SMALLEST_NORMAL / 2 == 0, torch.set_flush_denormal),
]


class Ambient:
    """The settings for one kind of device. Pointwise kernels call no library, so read fewer."""

    def __init__(self, device_type: str) -> None:
        basic = _ALWAYS + _ON_CPU * (device_type == "cpu")
        self._settings = [*basic, DETERMINISM, *LIBRARY_SETTINGS[device_type]]
        self._getters = {
            True: [setting.get for setting in basic],
            False: [setting.get for setting in self._settings],
        }

    def read(self, pointwise: bool) -> State:
        return tuple([get() for get in self._getters[pointwise]])

    @contextmanager
    def restored(self, state: State) -> Iterator[None]:
        with ExitStack() as undo:
            for setting, wanted in zip(self._settings, state, strict=False):
                if (now := setting.get()) != wanted:
                    undo.callback(setting.set, now)
                    setting.set(wanted)
            yield
