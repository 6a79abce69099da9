"""The watch names a function or an optimizer that is made again inside static data."""

import dataclasses
import gc
import weakref
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import elbowroom as er

FIX = "each new object compiles again, so make it once, outside the loop"
NEW_TX = "a new optax.GradientTransformation"
X = np.ones(2, "f")


def activation():
    return lambda x: x * 2


NEW_FUNCTION = (
    f"same code, new function object ({__file__}:{activation.__code__.co_firstlineno + 1})"
)


class Block(nnx.Module):
    def __init__(self, act):
        self.weight, self.act = nnx.Param(X), act


class Net(nnx.Module):
    def __init__(self, act):
        self.blocks = nnx.List([Block(abs), Block(act)])


class Layer(eqx.Module):
    weight: jax.Array
    fixed: object = eqx.field(static=True, default=abs)
    leaf: object = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    tx: object


@jax.tree_util.register_pytree_node_class
class Opaque:
    def __init__(self, act):
        self.acts = [act]

    def tree_flatten(self):
        return (), tuple(self.acts)

    @classmethod
    def tree_unflatten(cls, acts, _):
        return cls(*acts)


class Settings:
    def __init__(self, act):
        self.act = act

    def __eq__(self, other):
        return self.act == other.act

    def __hash__(self):
        return hash(self.act)


def optimizer(tx):
    return nnx.Optimizer(Net(abs), tx, wrt=nnx.Param)


def state(tx, apply_fn=abs):
    return TrainState.create(apply_fn=apply_fn, params=X, tx=tx)


def sgd():
    return optax.sgd(0.1)


static = partial(jax.jit, static_argnums=0)
budgeted = partial(er.jax.jit, extra="1MB")
CASES = {
    "nnx.jit": (nnx.jit, optimizer, sgd, f"it.tx: {NEW_TX}"),
    "NNX as a pytree": (jax.jit, optimizer, sgd, f"it.tx: {NEW_TX}"),
    "NNX in a budget": (budgeted, optimizer, sgd, f"it.tx: {NEW_TX}"),
    "NNX, deep": (nnx.jit, Net, activation, f"it.blocks[1].act: {NEW_FUNCTION}"),
    "graphdef": (jax.jit, lambda tx: nnx.graphdef(optimizer(tx)), sgd, f"it.tx: {NEW_TX}"),
    "TrainState": (jax.jit, state, sgd, f"it.tx: {NEW_TX}"),
    "TrainState in a budget": (budgeted, state, sgd, f"it.tx: {NEW_TX}"),
    "apply_fn": (jax.jit, partial(state, sgd()), activation, f"it.apply_fn: {NEW_FUNCTION}"),
    "an equal partial": (
        jax.jit,
        partial(state, sgd()),
        partial(lambda act: partial(act), activation()),
        f"it.apply_fn: {NEW_FUNCTION}",
    ),
    "an object": (
        jax.jit,
        state,
        partial(optax.MultiSteps, sgd(), 2),
        "it.tx: a new object that looks the same (a MultiSteps)",
    ),
    "static field": (
        jax.jit,
        lambda act: [Layer(X, act)],
        activation,
        f"it[0].fixed: {NEW_FUNCTION}",
    ),
    "filtered leaf": (eqx.filter_jit, partial(Layer, X, abs), sgd, f"it.leaf: {NEW_TX}"),
    "leaf in a budget": (budgeted, partial(Layer, X, abs), activation, f"it.leaf: {NEW_FUNCTION}"),
    "static argument": (static, lambda tx: tx, sgd, f"it: {NEW_TX}"),
    "static class": (jax.jit, Config, sgd, f"it.tx: {NEW_TX}"),
    "own equality": (static, Settings, activation, f"it.act: {NEW_FUNCTION}"),
    "no attribute": (jax.jit, Opaque, activation, f"it's static <lambda>: {NEW_FUNCTION}"),
}


def changes(call, *values):
    with er.watch_compiles() as watch:
        for value in values:
            call(value)
    return [one.changed for one in watch.compiles]


@pytest.mark.parametrize(("jit", "holder", "make", "text"), CASES.values(), ids=CASES)
def test_it_is_named_by_its_path_and_the_fix_works(jit, holder, make, text):
    step, once = jit(lambda it, x: x + 1), make()
    found = changes(lambda part: step(holder(part), X), make(), once, once)
    assert found == ["", f"{text}; {FIX}"]


@pytest.mark.parametrize(
    "bind", [lambda tx: lambda x: tx.update(x, tx.init(x))[0], lambda tx: partial(scaled, tx=tx)]
)
def test_so_is_one_that_the_compiled_function_holds(bind):
    first, cause, fix = changes(lambda tx: jax.jit(bind(tx))(X), sgd(), sgd())[1].split("; ")
    assert first.startswith("same code, new function object")
    assert (cause.startswith(("tx in ", "tx: ")), cause.endswith(NEW_TX), fix) == (True, True, FIX)


def scaled(x, tx):
    return tx.update(x, tx.init(x))[0]


def test_and_one_in_the_closure_of_a_static_argument():
    step = static(lambda update, x: update(x))
    found = changes(lambda tx: step(lambda x: scaled(x, tx), X), sgd(), sgd())
    assert found[1].endswith(f"; tx in update: {NEW_TX}; {FIX}")


def test_two_causes_share_one_fix():
    step = jax.jit(lambda state: state.params)
    found = changes(step, state(sgd(), activation()), state(sgd(), activation()))
    assert found[1] == f"state.apply_fn: {NEW_FUNCTION}; state.tx: {NEW_TX}; {FIX}"


@pytest.mark.parametrize(
    ("jit", "holder", "path"),
    [(jax.jit, partial(Layer, X), "fixed"), (nnx.jit, Block, "act"), (jax.jit, Config, "tx")],
)
def test_a_static_value_that_really_changed_is_named_with_no_such_advice(jit, holder, path):
    found = changes(jit(lambda it: 0), *map(holder, [1, 2, scaled, sgd]))
    texts = "1 to 2", "2 to scaled", "scaled to sgd"
    assert found[1:] == [f"it.{path}: went from {text}" for text in texts]


def test_an_optimizer_that_is_made_once_is_not_blamed():
    step, tx = nnx.jit(lambda optimizer, x: x), sgd()
    found = changes(lambda length: step(optimizer(tx), np.ones(length)), 2, 3)
    assert found == ["", "x: dimension 0 went from 2 to 3"]


def test_dynamo_needs_no_such_advice():
    step = torch.compile(lambda act, x: act(x), backend="eager", dynamic=False)
    found = changes(lambda length: step(activation(), torch.ones(length)), 2, 3)
    assert "went from 2 to 3" in found[1]
    assert FIX not in found[1]


def test_the_watch_keeps_no_static_part_alive():
    with er.watch_compiles() as watch:
        tx = sgd()
        gone = weakref.ref(tx.update)
        jax.jit(lambda state: state.params)(state(tx))
        del tx
        er.release()
        gc.collect()
        assert gone() is None
    assert len(watch.compiles) == 1
