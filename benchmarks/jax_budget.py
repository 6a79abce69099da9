"""JAX under a budget, beside plain `jax.jit` and `jax.checkpoint` on each layer.

    python benchmarks/jax_budget.py [MODEL ...]

Memory is XLA's temporary plus output bytes. FLOPs are counted here from each program's jaxpr, as
XLA's own count takes a loop's body once. Times are medians of calls made in turn.
"""

import math
import sys
import time
from statistics import median

import jax
from jax.extend import core
from jax_models import MODELS

import elbowroom as er

MIB = 1 << 20
CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
FREE = """broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
elbowroom_mark gather iota optimization_barrier pad reshape rev slice split squeeze stop_gradient
transpose""".split()


def nbytes(compiled):
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def flops(jaxpr):
    """Two for a multiply and add, and one for each element of any other arithmetic."""
    total = 0
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        values = [*params.values(), *params.get("branches", ())]
        inner = [flops(one) for one in values if isinstance(one, core.Jaxpr | core.ClosedJaxpr)]
        sizes = [getattr(one.aval, "size", 0) for one in (*eqn.outvars, *eqn.invars)]
        if inner:
            total += max(inner) * params.get("length", 1)
        elif name == "dot_general":
            axes = params["dimension_numbers"][0][0]
            total += 2 * sizes[0] * math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
        elif name == "conv_general_dilated":
            features = eqn.invars[1].aval.shape[params["dimension_numbers"].rhs_spec[0]]
            total += 2 * sizes[0] * sizes[2] // features // math.prod(params["lhs_dilation"])
        elif name not in FREE:
            total += max(sizes, default=0)
    return total


def live_flops(closed):
    from jax.interpreters.partial_eval import dce_jaxpr

    return flops(dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[0])


def error(results, reference):
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(reference), strict=True)
    return max(float(abs(one - other).max() / abs(other).max()) for one, other in pairs)


def seconds(functions, args, rounds):
    times = [[] for _ in functions]
    for turn in range(rounds + 1):
        for at in range(len(functions))[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            jax.block_until_ready(functions[at](*args))
            times[at].append(time.perf_counter() - start)
    return [median(one[1:]) for one in times]


def compare(name):
    model = MODELS[name]()
    args, loss = (model.params, *model.batch), model.loss(lambda layer: layer)
    # Without these options the CPU's compiler undoes `jax.checkpoint`.
    options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
    rows = {}
    for label, one, given in (
        ("plain", loss, None),
        ("jax.checkpoint", model.loss(jax.checkpoint), options),
    ):
        jitted = jax.jit(jax.value_and_grad(one), compiler_options=given)
        traced = jitted.trace(*args)
        rows[label] = jitted, nbytes(traced.lower().compile()), live_flops(traced.jaxpr), ""
    whole, hand = rows["plain"][1], rows["jax.checkpoint"][1]
    budgets = {"100%": whole, "50%": whole // 2, "25%": whole // 4, "as jax.checkpoint": hand}
    for label, extra in budgets.items():
        fitted = er.jax.value_and_grad(loss, extra=extra)
        start = time.perf_counter()
        with er.watch_compiles() as watch:
            compiled = fitted.lower(*args).compile()
        planning = f"{len(watch.compiles)} in {time.perf_counter() - start:.0f} s"
        rows[label] = fitted, nbytes(compiled), live_flops(fitted.jaxpr(*args)), planning
        assert nbytes(compiled) <= extra
    times = seconds([row[0] for row in rows.values()], args, 9)
    reference = rows["plain"][0](*args)
    print(f"\n{name:<20}{'MiB':>7}{'more FLOPs':>12}{'time':>7}{'error':>9}  compiles")
    for (label, (function, size, work, planning)), taken in zip(rows.items(), times, strict=True):
        print(
            f"{label:<20}{size / MIB:>7.1f}{work / rows['plain'][2] - 1:>12.1%}"
            f"{taken / times[0]:>7.2f}{error(function(*args), reference):>9.0e}  {planning}"
        )


def repeat_calls():
    print(f"\n{'repeat call':<44}{'jax.jit':>10}{'budget':>10}{'ratio':>7}")
    for sizes in (
        {"layers": 8, "width": 16, "length": 8, "batch": 1},
        {"layers": 8, "width": 64, "length": 32, "batch": 2},
        {"layers": 8, "width": 128, "length": 128, "batch": 8},
    ):
        model = MODELS["transformer"](**sizes)
        loss = model.loss(lambda layer: layer)
        pair = jax.jit(jax.value_and_grad(loss)), er.jax.value_and_grad(loss, extra="1GB")
        rounds = 2000 // sizes["batch"] ** 2
        plain, ours = seconds(pair, (model.params, *model.batch), rounds)
        label = ", ".join(f"{key} {value}" for key, value in sizes.items())
        print(f"{label:<44}{plain * 1e3:>7.2f} ms{ours * 1e3:>7.2f} ms{ours / plain:>7.3f}")


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in sys.argv[1:] or [*MODELS, "calls"]:
        repeat_calls() if name == "calls" else compare(name)
