"""Choosing what a `cond` saves for backward. Each branch is planned as a step of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax

from elbowroom.jax import private
from elbowroom.jax.choosing import Chooser
from elbowroom.jax.graph import Graph, Node, Origin, Value, bound, read, run, total
from elbowroom.jax.pairs import Joined, Pair, origins
from elbowroom.jax.schedule import Schedule

_Slot = tuple[Any, int]
"""All branches must return the same types, so they share outputs: a type, and which one of it."""


class BranchPlanner:
    def __init__(self, pair: Pair, variants: Callable[[Graph], Sequence[Chooser]]) -> None:
        self.pair, self._variants = pair, variants
        self._branches = [Joined(pair, at) for at in range(len(pair.forward.bodies))]

    @cached_property
    def _choosers(self) -> list[Sequence[Chooser]]:
        return [self._variants(joined.graph) for joined in self._branches]

    def rewritten(self, share: float | None) -> tuple[Node, Node]:
        pair = self.pair
        room = int((share or 0) * max([choosers[0].plain.peak for choosers in self._choosers]))
        branches, working = [], 0
        for joined, choosers in zip(self._branches, self._choosers, strict=True):
            options = [(one, one.within(room)) for one in choosers]
            chooser, choice = min(options, key=lambda two: two[0].rank(two[1], room))
            branches.append(_Branch(joined, Schedule(chooser.flow, choice.out)))
            working = max(working, choice.peak - choice.saved)
        slots = {slot: Value(slot[0]) for branch in branches for slot in branch.slots}
        given = {one: None for branch in branches for one in branch.given().values()}
        made: dict[Value, Origin] = {}
        for one in branches:
            outer = [slots[slot] for slot in one.slots]
            made |= origins(pair, one.schedule.flow, outer, one.slots.values())
        first = replace(
            pair.forward,
            outputs=[*pair.results, *slots.values()],
            run=partial(_switch, [partial(branch.forward, [*slots]) for branch in branches]),
            bodies=(),
            working=working,
            origins=made,
        )
        second = replace(
            pair.backward,
            inputs=[pair.backward.inputs[0], *given, *slots.values()],
            run=partial(_switch, [partial(b.backward, [*given, *slots]) for b in branches]),
            bodies=(),
            # XLA gives a branch's results back only when the whole branch has ended.
            working=working + total(pair.backward.outputs),
            recomputed=max([b.schedule.recomputed for b in branches], key=lambda work: work.cost),
            evictions=max([branch.schedule.evictions for branch in branches]),
        )
        return first, second


class _Branch:
    def __init__(self, joined: Joined, schedule: Schedule) -> None:
        self._joined, self.schedule = joined, schedule
        self.slots: dict[_Slot, Value] = {}
        counts: Counter[Any] = Counter()
        for value in joined.handed_over(schedule.kept):
            self.slots[value.aval, counts[value.aval]] = value
            counts[value.aval] += 1

    def given(self) -> dict[Value, Value]:
        """For what backward reads and no slot holds, the value outside the `cond`."""
        return {
            value: node.inputs[place]
            for value, node, place in self._joined.given(self.schedule.kept)
        }

    def forward(self, slots: list[_Slot], *arrays: Any) -> list[Any]:
        graph = self.schedule.graph
        env = run(graph.nodes[: graph.turn], bound(self._joined.inputs, arrays))
        mine = self.slots
        handed = [env[mine[slot]] if slot in mine else private.blank(slot[0]) for slot in slots]
        return [*read(env, self._joined.results), *handed]

    def backward(self, names: list[Value | _Slot], *arrays: Any) -> list[Any]:
        named = dict(zip(names, arrays, strict=True))
        env = {value: named[outside] for value, outside in self.given().items()}
        env |= {value: named[slot] for slot, value in self.slots.items()}
        return read(self.schedule.backward(env), self._joined.gradients)


def _switch(branches: list[Any], index: Any, *operands: Any) -> Any:
    return jax.lax.switch(index, branches, *operands)
