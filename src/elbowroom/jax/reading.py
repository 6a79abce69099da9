"""From a jaxpr to a graph, with `jit` inlined and every node marked as safe to replay or not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core, source_info_util

from elbowroom.core.settings import Settings
from elbowroom.jax import primitives, private
from elbowroom.jax.flow import Flow
from elbowroom.jax.graph import Graph, Kind, Loop, Node, Region, Value, Work, base_of, needed, total
from elbowroom.jax.marker import MARK
from elbowroom.report.reasons import Reason

_CALLS = "custom_jvp_call", "custom_vjp_call", "jit", "remat2"
_BOUNDS = {"max": jax.lax.ge, "min": jax.lax.le}


def graph_of(jaxpr: Any, constants: Sequence[Any] = (), settings: Settings | None = None) -> Graph:
    """Backward begins at the last mark that has these settings."""
    reader = _Reader(settings)
    inputs = [Value(variable.aval) for variable in jaxpr.invars]
    outputs = reader.inline(jaxpr, constants, inputs)
    nodes = needed(reader.nodes, outputs)
    forward = set(reader.nodes[: reader.turn])
    return Graph(inputs, nodes, outputs, sum([node in forward for node in nodes]))


class _Reader:
    def __init__(self, settings: Settings | None) -> None:
        self._settings = settings
        self.nodes: list[Node] = []
        self.turn = 0
        self._makers: dict[Value, Node] = {}

    def inline(self, jaxpr: Any, constants: Sequence[Any], inputs: list[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = Value(variable.aval, constant)

        def look_up(atoms: Sequence[Any]) -> list[Value]:
            return [
                Value(one.aval, one.val) if isinstance(one, core.Literal) else values[one]
                for one in atoms
            ]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._read(eqn, look_up(eqn.invars)), strict=True))
        return look_up(jaxpr.outvars)

    def _read(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "closed_call":
            return self.inline(params["call_jaxpr"].jaxpr, params["call_jaxpr"].consts, inputs)
        if name == "jit" and _can_inline(params):
            inputs = self._constrained(inputs, params["in_shardings"])
            outputs = self.inline(params["jaxpr"].jaxpr, params["jaxpr"].consts, inputs)
            return self._constrained(outputs, params["out_shardings"])
        if eqn.primitive is MARK:
            self.turn = len(self.nodes) if params["settings"] is self._settings else self.turn
            return inputs
        outputs = [Value(variable.aval) for variable in eqn.outvars]
        node = Node(name, inputs, outputs, partial(_bind, eqn), source=eqn.source_info)
        # A scatter's jaxpr only says how to combine two elements.
        if not name.startswith("scatter") and (bodies := [*map(_body, jaxprs_in(params))]):
            self._describe_call(node, params, bodies)
        else:
            self._describe(node, params)
        # A collective has an effect only in that it needs its axis.
        if any([type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects]):
            node.effectful, node.pinned, node.kind = True, Reason.EFFECT, Kind.KERNEL
        return self._add(node)

    def _add(self, node: Node) -> list[Value]:
        self.nodes.append(node)
        self._makers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _describe(self, node: Node, params: dict[str, Any]) -> None:
        if node.name == "eq":
            self._compare_with_bound(node)
        name, inputs, outputs = node.name, node.inputs, node.outputs
        node.kind = primitives.kind_of(name, inputs, outputs)
        if node.kind is not Kind.VIEW:
            node.work = primitives.work_of(name, params, inputs, outputs)
            node.pinned = primitives.why_pinned(name, params, inputs)
        if primitives.is_discontinuous(name, inputs, outputs) or self._may_tie(node):
            node.pinned = Reason.DISCONTINUOUS

    def _compare_with_bound(self, node: Node) -> None:
        """The derivative of `max(x, y)` asks `x == max(x, y)`. `x >= y` is the same, and safe."""
        side, result = node.inputs
        if (maker := self._makers.get(result)) is None or maker.name not in _BOUNDS:
            return
        if result.aval.dtype.kind == "c":
            return
        for one, other in (maker.inputs, maker.inputs[::-1]):
            if one is side or _are_equal_scalars(one, side):
                node.inputs, node.run = [side, other], partial(_listed, _BOUNDS[maker.name])
                return

    def _may_tie(self, node: Node) -> bool:
        """In `x == x.max()` both sides must come from one run, or nothing may match."""
        if node.name not in primitives.COMPARISONS or node.inputs[0] is node.inputs[1]:
            return False
        sides = [base_of(value, self._makers) for value in node.inputs]
        return all([side.is_rounded and side.constant is None for side in sides])

    def _describe_call(self, node: Node, params: dict[str, Any], bodies: list[Graph]) -> None:
        inner = [one for body in bodies for one in body.nodes]
        node.work = max([body.work for body in bodies], key=lambda work: work.cost)
        node.working = max([Flow(body).working() for body in bodies])
        reasons = [one.pinned for one in inner if one.pinned]
        node.pinned = min(reasons, key=lambda why: why is not Reason.DISCONTINUOUS, default=None)
        if node.name == "scan":
            constants, carries = private.scan_arity(params)
            node.loop = Loop(
                constants, carries, params["length"], params["reverse"], params["unroll"]
            )
            node.bodies, node.work = bodies, node.work * params["length"]
            node.working += total([*bodies[0].inputs[constants + carries :], *bodies[0].outputs])
        elif node.name == "cond":
            node.bodies = () if params.get("branches_platforms") else bodies
            # If a replay took another branch, backward would read what that one never wrote.
            if chooser := self._makers.get(base_of(node.inputs[0], self._makers)):
                chooser.pinned = chooser.pinned or Reason.DISCONTINUOUS
        elif node.name == "shard_map":
            names = "mesh", "newly_manual_axes", "check_vma", "in_specs", "out_specs"
            node.bodies, node.region = bodies, Region(*[params[name] for name in names])
            node.work *= node.region.shards
            node.working *= node.region.shards
        elif node.name not in _CALLS:
            node.pinned = node.pinned or Reason.UNKNOWN_OPERATOR
        elif all([one.kind in (Kind.VIEW, Kind.FUSED) for one in inner]):
            node.kind, node.working = Kind.FUSED, 0

    def _constrained(self, values: list[Value], shardings: Sequence[Any]) -> list[Value]:
        found = []
        for value, sharding in zip(values, shardings, strict=True):
            if private.is_unspecified(sharding):
                found.append(value)
            else:
                run = partial(_listed, jax.lax.with_sharding_constraint, shardings=sharding)
                outputs = [Value(value.aval)]
                found += self._add(Node("sharding", [value], outputs, run, Kind.FUSED, Work()))
        return found


def _bind(eqn: Any, *arrays: Any) -> Sequence[Any]:
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _listed(function: Any, *args: Any, **kwargs: Any) -> list[Any]:
    return [function(*args, **kwargs)]


def _are_equal_scalars(one: Value, other: Value) -> bool:
    known = [side.constant for side in (one, other) if side.size == 1 and side.constant is not None]
    if len(known) < 2 or any([isinstance(side, jax.core.Tracer) for side in known]):
        return False
    return one.aval.shape == other.aval.shape and float(known[0].real) == float(known[1].real)


def _can_inline(params: dict[str, Any]) -> bool:
    """Layouts, and shardings that no constraint can stand for, need the call to stay."""
    return not any([*params["in_layouts"], *params["out_layouts"]]) and all(
        private.is_unspecified(one)
        or (isinstance(one, jax.NamedSharding) and one.mesh.are_all_axes_auto)
        for one in (*params["in_shardings"], *params["out_shardings"])
    )


def jaxprs_in(params: dict[str, Any]) -> list[Any]:
    found = [one for value in params.values() for one in _members(value)]
    return [one for one in found if isinstance(one, core.Jaxpr | core.ClosedJaxpr)]


def _members(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple) else [value]


def _body(jaxpr: Any) -> Graph:
    if isinstance(jaxpr, core.ClosedJaxpr):
        return graph_of(jaxpr.jaxpr, jaxpr.consts)
    return graph_of(jaxpr, [0] * len(jaxpr.constvars))
