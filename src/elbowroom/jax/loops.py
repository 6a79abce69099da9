"""How much a scan should stack for backward.

A step can hand over anything from all its residuals to just its carry. With two levels, only every
n-th carry is kept, and each chunk runs forward again just before its backward, so that memory falls
to the square root of the length (Chen et al. 2016, "Training Deep Nets with Sublinear Memory
Cost"). The steps that are left over make a shorter chunk of their own. To land between two such
ways, the first steps take one and the last steps the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from elbowroom.jax import scans
from elbowroom.jax.choosing import Chooser
from elbowroom.jax.graph import Graph, Node, Origin, Value, Work, total
from elbowroom.jax.pairs import Joined, Pair, origins
from elbowroom.jax.scans import Step, Stretch
from elbowroom.jax.schedule import Schedule

_POINTS = 8
_WORTH_A_SPLIT = 0.02
"""A split doubles the code to compile, so it must save this share of forward's work."""

Way = tuple[Stretch, ...]
"""In the order in which forward runs them."""


class LoopPlanner:
    def __init__(self, pair: Pair, variants: Callable[[Graph], Sequence[Chooser]]) -> None:
        assert pair.forward.loop
        assert pair.backward.loop
        self.pair, self._loop, self._back = pair, pair.forward.loop, pair.backward.loop
        self._joined, self._variants = Joined(pair), variants

    def rewritten(self, share: float | None) -> tuple[Node, Node]:
        """The cheapest pair that needs `share` of the plain one's bytes, or else the smallest."""
        if share is None:
            step = min(self._steps, key=lambda step: (total(step.stacked), step.peak))
            return self._nodes((Stretch(step, self._loop.length),))
        room = share * (total(self.pair.residuals) + self.pair.backward.working)
        ways = self._ways
        best = min(ways, key=lambda way: (max(_nbytes(way), room), _work(way).cost))
        splits = [way for way in self._splits(room) if _nbytes(way) <= room]
        split = min(splits, key=lambda way: _work(way).cost, default=best)
        saving = _work(best).cost - _work(split).cost
        return self._nodes(split if saving > _WORTH_A_SPLIT * self.pair.forward.work.cost else best)

    @cached_property
    def _steps(self) -> list[Step]:
        found = []
        for chooser in self._variants(self._joined.graph):
            choices = [chooser.plain, *chooser.starts]
            leanest = min(choices, key=lambda one: (one.saved, one.peak))
            for start in dict.fromkeys([leanest, chooser.least]):
                spare = chooser.plain.saved - start.saved
                rooms = [start.saved + spare * n * n // _POINTS**2 for n in range(_POINTS)]
                choices += [chooser.saving(start, room) for room in rooms]
            for choice in dict.fromkeys(choices):
                schedule = Schedule(chooser.flow, choice.out)
                found.append(Step(self._joined, self._loop, self._back, schedule, choice.peak))
        scores = [(total(one.stacked), one.peak, one.schedule.recomputed.cost) for one in found]
        best = dict(zip(scores, found, strict=True))
        return [step for score, step in best.items() if not any(_beats(s, score) for s in best)]

    @cached_property
    def _ways(self) -> list[Way]:
        length = self._loop.length
        ways: list[Way] = [(Stretch(step, length),) for step in self._steps]
        return ways + [_chunked(one, length) for one in self._steps if length > 3 and one.stacked]

    def _splits(self, room: float) -> Iterator[Way]:
        """The leaner way comes first, so that its backward finds the other's stacks gone."""
        length = self._loop.length
        lean = [way[-1] for way in self._ways if _nbytes(way) <= room]
        rich = [step for step in self._steps if _nbytes((Stretch(step, length),)) > room]
        for first in lean:
            unit, each = first.chunk or 1, first.nbytes / first.steps
            for step in rich:
                spare = room - max(first.working, Stretch(step, length).working)
                gain = total(step.stacked) - each
                if gain > 0:
                    steps = math.ceil((length - (spare - length * each) / gain) / unit) * unit
                    if 0 < steps < length:
                        yield replace(first, steps=steps), Stretch(step, length - steps)

    def _nodes(self, way: Way) -> tuple[Node, Node]:
        pair, joined, loop, back = self.pair, self._joined, self._loop, self._back
        stretches = way[::-1] if loop.reverse else way
        handed: dict[Value, Origin] = {}
        for one in stretches:
            stacks = [Value(value.aval) for value in one.handed_over]
            handed |= origins(pair, one.step.schedule.flow, stacks, one.sources)
        wanted = {value for one in way for value in one.step.schedule.kept}
        wanted.update(*[one.step.rerun.given for one in way if one.chunk])
        constant: dict[Value, Value] = {}
        sliced: dict[Value, Value] = {}
        for value, (node, place) in joined.outside.items():
            shape = loop if node is pair.forward else back
            if value in wanted and place < shape.constants:
                constant[value] = node.inputs[place]
            elif value in wanted and place >= shape.constants + shape.carries:
                sliced[value] = node.inputs[place]
        carry = pair.backward.inputs[back.constants : back.constants + back.carries]
        first = replace(
            pair.forward,
            outputs=[*pair.results, *handed],
            run=partial(scans.forward, stretches),
            bodies=(),
            working=max([one.step.peak for one in way]),
            origins=handed,
        )
        second = replace(
            pair.backward,
            inputs=[*constant.values(), *carry, *sliced.values(), *handed],
            run=partial(scans.backward, stretches, [*constant], [*sliced]),
            bodies=(),
            working=_working(way),
            recomputed=_work(way),
            evictions=sum(map(_evictions, way)),
        )
        return first, second


def _chunked(step: Step, length: int) -> Way:
    """In the chunks that need least. The short one is first, so its backward runs last."""
    carried, each = total(step.rerun.carried), max(total(step.stacked), 1)
    near = min(math.isqrt(length * carried // each), length // 2)
    sizes = range(max(near // 2, 2), min(2 * near + 2, length // 2) + 1)
    chunk = min(sizes, key=lambda n: (math.ceil(length / n) * carried + n * each, length % n))
    rest = length % chunk
    whole = Stretch(step, length - rest, chunk)
    return (Stretch(step, rest, rest), whole) if rest else (whole,)


def _nbytes(way: Way) -> int:
    return sum([stretch.nbytes for stretch in way]) + _working(way)


def _working(way: Way) -> int:
    return max([stretch.working for stretch in way])


def _work(way: Way) -> Work:
    work = Work()
    for stretch in way:
        work += stretch.step.schedule.recomputed * stretch.steps
        work += stretch.step.rerun.work * stretch.steps if stretch.chunk else Work()
    return work


def _evictions(stretch: Stretch) -> int:
    step = stretch.step
    return stretch.steps * (step.schedule.evictions + len(step.stacked) * bool(stretch.chunk))


def _beats(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return one != other and all([mine <= theirs for mine, theirs in zip(one, other, strict=True)])
