"""What the call stack says about a refused step."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from elbowroom.torch import private
from elbowroom.torch.private import compiler


class Stack(NamedTuple):
    model: nn.Module | None
    """The outermost module that is being called."""
    optimizer: Optimizer | None
    """The one whose closure this is."""
    backward_depth: int
    in_custom_forward: bool
    """Grad mode is off in one, as in all compiled code, though the step trains."""
    in_vmap: bool
    in_other_backend: bool
    """In the forward of a graph that something else than Inductor has compiled."""


def read_stack(thread: int) -> Stack:
    """`thread` is the block's. On a card, backward runs on another."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if thread != threading.get_ident() and thread in sys._current_frames():
        frames += [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    calls = [frame for frame in frames if frame.f_code is private.MODULE_CALL]
    steps = [frame for frame in frames if frame.f_code.co_name == "budgeted_step"]
    return Stack(
        model=calls[-1].f_locals["self"] if calls else None,
        optimizer=steps[0].f_locals["optimizer"] if steps else None,
        backward_depth=private.backward_depth(frames),
        in_custom_forward=any(map(_is_custom_forward, frames)),
        in_vmap=private.is_in_vmap(frames),
        in_other_backend=compiler.runs_other_backend(frames),
    )


def _is_custom_forward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",)
