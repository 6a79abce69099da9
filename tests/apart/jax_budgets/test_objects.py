"""Arguments that are objects: their changes reach the caller, or the call is refused."""

from dataclasses import dataclass, field

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax_support import assert_close

import elbowroom as er

X = jax.random.normal(jax.random.key(1), (512, 8))
SGD = optax.sgd(0.1, momentum=0.9)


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
        return [step(model, optimizer, X) for _ in range(3)], state_of(model, optimizer)

    ours = run(er.jax.jit(extra="1GB", **options), er.jax.value_and_grad)
    assert ours[0][2] < ours[0][0]
    assert_close(ours[0], (plain := run(nnx.jit, nnx.value_and_grad))[0])
    for one, other in zip(ours[1], plain[1], strict=True):
        is_key = jnp.issubdtype(one.dtype, jax.dtypes.prng_key)
        assert (one == other) if is_key else jnp.allclose(one, other, atol=1e-5)


def test_an_nnx_gradient_holds_its_budget_and_updates_the_statistics():
    model, twin, chosen = Net(8), Net(8), nnx.DiffState(0, nnx.PathContains("kernel"))
    loose = er.jax.grad(Net.__call__, chosen, extra="1GB")
    loose.lower(model, X)
    fitted = er.jax.grad(Net.__call__, chosen, extra=loose.report.peak_bytes * 7 // 10)
    assert_close(fitted(model, X), nnx.jit(nnx.grad(Net.__call__, argnums=chosen))(twin, X), 1e-4)
    assert fitted.report.evictions > 0
    assert_close(state_of(model), state_of(twin), 1e-4)


def test_a_refused_nnx_step_changes_nothing():
    model = Net()
    with pytest.raises(er.BudgetExceeded):
        er.jax.jit(Net.__call__, extra=0)(model, X)
    assert_close(state_of(model), state_of(Net()), 0)


class Counted(eqx.Module):
    mlp: eqx.nn.MLP
    count: jax.Array


def test_an_equinox_step_trains_as_under_filter_jit():
    def run(jit, grad):
        @jit
        def step(model, state, optimizer, x):
            loss, grads = grad(lambda model, x: jnp.square(jax.vmap(model.mlp)(x)).mean())(model, x)
            updates, state = optimizer.update(grads, state)
            return eqx.apply_updates(model, updates), state, loss

        model = Counted(eqx.nn.MLP(8, 1, 8, 1, key=jax.random.key(0)), jnp.array(3))
        state = SGD.init(eqx.filter(model, eqx.is_inexact_array))
        for _ in range(2):
            model, state, loss = step(model, state, SGD, X)
        assert model.mlp.activation is jax.nn.relu
        return eqx.filter((model, state, loss), eqx.is_array)

    ours = run(er.jax.jit(extra="1GB"), er.jax.value_and_grad)
    assert_close(ours, run(eqx.filter_jit, eqx.filter_value_and_grad))


@jax.tree_util.register_dataclass
@dataclass
class Box:
    w: object
    steps: int = field(default=0, metadata={"static": True})


class Static:
    w = 1.0


def halve_attribute(box):
    box.w = box.w * jnp.float32(0.5)
    return box.w + 1


def halve_item(table):
    old = table["w"]
    table["w"] = old / 2
    return old


def count(box):
    box.steps += 1
    return box.w


@pytest.mark.parametrize(
    ("function", "argument", "where"),
    [
        (er.jax.jit(halve_attribute), Box(1.0), r"\.w"),
        (er.jax.grad(halve_attribute), Box(1.0), r"\.w"),
        (er.jax.jit(halve_attribute, static_argnums=0), Static(), r"\.w"),
        (er.jax.jit(halve_item), {"w": 1.0}, r"\['w'\]"),
        (er.jax.grad(halve_item), {"w": 1.0}, r"\['w'\]"),
        (er.jax.jit(count), Box(1.0), ""),
    ],
)
def test_a_change_that_would_be_lost_is_refused(function, argument, where):
    with pytest.raises(ValueError, match=rf"changes args\[0\]{where} in place"):
        function(argument)


def test_a_change_that_is_returned_or_only_serves_the_result_is_not():
    def prepared(batch):
        batch["x"] = batch["x"] / 2
        return batch.pop("y") * batch["x"]

    def returned(box):
        halve_attribute(box), count(box)
        return box

    assert er.jax.jit(prepared)({"x": 4.0, "y": 3.0}) == 6
    assert er.jax.grad(prepared)({"x": 4.0, "y": 3.0}) == {"x": 1.5, "y": 2}
    assert er.jax.jit(returned)(Box(1.0)) == Box(0.5, 1)
