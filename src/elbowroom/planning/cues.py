"""Victims that a plan names, offered in its order whenever room has to be made.

A plan never evicts by itself. So if a step has more room than the one that was planned, less is
evicted, and if it has less, the online policy finds the rest.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from elbowroom.planning.values import Claim, Value

_LOOK_AHEAD = 32


class Cue(NamedTuple):
    """A value that is not needed between two ticks. A tick is a forward operator or a load."""

    value: int
    since: int
    until: int


class Moves(NamedTuple):
    """What a plan parks."""

    sends: tuple[Cue, ...] = ()
    """From when each value can be sent, up to its eviction."""
    headroom: int = 0
    """Bytes that fetching ahead has to leave free."""


class Cues:
    def __init__(self, cues: Iterable[Cue]) -> None:
        self._waiting = deque(cues)

    def take(
        self,
        tick: int,
        values: Sequence[Callable[[], Value | None]],
        accept: Callable[[Claim], bool] = bool,
    ) -> Claim | None:
        """`values` are those that the step has met so far, by number."""
        waiting = self._waiting
        while waiting and waiting[0].until <= tick:
            waiting.popleft()
        for index, cue in enumerate(islice(waiting, _LOOK_AHEAD)):
            if cue.since <= tick < cue.until and cue.value < len(values):
                value = values[cue.value]()
                claim = None if value is None else value.claim()
                if claim is not None and claim.data is not None and accept(claim):
                    del waiting[index]
                    return claim
        return None
