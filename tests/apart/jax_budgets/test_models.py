"""Whole models, against plain JAX and against `jax.checkpoint` on each layer."""

from functools import cache

import jax
import pytest
from jax_budget import CPU_OPTIONS, live_flops, nbytes
from jax_models import MODELS
from jax_support import assert_close

import elbowroom as er

SIZES = {
    "transformer": {"layers": 6, "width": 32, "length": 64, "words": 32},
    "scanned_transformer": {"layers": 12, "width": 32, "length": 64, "words": 32},
    "convnet": {"layers": 12, "width": 8, "side": 16},
    "recurrent": {"width": 32, "batch": 8},
}


@cache
def reference(name, wrap=None):
    model = MODELS[name](**SIZES[name])
    args, loss = (model.params, *model.batch), model.loss(wrap or (lambda layer: layer))
    options = CPU_OPTIONS if wrap and jax.default_backend() == "cpu" else None
    traced = jax.jit(jax.value_and_grad(loss), compiler_options=options).trace(*args)
    compiled = traced.lower().compile()
    return loss, args, nbytes(compiled), live_flops(traced.jaxpr), compiled(*args)


def more_flops(name, extra):
    loss, args, _, work, expected = reference(name)
    fitted = er.jax.value_and_grad(loss, extra=extra)
    with er.watch_compiles() as watch:
        assert nbytes(fitted.lower(*args).compile()) <= extra
        results = fitted(*args)
    assert 1 <= len(watch.compiles) <= 4
    assert fitted.report.evictions > 0
    assert_close(results, expected)
    return live_flops(fitted.jaxpr(*args)) - work


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("transformer", marks=pytest.mark.long),
        pytest.param("scanned_transformer", marks=pytest.mark.long),
        pytest.param("convnet", marks=pytest.mark.long),
        "recurrent",
    ],
)
def test_half_of_plain_recomputes_under_half_of_what_checkpointing_does(name):
    by_hand = reference(name, jax.checkpoint)[3] - reference(name)[3]
    assert more_flops(name, reference(name)[2] // 2) <= by_hand / 2


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_a_quarter_of_plain_holds(name):
    assert more_flops(name, reference(name)[2] // 4) > 0


@pytest.mark.parametrize(
    "name", [pytest.param("scanned_transformer", marks=pytest.mark.long), "recurrent"]
)
def test_the_memory_of_checkpointing_costs_no_more_flops(name):
    _, _, size, work, _ = reference(name, jax.checkpoint)
    assert more_flops(name, size) <= work - reference(name)[3]


def test_the_memory_of_a_scan_falls_to_the_root_of_its_length():
    def least(steps):
        model = MODELS["recurrent"](steps=steps, width=256, batch=64)
        with pytest.raises(er.BudgetExceeded) as caught:
            er.jax.grad(model.loss(lambda cell: cell), extra=0).lower(model.params, *model.batch)
        return caught.value.least_bytes

    assert least(4096) < 5 * least(256)
