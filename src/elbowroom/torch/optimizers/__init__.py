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

_stepped_after: Any = WeakIdKeyDictionary()
"""For each optimizer, the number of the latest block that had ended before its last step."""


@cache
def watch() -> None:
    """The hook stays, since another thread may be going through the hooks. So does its wrapper."""
    register_optimizer_step_pre_hook(_before_step)


@private.never_compiled
def _before_step(*_: object) -> None:
    if torch.compiler.is_compiling():
        private.break_graph()  # so that this runs. PyTorch's steps begin with a break anyway
    private.wrap_running_step(_wrapped)


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    def budgeted_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if private.dynamo_callback() is None:
            return _step(step, optimizer, *args, **kwargs)
        with _Whole(optimizer) as update:  # each piece would be compiled anew
            update.begin()
            return step(optimizer, *args, **kwargs)

    return private.never_compiled(budgeted_step, callees=False)


class _Whole:
    """Guards a step that runs whole, from when its update begins."""

    @private.never_compiled
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._rest, self._begun = optimizer, ExitStack(), False

    @private.never_compiled
    def begin(self) -> None:
        begun, self._begun = self._begun, True
        if not begun and (room := self._rest.enter_context(_covered(self._optimizer))):
            self._rest.enter_context(whole.guarded(self._optimizer, room))

    def after(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self.begin()
        return loss

    @private.never_compiled
    def __enter__(self) -> _Whole:
        return self

    @private.never_compiled
    def __exit__(self, *error: Any) -> None:
        self._rest.__exit__(*error)


@private.never_compiled
def _step(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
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
    with _Whole(optimizer) as update:
        if not callable(closure):
            update.begin()
        elif args:
            args = partial(update.after, closure), *args[1:]
        else:
            kwargs["closure"] = partial(update.after, closure)
        return step(optimizer, *args, **kwargs)


@contextmanager
def _covered(optimizer: Optimizer) -> Iterator[Room | None]:
    """The room on the gradients' device, if a budget covers this step."""
    ended = [one for one in tuple(blocks.ended) if one.number > _stepped_after.get(optimizer, 0)]
    if not (ended or blocks.open_blocks()) or private.backward_id() != -1 or cuda.is_capturing():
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
        # A trial of the plain step only measures, and the real one will have no pieces.
        ours = [block for block in ours if block.ceilings[0].native.evicts]
        yield Room(ours[-1], optimizer) if ours else None
    if ended:
        _stepped_after[optimizer] = ended[-1].number
