"""The functions themselves: arguments, caching, reports and refusals."""

import gc
import io
import sys
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_budget import nbytes
from jax_support import assert_close, holds, stack, stack_loss

import elbowroom as er

PARAMS, X = stack()
PLAIN = jax.jit(jax.value_and_grad(stack_loss))
WHOLE = nbytes(PLAIN.lower(PARAMS, X).compile())
HALF = WHOLE // 2


def test_a_loose_budget_gives_the_plain_executable():
    for budget in ({}, {"extra": WHOLE}, {"limit": "100%"}):
        fitted = er.jax.value_and_grad(stack_loss, **budget)
        assert_close(fitted(PARAMS, X), PLAIN(PARAMS, X), 0)
        assert nbytes(fitted.lower(PARAMS, X).compile()) == WHOLE
        assert fitted.report.evictions == fitted.report.recomputed_ops == 0


def test_the_report_describes_the_plan(tmp_path):
    fitted = er.jax.grad(stack_loss, extra=HALF)
    assert "nothing has run" in str(fitted.report)
    assert_close(fitted(PARAMS, X), PLAIN(PARAMS, X)[1])
    report = fitted.report
    assert isinstance(report, er.Report)
    assert sum(report.kept_bytes.values()) < report.peak_bytes <= report.budget_bytes == HALF
    assert min(report.evictions, report.recomputed_ops) > 0
    assert 0 < report.recompute_share < 0.5
    assert "temporaries and outputs" in str(report)
    report.save(tmp_path / "step.html")
    assert f"of {er.format_size(HALF)}</h1>" in (tmp_path / "step.html").read_text()


def test_the_least_budget_in_a_refusal_fits():
    with pytest.raises(er.BudgetExceeded, match=r"(?s)out of memory.*jax_support.py") as caught:
        er.jax.value_and_grad(stack_loss, extra="10KB")(PARAMS, X)
    least = caught.value.least_bytes
    assert least < HALF
    _, holders, change = str(caught.value).split("\n")[:3]
    assert holders.startswith("Held by: temporaries")
    assert least <= er.parse_size(change.split('"')[1]) < least + 1024
    assert [entry.name for entry in caught.traceback] == ["test_the_least_budget_in_a_refusal_fits"]
    fitted = er.jax.value_and_grad(stack_loss, extra=least)
    assert_close(fitted(PARAMS, X), PLAIN(PARAMS, X))
    assert fitted.report.evictions > 0


def test_argnums_aux_keywords_and_static_arguments():
    def loss(x, mode, params, *, scale, power=2):
        value = stack_loss(params, x) * scale
        return (value**power if mode == "raised" else value), {"value": value}

    options = {"static_argnums": 1, "static_argnames": "power"}
    plain = jax.jit(jax.grad(loss, (0, 2), True), **options)
    fitted = er.jax.grad(loss, (0, 2), True, extra=HALF, **options)
    for mode, power in (("raised", 2), ("raised", 3), ("as it is", 3), ("raised", 2)):
        results = fitted(X, mode, PARAMS, scale=0.5, power=power)
        assert_close(results, plain(X, mode, PARAMS, scale=0.5, power=power))
        assert fitted.report.evictions > 0


def test_each_shape_is_traced_and_planned_once():
    traced = []

    def loss(params, x):
        traced.append(len(x))
        return stack_loss(params, x)

    fitted = er.jax.value_and_grad(loss, extra=HALF)
    fitted.lower(*jax.eval_shape(lambda: (PARAMS, X)))
    fitted(PARAMS, short := X[:8])
    expected = {len(x): PLAIN(PARAMS, x) for x in (X, short)}
    with er.watch_compiles() as watch:
        for x in (X, X, X, np.asarray(X), short, X, short, short, short, X):
            assert_close(fitted(PARAMS, x), expected[len(x)])
            assert (fitted.report.evictions > 0) == (len(x) == len(X))
    assert (traced, watch.compiles) == ([len(X), 8], [])


