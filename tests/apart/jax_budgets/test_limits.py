"""`limit`: the resident size of a real process, a made-up card, and a real one if there is one."""

import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax_budget import CPU_OPTIONS, nbytes
from jax_support import assert_close, stack, stack_loss

import elbowroom as er
from elbowroom.devices import host
from elbowroom.jax import private

PARAMS, X = stack()
MIB = 1 << 20


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the step would not run on the host")
@pytest.mark.long
def test_the_resident_size_of_a_loop_stays_under_the_limit(python):
    python(
        """
        import jax, jax.numpy as jnp
        import elbowroom as er
        from elbowroom.devices import host

        def loss(params, x):
            for weight in params:
                x = x + jnp.tanh(x @ weight) * jnp.sin(x)
            return x.mean()

        args = jax.block_until_ready(([jnp.eye(32)] * 16, jnp.ones((1 << 17, 32))))
        limit = host.resident() + (500 << 20)  # plain needs 768 MiB
        fitted = er.jax.value_and_grad(loss, limit=limit)
        for _ in range(3):
            results = jax.block_until_ready(fitted(*args))
        assert fitted.report.evictions > 0
        assert fitted.report.measure == "resident size"
        assert host.resident_peak() <= limit, (host.resident_peak() - limit) >> 20
        """
    )


def test_a_limit_below_what_the_process_holds_is_refused():
    with pytest.raises(er.BudgetExceeded, match="resident size") as caught:
        er.jax.grad(stack_loss, limit="10MB")(PARAMS, X)
    assert er.jax.grad(stack_loss, limit=caught.value.least_bytes)(PARAMS, X)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the step would not run on the host")
def test_memory_taken_on_the_host_after_the_plan_counts():
    fitted = er.jax.jit(lambda x: x + 1, limit=host.resident() + 200 * MIB)
    for _ in range(3):
        fitted(X)
    taken = np.ones(300 * MIB, np.uint8)
    with pytest.raises(er.BudgetExceeded, match="resident size"):
        fitted(X)
    del taken
    assert_close(fitted(X), X + 1)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the step would not run on the host")
def test_a_compile_that_passes_the_limit_is_refused_even_below_an_earlier_peak(monkeypatch):
    compile_lowered = jax.stages.Lowered.compile

    def greedy(lowered):
        taken = np.ones(300 * MIB, np.uint8)
        time.sleep(0.1)
        del taken
        return compile_lowered(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", greedy)
    np.ones(400 * MIB, np.uint8)
    with pytest.raises(er.BudgetExceeded, match="Compiling <lambda> took") as caught:
        er.jax.jit(lambda x: x + 1, limit=host.resident() + 200 * MIB)(X)
    assert_close(er.jax.jit(lambda x: x + 1, limit=caught.value.least_bytes)(X), X + 1)


@pytest.fixture
def card(monkeypatch):
    stats = {"bytes_in_use": 7 * MIB, "bytes_limit": 10 * MIB}
    device = SimpleNamespace(
        platform="gpu",
        local_hardware_id=0,
        process_index=0,
        client=SimpleNamespace(process_index=int),
        memory_stats=lambda: stats,
    )
    monkeypatch.setattr(private, "devices_of", lambda lowered: [device])
    return stats


@pytest.mark.parametrize(
    ("limit", "budget"), [(None, 10), ("100%", 10), ("1GB", 10), ("9.5MB", 9.5)]
)
def test_a_card_counts_what_is_in_use_and_the_results_of_the_last_call(card, limit, budget):
    fitted = er.jax.grad(stack_loss, limit=limit)
    compiled = fitted.lower(PARAMS, X).compile()
    added = nbytes(compiled) + compiled.memory_analysis().output_size_in_bytes
    report = fitted.report
    assert (report.device, report.budget_bytes) == ("cuda:0", budget * MIB)
    assert report.peak_bytes == 7 * MIB + added <= report.budget_bytes


def test_arguments_that_are_not_on_the_card_yet_count(card):
    fitted = er.jax.grad(stack_loss)
    fitted.lower(PARAMS, X)
    before = fitted.report.peak_bytes
    fitted.clear_cache()
    fitted.lower(PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert fitted.report.peak_bytes == before + X.nbytes


def test_memory_taken_on_a_card_after_the_plan_gets_a_new_plan_or_a_refusal(card):
    card["bytes_in_use"] = 0
    # The made-up card's programs run on the CPU, where a plan saves nothing without these.
    options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
    fitted = er.jax.grad(stack_loss, compiler_options=options)
    expected = [fitted(PARAMS, X) for _ in range(3)][-1]
    roomy = fitted.report
    card["bytes_in_use"] = sum([one.nbytes for one in expected]) + 10 * MIB - roomy.peak_bytes
    fitted(PARAMS, X)
    assert fitted.report is roomy
    card["bytes_in_use"] += 1024
    assert_close(fitted(PARAMS, X), expected)
    assert fitted.report.evictions > roomy.evictions
    assert fitted.report.peak_bytes <= 10 * MIB
    card["bytes_in_use"] = 10 * MIB
    with pytest.raises(er.BudgetExceeded):
        fitted(PARAMS, X)


def test_one_of_several_processes_does_not_plan_again_alone(card, monkeypatch):
    (local,) = private.devices_of(None)
    remote = SimpleNamespace(process_index=1, client=local.client)
    monkeypatch.setattr(private, "devices_of", lambda lowered: [local, remote])
    fitted = er.jax.jit(lambda x: x + 1)
    fitted(X)
    card["bytes_in_use"] = 10 * MIB
    with pytest.raises(er.CannotHold, match="All processes must run the same plan"):
        fitted(X)


def test_a_full_card_is_out_of_memory_and_one_with_no_counts_asks_for_extra(card):
    card["bytes_in_use"] = card["bytes_limit"]
    with pytest.raises(er.BudgetExceeded, match=r"CUDA out of memory\."):
        er.jax.grad(stack_loss)(PARAMS, X)
    card.clear()
    with pytest.raises(er.CannotHold, match="extra=SIZE"):
        er.jax.grad(stack_loss)(PARAMS, X)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_a_real_card_stays_under_the_limit():
    args = stack(layers=24, width=256, rows=1 << 18)
    stats = jax.devices()[0].memory_stats
    plain = jax.jit(jax.grad(stack_loss))
    limit = stats()["bytes_in_use"] + nbytes(plain.lower(*args).compile()) // 2
    fitted = er.jax.grad(stack_loss, limit=limit)
    fitted.lower(*args)
    before = stats()["peak_bytes_in_use"]  # the compiler's own trials may have raised it
    results = jax.block_until_ready(fitted(*args))
    assert fitted.report.evictions > 0
    assert stats()["peak_bytes_in_use"] <= max(limit, before)
    assert_close(results, plain(*args), 1e-4)
