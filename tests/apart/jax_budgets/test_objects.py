"""Arguments that are objects: their changes reach the caller, or the call is refused."""

from dataclasses import dataclass, field

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax_support import assert_close

import elbowroom as er

X = jax.random.normal(jax.random.key(1), (512, 8))
SGD = optax.sgd(0.1, momentum=0.9)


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


def decay(table):
    table["w"] = table["w"] / 2
    return table["w"] + 1


def shift(table):
    table["w"] = table["next"]
    return 0.0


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
        (er.jax.jit(decay), {"w": 1.0}, r"\['w'\]"),
        (er.jax.grad(decay), {"w": 1.0}, r"\['w'\]"),
        (er.jax.jit(shift), {"w": 1.0, "next": 2.0}, r"\['w'\]"),
        (er.jax.jit(count), Box(1.0), ""),
    ],
)
def test_a_change_that_would_be_lost_is_refused(function, argument, where):
    with pytest.raises(ValueError, match=rf"changes args\[0\]{where} in place"):
        function(argument)


def test_a_change_that_is_returned_or_made_to_a_copy_is_not():
    def prepared(batch):
        y, batch = batch.pop("y"), dict(batch)
        batch["x"] = batch["x"] / 2
        return y * batch["x"]

    def returned(box):
        halve_attribute(box), count(box)
        return box

    assert er.jax.jit(prepared)({"x": 4.0, "y": 3.0}) == 6
    assert er.jax.grad(prepared)({"x": 4.0, "y": 3.0}) == {"x": 1.5, "y": 2}
    assert er.jax.jit(returned)(Box(1.0)) == Box(0.5, 1)