def test_weak_types_and_settings_get_plans_of_their_own():
    fitted = er.jax.value_and_grad(lambda x, scale: (x * scale).sum())
    x = jnp.ones(3, jnp.bfloat16)
    for scale, dtype in ((2.0, "bfloat16"), (np.float32(2), "float32")) * 2:
        assert [fitted(x, scale)[0].dtype for _ in range(9)] == [dtype] * 9
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        fitted(x, np.float32(2))


def test_new_shapes_count_once_each_against_a_compile_limit():
    fitted = er.jax.grad(stack_loss, extra=HALF * 0.8 // 1)
    with er.watch_compiles(limit=1):
        fitted(PARAMS, X)
        with pytest.raises(er.TooManyCompiles):
            fitted(PARAMS, X[:8])


@pytest.mark.long
def test_release_drops_the_plans_and_the_function_still_works():
    fitted = er.jax.value_and_grad(stack_loss, extra=HALF)
    for clear in (jax.clear_caches, partial(er.release, fitted), er.clear_caches):
        fitted(PARAMS, X)
        lowered = weakref.ref(fitted._last)
        clear()
        gc.collect()
        assert (lowered() is None) == (clear is not jax.clear_caches)
        assert_close(fitted(PARAMS, X), PLAIN(PARAMS, X))
        assert fitted.report.evictions > 0


def test_a_plan_keeps_no_argument_alive():
    fitted, x = er.jax.grad(stack_loss, extra=HALF), X + 1
    fitted(PARAMS, x)
    alive = weakref.ref(x)
    del x
    assert alive() is None
    assert fitted.report.evictions > 0


def descend(grad, **budget):
    def step(params, x):
        value, grads = grad(stack_loss, **budget)(params, x)
        return jax.tree.map(lambda one, change: one - change, params, grads), value

    return step


def test_donated_arguments_are_given_up_only_by_a_call_that_runs():
    params = jax.tree.map(jnp.copy, PARAMS)
    with pytest.raises(er.BudgetExceeded):
        er.jax.jit(descend(er.jax.value_and_grad), extra=1, donate_argnums=0)(params, X)
    fitted = er.jax.jit(extra=HALF, donate_argnames="params")(descend(er.jax.value_and_grad))
    expected, plain = PARAMS, jax.jit(descend(jax.value_and_grad))
    for _ in range(3):
        old, (params, _), (expected, _) = params, fitted(params, X), plain(expected, X)
        assert old[0].is_deleted()
    assert_close(params, expected)
    assert fitted.report.evictions > 0


def test_an_inner_budget_covers_a_step_that_has_none():
    fitted = er.jax.jit(descend(er.jax.value_and_grad, extra=HALF))
    assert nbytes(fitted.lower(PARAMS, X).compile()) <= HALF == fitted.report.budget_bytes
    assert fitted.report.evictions > 0


def test_python_values_pass_through_a_gradient_inside_a_step():
    def make(grad):
        def loss(params, x, mode):
            return stack_loss(params, x), (mode.upper(), x.sum())

        def step(params, x):
            (value, (mode, total)), grads = grad(loss, has_aux=True)(params, x, "train")
            return {mode: (value, total, grads)}

        return step

    holds(0.5, make, PARAMS, X)


def test_a_step_with_jaxs_own_gradient_says_why_it_does_not_fit():
    with pytest.raises(er.BudgetExceeded, match=r"calls no elbowroom\.jax\.value_and_grad"):
        er.jax.jit(descend(jax.value_and_grad), extra=HALF)(PARAMS, X)


@pytest.mark.parametrize("outer", [jax.jit, partial(jax.vmap, in_axes=(None, 0))])
@pytest.mark.parametrize("inner", [er.jax.grad, er.jax.jit])
def test_inside_another_transformation_it_says_why_it_cannot_hold(outer, inner):
    fitted = inner(stack_loss, extra=HALF)
    call = outer(fitted) if outer is jax.jit else jax.jit(outer(fitted))
    with pytest.raises(er.CannotHold, match=r"outermost function with elbowroom\.jax\.jit"):
        call(PARAMS, X)


def test_that_refusal_does_not_depend_on_what_was_traced_before():
    step = jax.jit(descend(er.jax.value_and_grad))
    for budget in ({"extra": HALF}, {}):
        er.jax.jit(step, **budget)(PARAMS, X)
        with pytest.raises(er.CannotHold):
            step(PARAMS, X)


@pytest.mark.parametrize(
    ("loss", "has_aux", "argument"),
    [
        (lambda x: x.sum() if x[0] > 0 else x.prod(), False, jnp.ones(2)),
        (lambda x: np.asarray(x).sum(), False, jnp.ones(2)),
        (lambda x: x, False, jnp.ones(2)),
        (lambda x: x.sum(), True, jnp.ones(2)),
        (lambda x: (x.sum(), x), False, jnp.ones(2)),
        (lambda x: x.sum(), False, jnp.arange(2)),
        (lambda x: x.sum(), False, "text"),
    ],
)
def test_a_function_that_jax_refuses_gets_jaxs_error(loss, has_aux, argument):
    with pytest.raises(TypeError) as plain:
        jax.jit(jax.value_and_grad(loss, has_aux=has_aux))(argument)
    with pytest.raises(type(plain.value)) as ours:
        er.jax.value_and_grad(loss, has_aux=has_aux, extra="1MB")(argument)
    assert str(ours.value)[:40] == str(plain.value)[:40]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (["2GB"], {}, "must be a function"),
        ([stack_loss], {"limit": "1GB", "extra": "1GB"}, "not both"),
        ([stack_loss], {"budget": "1GB"}, "budget is not an option.*limit="),
        ([stack_loss], {"extra": "1,5GB"}, "cannot read"),
        ([stack_loss], {"limit": "120%"}, "cannot read"),
    ],
)
@pytest.mark.parametrize("make", [er.jax.value_and_grad, er.jax.grad, er.jax.jit])
def test_bad_arguments_are_refused_at_once(make, args, kwargs, message):
    with pytest.raises(er.Error, match=message):
        make(*args, **kwargs)


