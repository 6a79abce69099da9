"""Run a training step inside a byte budget, with the same gradients.

Names load on first use, since pytest imports this package in every run. PYTEST_DONT_REWRITE
"""

from importlib import import_module as _import
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom import dtr
    from elbowroom import jax as jax
    from elbowroom.batches.largest import largest_batch
    from elbowroom.budgets import Budget, budget
    from elbowroom.compiles.cache import compile_cache
    from elbowroom.compiles.clearing import clear_caches, register_cache
    from elbowroom.compiles.watch import watch_compiles
    from elbowroom.core.errors import (
        BudgetExceeded,
        CannotBuild,
        CannotHold,
        CannotRecompute,
        Error,
        MemoryGrew,
        ThresholdWarning,
        TooManyCompiles,
    )
    from elbowroom.core.guards import Guard, profiling, warming_up
    from elbowroom.core.sizes import format_size, parse_size
    from elbowroom.devices.info import DeviceInfo
    from elbowroom.devices.policy import PrecisionWarning
    from elbowroom.leaks.checker import MemoryChecker
    from elbowroom.leaks.finder import find_leaks
    from elbowroom.leaks.measures import measure
    from elbowroom.leaks.readings import snapshot
    from elbowroom.leaks.releases import release, releasing
    from elbowroom.leaks.survey import holders
    from elbowroom.precisions import (
        Precision,
        describe,
        maybe_bfloat16,
        precision,
        supports_bfloat16,
    )
    from elbowroom.report.readings import Snapshot
    from elbowroom.report.record import Report
    from elbowroom.report.verdict import Verdict
    from elbowroom.verification import verify

__version__ = "0.1.0"

__all__ = [
    "Budget",
    "BudgetExceeded",
    "CannotBuild",
    "CannotHold",
    "CannotRecompute",
    "DeviceInfo",
    "Error",
    "Guard",
    "MemoryChecker",
    "MemoryGrew",
    "Precision",
    "PrecisionWarning",
    "Report",
    "Snapshot",
    "ThresholdWarning",
    "TooManyCompiles",
    "Verdict",
    "budget",
    "clear_caches",
    "compile_cache",
    "describe",
    "dtr",
    "find_leaks",
    "format_size",
    "holders",
    "largest_batch",
    "maybe_bfloat16",
    "measure",
    "parse_size",
    "precision",
    "profiling",
    "register_cache",
    "release",
    "releasing",
    "snapshot",
    "supports_bfloat16",
    "verify",
    "warming_up",
    "watch_compiles",
]

_HOMES = {
    "batches.largest": "largest_batch",
    "budgets": "Budget budget",
    "compiles.cache": "compile_cache",
    "compiles.clearing": "clear_caches register_cache",
    "compiles.watch": "watch_compiles",
    "core.errors": "BudgetExceeded CannotBuild CannotHold CannotRecompute Error MemoryGrew "
    "ThresholdWarning TooManyCompiles",
    "core.guards": "Guard profiling warming_up",
    "core.sizes": "format_size parse_size",
    "devices.info": "DeviceInfo",
    "devices.policy": "PrecisionWarning",
    "integrations.ipython": "load_ipython_extension",
    "leaks.checker": "MemoryChecker",
    "leaks.finder": "find_leaks",
    "leaks.measures": "measure",
    "leaks.readings": "snapshot",
    "leaks.releases": "release releasing",
    "leaks.survey": "holders",
    "precisions": "Precision describe maybe_bfloat16 precision supports_bfloat16",
    "report.readings": "Snapshot",
    "report.record": "Report",
    "report.verdict": "Verdict",
    "verification": "verify",
}

if not TYPE_CHECKING:  # or a misspelt name would pass a type check

    def __getattr__(name):
        if name in ("dtr", "jax"):
            return _import(f"elbowroom.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(_import(f"elbowroom.{home}"), name))
        raise AttributeError(f"module 'elbowroom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
