"""Which budget an optimizer's step is under."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from elbowroom.core.settings import Settings
from elbowroom.torch import blocks, cuda, managed, private
from elbowroom.torch.engine import native
from elbowroom.torch.managers import Manager
from elbowroom.torch.optimizers.room import Room, refusing, trained
from elbowroom.torch.private import dense_parts
from elbowroom.torch.refusals.steps import Update, updating


@contextmanager
def covered(optimizer: Optimizer) -> Iterator[Room | None]:
    """The room on the gradients' device, if a budget covers this step."""
    ended = [one for one in tuple(blocks.ended) if id(optimizer) not in one.stepped]
    if private.backward_id() != -1:
        if blocks.any_open():
            native().read_comparisons()  # this backward's gradients are about to be used
        yield None
        return
    if not (ended or blocks.open_blocks()) or cuda.is_capturing():
        yield None
        return
    if manager := managed.manager_of(optimizer):
        manager.take_state(optimizer)
    gradients = [part for weight in trained(optimizer) for part in dense_parts(weight.grad)]
    devices = {gradient.device for gradient in gradients}
    makers = _makers([one for one in ended if torch.device(one.device) in devices], gradients)
    with ExitStack() as stack:
        before = (makers[-1].working, makers[-1].remains) if makers else (0, ())
        stack.enter_context(updating(Update(optimizer, *before)))
        with refusing(optimizer):
            for device in devices if blocks.open_blocks() else ():
                if device.type == "cuda":  # a block that has named no device moves to it now
                    torch.empty(1, device=device)
            for maker in _limiting(makers):
                stack.enter_context(blocks.Block(_with_tier(maker.settings, manager)))
        ours = [block for block in blocks.open_blocks() if block.device in devices]
        # A trial of the plain step only measures, and the real one will have no pieces.
        ours = [block for block in ours if block.ceilings[0].native.evicts]
        yield Room(ours[-1], optimizer, manager) if ours else None
        if manager:
            manager.take_state(optimizer)
    for maker in makers:
        maker.stepped.add(id(optimizer))


def _with_tier(settings: Settings, manager: Manager | None) -> Settings:
    if manager is None:
        return settings
    theirs = manager.settings
    return replace(settings, offload=theirs.offload, offload_limit=theirs.offload_limit)


def _makers(ended: list[blocks.Ended], gradients: list[Tensor]) -> list[blocks.Ended]:
    """Gradients may have been scaled, sharded or copied since. If so, the last backward tells."""
    found = [one for one in ended if any(map(one.remains.__contains__, gradients))]
    if found or not ended or ended[-1].remains.backward < 0:
        return found
    remains, number = ended[-1].remains, private.empty_backward()
    remains.backward = number if number == remains.backward + 1 else -1
    return ended[-1:] if remains.backward >= 0 else []


def _limiting(makers: list[blocks.Ended]) -> list[blocks.Ended]:
    """The last block, and for each other limit the last that ran inside it."""
    inner = {(one.settings.limit, one.device): one for one in makers if makers[-1].encloses(one)}
    return [one for one in reversed(inner.values()) if not _is_overruled(one)]


def _is_overruled(maker: blocks.Ended) -> bool:
    """By a limit that has been entered since, as to try again with more room."""
    later = [one for one in blocks.open_blocks() if one.number > maker.number]
    return any([one.settings.extra is None and str(one.device) == maker.device for one in later])