def test_a_size_in_the_place_of_argnums_is_refused():
    with pytest.raises(er.Error, match="by name"):
        er.jax.value_and_grad(stack_loss, "1GB")


def test_debug_nans_names_the_operator_in_a_first_call_and_a_later_one():
    fitted = er.jax.value_and_grad(lambda x: jnp.log(x).sum(), extra="1MB")
    for _ in range(2):
        with jax.debug_nans(True):
            with pytest.raises(FloatingPointError, match="encountered in log"):
                fitted(-jnp.ones(2))
            assert [fitted(jnp.ones(2))[0] for _ in range(3)] == [0] * 3


def test_it_can_be_switched_off(monkeypatch):
    fitted = er.jax.value_and_grad(stack_loss, extra=1)
    with jax.disable_jit():
        assert_close(fitted(PARAMS, X), PLAIN(PARAMS, X))
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    for call in (fitted, jax.jit(fitted), fitted.lower(PARAMS, X).compile()):
        assert_close(call(PARAMS, X), PLAIN(PARAMS, X))
    monkeypatch.delenv("ELBOWROOM_DISABLE")
    with pytest.raises(er.BudgetExceeded):
        fitted(PARAMS, X)
    with pytest.raises(er.CannotHold):
        jax.jit(lambda *args: fitted(*args))(PARAMS, X)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal_and_then_erased(monkeypatch, is_terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    er.jax.grad(stack_loss, extra=HALF)(PARAMS, X)
    shown = screen.getvalue()
    assert ("fitting stack_loss, compile 1 of up to 4" in shown) == is_terminal
    assert shown.endswith("\r\x1b[K") == is_terminal


def test_it_decorates_a_method():
    class Trainer:
        @er.jax.jit(extra=HALF, static_argnums=0)
        def step(self, params, x):
            return er.jax.value_and_grad(stack_loss)(params, x)

    assert_close(Trainer().step(PARAMS, X), PLAIN(PARAMS, X))
    assert Trainer.step.report.evictions > 0
