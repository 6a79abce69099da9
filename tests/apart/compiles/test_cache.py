"""Which functions share an entry, how long entries live, and how they are dropped."""

import copy
import dataclasses
import functools
import gc
import inspect
import io
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import elbowroom as er


class Model:
    def __call__(self):
        pass

    def step(self):
        pass

    def __eq__(self, other):
        return True


@dataclasses.dataclass(frozen=True)
class Frozen:
    def __call__(self):
        pass


class Layer(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return self.weight * x

    def step(self):
        pass


class Slotted:
    __slots__ = ("__weakref__",)

    def __call__(self):
        pass


def step(*args, **kwargs):
    pass


def fresh():
    return lambda x: x + 1


@pytest.fixture
def build():
    return er.compile_cache(lambda fn, *args: object())


@pytest.fixture
def holding():
    """Its result refers to the function."""
    return er.compile_cache(lambda fn, *args: lambda: fn)


@pytest.mark.parametrize("make", [Model, lambda: Layer(jnp.ones(2))])
def test_methods_of_two_instances_never_share_and_the_same_method_hits(build, make):
    one, two = make(), make()
    assert build(one.step) is build(one.step)
    assert len({build(one.step), build(two.step), build(one.__call__), build(one)}) == 4


@pytest.mark.parametrize("make", [Model, Frozen, Slotted, torch.nn.ReLU, lambda: Layer(1), fresh])
def test_two_callable_objects_never_share(build, make):
    one, two = make(), make()
    assert build(one) is build(one) is not build(two)
    del one, two
    assert build.info().currsize == 0


@pytest.mark.parametrize("bind", [partial, jax.tree_util.Partial, eqx.Partial])
def test_an_equal_fresh_partial_hits_and_no_other(build, bind):
    arrays, model = [jnp.ones(2), jnp.ones(2), torch.ones(2), torch.ones(2)], Model()

    def results():
        values = 1, 2, True, [1], model, *arrays
        partials = [*(bind(step, value) for value in values), bind(step, a=1), bind(model.step, 1)]
        return [build(one) for one in (*partials, step)]

    first = results()
    gc.collect()
    assert len(set(first)) == len(first)
    assert results() == first


@pytest.mark.parametrize("bound", [1, step])
def test_partials_of_two_equal_callable_objects_never_share(build, bound):
    class Hashed(Model):
        def __hash__(self):
            return 0

    one, two = Hashed(), Hashed()
    assert build(partial(one, bound)) is build(partial(one, bound))
    assert build(partial(one, bound)) is not build(partial(two, bound))


@pytest.mark.parametrize("function", [jnp.add, Frozen()])
def test_a_fresh_partial_of_a_callable_value_hits(build, function):
    assert build(partial(function, 1)) is build(partial(function, 1))


def test_a_wrapper_and_a_copy_do_not_inherit_entries(build):
    function, model = fresh(), Model()
    results = {build(function), build(model)}
    others = functools.wraps(function)(fresh()), copy.copy(model), copy.deepcopy(model)
    assert len(results | set(map(build, others))) == 5
    assert {build(function), build(model)} == results


def test_classes_and_built_ins_are_functions_too(build):
    items = []
    functions = len, abs, Model, int, torch.relu, jnp.sin, items.append, items.pop, [].append
    assert len(set(map(build, functions))) == len(functions)
    assert build(items.append) is build(items.append)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (fresh, lambda one: one),
        (fresh, lambda one: partial(one, 1)),
        (lambda: jax.jit(fresh()), lambda one: one),
        (Model, lambda one: one),
        (Model, lambda one: one.step),
        (Model, lambda one: partial(step, one)),
        (Frozen, lambda one: one),
        (lambda: type("Made", (), {}), lambda one: one),
        (torch.nn.ReLU, lambda one: one),
        (torch.nn.ReLU, lambda one: one.forward),
        (lambda: Layer(jnp.ones(2)), lambda one: one),
        (lambda: Layer(jnp.ones(2)), lambda one: one.step),
        (lambda: jnp.ones(2), lambda one: partial(step, jax.nn.relu, one)),
        (lambda: torch.ones(2), lambda one: partial(step, weight=one)),
    ],
)
def test_a_result_that_refers_to_its_function_dies_with_it(holding, make, use):
    owner = make()
    result = weakref.ref(holding(use(owner)))
    gc.collect(1)
    assert holding(use(owner)) is result()
    owner = weakref.ref(owner)
    gc.collect()
    assert (owner(), result(), holding.info().currsize) == (None, None, 0)


@pytest.mark.parametrize(
    ("compiler", "array"),
    [(jax.jit, jnp.ones), (partial(torch.compile, backend="eager"), torch.ones)],
)
def test_so_does_a_compiled_function_that_has_run(compiler, array):
    build, function = er.compile_cache(lambda fn: compiler(fn)), fresh()
    with er.watch_compiles(limit=1):
        assert [float(build(function)(array(()))) for _ in range(3)] == [2, 2, 2]
    function = weakref.ref(function)
    gc.collect()
    assert (function(), build.info().currsize) == (None, 0)


class Bare:
    __slots__ = ("weights",)

    def __call__(self):
        pass


