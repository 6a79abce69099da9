"""The step of an optimizer that is not known to work weight by weight.

Nothing says how much it needs. So until a step has been measured, and unless there is plenty of
room, its weights and state are first copied to a temporary file, and put back if it is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from elbowroom.core.errors import BadFile
from elbowroom.torch.optimizers.room import MOST_PER_BYTE, Room, refusing, trained
from elbowroom.torch.tools.stash import Stash
from elbowroom.torch.tools.state import Snapshot

_PLENTY = 1 << 30
"""However small the weights. To copy weights that are far smaller takes no time."""


class _Step(NamedTuple):
    weight_bytes: int
    peak: int


_latest: Any = WeakIdKeyDictionary()


@contextmanager
def guarded(optimizer: Optimizer, room: Room) -> Iterator[None]:
    weight_bytes = sum(map(room.bytes_of, trained(optimizer)))
    latest: _Step | None = _latest.get(optimizer)
    fits = room.spares(max(MOST_PER_BYTE * weight_bytes, _PLENTY))
    if not fits and latest and weight_bytes <= latest.weight_bytes:
        fits = room.can_make(latest.peak)
    with room.finished() if fits else _undone_if_refused(optimizer, room), room.measured() as use:
        yield
    _latest[optimizer] = _Step(weight_bytes, use.peak)


@contextmanager
def _undone_if_refused(optimizer: Optimizer, room: Room) -> Iterator[None]:
    with closing(Stash()) as stash:
        try:
            with refusing(optimizer):
                before = Snapshot(stash, [optimizer])
        except BadFile:  # no room for a copy
            before = None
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
