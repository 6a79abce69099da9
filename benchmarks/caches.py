"""A hit in `compile_cache` against one in Equinox's, and memory over short-lived functions.

python benchmarks/caches.py

Both caches wrap the same builder and get the same function and arguments. Equinox's hashes each
leaf, so it takes no arrays: the cases that it shares have `ShapeDtypeStruct`s in their place.
"""

import gc
import statistics
import timeit
import tracemalloc
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox._compile_utils import compile_cache as equinox_cache

import elbowroom as er

ROUNDS = 41
FUNCTIONS = 10_000


def build(fn, *args, **kwargs):
    return lambda: fn


def step():
    pass


SCALE = 2.0


def layer(x, weight):
    return jax.nn.gelu(x @ weight) * SCALE


def loss(params, x):
    for weight in params:
        x = layer(x, weight)
    return jnp.square(x).mean()


def cases():
    struct = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    options = {"lr": 0.1, "sizes": (1, 2, 3), "parts": {"norm": None, "act": "gelu"}}
    layers = [{"w": struct((64, 64)), "b": struct((64,))} for _ in range(12)]
    model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 8, 64, 4, key=jax.random.key(0))
    return {
        "no arguments": ((), {}),
        "what filter_jit passes: a dict of options": (({"inline": False, "backend": "cpu"},), {}),
        "two values and a keyword": ((3, "mean"), {"donate": True}),
        "nested options, 6 leaves": ((options,), {}),
        "a list of 100 integers": ((list(range(100)),), {}),
        "12 layers of shapes in dicts": ((layers,), {}),
        "an Equinox MLP of shapes, 5 layers": ((model,), {}),
        "25 dicts, each with a tuple": (([{"w": n, "b": (n, "s", 0.5)} for n in range(25)],), {}),
    }


def microseconds(calls):
    """The time of each call in each round. They take turns, so that noise slows them alike."""
    number = max(int(0.005 / timeit.timeit(calls[0], number=20) * 20), 1)
    return [
        [timeit.timeit(call, number=number) / number * 1e6 for call in calls] for _ in range(ROUNDS)
    ]


def hits():
    print(f"{'a hit, in microseconds':44}{'elbowroom':>10}{'Equinox':>9}{'ratio':>7}")
    rows = {name: (step, *call) for name, call in cases().items()}
    rows["no arguments, a loss that reads 4 globals"] = loss, (), {}
    for name, (fn, args, kwargs) in rows.items():
        caches = er.compile_cache(build), equinox_cache(build)
        calls = [partial(cache, fn, *args, **kwargs) for cache in caches]
        assert all([call() is call() for call in calls])
        rounds = microseconds(calls)
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median([one / other for one, other in rounds])
        print(f"{name:44}{ours:10.2f}{theirs:9.2f}{ratio:7.2f}")


def kept_bytes(cache):
    """What is still allocated once the functions are dropped. Each result refers to its own."""

    def churn(count):
        for _ in range(count):

            def short_lived():
                pass

            cache(short_lived, 3, "mean").append(short_lived)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = churn(FUNCTIONS // 10)
        return churn(FUNCTIONS) - before
    finally:
        tracemalloc.stop()


def memory():
    print(f"\nkept after {FUNCTIONS:,} short-lived functions")
    for name, decorator in (("elbowroom", er.compile_cache), ("Equinox", equinox_cache)):
        print(f"{name:12}{er.format_size(kept_bytes(decorator(lambda fn, *args: []))):>12}")


if __name__ == "__main__":
    hits()
    memory()
