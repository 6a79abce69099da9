"""The step of an optimizer that is not known to work weight by weight.

Nothing says how much it needs. So until a step has been measured, and unless there is plenty of
room, its weights and state are first copied to a temporary file, and put back if it is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.torch.optimizers.room import MOST_PER_BYTE, Room, refusing, trained
from elbowroom.torch.tools.stash import Stash
from elbowroom.torch.tools.state import Snapshot

_PLENTY = 1 << 30
"""However small the weights. To copy weights that are far smaller takes no time."""


class _Steps(NamedTuple):
    """The most that an optimizer's steps have had. A first one's peak includes its new state."""

    weight_bytes: int
    peak: int
    made_state: bool


_measured: Any = WeakIdKeyDictionary()


@contextmanager
def guarded(optimizer: Optimizer, room: Room) -> Iterator[None]:
    weight_bytes = sum(map(room.bytes_of, trained(optimizer)))
    before: _Steps = _measured.get(optimizer, _Steps(-1, 0, True))
    fits = room.spares(max(MOST_PER_BYTE * weight_bytes, _PLENTY))
    fits = fits or (weight_bytes <= before.weight_bytes and room.can_make(before.peak))
    with room.finished() if fits else _undone_if_refused(optimizer, room), room.measured() as use:
        yield
    peak = use.peak if before.made_state else max(use.peak, before.peak)
    _measured[optimizer] = _Steps(max(weight_bytes, before.weight_bytes), peak, use.kept > peak / 8)


@contextmanager
def _undone_if_refused(optimizer: Optimizer, room: Room) -> Iterator[None]:
    with ExitStack() as stack:
        before = None
        with suppress(OSError), refusing(optimizer):  # no room for a copy
            before = Snapshot(stack.enter_context(closing(Stash())), optimizer)
        if before is None:
            with room.finished():
                yield
            return
        with refusing(optimizer):
            try:
                yield
                room.make(0)
            except torch.OutOfMemoryError:
                with room.unrefused():
                    before.restore()
                raise
