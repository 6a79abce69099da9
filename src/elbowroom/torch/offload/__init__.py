"""The tiers that a PyTorch step can offload tensors to: a folder, and pinned host memory."""

from __future__ import annotations

import os
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from elbowroom.core.errors import BadValue
from elbowroom.core.settings import Settings
from elbowroom.devices import disks
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.offload.disk import Disk
from elbowroom.torch.offload.pinned import Pinned

_tiers: WeakValueDictionary[tuple[object, ...], MeasuredTier] = WeakValueDictionary()
"""Budgets with the same settings share one. It lasts for as long as they and their graphs do."""


def tier_for(settings: Settings, device: torch.device) -> MeasuredTier:
    key = settings.offload, settings.offload_limit, device, os.getpid()
    if (tier := _tiers.get(key)) is not None:
        return tier
    if isinstance(folder := settings.offload, Path):
        if device.type == "cpu" and disks.is_in_memory(folder):
            raise BadValue(
                f"the folder {str(folder)!r} is kept in memory (tmpfs), so offloading to it would "
                "free nothing on a CPU. Give offload a folder on a disk."
            )
        tier = Disk(folder, device, settings.offload_limit)
    elif device.type == "cpu":
        raise BadValue(
            'offload="host" is for a GPU, and this block computes on the CPU, whose tensors are in '
            "host memory already. Give offload a folder on a disk."
        )
    else:
        tier = Pinned(device, settings.offload_limit)
    _tiers[key] = tier
    return tier
