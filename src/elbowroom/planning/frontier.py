"""What a step would cost under other budgets, and the least that it can have, by the simulator."""

from __future__ import annotations

from math import inf
from typing import Any

from elbowroom.core.errors import BudgetExceeded
from elbowroom.planning.planner import best_outcome
from elbowroom.planning.simulator import Outcome, Simulation
from elbowroom.planning.trace import Need, Trace
from elbowroom.planning.values import Recipe
from elbowroom.report.picture import Point

_UNLIMITED = 1 << 60
_POINTS = 9
_LONG = 8_000
"""Events. A longer trace has only the points that the search for the least room comes by."""
_SEARCH_EFFORT = 60_000
_PRECISION, _PRECISION_IF_LONG = 1.02, 1.2
_MARGIN = 1.02
_MOST_REPLAYS = 20_000
"""Or one for every other event, if that is more."""


def frontier(trace: Trace, overhead: int, floor: int) -> tuple[Point, ...]:
    """`overhead` is what a budget counts beside tensors, and `floor` what those need at least."""
    roomy = _Patient(trace, _UNLIMITED)
    if not _works(plain := roomy.play()) or not (cost := trace.cost):
        return ()
    most, long = max(roomy.wanted, floor, 1), len(trace.events) > _LONG
    tried = {most: plain}
    least = _least_room(trace, floor, tried, _PRECISION_IF_LONG if long else _PRECISION)
    if not long:
        least = min(int(least * _MARGIN), most)
        rooms = {round(least * (most / least) ** (n / (_POINTS - 1))) for n in range(_POINTS)}
        tried = {room: _Patient(trace, room).play() for room in rooms}
    points: list[Point] = []
    for room, first in sorted(tried.items()):
        if not _works(first):  # the online policy can fail with more room than it has managed with
            points.clear()
            continue
        planned = first if long else best_outcome(trace, room, _SEARCH_EFFORT)
        points.append(Point(room + overhead, 1 + first.cost / cost, 1 + planned.cost / cost))
    return tuple(points)


def _least_room(trace: Trace, floor: int, tried: dict[int, Outcome], precision: float) -> int:
    """Adds to `tried`, which starts with a room that works."""
    low, high = max(floor, 1), max(tried)
    while high > low * precision + 1:
        middle = max(round((low * high) ** 0.5), high // 2)
        tried[middle] = _Patient(trace, middle).play()
        low, high = (low, middle) if _works(tried[middle]) else (middle, high)
    return high


def _works(outcome: Outcome) -> bool:
    return outcome.cost < inf and not outcome.doubt


class _Patient(Simulation):
    """Gives up on a room so small that the step would do little else than recompute."""

    def __init__(self, trace: Trace, room: int) -> None:
        super().__init__(trace, room)
        self._replays_left = max(_MOST_REPLAYS, len(trace.events) // 2)
        self.wanted = 0
        """The room in which nothing so far would have had to go."""

    def make_room(self, need: Need, last_try: bool = True) -> bool:
        wanted = self.gauge.level + self._spare + self._ceiling.for_kernel(need)
        self.wanted = max(self.wanted, wanted + self._spare * self.gauge.counts_pages)
        return super().make_room(need, last_try)

    def run(self, recipe: Recipe, inputs: list[Any]) -> list[Any]:
        self._replays_left -= 1
        if self._replays_left < 0:
            raise BudgetExceeded
        return super().run(recipe, inputs)
