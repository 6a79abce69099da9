"""Random nests of loops, branches, shards and operators, in float64 so that any mix-up shows.

`SEED` and `PROGRAMS` in the environment give a longer run.
"""

import os
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax_support import assert_close, planned

import elbowroom as er

FIRST = 10_000 * int(os.environ.get("SEED", "0"))
WIDTH = 4


@jax.custom_vjp
def clipped(x):
    return jnp.sin(x)


clipped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: [jnp.clip(g * jnp.cos(x), -0.1, 0.1)])

OPERATORS = [
    lambda x, y, w: jnp.tanh(x @ w),
    lambda x, y, w: jnp.sin(x) * jnp.cos(y),
    lambda x, y, w: x / 2 + jax.nn.gelu(y @ w) / 2,
    lambda x, y, w: jax.nn.softmax(x @ y.T) @ y,
    lambda x, y, w: jax.nn.relu(x @ w) - y / 2,
    lambda x, y, w: jnp.maximum(x, jnp.cos(y)),
    lambda x, y, w: x - y.max(0),
    lambda x, y, w: jnp.sin(jnp.cumsum(x, 1)) + w[0],
    lambda x, y, w: jnp.take_along_axis(x, jnp.argsort(y, 1), 1),
    lambda x, y, w: x.at[::2].add(jnp.tanh(y[1::2])),
    lambda x, y, w: clipped(x + y),
    lambda x, y, w: x * jnp.cos(jax.lax.stop_gradient(y)),
    lambda x, y, w: jnp.concatenate(jnp.split(jnp.sin(x), 2, 1)[::-1], 1),
    lambda x, y, w: x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape),
    lambda x, y, w: jnp.exp(-jnp.square(x[::-1])) * w.sum(0),
]


def block(random, depth):
    """A function of `(x, y, w)` whose parts read any earlier value."""
    parts = [part(random, depth) for _ in range(random.randint(2, 3 + depth))]
    picks = [random.randrange(at + 2) for at in range(len(parts))]

    def run(x, y, w):
        values = [y, x]
        for one, pick in zip(parts, picks, strict=True):
            values.append(one(values[-1], values[pick], w))
        return values[-1]

    return run


def part(random, depth):
    if not depth or random.random() < 0.55:
        return random.choice(OPERATORS)
    kind = random.choice([loop, loop, loop, branch, wrapped])
    return kind(random, block(random, depth - 1), depth - 1)


def loop(random, body, depth):
    length, reverse = random.choice([1, 2, 5, 7, 14, 23, 37]), random.random() < 0.4
    swaps, slices_y, reads_stack = (random.random() < 0.5 for _ in range(3))

    def run(x, y, w):
        def step(carry, slices):
            (first, second, count), (weight, row) = carry, slices
            new = jnp.tanh(body(first, row if slices_y else second, weight)) + first / 2
            return (new, first if swaps else second, count + 1), new * count

        scales = jnp.linspace(0.5, 1, length)[:, None, None]
        start, slices = (x, y, 0), (w * scales, y * scales)
        (x, _, _), rows = jax.lax.scan(step, start, slices, reverse=reverse)
        return x + jnp.sin(rows * scales).mean(0) / length if reads_stack else x

    return run


def branch(random, body, depth):
    other, sign = block(random, depth), random.choice([-1, 1])
    return lambda x, y, w: jax.lax.cond(sign * x[0, 0] > 0.01, body, other, x, y, w)


def wrapped(random, body, depth):
    return random.choice([jax.jit, jax.checkpoint])(body)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("PROGRAMS", "1"))))
def test_a_planned_program_gives_the_plain_gradients(seed):
    random = Random(seed)
    body, numbers = block(random, 2), np.random.default_rng(seed)
    if seed % 4 == 3:
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
        rows = jax.P("data")
        specs = {"in_specs": (rows, rows, jax.P()), "out_specs": rows}
        body = jax.shard_map(body, mesh=mesh, check_vma=False, **specs)

    def loss(x, y, w):
        for _ in range(3):
            x = jnp.tanh(x @ w) * jnp.sin(x) + y
        result = body(x, y, w)
        return (jnp.sin(result) * x).mean() + jnp.square(w).mean(), result

    options = {"argnums": (0, 1, 2), "has_aux": True}
    with jax.enable_x64():
        args = [jnp.asarray(numbers.normal(0, 0.5, (rows, WIDTH))) for rows in (32, 32, WIDTH)]
        results, evictions = planned(
            er.jax.value_and_grad(loss, **options), args, random.choice([0, 0.3, 0.6])
        )
        assert evictions > 0
        assert_close(results, jax.jit(jax.value_and_grad(loss, **options))(*args), 1e-8)
