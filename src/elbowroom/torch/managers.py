"""What each budget manages: the modules and optimizers whose tensors may wait in its tier."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.core.errors import BadValue
from elbowroom.core.settings import Settings
from elbowroom.torch import checkpoints, offload, private
from elbowroom.torch.engine import native
from elbowroom.torch.parts import parameters_in, state_of


class Manager:
    """It keeps none of them alive."""

    def __init__(self, settings: Settings) -> None:
        self.settings = replace(settings, detail=False)
        self._native = native().Manager(partial(_store_for, self.settings), settings.min_size)
        self.things: Any = WeakIdKeyDictionary()
        """Whether each is managed, or was passed over."""
        self.takes_all = False
        checkpoints.watch()

    def refresh(self) -> list[Tensor]:
        """Take up what has been frozen, made or loaded since."""
        found = []
        for thing in [thing for thing, is_ours in list(self.things.items()) if is_ours]:
            if isinstance(thing, Optimizer):
                found += self.take_state(thing)
            else:
                found += (weights := [one for one in parameters_in(thing) if not one.requires_grad])
                self.take(weights, are_state=False)
        return found

    def take(self, tensors: Iterable[Tensor], are_state: bool) -> None:
        with private.no_torch_function():
            parts = [part for one in tensors for part in private.dense_parts(one)]
        self._native.manage(parts, are_state)

    def take_state(self, optimizer: Optimizer, weights: list[Tensor] | None = None) -> list[Tensor]:
        """That of these weights, or else of all."""
        state = state_of(optimizer, list(optimizer.state) if weights is None else weights)
        self._native.manage(state, True)
        return state


_managers: WeakKeyDictionary[Settings, Manager] = WeakKeyDictionary()


def manager_for(settings: Settings) -> Manager | None:
    """`extra` counts nothing that was there on entry, so to move that would gain nothing."""
    if settings.offload is None or settings.extra is not None:
        return None
    if settings not in _managers:
        _managers[settings] = Manager(settings)
    return _managers[settings]


def all_managers() -> list[Manager]:
    """The oldest first."""
    return list(_managers.values())


def is_managed(optimizer: Optimizer) -> bool:
    return any([one.things.get(optimizer) for one in all_managers()])


def _store_for(settings: Settings, device: str) -> Any:
    if sys.is_finalizing():
        return None
    try:
        tier = offload.tier_for(settings, torch.device(device))
    except BadValue:  # the tensor is on the host, and the tier is for a card
        return None
    return native().Store(tier, tier.pace)
