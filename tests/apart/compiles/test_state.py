"""An entry is built again when something that its function reads has changed."""

import dataclasses
import functools
import gc
import operator
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import elbowroom as er

SCALE = 2
X = torch.ones(2)


def scaled(x):
    return x * SCALE


def scaled_by(config, x):
    return x * config.scale


class Trainer:
    def __init__(self):
        self.scale, self.steps, self.traces = 2, 0, 0

    @property
    def factor(self):
        return self.scale

    def loss(self, x):
        self.traces += 1
        return x * self.factor

    def __call__(self, x):
        return self.loss(x)


class Tuner(Trainer):
    def loss(self, x):
        return super().loss(x)


class Scale(torch.nn.Module):
    scale = 2

    def forward(self, x):
        return x * self.scale


class Layer(eqx.Module):
    def __call__(self, x):
        return scaled(x)


@dataclasses.dataclass(slots=True)
class Config:
    scale: object = 2


@pytest.fixture
def traced():
    return er.compile_cache(lambda fn: make_fx(lambda x: fn(x))(X))


def assert_follows(traced, fn, change):
    assert traced(fn) is traced(fn)
    assert traced(fn)(X).tolist() == [2, 2]
    change()
    assert traced(fn)(X).tolist() == [3, 3]
    assert traced.info() == (2, 2, None, 1)


@pytest.mark.parametrize(
    "fn",
    [
        scaled,
        lambda x: scaled(x),
        lambda x: sum(x * SCALE for _ in range(1)),
        lambda x: x * (SCALE or 1),
        lambda x, inner=scaled: inner(x),
        torch.no_grad()(scaled),
        functools.lru_cache(0)(scaled),
        partial(scaled),
        Layer(),
        Layer().__call__,
    ],
)
def test_a_global_counts(traced, fn, monkeypatch):
    assert_follows(traced, fn, partial(monkeypatch.setattr, sys.modules[__name__], "SCALE", 3))


def test_so_does_one_that_a_method_of_an_argument_reads(monkeypatch):
    build = er.compile_cache(lambda fn, layer: fn(layer, 1))
    assert [build(operator.call, Layer()) for _ in range(2)] == [2, 2]
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)
    assert (build(operator.call, Layer()), build.info().misses) == (3, 2)


def test_a_closure_variable_counts(traced):
    scale = torch.tensor(2)

    def change():
        nonlocal scale
        scale = torch.tensor(3)

    assert_follows(traced, lambda x: x * scale, change)


@pytest.mark.parametrize("make", [Trainer, Config, partial(SimpleNamespace, scale=2)])
@pytest.mark.parametrize(
    "use",
    [
        lambda one: lambda x: x * one.scale,
        lambda one: lambda x: x * getattr(one, "scale", 1),
        lambda one: lambda x: scaled_by(one, x),
    ],
)
def test_an_attribute_counts(traced, make, use):
    assert_follows(traced, use(one := make()), partial(setattr, one, "scale", 3))


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (Trainer, lambda one: one),
        (Trainer, lambda one: one.loss),
        (Tuner, lambda one: one.loss),
        (Trainer, lambda one: partial(scaled_by, one)),
        (Scale, lambda one: one),
        (Scale, lambda one: one.forward),
        (Scale, torch.nn.Sequential),
    ],
)
def test_so_does_one_of_the_function_itself(traced, make, use):
    assert_follows(traced, use(one := make()), partial(setattr, one, "scale", 3))


def test_so_does_one_of_an_argument():
    build, trainer = er.compile_cache(lambda fn, config: fn(config, 1)), Trainer()
    assert build(scaled_by, trainer) == build(scaled_by, trainer) == 2
    trainer.scale = 3
    assert build(scaled_by, trainer) == 3


@pytest.mark.parametrize(
    "use", [lambda one: lambda x: x * one["scale"], lambda one: lambda x: x * one.get("scale")]
)
def test_an_item_counts(traced, use):
    assert_follows(traced, use(table := {"scale": 2}), partial(table.update, scale=3))


def test_a_member_of_a_set_counts(traced):
    names = {"a", "b"}
    assert_follows(traced, lambda x: x * len(names), partial(names.add, "c"))


def test_what_it_does_not_read_or_writes_itself_does_not_count():
    build, trainer, log = er.compile_cache(lambda fn: jax.jit(fn)), Trainer(), []
    table, calls = {"scale": 2, "step": 0, "traces": 0}, 0

    def step(x):
        nonlocal calls
        calls += 1
        table["traces"] += 1
        log.append(x.shape)
        return trainer.loss(jnp.sin(x)) * table["scale"]

    for size in range(3):
        trainer.steps = table["step"] = size
        build(step)(jnp.ones(size))
    assert (calls, build.info().misses) == (3, 1)


def test_what_it_reads_is_never_refused_nor_kept():
    build, loop, weights = er.compile_cache(lambda fn: object()), [], torch.ones(2)
    loop.append(loop)

    def step():
        return loop, weights, later

    assert build(step) is build(step)
    old, weights, later = weakref.ref(weights), None, {1}
    gc.collect()
    assert old() is None
    assert build(step) is build(step)