WEIGHTS = jnp.ones(2)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (fresh, lambda one: (step, one)),
        (fresh, lambda one: (partial(step, WEIGHTS, one),)),
        (lambda: np.ones(2), lambda one: (partial(step, one),)),
        (Slotted, lambda one: (one,)),
        (Bare, lambda one: (one,)),
        (object, lambda one: (step, one)),
    ],
)
def test_entries_that_only_their_results_keep_alive_do_not_pile_up(make, call):
    build, kept = er.compile_cache(lambda *args: lambda: args), make()
    result = weakref.ref(build(*call(kept)))
    results = [weakref.ref(build(*call(make()))) for _ in range(50)]
    assert sum([one() is not None for one in results]) == build.info().currsize - 1 <= 2
    assert build(*call(kept)) is result()


def test_an_argument_that_another_entry_holds_is_still_in_use():
    build, key = er.compile_cache(lambda fn, argument: [fresh(), argument]), fresh()
    inner = weakref.ref(build(step, build(step, key)[0])[0])
    for _ in range(10):
        build(step, fresh())
    assert build(step, build(step, key)[0])[0] is inner()


def test_ten_thousand_short_lived_functions_leave_memory_flat(holding):
    def churn(count):
        for index in range(count):
            holding(fresh(), index)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(gc.get_objects())

    tracemalloc.start()
    try:
        before, after = churn(1000), churn(10_000)
    finally:
        tracemalloc.stop()
    assert holding.info() == (0, 11_000, None, 0)
    assert after[0] - before[0] < 200_000  # the cache's two dictionaries keep their size
    assert after[1] - before[1] < 100


def test_a_dropped_cache_takes_its_entries_from_the_function():
    function, build = fresh(), er.compile_cache(lambda fn: Model())
    result = weakref.ref(build(function))
    del build
    gc.collect()
    assert (result(), vars(function)) == (None, {})


def test_owners_can_still_be_saved_compared_and_compiled(holding):
    layer, module, tensor = Layer(jnp.ones(2)), torch.nn.Linear(2, 2), torch.ones(2)
    structure, frozen = jax.tree.structure(layer), Frozen()
    for function in (layer, module, partial(step, tensor), frozen):
        holding(function)
    assert jax.tree.structure(layer) == structure
    assert vars(frozen) == {}
    for value in (layer, frozen):
        assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == value
    assert b"elbowroom.compiles" not in pickle.dumps((layer, module, frozen))
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True).equal(tensor)
    assert torch.compile(module, backend="eager", fullgraph=True)(tensor).equal(module(tensor))
    assert holding.info().currsize == 4


def test_an_instance_gains_no_attribute_for_a_copy_to_carry(holding):
    class Plain:
        def step(self):
            pass

    one = Plain()
    holding(one.step)
    assert vars(one) == {}
    other, one = copy.copy(one), weakref.ref(one)
    gc.collect()
    assert (one(), vars(other)) == (None, {})


def test_a_class_is_left_as_it_was_and_its_subclass_has_its_own_entries(build):
    base = type("Base", (), {})
    before, child = dict(vars(base)), type("Child", (base,), {})
    assert build(base) is not build(child)
    build.clear()
    assert vars(base) == before


def test_four_threads_cause_one_build():
    together, builds = threading.Barrier(4), []

    @er.compile_cache
    def build(fn):
        builds.append(fn)
        threading.Event().wait(0.1)  # so that the others arrive meanwhile
        return object()

    def ask(_):
        together.wait(30)
        return build(step)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == len(builds) == 1
    assert build.info() == (3, 1, None, 1)


def test_builds_for_different_keys_overlap_and_can_nest():
    together = threading.Barrier(2)

    @er.compile_cache
    def build(fn, depth):
        return depth if depth < 0 else (together.wait(30), build(fn, -1))[1]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(partial(build, step), [0, 1])) == [-1, -1]


@pytest.mark.parametrize("error", [KeyError("x"), TypeError("x"), KeyboardInterrupt()])
def test_a_build_that_raises_caches_nothing(error):
    errors, function = [error], fresh()

    @er.compile_cache
    def build(fn):
        if errors:
            raise errors.pop()

    with pytest.raises(type(error)) as caught:
        build(function)
    assert caught.value is error
    assert (error.__context__, build.info().currsize, vars(function)) == (None, 0, {})
    assert build(function) is build(function) is None
    assert build.info() == (1, 2, None, 1)


def test_maxsize_drops_the_least_recently_used_of_any_function():
    build, other = er.compile_cache(maxsize=2)(lambda fn, n: Model()), fresh()
    first, second = weakref.ref(build(step, 1)), weakref.ref(build(other, 2))
    build(step, 1)
    build(step, 3)
    assert second() is None
    assert build(step, n=1) is first()
    assert build.info() == (2, 3, 2, 2)


def test_maxsize_zero_keeps_nothing():
    build = er.compile_cache(maxsize=0)(lambda fn: object())
    assert build(step) is not build(step)
    assert build.info() == (0, 2, 0, 0)


