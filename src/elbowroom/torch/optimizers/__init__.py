"""An optimizer's step under a budget. It is all or nothing.

A step is covered if it runs inside a block, or if a block with a `limit` made its gradients.
PyTorch's own optimizers run in `pieces`. Any other, a subclass with its own `step`, a compiled step
and one with sparse gradients run `whole`. A step inside backward, in a `fullgraph` or in a CUDA
graph is left as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elbowroom.core.tracebacks import our_frames_hidden
from elbowroom.torch import blocks, private
from elbowroom.torch.optimizers import pieces, whole
from elbowroom.torch.optimizers.covering import covered
from elbowroom.torch.optimizers.room import Room
from elbowroom.torch.private import never_compiled


@cache
def watch() -> None:
    """The hook stays, since another thread may be going through the hooks. So does its wrapper."""
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        private.wrap_running_step(_wrapped)
    elif _steps_out():
        private.break_graph()


@private.asked_while_tracing
def _steps_out() -> bool:
    """Whether a step that is being compiled is left to Python, as far as a budget needs."""
    return bool(blocks.ended or blocks.any_open()) and private.may_break_graph()


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    second = [*inspect.signature(step).parameters.values()][1:2]
    by_position = any([one.name == "closure" or one.kind is one.VAR_POSITIONAL for one in second])

    def budgeted_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not _steps_out():
            return step(optimizer, *args, **kwargs)
        if private.dynamo_callback() is None:
            with our_frames_hidden:
                return _step(step, by_position, optimizer, args, kwargs)
        with _Whole(optimizer):  # each piece would be compiled anew
            return step(optimizer, *args, **kwargs)

    return never_compiled(budgeted_step, callees=False)


@never_compiled
def _step(
    step: Callable[..., Any], by_position: bool, optimizer: Optimizer, args: Any, kwargs: Any
) -> Any:
    closure = args[0] if args and by_position else kwargs.get("closure")
    usual = len(args) + len(kwargs) <= 1 and kwargs.keys() <= {"closure"}
    if usual and pieces.is_separable(step, optimizer):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with covered(optimizer) as room:
            if room is None:
                step(optimizer)
            elif pieces.can_size(optimizer):
                pieces.run(step, optimizer, room)
            else:
                with whole.guarded(optimizer, room):
                    step(optimizer)
        return loss
    with _Whole(optimizer) as update:
        if callable(closure) and not isinstance(closure, torch.nn.Module):
            if args and by_position:
                args = _Closure(closure, update), *args[1:]
            else:
                kwargs["closure"] = _Closure(closure, update)
        return step(optimizer, *args, **kwargs)


class _NotYet(Exception):
    pass


class _Whole:
    """Guards a step that runs whole, from when its update begins."""

    @never_compiled
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._guards = optimizer, ExitStack()
        self._room: Room | None = None
        self._work = 0.0

    @never_compiled
    def __enter__(self) -> _Whole:
        if self._room is None:
            with ExitStack() as guards:
                if room := guards.enter_context(covered(self._optimizer)):
                    guards.enter_context(whole.guarded(self._optimizer, room))
                    self._room, self._work, self._guards = room, room.work, guards.pop_all()
        return self

    @never_compiled
    def __exit__(self, *error: Any) -> None:
        self._guards.__exit__(*error)

    def put_off(self) -> None:
        """Most steps do nothing before their first closure, which is then any other backward."""
        if self._room is not None and self._room.work == self._work:
            self._room = None
            self._guards.__exit__(_NotYet, _NotYet(), None)


class _Closure:
    def __init__(self, closure: Callable[..., Any], update: _Whole) -> None:
        self.__wrapped__, self._update, self._is_first = closure, update, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_first:
            self._is_first = False
            self._update.put_off()
        loss = self.__wrapped__(*args, **kwargs)
        self._update.__enter__()
        return loss
