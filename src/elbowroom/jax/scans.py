"""Running a scan and its backward scan again, with other values stacked between them.

The steps are divided among several loops. Each reads and writes its rows of the scan's whole
stacks in place, since cutting the stacks up and joining them again would copy them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import jax

from elbowroom.jax import private
from elbowroom.jax.graph import Env, Loop, Node, Value, Work, bound, read, run, total
from elbowroom.jax.pairs import GIVEN, Joined
from elbowroom.jax.schedule import Schedule, tie

Arrays = list[Any]
State = tuple[Arrays, Arrays]
"""A scan's carry, and its stacked results as far as they are written."""
_T = TypeVar("_T")


@dataclass(eq=False)
class Step:
    """One way to run a step of the loop."""

    joined: Joined
    loop: Loop
    back: Loop
    schedule: Schedule
    peak: int
    """What the step needs while it runs."""

    @cached_property
    def stacked(self) -> list[Value]:
        return self.joined.handed_over(self.schedule.kept)

    @cached_property
    def rerun(self) -> Rerun:
        return Rerun(self)

    def forward(
        self, constants: Arrays, state: State, slices: Arrays, at: Any
    ) -> tuple[State, Env]:
        graph, (carry, stacks) = self.schedule.graph, state
        env = bound(self.joined.inputs, [*constants, *carry, *_rows(slices, at)])
        results = read(run(graph.nodes[: graph.turn], env), self.joined.results)
        return (results[: len(carry)], _written(stacks, results[len(carry) :], at)), env

    def backward(self, given: Env, state: State, at: Any) -> State:
        first, (carry, stacks) = self.back.constants, state
        places = range(first, first + len(carry))
        carried = [one for one, place in self.joined.own.items() if place in places]
        results = read(self.schedule.backward(given | bound(carried, carry)), self.joined.gradients)
        return results[: len(carry)], _written(stacks, results[len(carry) :], at)


class Rerun:
    """Forward's steps a second time, to stack for a few of them what backward needs."""

    def __init__(self, step: Step) -> None:
        joined, loop = step.joined, step.loop
        flow = step.schedule.flow
        graph = flow.graph
        ins = joined.inputs[loop.constants : loop.constants + loop.carries]
        following = dict(zip(ins, joined.results, strict=False))
        self.carried: list[Value] = []
        """The carries that it depends on. They are kept at the start of each chunk."""
        self.pinned: list[Value] = []
        """What cannot be made twice, and so is stacked for every step."""
        self.given: list[Value] = []
        nodes: set[Node] = set()
        seen, todo = set(), list(step.stacked)
        while todo:
            if (value := todo.pop()) in seen or value.constant is not None:
                continue
            seen.add(value)
            maker = graph.makers.get(value)
            if value in joined.places:
                self.given.append(value)
            elif maker is None:
                self.carried.append(value)
                todo.append(following[value])
            elif maker in flow.pinned and maker.name != GIVEN:
                self.pinned.append(value)
            else:
                nodes.add(maker)
                todo += maker.inputs
        self.nodes = [node for node in graph.nodes if node in nodes]
        self.work = sum([node.work for node in self.nodes], Work())
        self.places = [ins.index(value) for value in self.carried]
        self._following = [following[value] for value in self.carried]

    def __call__(self, given: Env, carry: Arrays) -> tuple[Arrays, Env]:
        env = run(self.nodes, given | bound(self.carried, carry))
        return read(env, self._following), env


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps that run the same way."""

    step: Step
    steps: int
    chunk: int = 0
    """If not 0, only the carry at the start of each chunk of this many steps is kept."""

    @property
    def _each_chunk(self) -> list[Value]:
        return self.step.rerun.carried if self.chunk else []

    @property
    def _each_step(self) -> list[Value]:
        return self.step.rerun.pinned if self.chunk else self.step.stacked

    @property
    def _chunks(self) -> int:
        return self.steps // self.chunk if self.chunk else 0

    @cached_property
    def handed_over(self) -> list[Value]:
        """What `forward` gives to `backward`."""
        carries = [value.stacked(self._chunks) for value in self._each_chunk]
        return [*carries, *(value.stacked(self.steps) for value in self._each_step)]

    @property
    def sources(self) -> list[Value]:
        """The body's value behind each of `handed_over`."""
        return [*self._each_chunk, *self._each_step]

    @property
    def nbytes(self) -> int:
        """Of `handed_over`."""
        return self._chunks * total(self._each_chunk) + self.steps * total(self._each_step)

    @property
    def working(self) -> int:
        return self.step.peak + self.chunk * total(self.step.stacked) + moved(self.step)

    def forward(
        self, constants: Arrays, state: State, slices: Arrays, start: int
    ) -> tuple[State, Arrays]:
        """`start` is the stretch's first row in the scan's stacks."""
        step = self.step

        def one_step(at: Any, both: tuple[State, Arrays]) -> tuple[State, Arrays]:
            state, env = step.forward(constants, both[0], slices, at)
            return state, _written(both[1], read(env, self._each_step), at - start)

        def one_chunk(number: Any, parts: Any) -> tuple[tuple[State, Arrays], Arrays]:
            (state, kept), carries = parts
            carries = _written(carries, [state[0][at] for at in step.rerun.places], number)
            first = start + number * self.chunk
            return _repeat(step.loop, first, self.chunk, one_step, (state, kept)), carries

        both = state, _blank(self._each_step, self.steps)
        if not self.chunk:
            return _repeat(step.loop, start, self.steps, one_step, both)
        carries = _blank(self._each_chunk, self._chunks)
        (state, kept), carries = self._over_chunks(step.loop, one_chunk, (both, carries))
        return state, [*carries, *kept]

    def backward(
        self, constants: Env, state: State, slices: Env, handed: Arrays, start: int
    ) -> State:
        step, count = self.step, len(self._each_chunk)

        def given(at: Any) -> Env:
            kept = bound(self._each_step, _rows(handed[count:], at - start))
            return constants | bound(slices, _rows(slices.values(), at)) | kept

        def one_step(at: Any, state: State) -> State:
            return step.backward(given(at), state, at)

        def one_chunk(number: Any, state: State) -> State:
            first = start + number * self.chunk
            remade = [value for value in step.stacked if value not in self._each_step]

            def again(at: Any, both: State) -> State:
                carry, env = step.rerun(given(at), both[0])
                return carry, _written(both[1], read(env, remade), at - first)

            def back(at: Any, state: State) -> State:
                return step.backward(
                    given(at) | bound(remade, _rows(stacks, at - first)), state, at
                )

            both = _rows(handed[:count], number), _blank(remade, self.chunk)
            _, stacks = _repeat(step.loop, first, self.chunk, again, both)
            return _repeat(step.back, first, self.chunk, back, state)

        if not self.chunk:
            return _repeat(step.back, start, self.steps, one_step, state)
        return self._over_chunks(step.back, one_chunk, state)

    def _over_chunks(self, loop: Loop, body: Callable[[Any, _T], _T], state: _T) -> _T:
        return _repeat(replace(loop, unroll=1), 0, self._chunks, body, state)


