"""`fit.manage`: finding the frozen weights and the state that the engine may move to a tier."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from elbowroom.core.errors import BadType, BadValue, BudgetExceeded
from elbowroom.core.settings import Settings
from elbowroom.torch import blocks, private
from elbowroom.torch.managers import Manager, all_managers, manager_for
from elbowroom.torch.parts import innermost, parameters_in, sharder_among, sharder_of, weights_of
from elbowroom.torch.private import never_compiled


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
    if manager := manager_for(settings):
        _add(manager, ours, strict)


def manage_all(settings: Settings) -> None:
    """Every module that is built or copied, and every optimizer that steps, from now on."""
    if (manager := manager_for(settings)) is None:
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
    for manager in all_managers():
        manager.refresh()


def manager_of(optimizer: Optimizer) -> Manager | None:
    for manager in reversed(all_managers()):
        if manager.takes_all:
            _add(manager, [optimizer], strict=False)
        if manager.things.get(optimizer):
            return manager
    return None


def _add(manager: Manager, things: Iterable[nn.Module | Optimizer], strict: bool) -> None:
    """What is sharded is refused if `strict`, and otherwise left as it is."""
    new = [one for thing in things for one in innermost(thing) if one not in manager.things]
    sharders = list(map(sharder_of, new))
    for thing, sharder in zip(new, sharders, strict=True):
        if sharder and strict:
            raise BadValue(
                f"cannot manage this {type(thing).__name__}: {sharder} shards its tensors, and "
                "has an offload of its own. Leave out fit.manage; the budget still holds."
            )
    for thing, sharder in zip(new, sharders, strict=True):
        manager.things[thing] = not sharder
        if isinstance(thing, nn.Module) and not (sharder or strict or thing.training):
            manager.take(parameters_in(thing), are_state=False)  # TRL freezes no reference model
        if isinstance(thing, Optimizer) and not sharder:
            thing.register_load_state_dict_pre_hook(_before_loading)
    if new:
        _make_room(manager.settings, manager.refresh())


def _make_room(settings: Settings, tensors: list[Tensor]) -> None:
    """If they cannot be brought under the limit, the first step will say so."""
    if blocks.open_blocks():
        return
    cards = [_block(settings, card) for card in {one.device for one in tensors if one.is_cuda}]
    for block in cards or [blocks.Block(settings)]:
        with suppress(BudgetExceeded), block:
            pass


def _block(settings: Settings, device: torch.device) -> blocks.Block:
    return blocks.Block(replace(settings, device=settings.device or str(device)))


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    """`load_state_dict` would copy all of the state to the card at once."""
    weights = weights_of(optimizer)
    numbers = [one for group in saved["param_groups"] for one in group["params"]]
    cards = {at: one.device for at, one in zip(numbers, weights, strict=False) if one.is_cuda}
    if not cards or (manager := manager_of(optimizer)) is None:
        return None
    state = dict(saved["state"])
    with _block(manager.settings, next(iter(cards.values()))):
        for number in [number for number in state if number in cards]:
            state[number] = entries = dict(state[number])
            for name, one in entries.items():
                if isinstance(one, Tensor) and one.dim():
                    entries[name] = one.to(cards[number])
                    manager.take([entries[name]], are_state=True)
    return saved | {"state": state}
