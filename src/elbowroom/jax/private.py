"""Every unstable JAX call that elbowroom makes. Checked against JAX 0.10 to 0.12."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import jax
from jax._src import (
    api_util,
    array,
    config,
    core,
    dispatch,
    named_sharding,
    pjit,
    tree_util,
    xla_bridge,
)
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax.interpreters import ad

ARRAY: Any = array.ArrayImpl
JITTED: Any = type(jax.jit(lambda: None))


def started() -> list[Any]:
    """The clients that are running. Every public way to ask starts them, and fills the GPU."""
    return list(xla_bridge._backends.values())


def shards(whole: Any) -> list[Any]:
    """An array for each local shard. `addressable_shards` would leave the array in a cycle."""
    return list(whole._arrays)


def clear_leftovers() -> None:
    """Empty the two tables that `jax.clear_caches` misses."""
    # Keyed by tree structure, which for Equinox includes the function.
    clear = getattr(jax.api_util.donation_vector, "cache_clear", None)
    if clear is not None:
        clear()
    # An entry for every signature ever traced. They are small, but pin the pages they lie on.
    # One with no records means the same as none.
    for signatures in list(getattr(pjit, "_seen_qdds", {}).values()):
        for signature, cases in list(signatures.items()):
            if not any(cases):
                signatures.pop(signature, None)


def jitted_inside(function: object) -> object:
    """The `jax.jit` function behind an `equinox.filter_jit` one."""
    return getattr(function, "_cached", None)


# For budgets


def is_tracing() -> bool:
    """Whether this thread is inside `jit`, `vmap`, `grad` or another transformation."""
    return not core.trace_state_clean()


def settings() -> object:
    """Equal for two calls if JAX's own settings would let them share a trace."""
    return config.trace_context()


def without_dead_code(closed: Any) -> Any:
    """The jaxpr of a closed one, with the same inputs. Loops lose their unused results too."""
    used = [True] * len(closed.out_avals)
    return partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)[0]


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constant, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def stacked(aval: Any, count: int) -> Any:
    return core.unmapped_leading_aval(count, aval)


def blank(aval: Any) -> Any:
    """An array of this type to write over. JAX's own zero for a random key is no key."""
    if not jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return ad.zeros_like_aval(aval)
    keys = jax.lax.broadcast(
        jax.lax.full((), 0, aval.dtype), aval.shape, out_sharding=aval.sharding
    )
    return core.pvary(keys, tuple(aval.mat.varying))  # type: ignore[no-untyped-call]


def manual_axes(aval: Any) -> object:
    """How it varies over the axes of `shard_map`."""
    return aval.mat


def is_unspecified(sharding: object) -> bool:
    return isinstance(sharding, named_sharding.UnspecifiedValue)


def with_equations(jaxpr: Any, eqns: list[Any], outputs: list[Any]) -> Any:
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(eqns=eqns, outvars=outputs)  # type: ignore[no-untyped-call]
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns, outvars=outputs))


def barrier_before(eqn: Any, variables: list[Any]) -> Any:
    """An equation of `optimization_barrier`, with new variables as its results."""
    tied = [core.Var(one.aval) for one in variables]
    primitive, effects = lax.optimization_barrier_p, core.no_effects
    return eqn.replace(
        invars=variables, outvars=tied, primitive=primitive, params={}, effects=effects
    )


def across_shards(region: Any, aval: Any) -> tuple[Any, Any]:
    """The spec that joins the shards' values on their first axis, and the type of the whole."""
    axes = tuple([name for name in region.mesh.axis_names if name in region.axes])
    spec = aval.nospec(region.mesh, region.check_vma, axes)
    return spec, core.unshard_aval(region.mesh, region.check_vma, spec, aval)


INVALID_FLOAT: Any = api_util.InternalFloatingPointError
"""What a compiled call raises under `jax_debug_nans`. `find_invalid_float` names the operator."""
find_invalid_float: Any = api_util.maybe_recursive_nan_check


@contextmanager
def inside_shard_map(params: dict[str, Any]) -> Iterator[None]:
    """Trace as its body was traced, so that collectives can name its axes."""
    axes = params["mesh"].shape.items()
    with core.extend_axis_env_nd(axes), config._check_vma(params["check_vma"]):
        yield


