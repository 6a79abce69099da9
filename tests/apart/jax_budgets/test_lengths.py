"""A scan does about as well at any length, whatever its divisors."""

from functools import cache, partial

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax_budget import live_flops
from jax_models import weights
from jax_scans import LOOPS, ROWS, WIDTH, cell, least_bytes, shapes
from jax_support import assert_close, gradient_holds, planned

import elbowroom as er

long = partial(pytest.param, marks=pytest.mark.long)
SLICE = 4 * ROWS * WIDTH


@cache
def least(name, length):
    return least_bytes(LOOPS[name], *shapes(length))


def arrays(length):
    return weights(0)(WIDTH, WIDTH), weights(1)(length, ROWS, WIDTH, fan=1)


def assert_planned_as_plain(loss, args, share, **options):
    results, evictions = planned(er.jax.value_and_grad(loss, (0, 1), **options), args, share)
    assert evictions > 0
    assert_close(results, jax.jit(jax.value_and_grad(loss, (0, 1), **options))(*args), 1e-4)


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("reading", 997),
        *[long("reading", length) for length in (998, 999, 1009)],
        *[long(name, 997) for name in LOOPS if name != "reading"],
    ],
)
def test_the_least_budget_is_that_of_a_round_length(name, length):
    assert least(name, length) < 1.15 * least(name, 1000) < 500 * SLICE


@pytest.mark.long
def test_so_is_the_work_at_a_given_budget():
    plain = jax.jit(jax.grad(LOOPS["reading"]))
    fitted = er.jax.grad(LOOPS["reading"], extra=600 * SLICE)  # less than a copy of the slices
    prime, even = (
        live_flops(fitted.jaxpr(*args)) / live_flops(plain.trace(*args).jaxpr) - 1
        for args in map(shapes, (997, 1000))
    )
    assert 0 < prime < 1.15 * even


@pytest.mark.long
def test_the_gradient_of_the_slices_is_not_copied():
    assert least_bytes(LOOPS["reversed"], *shapes(997), argnums=1) < 1.15 * 997 * SLICE


@pytest.mark.parametrize(
    ("length", "share", "options"),
    [
        (53, 0, {"reverse": True}),
        long(53, 0.5, {"reverse": True}),
        long(46, 0, {"unroll": 3}),
        long(46, 0.5, {}),
        long(7, 0, {"unroll": True}),
        *[long(length, 0, {}) for length in (2, 3, 5)],
    ],
)
def test_each_step_runs_once_with_its_own_slice_and_key(length, share, options):
    seen = []

    def loss(weight, xs):
        def step(carry, slices):
            (state, key), (x, number) = carry, slices
            jax.debug.callback(lambda one: seen.append(int(one)), number, ordered=True)
            key, own = jax.random.split(key)
            state = cell(weight, state, x) * jax.random.uniform(own, (WIDTH,), minval=0.5)
            return (state, key), (jnp.sin(state[0]), own, 1.0)

        start, slices = (xs[0], jax.random.key(0)), (xs, jnp.arange(length))
        (last, _), stacks = jax.lax.scan(step, start, slices, **options)
        return last.mean() + (stacks[0] * xs[:, 0]).mean(), stacks

    assert_planned_as_plain(loss, arrays(length), share, has_aux=True)
    jax.effects_barrier()
    order = [*range(length)][:: -1 if options.get("reverse") else 1]
    assert seen == order * 2  # as planned, and plain


@pytest.mark.parametrize("name", ["nested", long("counting"), long("mapping"), long("writing")])
def test_other_loops_of_prime_length(name):
    assert_planned_as_plain(LOOPS[name], arrays(29), 0)


@pytest.mark.parametrize("kind", ["explicit", long("auto"), long("manual")])
def test_slices_that_are_sharded(kind):
    axis = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("rows",), (axis,), devices=jax.devices("cpu"))
    specs, loss = (jax.P(), jax.P(None, "rows")), LOOPS["writing"]
    args = jax.device_put(arrays(53), tuple([NamedSharding(mesh, spec) for spec in specs]))
    if kind == "manual":
        loss = jax.shard_map(
            lambda *args: jax.lax.pmean(LOOPS["writing"](*args), "rows"),
            mesh=mesh,
            in_specs=specs,
            out_specs=jax.P(),
        )
    with jax.set_mesh(mesh):
        gradient_holds(0.2, loss, *args, tolerance=1e-4)


def linen_loop(xs):
    model = linen.RNN(linen.GRUCell(WIDTH), time_major=True, reverse=True, return_carry=True)
    return model.init(jax.random.key(0), xs), lambda one, xs: model.apply(one, xs)[0].sum()


def nnx_loop(xs):
    graphdef, params = nnx.split(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)))

    @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=nnx.Carry)
    def run(layer, state, x):
        return jnp.tanh(layer(state) + x) * jnp.cos(state)

    return params, lambda one, xs: run(nnx.merge(graphdef, one), xs[0], xs).sum()


def equinox_loop(xs):
    def loss(model, xs):
        return jax.lax.scan(lambda state, x: (jax.vmap(model)(x, state), None), xs[0], xs)[0].sum()

    return eqx.nn.GRUCell(WIDTH, WIDTH, key=jax.random.key(0)), loss


@pytest.mark.long
@pytest.mark.parametrize("make", [linen_loop, nnx_loop, equinox_loop])
def test_the_loops_of_libraries(make):
    _, xs = arrays(251)
    params, loss = make(xs)
    gradient_holds(0.2, loss, params, xs, tolerance=1e-4)
