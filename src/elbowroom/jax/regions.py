"""Choosing what a `shard_map` saves for backward. Its body is planned as a step of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import jax

from elbowroom.jax import private
from elbowroom.jax.graph import Graph, Node, Value, bound, read, total
from elbowroom.jax.pairs import Joined, Pair, origins
from elbowroom.jax.schedule import Plan, tie


class BodyPlanner(Protocol):
    def for_share(self, share: float | None) -> Plan: ...


class RegionPlanner:
    def __init__(self, pair: Pair, planner_of: Callable[[Graph], BodyPlanner]) -> None:
        assert pair.forward.region
        assert pair.backward.region
        self.pair, self._ahead, self._back = pair, pair.forward.region, pair.backward.region
        self._joined, self._planner_of = Joined(pair), planner_of

    @cached_property
    def _planner(self) -> BodyPlanner:
        return self._planner_of(self._joined.graph)

    def rewritten(self, share: float | None) -> tuple[Node, Node]:
        pair, joined, ahead, back = self.pair, self._joined, self._ahead, self._back
        plan = self._planner.for_share(share)
        schedule = plan.schedule
        # Each shard's value goes into a row of one array.
        handed = joined.handed_over(schedule.kept)
        rows = [private.across_shards(ahead, value.stacked(1).aval) for value in handed]
        specs, wholes = [spec for spec, _ in rows], [Value(aval) for _, aval in rows]
        given = {
            value: (node.inputs[place], (ahead if node is pair.forward else back).in_specs[place])
            for value, node, place in joined.given(schedule.kept)
        }

        def forward(*arrays: Any) -> tuple[Any, ...]:
            kept = schedule.forward(env := bound(joined.inputs, arrays))
            env |= kept
            # XLA inlines the body, and could fuse it into whatever reads these.
            tie(env, [value for value in dict.fromkeys([*joined.results, *handed]) if value in env])
            stacks = [jax.lax.expand_dims(env[value], [0]) for value in handed]
            return *read(env, joined.results), *stacks

        def backward(*arrays: Any) -> tuple[Any, ...]:
            env = bound([*given, *handed], arrays)
            env |= {value: jax.lax.squeeze(env[value], [0]) for value in handed}
            tie(env, list(env))  # so that no replay starts before the cotangents are there
            return tuple(read(schedule.backward(env), joined.gradients))

        out_specs = dict(zip(pair.forward.outputs, ahead.out_specs, strict=True))
        saved = total([value for value in schedule.kept if value in schedule.graph.makers])
        working = max(plan.estimate - saved, 0) * ahead.shards
        first = replace(
            pair.forward,
            outputs=[*pair.results, *wholes],
            run=ahead.mapped(forward, ahead.in_specs, [*map(out_specs.get, pair.results), *specs]),
            bodies=(),
            working=working,
            origins=origins(pair, schedule.flow, wholes, handed),
        )
        in_specs = [*(spec for _, spec in given.values()), *specs]
        second = replace(
            pair.backward,
            inputs=[*(whole for whole, _ in given.values()), *wholes],
            run=back.mapped(backward, in_specs, back.out_specs),
            bodies=(),
            working=working,
            recomputed=schedule.recomputed * ahead.shards,
            evictions=schedule.evictions,
        )
        return first, second