def static_places(function: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The numbers and names of the static arguments, each completed from the other as in `jit`."""
    given = map(options.get, ("static_argnums", "static_argnames"))
    signature = api_util.fun_signature(function)
    return api_util.resolve_argnums(function, signature, None, None, *given)[2:]


def devices_of(lowered: Any) -> list[Any]:
    return list(lowered._lowering._device_list)


# For compile caches and the watch on compiles

TREES: Any = jax.tree_util.default_registry
STRUCT_FACTS = [name for name in jax.ShapeDtypeStruct.__slots__ if not name.startswith("__")]
"""All that a `ShapeDtypeStruct` holds. Its own hash takes longer than a cache hit should."""
TRACED, LOWERED, COMPILED = (
    dispatch.JAXPR_TRACE_EVENT,
    dispatch.JAXPR_TO_MLIR_MODULE_EVENT,
    dispatch.BACKEND_COMPILE_EVENT,
)


def flattener(node: object) -> Callable[[Any], Any] | None:
    """What gives the children and static data of a registered type, by the quickest way."""
    if TREES.flatten_one_level(node) is None:
        return None
    registered = getattr(tree_util, "_registry", {})  # JAX 0.12 keeps it only in C++
    own = getattr(registered.get(type(node)), "to_iter", None)
    # For `register_dataclass`, C++ has a flatten of its own.
    native = own is None or getattr(own, "__module__", None) == tree_util.__name__
    return TREES.flatten_one_level if native else own


def graph_statics(graphdef: Any) -> Iterator[tuple[str, object]]:
    """The static attributes in a `GraphDef` of Flax NNX, by path. It lists nodes depth first."""
    nodes, attributes = iter(graphdef.nodes), iter(graphdef.attributes)

    def visit(path: str) -> Iterator[tuple[str, object]]:
        node: Any = next(nodes, None)
        if type(node).__name__ == "VariableDef":
            yield from [(f"{path}.{name}", one) for name, one in node.metadata.items()]
        for key, attribute in islice(attributes, getattr(node, "num_attributes", 0)):
            is_field = isinstance(key, str) and not issubclass(node.type, dict)
            inner = f"{path}.{key}" if is_field else f"{path}[{key!r}]"
            if type(attribute).__name__ == "NodeAttr":
                yield from visit(inner)
            elif type(attribute).__name__ == "Static" and not str(key).startswith("_pytree__"):
                yield inner, attribute.value

    return visit("")


class Call(NamedTuple):
    """Each argument comes with whether it is static, so that the value of a number counts."""

    function: Any
    args: list[tuple[object, bool]]
    kwargs: dict[str, tuple[object, bool]]


class Program(NamedTuple):
    source: str
    """As in "loss at train.py:12"."""
    inputs: list[tuple[str, Any]]
    """The name and the abstract value of each."""


def _locals(module: str, name: str) -> dict[str, Any]:
    """Those of the innermost running call. JAX tells its listeners no more than a name."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == name and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return {}


def compiling_call() -> Call | None:
    """The call that this thread is compiling for. There is none ahead of time or in backward."""
    scope = _locals(pjit.__name__, "_cpp_pjit.<locals>.cache_miss")
    if "p" not in scope:  # it is still tracing, so the compile is of something else
        return None
    function, args, kwargs = scope["fun"], scope["args"], scope["kwargs"]
    numbers, names = scope["jit_info"].static_argnums, scope["jit_info"].static_argnames
    # These two give `jit` a function of their own, with the user's arguments taken apart.
    filtered = _locals("equinox._jit", "_call")
    mapped = _locals("jax._src.pmap", "pmap.<locals>.wrapped")
    if filtered and filtered["jit_wrapper"]._cached.__wrapped__ is function:
        function = filtered["jit_wrapper"].__wrapped__
        args, kwargs = filtered["args"], filtered["kwargs"]
        numbers, names = range(len(args)), kwargs
    elif "jitted_f" in mapped and mapped["jitted_f"].__wrapped__ is function:
        outer = inspect.getclosurevars(mapped["infer_params"]).nonlocals
        function = outer["fun"] if "fun" in outer else outer["wrapped_fun"].f  # as in JAX 0.10
        args, kwargs = mapped["args"], mapped["kwargs"]
        numbers, names = outer["static_broadcasted_tuple"], ()
    return call_of(function, args, kwargs, numbers, names)


def call_of(function: Any, args: Any, kwargs: Any, numbers: Any, names: Any) -> Call:
    """`numbers` and `names` are those of the static arguments."""
    places = {index + len(args) if index < 0 else index for index in numbers}
    return Call(
        function,
        [(value, index in places) for index, value in enumerate(args)],
        {name: (value, name in names) for name, value in kwargs.items()},
    )


def compiling_programs() -> list[Program]:
    """The program that this thread is compiling, and then the bodies of its loops and branches."""
    found = []
    computation = _locals("jax._src.interpreters.pxla", "MeshComputation.compile").get("self")
    inputs = getattr(computation, "compile_args", {}).get("all_args_info")
    jaxpr = _locals(pjit.__name__, "_pjit_call_impl_python").get("jaxpr")
    if inputs is not None:
        source, named = _program(inputs.debug_info, inputs.in_avals)
        found.append(Program(source if jaxpr is None else f"transformed {source}", named))
    for equation in getattr(jaxpr, "eqns", ()):
        if equation.primitive.name in ("scan", "while", "cond"):
            parts = equation.params
            body = parts.get("jaxpr") or parts.get("body_jaxpr") or parts["branches"][-1]
            operands = [one.aval for one in equation.invars]
            source = f"{equation.primitive.name} over {body.debug_info.func_src_info}"
            found.append(Program(source, _numbered(operands)))
    return found


def _program(about: Any, avals: Any) -> Program:
    names = about.arg_names or ()
    named = len(set(names)) == len(avals) and all(names)
    inputs = list(zip(names, avals, strict=True)) if named else _numbered(avals)
    return Program(about.func_src_info, inputs)


def _numbered(avals: Any) -> list[tuple[str, Any]]:
    return [(f"inputs[{index}]", aval) for index, aval in enumerate(avals)]
