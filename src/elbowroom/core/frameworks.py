"""Checking for a framework before its adapter is loaded, and the switch that turns all off."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

from elbowroom.core.errors import MissingFramework


def require_torch() -> None:
    if sys.modules.get("torch") is None and find_spec("torch") is None:
        raise MissingFramework(
            'PyTorch is not installed. Install it with: pip install "torch>=2.11"'
        )


def disabled() -> bool:
    value = os.environ.get("ELBOWROOM_DISABLE", "")
    return value.strip().lower() not in ("", "0", "false", "no", "off")