def moved(step: Step) -> int:
    """The bytes of one step's slices and stacked results, of forward and backward."""
    joined, loop, back = step.joined, step.loop, step.back
    own = [one for one, place in joined.own.items() if place >= back.constants + back.carries]
    slices = joined.inputs[loop.constants + loop.carries :]
    return total(
        [*slices, *own, *joined.results[loop.carries :], *joined.gradients[back.carries :]]
    )


def forward(stretches: Sequence[Stretch], *arrays: Any) -> Arrays:
    """`stretches` are in the order of the stacks' first axis."""
    loop, results = stretches[0].step.loop, stretches[0].step.joined.results
    first, second = loop.constants, loop.constants + loop.carries
    constants, slices = [*arrays[:first]], [*arrays[second:]]
    state = [*arrays[first:second]], _blank(results[loop.carries :], loop.length)
    handed = {}
    for at, start in _in_order(stretches, loop):
        state, handed[at] = stretches[at].forward(constants, state, slices, start)
    return [*state[0], *state[1], *(one for at in sorted(handed) for one in handed[at])]


def backward(
    stretches: Sequence[Stretch], constant: list[Value], sliced: list[Value], *arrays: Any
) -> Arrays:
    """`arrays` are those of `constant`, the carry, those of `sliced`, and what was handed over."""
    back, results, rest = stretches[0].step.back, stretches[0].step.joined.gradients, iter(arrays)

    def take(count: int) -> Arrays:
        return [next(rest) for _ in range(count)]

    constants = bound(constant, take(len(constant)))
    state = take(back.carries), _blank(results[back.carries :], back.length)
    slices = bound(sliced, take(len(sliced)))
    handed = [take(len(stretch.handed_over)) for stretch in stretches]
    for turn, (at, start) in enumerate(_in_order(stretches, back)):
        if turn:  # XLA inlines a loop of one round, and could then start its replay too soon
            state, handed[at] = _tied((state, handed[at]))
        state = stretches[at].backward(constants, state, slices, handed[at], start)
    return [*state[0], *state[1]]


def _in_order(stretches: Sequence[Stretch], loop: Loop) -> list[tuple[int, int]]:
    """Each stretch's number, and its first row."""
    found = list(enumerate(accumulate([one.steps for one in stretches[:-1]], initial=0)))
    return found[::-1] if loop.reverse else found


def _repeat(loop: Loop, first: Any, count: int, body: Callable[[Any, _T], _T], state: _T) -> _T:
    """Call `body` for `count` rows from `first` on, in the loop's direction."""

    def advance(done: Any, state: _T) -> _T:
        return body(first + (count - 1 - done if loop.reverse else done), state)

    last: _T = jax.lax.fori_loop(0, count, advance, state, unroll=loop.unroll)
    return last


def _blank(values: Iterable[Value], count: int) -> Arrays:
    return [private.blank(value.stacked(count).aval) for value in values]


def _rows(stacks: Iterable[Any], at: Any) -> Arrays:
    return [
        jax.lax.dynamic_index_in_dim(stack, at, keepdims=False, allow_negative_indices=False)
        for stack in stacks
    ]


def _written(stacks: Arrays, rows: Arrays, at: Any) -> Arrays:
    return [
        jax.lax.dynamic_update_index_in_dim(stack, row, at, 0, allow_negative_indices=False)
        for stack, row in zip(stacks, rows, strict=True)
    ]


def _tied(tree: _T) -> _T:
    arrays, structure = jax.tree.flatten(tree)
    env = {Value(jax.typeof(array)): array for array in arrays}
    tie(env, list(env))
    tied: _T = jax.tree.unflatten(structure, env.values())
    return tied
