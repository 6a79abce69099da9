"""The watch, over real compiles."""

import gc
import logging
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src import monitoring

import elbowroom as er

eager = partial(torch.compile, backend="eager", dynamic=False)


class Framework(NamedTuple):
    name: str
    compile: object
    ones: object


@pytest.fixture(params=[Framework("jax", jax.jit, np.ones), Framework("torch", eager, torch.ones)])
def fw(request):
    return request.param


@pytest.fixture(autouse=True)
def nothing_is_left_on():
    def switches():
        listeners = monitoring.get_event_duration_listeners()
        return listeners, torch._dynamo.convert_frame._compile, list(sys.meta_path)

    torch.compiler.reset()
    before = switches()
    yield
    assert switches() == before


@pytest.fixture
def double(fw):
    def double(x):
        return x * 2

    compiled = fw.compile(double)
    return lambda *shape: compiled(fw.ones(shape))


def changes(watch):
    return [one.changed for one in watch.compiles]


def test_a_new_batch_length_names_the_argument_and_the_dimension(fw):
    @fw.compile
    def step(weight, batch):
        return (batch["tokens"] * weight).sum()

    with er.watch_compiles() as watch:
        for length in (5, 5, 6, 7):
            step(fw.ones(1), {"tokens": fw.ones((4, length))})
    assert [(one.function, one.framework) for one in watch.compiles] == [("step", fw.name)] * 3
    assert all([one.seconds > 0 for one in watch.compiles])
    assert [text.partition(";")[0] for text in changes(watch)] == [
        "",
        "batch['tokens']: dimension 1 went from 5 to 6",
        "batch['tokens']: dimension 1 went from 6 to 7",
    ]


def test_a_new_lambda_every_step_is_named_with_its_line(fw):
    def scaling(name):
        return lambda x: x * len(name)

    with er.watch_compiles() as watch:
        for name in ("a", "bb"):
            fw.compile(scaling(name))(fw.ones(2))
    line = scaling.__code__.co_firstlineno + 1
    assert changes(watch)[1].startswith(f"same code, new function object ({__file__}:{line})")


def test_so_is_one_that_is_passed_as_an_argument():
    apply = jax.jit(lambda function, x: function(x), static_argnums=0)
    with er.watch_compiles() as watch:
        for _ in range(2):
            apply(lambda x: x + 1, 1.0)
    assert changes(watch)[1].startswith(f"function: same code, new function object ({__file__}:")


def test_one_compile_over_the_limit_raises_at_the_call_and_the_function_still_works(double):
    with er.watch_compiles(limit=2) as watch:
        double(2), double(3), double(2)
        with pytest.raises(
            er.TooManyCompiles, match=r"(?s)double .* 3 times.*from 3 to 4"
        ) as caught:
            double(4)
    assert isinstance(caught.value, er.Error)
    assert len(watch.compiles) == 3
    with er.watch_compiles() as after:
        assert double(4).tolist() == [2] * 4
    assert len(after.compiles) == 1


def test_the_limit_is_for_each_function(fw):
    functions = [lambda x: x + 1, lambda x: x + 2]
    with er.watch_compiles(limit=1) as watch:
        for function in functions:
            fw.compile(function)(fw.ones(2))
    assert changes(watch) == ["", ""]


@pytest.mark.parametrize("guard", [er.warming_up, er.profiling])
def test_compiles_under_a_guard_are_listed_but_not_counted(double, guard):
    with er.watch_compiles(limit=0) as watch:
        with guard(True):
            double(2), double(3)
        double(2)
        with pytest.raises(er.TooManyCompiles, match="compiled once"):
            double(4)
    assert [one.counted for one in watch.compiles] == [False, False, True]


def test_watches_nest_and_each_has_its_own_limit(double):
    with er.watch_compiles() as outer:
        double(2)
        with pytest.raises(er.TooManyCompiles), er.watch_compiles(limit=0) as inner:
            double(3)
        double(4)
    double(5)
    assert (len(outer.compiles), len(inner.compiles)) == (3, 1)


def test_a_watch_can_be_used_again_but_not_inside_itself(double):
    watch = er.watch_compiles(limit=1)
    for length in (2, 3):
        with watch:
            double(length)
            with pytest.raises(er.Error, match="open already"):
                watch.__enter__()
        assert len(watch.compiles) == 1


def test_another_threads_excess_raises_at_the_end_of_the_block(double):
    results = []
    with pytest.raises(er.TooManyCompiles), er.watch_compiles(0), ThreadPoolExecutor(1) as pool:
        results.append(pool.submit(double, 2).result().tolist())
    assert results == [[2, 2]]


def test_nothing_is_printed_or_logged(double, capfd, caplog):
    with caplog.at_level(logging.INFO, "elbowroom"), er.watch_compiles() as watch:
        double(2), double(3)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
    assert "double (" in str(watch).splitlines()[1]


