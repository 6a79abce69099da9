"""`dtr`: MegEngine's switches, a soft threshold that stays on across steps."""

from __future__ import annotations

import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING

from elbowroom.budgets import open_block
from elbowroom.core.errors import BadType, UnknownSetting
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import is_number, parse_size
from elbowroom.report.record import Report

if TYPE_CHECKING:
    from elbowroom.torch.blocks import Block

_SETTINGS = {"eviction_threshold": "threshold", "evictee_minimum_size": "min_size"}
_settings = Settings(threshold=0, min_size=1 << 20)
_blocks: dict[threading.Thread, Block] = {}
_reports = [Report()]


def enable() -> None:
    """Manage this thread's PyTorch code until `disable`. Does nothing if that is so already."""
    thread = threading.current_thread()
    if not (thread in _blocks and _blocks[thread].is_open) and (block := open_block(_settings)):
        _blocks[thread] = block


def disable() -> None:
    """Stop managing this thread. A graph that was built meanwhile can still run backward."""
    if block := _blocks.pop(threading.current_thread(), None):
        try:
            block.close(failed=False)
        finally:
            _reports[0] = block.report()


def report() -> Report:
    """What has happened since this thread's `enable`, or else up to the last `disable`."""
    block = _blocks.get(threading.current_thread())
    return block.report() if block else _reports[0]


class _Switches(ModuleType):
    def __getattr__(self, name: str) -> int:
        return int(getattr(_settings, _field(name)))

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or name in vars(self):
            super().__setattr__(name, value)
            return
        field = _field(name)
        if not (isinstance(value, str) or is_number(value)):
            raise BadType(
                f'dtr.{name} takes bytes or text such as "2GB", not {type(value).__name__}.'
            )
        setattr(_settings, field, parse_size(value))  # type: ignore[arg-type]
        for block in list(_blocks.values()):
            block.reconfigure()

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_SETTINGS]


def _field(name: str) -> str:
    if name not in _SETTINGS:
        raise UnknownSetting(f"dtr has no setting {name!r}. It has {' and '.join(_SETTINGS)}.")
    return _SETTINGS[name]


def give_settings(module_name: str) -> None:
    """Make a module read and write the two settings as attributes."""
    sys.modules[module_name].__class__ = _Switches
