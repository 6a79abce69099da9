"""Flax linen and NNX. No other file imports Flax, which can lag behind the newest JAX."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax_support import assert_close, gradient_holds, holds, stack

import elbowroom as er

X = stack()[1]
BATCH = jax.random.normal(jax.random.key(1), (512, 8))
KEY = jax.random.key(0)
SGD = optax.sgd(0.1, momentum=0.9)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), SGD)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(6):
            y = linen.Dense(16, use_bias=False)(x)
            y = linen.BatchNorm(use_running_average=False)(y)
            x += linen.Dropout(0.1, deterministic=False)(linen.gelu(y))
        return x


def test_linen_with_batch_statistics_dropout_and_optax():
    variables = jax.jit(Linen().init)(KEY, X)
    state = TrainState.create(apply_fn=Linen().apply, params=variables["params"], tx=OPTIMIZER)

    def make(grad):
        def step(state, stats, x, key):
            def loss(params):
                given = {"params": params, "batch_stats": stats}
                y, new = state.apply_fn(given, x, rngs={"dropout": key}, mutable="batch_stats")
                return jnp.square(y).mean(), new

            (value, stats), grads = grad(loss, has_aux=True)(state.params)
            return state.apply_gradients(grads=grads), stats, value

        return step

    holds(0.5, make, state, variables["batch_stats"], X, KEY, tolerance=1e-4)


def test_nnx_through_split_and_merge():
    rngs = nnx.Rngs(0)
    parts = [(nnx.Linear(16, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)) for _ in range(6)]
    dropout = nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*(one for pair in parts for one in (*pair, nnx.gelu)), dropout)
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.square(model(x)).mean(), nnx.state(model, nnx.Not(nnx.Param))

    gradient_holds(0.5, loss, params, rest, X, has_aux=True)


class Net(nnx.Module):
    def __init__(self, depth=1):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(8, 8, rngs=rngs) for _ in range(depth)])
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.sin(jnp.tanh(layer(x))) + x
        self.size = nnx.Intermediate(x.mean())
        return jnp.square(self.dropout(self.norm(x)) - 1).mean()


def state_of(*objects):
    return jax.tree.leaves(nnx.state(objects))


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"donate_argnums": (0, 1)}, marks=pytest.mark.long)]
)
def test_an_nnx_step_trains_as_under_its_own_jit(options):
    def run(jit, grad):
        @jit
        def step(model, optimizer, x):
            loss, grads = grad(Net.__call__)(model, x)
            optimizer.update(model, grads)
            return loss

        model = Net()
        optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
        return [step(model, optimizer, BATCH) for _ in range(3)], state_of(model, optimizer)

    ours = run(er.jax.jit(extra="1GB", **options), er.jax.value_and_grad)
    assert ours[0][2] < ours[0][0]
    assert_close(ours[0], (plain := run(nnx.jit, nnx.value_and_grad))[0])
    for one, other in zip(ours[1], plain[1], strict=True):
        is_key = jnp.issubdtype(one.dtype, jax.dtypes.prng_key)
        assert (one == other) if is_key else jnp.allclose(one, other, atol=1e-5)


def test_an_nnx_gradient_holds_its_budget_and_updates_the_statistics():
    model, twin, chosen = Net(8), Net(8), nnx.DiffState(0, nnx.PathContains("kernel"))
    loose = er.jax.grad(Net.__call__, chosen, extra="1GB")
    loose.lower(model, BATCH)
    fitted = er.jax.grad(Net.__call__, chosen, extra=loose.report.peak_bytes * 7 // 10)
    assert_close(
        fitted(model, BATCH), nnx.jit(nnx.grad(Net.__call__, argnums=chosen))(twin, BATCH), 1e-4
    )
    assert fitted.report.evictions > 0
    assert_close(state_of(model), state_of(twin), 1e-4)


def test_a_refused_nnx_step_changes_nothing():
    model = Net()
    with pytest.raises(er.BudgetExceeded):
        er.jax.jit(Net.__call__, extra=0)(model, BATCH)
    assert_close(state_of(model), state_of(Net()), 0)