def test_the_watch_keeps_no_argument_or_function_alive():
    with er.watch_compiles() as watch:
        array, function = np.ones(2), lambda x: x + 1
        jax.jit(function)(array).block_until_ready()
        tensor = torch.ones(2)
        eager(lambda x: x + 1)(tensor)
        gone = [weakref.ref(one) for one in (array, function, tensor)]
        del array, function, tensor
        gc.collect()
        assert [one() for one in gone] == [None] * 3
    assert len(watch.compiles) == 2


@pytest.mark.parametrize(("limit", "text"), [(-1, "negative"), (1.5, "whole"), (len, "whole")])
def test_a_bad_limit_is_named(limit, text):
    with pytest.raises(er.Error, match=f"limit .*{text}"):
        er.watch_compiles(limit)


def test_a_framework_that_is_imported_inside_the_block_is_watched(python):
    python(
        """
        import sys
        import elbowroom as er
        from elbowroom.core.imports import once_imported

        with once_imported("torch", int), er.watch_compiles() as watch:
            import jax, torch
            assert "torch._dynamo" not in sys.modules
            jax.jit(lambda x: x + 1)(1)
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        assert [one.framework for one in watch.compiles] == ["jax", "torch"]
        left = [*sys.meta_path, jax.__loader__, torch.__loader__, torch._dynamo.__spec__.loader]
        assert "elbowroom." not in str(list(map(type, left)))
        """
    )


# JAX


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ((np.ones(2, "f"), 0.1), (np.ones(2, "i"), 0.2), "x: dtype went from float32 to int32"),
        ((np.ones(2, "f"), 1), (np.ones((), "f"), 2), "x: went from float32[2] to float32[]"),
        ((1.0, 1), (1.0, 1, "b"), "mode: went from 'a' to 'b'"),
        ((1.0, 1, -1), (1.0, 1, -2), "mode: went from -1 to -2"),
        ((1.0, 1), (1.0, 1.5), "rate: went from a Python int to a Python float"),
        ((1.0, {"a": 1}), (1.0, {"b": 1}), "rate['b'] is new; rate['a'] is gone"),
        ((1.0, [None, 1]), (1.0, [None, 1.5]), "rate[1]: went from a Python int to a Python float"),
        ((1.0, [1]), (1.0, [1, 2]), "rate: went from a list of 1 to a list of 2"),
        ((jnp.asarray(1.0), 1), (jnp.float32(1), 1), "x: weak_type went from True to False"),
    ],
)
def test_what_changed_in_a_jax_call(before, after, text):
    step = jax.jit(lambda x, rate, mode="a": x * 2, static_argnames="mode")
    with er.watch_compiles() as watch:
        step(*before), step(*after)
    assert changes(watch) == ["", text]


def test_the_watch_admits_when_it_cannot_tell():
    step = jax.jit(lambda x: x @ x)
    with er.watch_compiles() as watch:
        for precision in ("highest", "bfloat16"):
            with jax.default_matmul_precision(precision):
                step(np.ones(2))
    assert changes(watch)[1].startswith("nothing in its arguments")


def test_a_method_is_named_for_its_class_and_caught_when_jitted_every_step():
    class Base:
        def apply(self, x):
            return x * 2

    encoder, decoder = type("Encoder", (Base,), {})(), type("Decoder", (Base,), {})()
    with er.watch_compiles() as watch:
        kept = jax.jit(encoder.apply)
        kept(np.ones(2)), kept(np.ones(3))
        for _ in range(2):
            jax.jit(decoder.apply)(np.ones(2))
    assert [(one.function, one.changed.partition(" (")[0]) for one in watch.compiles] == [
        ("Encoder.apply", ""),
        ("Encoder.apply", "x: dimension 0 went from 2 to 3"),
        ("Decoder.apply", ""),
        ("Decoder.apply", "same code, new function object"),
    ]


def test_jaxs_own_operations_are_left_out():
    with er.watch_compiles(limit=0) as watch:
        for length in (11, 12):
            jax.nn.relu(jnp.ones(length) + 1)
    assert watch.compiles == []


