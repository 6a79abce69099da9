"""`fit.manage`: finding the frozen weights and the state that the engine may move to a tier."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.core.errors import BadType, BadValue, BudgetExceeded
from elbowroom.core.settings import Settings
from elbowroom.torch import blocks, checkpoints, offload, private
from elbowroom.torch.engine import native
from elbowroom.torch.parts import (
    parameters_in,
    sharder_among,
    sharder_of,
    state_of,
    weights_of,
)
from elbowroom.torch.private import never_compiled
from elbowroom.torch.refusals import steps


class Manager:
    """What one budget manages. It keeps none of it alive."""

    def __init__(self, settings: Settings) -> None:
        self.settings = replace(settings, detail=False)
        self._keeper = native().Keeper(partial(_store_for, self.settings), settings.min_size)
        self._things: Any = WeakIdKeyDictionary()
        """Whether each is managed, or was passed over."""
        self.takes_all = False
        checkpoints.watch()

    def add(self, things: Iterable[nn.Module | Optimizer], strict: bool) -> None:
        """What is sharded is refused if `strict`, and otherwise left as it is."""
        new = [one for thing in things for one in _innermost(thing) if one not in self._things]
        sharders = list(map(sharder_of, new))
        for thing, sharder in zip(new, sharders, strict=True):
            if sharder and strict:
                raise BadValue(
                    f"cannot manage this {type(thing).__name__}: {sharder} shards its tensors, and "
                    "has an offload of its own. Leave out fit.manage; the budget still holds."
                )
        for thing, sharder in zip(new, sharders, strict=True):
            self._things[thing] = not sharder
            if isinstance(thing, nn.Module) and not (sharder or strict or thing.training):
                self.take(parameters_in(thing), are_state=False)  # TRL freezes no reference model
            if isinstance(thing, Optimizer) and not sharder:
                steps.managers[thing] = ref(self)
                thing.register_load_state_dict_pre_hook(_before_loading)
        if new:
            self._make_room(self.refresh())

    def has(self, optimizer: Optimizer) -> bool:
        if self.takes_all:
            self.add([optimizer], strict=False)
        return bool(self._things.get(optimizer))

    def refresh(self) -> list[Tensor]:
        """Take up what has been frozen, made or loaded since."""
        found = []
        for thing in [thing for thing, is_ours in list(self._things.items()) if is_ours]:
            if isinstance(thing, Optimizer):
                found += self.take_state(thing)
            else:
                found += (weights := [one for one in parameters_in(thing) if not one.requires_grad])
                self.take(weights, are_state=False)
        return found

    def take(self, tensors: Iterable[Tensor], are_state: bool) -> None:
        with private.no_torch_function():
            parts = [part for one in tensors for part in private.dense_parts(one)]
        self._keeper.manage(parts, are_state)

    def take_state(self, optimizer: Optimizer, weights: list[Tensor] | None = None) -> list[Tensor]:
        """That of these weights, or else of all."""
        state = state_of(optimizer, list(optimizer.state) if weights is None else weights)
        self._keeper.manage(state, True)
        return state

    def block(self, device: torch.device) -> blocks.Block:
        return blocks.Block(replace(self.settings, device=self.settings.device or str(device)))

    def _make_room(self, tensors: list[Tensor]) -> None:
        """If they cannot be brought under the limit, the first step will say so."""
        if blocks.open_blocks():
            return
        cards = [self.block(card) for card in {one.device for one in tensors if one.is_cuda}]
        for block in cards or [blocks.Block(self.settings)]:
            with suppress(BudgetExceeded), block:
                pass


_managers: WeakKeyDictionary[Settings, Manager] = WeakKeyDictionary()


@never_compiled
def manage(settings: Settings, things: Sequence[object], strict: bool = True) -> None:
    ours = [one for one in things if isinstance(one, nn.Module | Optimizer)]
    if strict and (odd := [one for one in things if not any([one is each for each in ours])]):
        if sharder := sharder_of(odd[0]):
            raise BadValue(f"cannot manage this {type(odd[0]).__name__}: it is {sharder}'s.")
        raise BadType(
            f"manage takes modules and optimizers, as in fit.manage(model, optimizer), not "
            f"{type(odd[0]).__name__}."
        )
    if manager := _manager_for(settings):
        manager.add(ours, strict)


def manage_all(settings: Settings) -> None:
    """Every module that is built or copied, and every optimizer that steps, from now on."""
    if (manager := _manager_for(settings)) is None:
        return
    take, plain = ref(manager), nn.Module.__setstate__

    @never_compiled
    def registered(_: object, __: object, weight: Tensor | None) -> None:
        if (alive := take()) and weight is not None and not sharder_among([weight]):
            alive.take([weight], are_state=False)

    def restored(module: nn.Module, state: Any) -> None:
        plain(module, state)  # type: ignore[no-untyped-call]
        for weight in private.parameters_of(module).values():
            registered(module, None, weight)

    manager.takes_all = True
    nn.modules.module.register_module_parameter_registration_hook(registered)
    nn.Module.__setstate__ = restored  # type: ignore[method-assign]


@never_compiled
def refresh() -> None:
    for manager in list(_managers.values()):
        manager.refresh()


def manager_of(optimizer: Optimizer) -> Manager | None:
    return next((one for one in list(_managers.values())[::-1] if one.has(optimizer)), None)


def _manager_for(settings: Settings) -> Manager | None:
    """`extra` counts nothing that was there on entry, so to move that would gain nothing."""
    if settings.offload is None or settings.extra is not None:
        return None
    if settings not in _managers:
        _managers[settings] = Manager(settings)
    return _managers[settings]


def _store_for(settings: Settings, device: str) -> Any:
    if sys.is_finalizing():
        return None
    try:
        tier = offload.tier_for(settings, torch.device(device))
    except BadValue:  # the tensor is on the host, and the tier is for a card
        return None
    return native().Store(tier, tier.pace)


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    """`load_state_dict` would copy all of the state to the card at once."""
    weights = weights_of(optimizer)
    numbers = [one for group in saved["param_groups"] for one in group["params"]]
    cards = {at: one.device for at, one in zip(numbers, weights, strict=False) if one.is_cuda}
    if not cards or (manager := manager_of(optimizer)) is None:
        return None
    state = dict(saved["state"])
    with manager.block(next(iter(cards.values()))):
        for number in [number for number in state if number in cards]:
            state[number] = entries = dict(state[number])
            for name, one in entries.items():
                if isinstance(one, Tensor) and one.dim():
                    entries[name] = one.to(cards[number])
                    manager.take([entries[name]], are_state=True)
    return saved | {"state": state}


def _innermost(thing: nn.Module | Optimizer) -> list[Any]:
    """Accelerate, Lightning and `ZeroRedundancyOptimizer` wrap the optimizer that has the state."""
    if not isinstance(thing, Optimizer) or sharder_among([thing]):
        return [thing]
    inner = [one for one in vars(thing).values() if isinstance(one, Optimizer) and one is not thing]
    return [found for one in inner for found in _innermost(one)] or [thing]
