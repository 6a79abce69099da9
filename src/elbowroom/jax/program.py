"""A traced step, and versions of it whose gradients are planned for a given number of bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from elbowroom.core.settings import Settings
from elbowroom.jax import private
from elbowroom.jax.graph import Value, Work, bound, total
from elbowroom.jax.marker import GRADIENT, MARK
from elbowroom.jax.planner import Planner
from elbowroom.jax.reading import graph_of, jaxprs_in
from elbowroom.jax.schedule import Plan
from elbowroom.jax.turns import in_turn


@dataclass(frozen=True, eq=False)
class Version:
    """A plan for each gradient, by its traced jaxpr."""

    plans: dict[Any, Plan]

    def __eq__(self, other: object) -> bool:
        """Alike as far as the model can tell."""
        if not isinstance(other, Version):
            return NotImplemented
        return (self.estimate, self.recomputed) == (other.estimate, other.recomputed)

    @property
    def work(self) -> Work:
        return sum([plan.schedule.graph.work for plan in self.plans.values()], Work())

    @property
    def estimate(self) -> int:
        return max([plan.estimate for plan in self.plans.values()], default=0)

    @property
    def is_plain(self) -> bool:
        return all([plan.is_plain for plan in self.plans.values()])

    @property
    def recomputed(self) -> Work:
        return sum([plan.schedule.recomputed for plan in self.plans.values()], Work())


class Program:
    def __init__(self, closed: Any) -> None:
        self._closed = closed
        self.planners: dict[Any, Planner] = {}
        self.settings: list[Settings] = []
        """Of the budgeted functions that it calls."""
        for eqn in _equations(closed):
            if eqn.primitive is MARK:
                self.settings.append(eqn.params["settings"])
            elif (inner := _gradient(eqn)) is not None and inner not in self.planners:
                own = [one.params["settings"] for one in inner.eqns if one.primitive is MARK][:1]
                graph = graph_of(private.without_dead_code(inner), inner.consts, *own)
                self.planners[inner] = Planner(graph, results_apart=True)
                self.settings += own
        self.plain = self.within(math.inf)
        results = [total(plan.schedule.graph.outputs) for plan in self.plain.plans.values()]
        self.rest = max(total(map(Value, closed.out_avals)) - max(results, default=0), 0)
        """The bytes of the step's outputs that no estimate includes."""

    def shares(self, devices: int) -> int:
        """A guess at how many ways the estimates are split. In `shard_map` they are already."""
        is_manual = any([eqn.primitive.name == "shard_map" for eqn in _equations(self._closed)])
        return 1 if is_manual else devices

    def within(self, room: float) -> Version:
        """Gradients run one after another, so each may have all the room."""
        return Version({inner: planner.within(room) for inner, planner in self.planners.items()})

    def layerwise(self) -> Version:
        """Loops keep their carries alone. The model tends to overrate what that needs."""
        return Version({inner: planner.layerwise for inner, planner in self.planners.items()})

    def run(self, version: Version | None, arrays: list[Any]) -> list[Any]:
        """With no version, as it was traced."""
        evaluate: Any = core.jaxpr_as_fun
        closed = self._closed if version is None else _swapped(self._closed, version)
        return list(evaluate(closed)(*arrays))


def _gradient(eqn: Any) -> Any:
    is_one = eqn.primitive.name == "jit" and eqn.params["name"] == GRADIENT
    return eqn.params["jaxpr"] if is_one else None


def _equations(jaxpr: Any) -> Iterator[Any]:
    """At any depth, but for those inside a gradient."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in(eqn.params) if _gradient(eqn) is None else ():
            yield from _equations(inner)


def _swapped(part: Any, version: Version) -> Any:
    """A jaxpr, or any parameter of an equation. What holds no gradient is returned as it is."""
    if type(part) is tuple:
        members = [_swapped(member, version) for member in part]
        return part if _are_same(members, part) else tuple(members)
    if not isinstance(part, core.Jaxpr | core.ClosedJaxpr):
        return part
    eqns = [_swapped_equation(eqn, version) for eqn in part.eqns]
    turns = [at for at, eqn in enumerate(part.eqns) if eqn is not eqns[at]]
    outputs = getattr(part, "jaxpr", part).outvars
    return private.with_equations(part, *in_turn(eqns, outputs, turns)) if turns else part


def _swapped_equation(eqn: Any, version: Version) -> Any:
    if (inner := _gradient(eqn)) is not None:
        with eqn.ctx.manager:
            return eqn.replace(params=eqn.params | {"jaxpr": _traced(inner, version.plans[inner])})
    is_mapped = eqn.primitive.name == "shard_map"
    with private.inside_shard_map(eqn.params) if is_mapped else nullcontext():
        params = {name: _swapped(value, version) for name, value in eqn.params.items()}
    return eqn if _are_same(params.values(), eqn.params.values()) else eqn.replace(params=params)


def _traced(inner: Any, plan: Plan) -> Any:
    def gradient(*arrays: Any) -> list[Any]:
        return plan.schedule.run(bound(plan.schedule.graph.inputs, arrays))

    return jax.make_jaxpr(gradient)(*inner.in_avals)


def _are_same(new: Any, old: Any) -> bool:
    return all([one is other for one, other in zip(new, old, strict=True)])
