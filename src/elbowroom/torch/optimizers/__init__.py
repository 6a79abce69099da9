"""An optimizer's step under a budget. It is all or nothing.

A step is covered if it runs inside a block, or if a block with a `limit` made its gradients.
PyTorch's own optimizers run in `pieces`, and any other is run `whole`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.torch import blocks, cuda, private
from elbowroom.torch.optimizers import pieces, whole
from elbowroom.torch.optimizers.room import Room, dense_parts, refusing, trained

_stepped_after = WeakIdKeyDictionary()
"""For each optimizer, the number of the latest block that had ended before its last step."""


@cache
def watch() -> None:
    """The hook stays, since another thread may be going through the hooks. So does its wrapper."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        private.wrap_running_step(_wrapped)


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    def budgeted_step(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return step(*args, **kwargs)
        return _step(step, *args, **kwargs)

    return budgeted_step


@private.never_compiled
def _step(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    if private.backward_id() != -1 or cuda.is_capturing():
        return step(optimizer, *args, **kwargs)
    closure = args[0] if args else kwargs.get("closure")
    usual = len(args) + len(kwargs) <= 1 and kwargs.keys() <= {"closure"}
    if usual and pieces.is_separable(step, optimizer):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with _covered(optimizer) as room:
            if room is None:
                step(optimizer)
            elif pieces.can_size(optimizer):
                pieces.run(step, optimizer, room)
            else:
                with whole.guarded(optimizer, room):
                    step(optimizer)
        return loss

    with ExitStack() as rest:

        @cache
        def begin() -> None:
            if room := rest.enter_context(_covered(optimizer)):
                rest.enter_context(whole.guarded(optimizer, room))

        if not callable(closure):
            begin()
        elif args:
            args = partial(_then, closure, begin), *args[1:]
        else:
            kwargs["closure"] = partial(_then, closure, begin)
        return step(optimizer, *args, **kwargs)


def _then(closure: Callable[..., Any], begin: Callable[[], None], /, *args: Any, **kw: Any) -> Any:
    """The update begins once the closure has made the gradients."""
    loss = closure(*args, **kw)
    begin()
    return loss


@contextmanager
def _covered(optimizer: Optimizer) -> Iterator[Room | None]:
    """The room on the gradients' device, if a budget covers this step."""
    ended = [one for one in tuple(blocks.ended) if one.number > _stepped_after.get(optimizer, 0)]
    if not (ended or blocks.open_blocks()):
        yield None
        return
    gradients = [part for weight in trained(optimizer) for part in dense_parts(weight.grad)]
    makers = (one for one in reversed(ended) if any(map(one.remains.__contains__, gradients)))
    devices = {gradient.device for gradient in gradients}
    with ExitStack() as stack:
        with refusing(optimizer):
            if maker := next(makers, None):
                stack.enter_context(blocks.Block(maker.settings))
            for device in devices if blocks.open_blocks() else ():
                if device.type == "cuda":  # a block that has named no device moves to it now
                    torch.empty(1, device=device)
        ours = [block for block in blocks.open_blocks() if block.device in devices]
        yield Room(ours[-1], optimizer) if ours else None
    if ended:
        _stepped_after[optimizer] = ended[-1].number
