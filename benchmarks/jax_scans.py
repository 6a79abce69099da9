"""What the length of a scan does to its least budget, and to the work at a given budget.

    python benchmarks/jax_scans.py [LOOP ...]

Memory is XLA's temporary plus output bytes. The given budget is the same for all lengths: a quarter
of the way from the least budget to the plain memory, both at the first length.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
from jax_budget import MIB, live_flops, nbytes

import elbowroom as er

LENGTHS = 1000, 997, 998, 999, 1009
ROWS, WIDTH = 32, 64


def cell(weight, state, x):
    return jnp.tanh(state @ weight + x) * jax.nn.sigmoid(state) + state / 2


def reading(weight, xs, **options):
    """Its slices are as large as its carry, so a copy of them would dwarf the rest."""
    last, _ = jax.lax.scan(lambda state, x: (cell(weight, state, x), None), xs[0], xs, **options)
    return jnp.square(last).mean()


def writing(weight, xs):
    _, ys = jax.lax.scan(lambda state, x: (cell(weight, state, x), state[:, :8]), xs[0], xs)
    return jnp.square(ys).mean()


def counting(weight, xs):
    x = xs[0]
    return jax.lax.fori_loop(
        0, len(xs), lambda at, state: cell(weight, state, x / (1 + at)), x
    ).sum()


def mapping(weight, xs):
    return jax.lax.map(lambda x: cell(weight, cell(weight, x, x), x).sum(), xs).mean()


def nested(weight, xs):
    def sweep(state, scale):
        return jax.lax.scan(lambda one, x: (cell(weight, one, x * scale), None), state, xs)

    return jnp.square(jax.lax.scan(sweep, xs[0], jnp.linspace(0.5, 1, 5))[0]).mean()


LOOPS = {one.__name__: one for one in (reading, writing, counting, mapping, nested)} | {
    "reversed": partial(reading, reverse=True),
    "unrolled": partial(reading, unroll=4),
}


def shapes(length):
    return [jax.ShapeDtypeStruct(one, "float32") for one in ((WIDTH, WIDTH), (length, ROWS, WIDTH))]


def least_bytes(loss, *args, **options):
    try:
        er.jax.grad(loss, extra=1, **options).lower(*args)
    except er.BudgetExceeded as error:
        return error.least_bytes
    raise AssertionError("a gradient cannot fit in one byte")


def compare(name):
    loss, plain, extra = LOOPS[name], jax.jit(jax.grad(LOOPS[name])), None
    print(f"\n{name:<10}{'plain MiB':>10}{'least MiB':>11}{'budget MiB':>12}{'more FLOPs':>12}")
    for length in LENGTHS:
        traced = plain.trace(*(args := shapes(length)))
        whole, least = nbytes(traced.lower().compile()), least_bytes(loss, *args)
        extra = extra or least + (whole - least) // 4
        work = live_flops(er.jax.grad(loss, extra=extra).jaxpr(*args)) / live_flops(traced.jaxpr)
        print(f"{length:<10}{whole / MIB:>10.1f}{least / MIB:>11.2f}{extra / MIB:>12.1f}", end="")
        print(f"{work - 1:>12.1%}")


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in sys.argv[1:] or LOOPS:
        compare(name)