def test_delete_drops_one_function_and_warns_if_there_was_nothing(build):
    model = Model()
    functions = [step, partial(step, 1), partial(step, 2), model.step, model]
    for function in functions:
        build(function, 1), build(function, 2)
    for left, function in reversed(list(enumerate(functions))):
        build.delete(function)
        assert build.info().currsize == 2 * left
        with pytest.warns(UserWarning, match="has nothing cached for") as caught:
            build.delete(function)
        assert caught[0].filename == __file__
    assert vars(model) == {}


def test_a_partial_of_a_module_sees_its_mode_and_is_deleted_in_any(build):
    module = torch.nn.Dropout()
    assert build(partial(module)) is not build(partial(module.eval()))
    build.delete(partial(module))
    assert build.info().currsize == 0


def test_clear_leaves_other_caches_alone(build, holding):
    function = fresh()
    old, kept = build(function), holding(function)
    build.clear()
    assert build.info() == (0, 0, None, 0)
    assert build(function) is not old
    assert holding(function) is kept


@pytest.mark.parametrize("clear", [er.clear_caches, er.release])
def test_all_caches_are_cleared_with_the_registered_ones(build, clear):
    table, calls = er.register_cache({1: 2}), []
    square = er.register_cache(functools.cache(lambda n: n * n))
    er.register_cache(er.register_cache(lambda: calls.append(1)))
    build(step), square(2)
    clear()
    assert (build.info().currsize, table, square.cache_info().currsize, calls) == (0, {}, 0, [1])


def test_a_registered_cache_is_not_kept_alive():
    gone = weakref.ref(er.register_cache(functools.cache(step)))
    gc.collect()
    assert gone() is None


def test_methods_can_be_registered_and_do_not_keep_their_instance():
    calls = []

    class Store:
        @functools.cache  # noqa: B019
        def get(self):
            pass

        def reset(self):
            calls.append(1)

    store = Store()
    store.get()
    for method in (store.get, store.reset, store.reset):
        er.register_cache(method)
    del method
    er.clear_caches()
    assert (Store.get.cache_info().currsize, calls) == (0, [1])
    store = weakref.ref(store)
    assert store() is None


def test_release_of_a_function_drops_only_its_entries(build, holding):
    function, wrapped, table = fresh(), fresh(), er.register_cache({1: 2})
    build(function), holding(function), build(wrapped)
    kept = build(step)
    notes = er.release(function, jax.jit(wrapped), len).notes
    assert notes == ("no compiled code was found for len",)
    assert (build.info().currsize, holding.info().currsize, table) == (1, 0, {1: 2})
    assert build(step) is kept


def test_release_of_a_cache_empties_only_that_one(build, holding):
    square = er.register_cache(functools.cache(lambda n: n * n))
    build(step), holding(step), square(2)
    with er.releasing(build, square) as block:
        pass
    assert block.result.notes == ()
    assert (build.info().currsize, square.cache_info().currsize) == (0, 0)
    assert holding.info().currsize == 1


def test_the_wrapped_signature_and_name_are_kept():
    cached = er.compile_cache(step)
    assert (cached.__name__, inspect.signature(cached)) == ("step", inspect.signature(step))


def test_a_cache_works_inside_torch_compile():
    scale = er.compile_cache(lambda fn, x: len(x))
    compiled = torch.compile(lambda x: x.sum() * scale(step, x), backend="eager")
    assert [int(compiled(torch.ones(n))) for n in (2, 2, 3)] == [4, 4, 9]
    assert scale.info() == (1, 2, None, 2)


async def later(fn):
    pass


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: er.compile_cache(8), r"maxsize=8"),
        (lambda: er.compile_cache(maxsize=-1), "cannot be negative"),
        (lambda: er.compile_cache(maxsize="8"), "whole number"),
        (lambda: er.compile_cache(maxsize=True), "whole number"),
        (lambda: er.compile_cache(later), "runs once"),
        (lambda: er.compile_cache(step)(3), "first argument of step .* of type int"),
        (lambda: er.compile_cache(step)(), "first argument of step .* missing"),
        (lambda: er.compile_cache(lambda fn: 1)(step, 2), "too many positional"),
        (lambda: er.register_cache(3), "register_cache takes"),
        (lambda: er.register_cache(dict), "register_cache takes"),
        (lambda: er.register_cache(fresh()), "register_cache takes"),
    ],
)
def test_bad_input_is_named(call, text):
    with pytest.raises(er.Error, match=text):
        call()


def test_no_framework_is_loaded(python):
    python(
        """
        import sys
        import elbowroom as er

        build = er.compile_cache(lambda fn, options: object())
        with er.watch_compiles(0):
            assert build(len, {"a": range(2), "b": b""}) is build(len, {"a": range(2), "b": b""})
        er.clear_caches()
        assert not {"torch", "jax", "numpy"} & set(sys.modules)
        """
    )


def test_a_cache_that_raises_does_not_spare_the_others():
    class Broken(dict):
        def clear(self):
            if self:
                raise OSError(self.pop("reason"))

    caches = [er.register_cache(Broken(reason="locked")) for _ in range(3)]
    with pytest.raises(OSError, match="locked"):
        er.clear_caches()
    assert caches == [{}] * 3
