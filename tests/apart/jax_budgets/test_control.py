"""What the planner has to look inside, and what it must not run twice."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax_models import weights
from jax_support import assert_exact_when_smallest, gradient_holds, holds, layer, stack, stack_loss

import elbowroom as er

PARAMS, X = stack()


def scanned(params, x, body=layer, **options):
    x, _ = jax.lax.scan(lambda x, one: (body(x, one), None), x, jnp.stack(params), **options)
    return jnp.square(x).mean()


def test_a_jitted_loss():
    gradient_holds(0.4, jax.jit(lambda *args: jax.jit(stack_loss)(*args)), PARAMS, X)


@pytest.mark.parametrize(
    "options", [{"reverse": True}, pytest.param({"unroll": 5}, marks=pytest.mark.long)]
)
def test_a_scan_of_prime_length(options):
    gradient_holds(0.15, partial(scanned, **options), *stack(layers=37))


def test_a_scan_in_a_scan():
    def loss(params, x):
        def inner(x, group):
            return jax.lax.scan(lambda x, one: (layer(x, one), x.sum()), x, group)

        x, sums = jax.lax.scan(inner, x, jnp.stack(params).reshape(2, -1, 16, 16))
        return jnp.square(x).mean() + sums.mean() / 1000

    gradient_holds(0.25, loss, *stack(layers=24))


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.long
def test_the_branches_of_a_cond(flag):
    def loss(params, x, flag):
        return jax.lax.cond(flag, stack_loss, lambda one, x: scanned(one[:6], x), params, x)

    gradient_holds(0.5, loss, PARAMS, X, flag)


def test_a_custom_rule_is_used_and_its_residuals_can_go():
    @jax.custom_vjp
    def whole(params, x):
        return stack_loss(params, x)

    def backward(pull, cotangent):
        return jax.tree.map(lambda one: 3 * one, pull(cotangent))

    whole.defvjp(partial(jax.vjp, stack_loss), backward)
    gradient_holds(0.4, whole, PARAMS, X)


def test_regions_that_the_user_checkpoints():
    def loss(params, x):
        for at, weight in enumerate(params):
            x = (layer if at % 4 else jax.checkpoint(layer))(x, weight)
        return jnp.square(x).mean()

    gradient_holds(0.6, loss, PARAMS, X)


@pytest.mark.parametrize("in_scan", [False, True])
def test_effects_run_once_and_in_order(in_scan):
    printed, drawn = [], []

    def draw(_):
        drawn.append(None)
        return np.float32(1 + len(drawn) % 12 / 100)

    def noisy(x, weight):
        jax.debug.callback(lambda one: printed.append(float(one)), weight[0, 0], ordered=True)
        corner = jax.lax.stop_gradient(x[0, 0])
        return layer(x, weight) * io_callback(draw, corner, corner, ordered=True)

    def loss(params, x):
        if in_scan:
            return scanned(params, x, noisy)
        for weight in params:
            x = noisy(x, weight)
        return jnp.square(x).mean()

    gradient_holds(0.8, loss, PARAMS, X)
    jax.effects_barrier()
    assert printed == [weight[0, 0] for weight in PARAMS] * 2  # under the budget, and plain
    assert len(drawn) == len(printed)


def test_a_pure_callback_is_not_trusted_to_repeat():
    calls = []

    def scale():
        calls.append(None)
        return np.full(X.shape, 0.5, np.float32)

    def loss(params, x):
        return stack_loss(params, x * params[0][0] * jax.pure_callback(scale, X))

    gradient_holds(0.4, loss, PARAMS, X)
    assert len(calls) == 2


@pytest.mark.parametrize("generator", ["threefry2x32", pytest.param("rbg", marks=pytest.mark.long)])
def test_dropout_masks_are_the_same_in_backward(generator):
    def loss(params, x, key):
        for weight, one in zip(params, jax.random.split(key, len(params)), strict=True):
            x = layer(x, weight) * jax.random.bernoulli(one, 0.9, x.shape)
        return jnp.square(x).mean()

    gradient_holds(0.5, loss, PARAMS[:8], X, jax.random.key(0, impl=generator))


@pytest.mark.long
def test_maxima_and_routing_find_their_elements_again():
    def loss(params, x):
        for weight in params:
            x = layer(x, weight) * 1.1 + 0.1
            best, where = jax.lax.top_k(x, 2)
            x = jnp.maximum(x, -0.5 * x) / x.max(-1, keepdims=True)
            x += (best * jnp.take_along_axis(x, where, -1)).mean(-1, keepdims=True) / 8
        return jnp.square(x).mean()

    assert_exact_when_smallest(lambda grad: grad(loss), PARAMS[:6], X, tolerance=1e-3)


def test_bfloat16():
    params, x = jax.tree.map(lambda one: one.astype("bfloat16"), (PARAMS, X))
    gradient_holds(0.5, stack_loss, params, x, tolerance=3e-2)


def test_a_mutable_reference_is_written_once():
    def loss(params, x, count):
        count[...] += 1
        return stack_loss(params, x * count[...])

    def step(params, x, count, result):
        result[...] = er.jax.grad(loss)(params, x, count)[0]

    count, result = jax.new_ref(0.0), jax.new_ref(jnp.zeros((16, 16)))
    fitted = er.jax.jit(step, extra="1MB")
    for _ in range(2):
        fitted(PARAMS, X, count, result)
    assert (count[...], fitted.report.evictions > 0) == (2, True)
    np.testing.assert_allclose(result[...], jax.grad(stack_loss)(PARAMS, 2 * X)[0], atol=1e-5)


def test_a_long_scan_that_writes_a_reference_does_so_once_a_step():
    def loss(params, x):
        count = jax.new_ref(1.0)

        def body(x, weight):
            count[...] += 1
            return layer(x, weight / count[...])

        return scanned(params * 4, x, body), count[...]

    assert gradient_holds(0.1, loss, PARAMS, X, has_aux=True)(PARAMS, X)[0][1] == 49


@pytest.mark.long
def test_sums_over_segments_are_recomputed():
    def body(x, weight):
        return jnp.sin(jax.ops.segment_sum(x @ weight, jnp.arange(len(x)) // 2, len(x))) + x / 2

    gradient_holds(0.3, partial(scanned, body=body), PARAMS * 4, X)


def test_a_refusal_names_what_a_scan_cannot_repeat():
    loss = partial(scanned, body=lambda x, one: jnp.sin(x @ one) * jnp.round(x))
    with pytest.raises(er.BudgetExceeded, match=r"(?s)scanned does not.*from round.*: a choice"):
        er.jax.grad(loss, extra=1)(PARAMS, X)


def test_a_custom_rule_in_a_branch_compares_with_forwards_own_values():
    @jax.custom_vjp
    def top(x):
        return x.max(-1, keepdims=True)

    top.defvjp(lambda x: (top(x), (x, top(x))), lambda both, g: [g * (both[0] == both[1])])

    def loss(params, x):
        for weight in params[:4]:
            x = layer(x, weight) * 1.1 + 0.1
            x *= jnp.cos(jax.lax.cond(x[0, 0] < 9, top, lambda x: x[:, :1], x))
        return jnp.square(x).mean()

    assert_exact_when_smallest(lambda grad: grad(loss), PARAMS, X, tolerance=1e-3)


def test_gradients_accumulated_in_a_python_loop_take_turns():
    def make(grad):
        def step(params, batches):
            each = [grad(stack_loss)(params[:4], x) for x in batches]
            return jax.tree.map(lambda *parts: sum(parts), *each)

        return step

    holds(0.25, make, PARAMS, list(X.reshape(4, -1, 16)))


def test_gradients_accumulated_in_a_scan():
    def make(grad):
        def step(params, batches):
            def add(total, x):
                return jax.tree.map(jnp.add, total, grad(stack_loss)(params, x)[1]), None

            return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]

        return step

    holds(0.4, make, PARAMS, X.reshape(2, -1, 16))


def test_gradients_for_each_example():
    holds(0.5, lambda grad: jax.vmap(grad(stack_loss), (None, 0)), PARAMS, X.reshape(2, -1, 16))


@pytest.mark.long
def test_two_gradients_in_one_step():
    def make(grad):
        def step(first, second, x):
            _, grads = grad(stack_loss)(first, x)
            return grads, grad(scanned)(second, x + x @ grads[0])

        return step

    holds(0.4, make, PARAMS, PARAMS[::-1], X)


def test_a_gradient_of_a_gradient():
    def make(grad):
        def penalty(params, x):
            return jnp.square(grad(stack_loss, 1)(params, x)[1]).sum()

        return grad(penalty)

    assert_exact_when_smallest(make, PARAMS[:4], X, tolerance=1e-4)


def test_a_loss_that_closes_over_arrays():
    mask = np.asarray(weights(1)(*X.shape, fan=1))
    gradient_holds(0.5, lambda params: stack_loss(params, X * mask * params[0][0]), PARAMS)
