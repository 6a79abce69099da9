"""Checking for a framework before its adapter is loaded, and the switch that turns all off."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec

from elbowroom.core.errors import BadValue, MissingFramework
from elbowroom.core.guards import Guard

_OLDEST_TORCH, _OLDEST_JAX = (2, 11), (0, 10)
_YES = {"1", "y", "yes", "t", "true", "on"}
_NO = {"", "0", "n", "no", "f", "false", "off"}

suspended = Guard(False)
"""While it is set, budgets that this thread enters do nothing."""


def require_torch(load: bool = True) -> None:
    if sys.modules.get("torch") is None and find_spec("torch") is None:
        raise MissingFramework(
            'PyTorch is not installed. Install it with: pip install "torch>=2.11"'
        )
    if load:
        version = str(import_module("torch").__version__)
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            raise MissingFramework(f"elbowroom needs PyTorch 2.11 or later, and this is {version}.")


def require_jax() -> None:
    if sys.modules.get("jax") is None and find_spec("jax") is None:
        raise MissingFramework('JAX is not installed. Install it with: pip install "jax>=0.10"')
    version = str(import_module("jax").__version__)
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_JAX:
        raise MissingFramework(f"elbowroom needs JAX 0.10 or later, and this is {version}.")


def disabled() -> bool:
    value = os.environ.get("ELBOWROOM_DISABLE", "")
    word = value.strip().strip("'\"").strip().lower()  # an env file may keep its quotes
    if word not in _YES and word not in _NO:
        raise BadValue(
            f"cannot read ELBOWROOM_DISABLE={value!r}. Use 1, yes, true or on to switch budgets "
            "off, and 0, no, false or off to leave them on."
        )
    return suspended.value or word in _YES