def test_so_are_those_of_shard_map_outside_jit():
    mesh = jax.sharding.Mesh(jax.devices(), "a")
    mapped = jax.shard_map(lambda x: x * 2, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    with er.watch_compiles(limit=0):
        mapped(np.ones(2))


def test_transformations_of_one_function_are_counted_apart():
    def loss(x):
        return x.sum()

    with er.watch_compiles() as watch:
        for transform in (jax.vmap, jax.grad, jax.value_and_grad, jax.checkpoint, jax.grad):
            jax.jit(transform(loss))(np.ones(2))
    assert [change[:9] for change in changes(watch)] == ["", "", "", "", "same code"]


def test_a_new_length_of_a_mapped_dimension_is_named():
    mapped = jax.vmap(jax.jit(lambda x: x * 2))
    with er.watch_compiles() as watch:
        mapped(np.ones(2)), mapped(np.ones(3))
    assert changes(watch) == ["", "x: dimension 0 went from 2 to 3"]


def test_the_value_of_a_traced_numpy_scalar_is_not_blamed():
    scale = jax.jit(lambda x, by: x * by)
    with er.watch_compiles() as watch:
        scale(np.ones(2), np.int32(1)), scale(np.ones(3), np.int32(2))
    assert changes(watch) == ["", "x: dimension 0 went from 2 to 3"]


def test_a_function_its_gradient_and_its_backward_pass_are_counted_apart():
    def loss(x):
        return jnp.sin(x).sum()

    with er.watch_compiles(limit=1) as watch:
        jax.jit(jax.grad(loss))(np.ones(2)), jax.grad(jax.jit(loss))(np.ones(2))
    assert [one.function for one in watch.compiles] == ["loss", "loss", "transformed loss"]


@pytest.mark.parametrize(
    "run",
    [
        lambda step, x: jax.jit(step).lower(x).compile(),
        lambda step, x: jax.pmap(step)(x),
        lambda step, x: eqx.filter_jit(step)(x),
    ],
)
def test_other_ways_to_compile_name_the_users_function_and_argument(run):
    def step(x):
        return x * 2

    with er.watch_compiles() as watch:
        run(step, np.ones((2, 3))), run(step, np.ones((2, 4)))
    assert [(one.function, one.changed) for one in watch.compiles] == [
        ("step", ""),
        ("step", "x: dimension 1 went from 3 to 4"),
    ]


def test_a_watch_that_lost_its_listener_says_so_and_can_be_used_again():
    watch = er.watch_compiles(limit=1)
    with pytest.raises(er.Error, match="may have missed compiles"), watch:
        jax.monitoring.clear_event_listeners()
    with watch:
        jax.jit(lambda x: x)(1.0)
    assert len(watch.compiles) == 1


def test_a_loop_outside_jit_with_a_new_body_is_caught():
    with er.watch_compiles() as watch:
        for _ in range(2):
            jax.lax.fori_loop(0, 3, lambda _, x: x + 1, 0.0)
    assert watch.compiles[1].function == "scan over <lambda>"
    assert f"new function object ({__file__}:" in changes(watch)[1]


def test_equinox_fields_and_numbers_are_named():
    apply = eqx.filter_jit(lambda model, scale: model.weight * scale)
    small, large = (eqx.nn.Linear(2, n, key=jax.random.key(0)) for n in (2, 3))
    with er.watch_compiles() as watch:
        apply(small, 1), apply(small, 2), apply(large, 2)
    assert changes(watch)[1] == "scale: went from 1 to 2"
    assert changes(watch)[2].startswith("model.weight: dimension 0 went from 2 to 3")


# PyTorch


def test_dynamos_reason_is_given_where_no_argument_changed():
    step = eager(lambda x: x * 2)
    step(torch.ones(2))
    with er.watch_compiles() as watch, torch.no_grad():
        step(torch.ones(2))
    assert changes(watch) == ["Dynamo's guard failed: GLOBAL_STATE changed: grad_mode"]


def test_built_in_modules_are_counted_apart_and_their_state_is_named():
    dropout = torch.nn.Dropout()
    with er.watch_compiles() as watch:
        for module in (dropout, torch.nn.ReLU()):
            eager(module)(torch.ones(2))
        eager(dropout.eval())(torch.ones(2))
    assert [one.function for one in watch.compiles] == ["Dropout", "ReLU", "Dropout"]
    assert changes(watch)[:2] == ["", ""]
    assert "in eval mode" in changes(watch)[2]


def test_the_code_after_a_graph_break_is_a_function_of_its_own():
    @eager
    def step(x):
        x = x + 1
        torch._dynamo.graph_break()
        x = x * 2
        torch._dynamo.graph_break()
        return x * 3

    with er.watch_compiles(limit=1) as watch:
        step(torch.ones(2))
    assert [one.function for one in watch.compiles] == ["step", *["step after a graph break"] * 2]
    lines = [int(one.place.rpartition(":")[2]) for one in watch.compiles]
    assert [line - lines[0] for line in lines] == [0, 3, 5]


def test_the_watch_outlasts_a_reset():
    step = eager(lambda x: x * 2)
    with er.watch_compiles() as watch:
        step(torch.ones(2))
        torch.compiler.reset()
        step(torch.ones(2))
    assert "cleared cache" in changes(watch)[1]


def test_dynamo_does_not_swallow_the_error():
    step = eager(lambda x: x * 2)
    with torch._dynamo.config.patch(suppress_errors=True):
        with pytest.raises(er.TooManyCompiles), er.watch_compiles(limit=0):
            step(torch.ones(2))
        with er.watch_compiles() as watch:
            step(torch.ones(3))
    assert len(watch.compiles) == 1
