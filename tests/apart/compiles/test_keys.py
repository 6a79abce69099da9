"""Which calls share an entry."""

import collections
import dataclasses
import decimal
import enum
import gc
import itertools
import weakref
from contextlib import nullcontext
from functools import cached_property, partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree

import elbowroom as er
from elbowroom.compiles.keys import spell
from elbowroom.compiles.tables import UNROLL_AFTER
from elbowroom.compiles.unrolled import unroll

Point = collections.namedtuple("Point", "x y")
Size = collections.namedtuple("Size", "x y")


class Tagged(Point):
    def tagged(self, tag):
        self.tag = tag
        return self


Mode = enum.StrEnum("Mode", ["a"])
Level = enum.IntEnum("Level", ["one"])
Struct = jax.ShapeDtypeStruct


@dataclasses.dataclass
class Config:
    value: object
    hidden: object = dataclasses.field(default=None, compare=False)

    @cached_property
    def derived(self):
        return [self.value]


@dataclasses.dataclass(frozen=True)
class Scaled:
    scale: dataclasses.InitVar[int]

    def __post_init__(self, scale):
        object.__setattr__(self, "_factor", scale)


@dataclasses.dataclass
class Output(dict):
    items_: dataclasses.InitVar[dict]

    def __post_init__(self, items_):
        self.update(items_)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Wider(Slotted):
    __slots__ = ("more",)

    def __init__(self, more):
        self.value, self.more = 1, more


class Options:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return 0


class Layer(eqx.Module):
    weight: object
    option: object = eqx.field(static=True, default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    data: object
    name: object = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Constant:
    value: object


class Pair:
    def __init__(self, child, static):
        self.child, self.static = child, static


class TorchPair(Pair):
    pass


jax.tree_util.register_pytree_node(Pair, lambda one: (iter([one.child]), one.static), Pair)
_pytree.register_pytree_node(TorchPair, lambda one: ([one.child], one.static), lambda *_: None)
FIRST, SECOND = jnp.ones(2), jnp.ones(2)
WEIGHT, BIAS = torch.ones(2), torch.ones(2)


def step():
    pass


def other():
    pass


@pytest.fixture
def build():
    return er.compile_cache(lambda fn, *args, **kwargs: object())


def pairs_of(make):
    x = make(4)
    return [
        (x[:2], make(2)),
        (head := x[:2], head),
        (x[:2], x[:2]),
        (x[:2], x[1:3]),
        (x[1:3], head),
    ]


def distinct():
    """No two of these may share an entry. Each call makes them anew."""
    devices = jax.devices()
    numbers = [1, 1.0, True, 1 + 0j, Level.one, 0, 0.0, -0.0, False, -1, -2, float("nan")]
    return [
        *numbers,
        *[complex(0, -0.0), 0j, None, "a", b"a", Mode.a, "1", int, float, tuple, step, other],
        *[np.float32(1), np.float64(1), np.float32(2), np.float32(0), np.float32(-0.0)],
        *[np.float32("nan"), np.int64(1), np.True_, np.longdouble(1)],
        *[np.dtype("float32"), np.float32, jnp.float32, torch.float32, "float32"],
        *[(), [], {}, (1,), [1], (True,), ((1,),), (1, (2,)), ((1,), 2), (1, 2), [(), [1]]],
        *[[[1], ()], [[], [1]], [[1], []], Point(1, 2), Size(1, 2), torch.Size([1, 2])],
        *[{1: 0}, {True: 0}, {1.0: 0}, {"a": 0}, {Mode.a: 0}, {"a": 1, "b": 2}, {"a": 2, "b": 1}],
        *[collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)],
        *[collections.defaultdict(int, a=1), collections.defaultdict(list, a=1)],
        *[collections.deque([1]), collections.deque([1], maxlen=3)],
        *[frozenset([1]), frozenset([True]), slice(1), slice(True), range(0), range(2, 2)],
        *[Config(1), Config(True), Config(1, hidden=2), Scaled(1), Scaled(2)],
        *[Output({"a": 1}), Output({"a": 2}), Wider(1), Wider(2)],
        *[Options(1), Options(True), Options(1.0), Options(0.0), Options(-0.0)],
        *[Options((1,)), Options((True,)), Options({"a": [1]}), Options({"a": [1.0]})],
        *[{WEIGHT: 1}, {BIAS: 1}, {WEIGHT: 1, BIAS: 2}, {WEIGHT: 2, BIAS: 1}, [{(BIAS,): 1}]],
        *[Layer(1), Layer(True), Layer(1, 1), Layer(1, True), Layer(1, 0.0), Layer(1, -0.0)],
        *[State(1, 1), State(1, 1.0), Constant(1), Constant(True)],
        *[Pair(1, 1), Pair(1, True), Pair(1, [1]), Pair(1, FIRST), Pair(1, SECOND)],
        *[TorchPair(1, 1), TorchPair(1, True), TorchPair(2, 1)],
        *[partial(step, 1), partial(step, 2), partial(other, 1), partial(step, a=1)],
        *[partial(step, FIRST), partial(step, SECOND), FIRST.sum, SECOND.sum, FIRST.max, len, abs],
        *[np.ones(2), np.ones(3), np.ones((2, 1)), np.ones(2, "f"), np.ones(()), np.ones(2, ">f")],
        *[jnp.ones(2), jnp.ones(3), jnp.ones(2, int), jax.device_put(jnp.ones(2), devices[1])],
        *[jnp.asarray(1.0), jnp.float32(1), jax.random.key(0), jax.random.key(0, impl="rbg")],
        *[jax.random.PRNGKey(0), Struct((2,), "float32"), Struct((2,), "float32", weak_type=True)],
        Struct((2,), "float32", sharding=jax.sharding.make_single_device_sharding(devices[1])),
        *[torch.ones(2), torch.ones(3), torch.ones(2).half(), torch.ones(2, device="meta")],
        *[torch.ones(2, requires_grad=True), torch.ones(2).to_sparse()],
        *[{"b": 2, "a": 1}, Tagged(1, 2).tagged(1), Tagged(1, 2).tagged(2)],
        *[
            decimal.Decimal("0"),
            decimal.Decimal("-0"),
            *map(jax.tree.structure, [{1: 0}, {True: 0}]),
        ],
        *[np.ones((2, 2)), np.ones((2, 2)).T, torch.ones(2, 2), torch.ones(2, 2).t()],
        *[torch.ones(1).expand(2), torch.ones(2) * 1j, (torch.ones(2) * 1j).conj()],
        *[pair for make in (np.ones, torch.ones) for pair in pairs_of(make)],
        *[(FIRST, FIRST), (FIRST, SECOND)],
    ]


def test_what_differs_never_shares_and_what_is_equal_always_does(build):
    first = [build(step, value) for value in distinct()]
    pairs = itertools.combinations(zip(distinct(), first, strict=True), 2)
    assert [(one[0], two[0]) for one, two in pairs if one[1] is two[1]] == []
    again = zip(distinct(), first, strict=True)
    assert [value for value, result in again if build(step, value) is not result] == []


@pytest.mark.parametrize(
    ("values", "entries"),
    [([1, 1.0, True], 3), ([0.0, -0.0], 2), ([float("nan"), float("nan"), -float("nan")], 1)],
)
def test_numbers_count_by_type_and_value(build, values, entries):
    for value in values:
        build(step, value)
    assert build.info().currsize == build.info().misses == entries


def test_an_unrolled_key_is_the_same_key_or_none():
    values = distinct()
    keys = [spell([value], []) for value in values]
    unrolled = [(sample, unroll([sample])) for sample in values]
    assert sum([one is not None for _, one in unrolled]) > 0.9 * len(values)
    for sample, one in unrolled:
        for value, key in zip(values, keys, strict=True) if one else ():
            assert one([value]) in ([key] if value is sample else [key, None])


def test_a_tree_that_hits_often_is_still_told_from_its_neighbours(build):
    def tree(last=1, rows=2, name="w"):
        return [*({name: np.ones(rows), "n": Layer(n, n)} for n in range(3)), last]

    usual = {build(step, tree()) for _ in range(UNROLL_AFTER + 2)}
    odd = [tree(True), tree(2), tree(rows=3), tree(name="v"), tree()[:-1], tuple(tree())]
    assert len(usual | {build(step, one) for one in odd}) == 1 + len(odd)
    assert {build(step, tree())} == usual


@pytest.mark.parametrize("make", [np.full, jnp.full, torch.full])
@pytest.mark.parametrize("wrap", [lambda x: x, Config, Layer, lambda x: {"a": [Point(x, 1)]}])
def test_arrays_count_by_shape_and_are_not_kept(build, make, wrap):
    array = make((3,), 1.0)
    gone, result = weakref.ref(array), build(step, wrap(array))
    del array
    assert gone() is None
    assert build(step, wrap(make((3,), 2.0))) is result


def test_arrays_that_count_by_identity_are_not_kept_either(build):
    for wrap in (lambda x: Pair(1, x), lambda x: partial(step, x), lambda x: x.sum):
        array = np.ones(3)
        gone = weakref.ref(array)
        build(step, wrap(array))
        assert build.info().currsize == 1
        del array
        assert (gone(), build.info().currsize) == (None, 0)


def test_the_order_of_keywords_counts_only_where_the_builder_can_see_it(build):
    named = er.compile_cache(lambda fn, p, q: object())
    assert named(step, p=1, q=2) is named(step, q=2, p=1)
    assert build(step, p=1, q=2) is not build(step, q=2, p=1)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_slices_of_a_data_set_share_an_entry_unless_they_overlap_otherwise(build, make):
    data = make(100)
    assert len({build(step, data[at : at + 4], data[2 * at : 2 * at + 4]) for at in (4, 9)}) == 1
    assert len({build(step, data[at : at + 4], data[at + 1 : at + 5]) for at in (4, 9)}) == 1
    assert build.info().misses == 2


def test_traces_are_right_for_the_arguments_that_get_them():
    traced = er.compile_cache(lambda fn, *args: make_fx(fn)(*args))
    x, y, model = torch.rand(2, 2), torch.rand(2, 2), torch.nn.Linear(2, 2)
    calls = [
        (lambda a, b: a - b, (x, x), (x, y)),
        (lambda d: torch.cat([*d.values()]), ({"a": x, "b": y},), ({"b": y, "a": x},)),
        (lambda a: a - x, (x,), (y,)),
        (partial(torch.sub, x), (x,), (y,)),
        (model, (model.weight,), (torch.nn.Parameter(y),)),
    ]
    for fn, first, second in calls:
        assert traced(fn, *first) is traced(fn, *first)
        assert torch.equal(traced(fn, *second)(*second), fn(*second))


def test_the_frameworks_settings_count(build):
    scopes = [
        *(nullcontext, torch.no_grad, torch.inference_mode, partial(torch.device, "meta")),
        *(partial(torch.autocast, "cpu", dtype) for dtype in (torch.half, torch.bfloat16)),
        partial(torch.nn.attention.sdpa_kernel, torch.nn.attention.SDPBackend.MATH),
        *(partial(jax.enable_x64, True), partial(jax.default_matmul_precision, "bfloat16")),
    ]
    for scope in 2 * scopes:
        with scope():
            build(step)
    assert build.info().misses == len(scopes)


def test_a_module_that_is_the_function_counts_by_its_state(build):
    model = torch.nn.Linear(2, 2)
    assign = partial(model.load_state_dict, torch.nn.Linear(2, 2).state_dict(), assign=True)
    old = [*model.parameters()]
    for change in (model.train, model.train, model.eval, assign, model.half):
        change()
        build(model)
    assert (build.info().misses, len(old)) == (4, 2)
    build.delete(model)
    assert build.info().currsize == 0


def test_positions_keywords_and_defaults_are_one_call():
    @er.compile_cache
    def build(fn, size, mode="a", *rest, skip=set()):  # noqa: B006
        return size, mode, rest

    result = build(step, 3)
    for _ in range(2):
        assert build(step, size=3) is build(step, 3, "a") is build(fn=step, size=3) is result
    assert build(step, 3, mode="b") == (3, "b", ())
    assert build(step, 3, "mode", "b") == (3, "mode", ("b",))
    assert build.info().misses == 3


def test_a_change_in_place_is_seen_but_a_cached_property_is_not(build):
    config = Config([1])
    result = build(step, config)
    assert config.derived
    assert build(step, config) is result
    config.value.append(2)
    assert build(step, config) is not result


def test_so_is_one_to_a_default():
    options = {"size": 1}
    build = er.compile_cache(lambda fn, options=options: options["size"])
    assert build(step) == build(step) == 1
    options["size"] = 2
    assert build(step) == build(step, {"size": 2}) == 2
    assert build.info().misses == 2


def test_so_is_one_to_an_object_that_hashes_the_same(build):
    options = Options(1)
    result = build(step, options)
    options.value = 2
    assert build(step, options) is not result


def test_an_entry_can_be_dropped_after_its_argument_has_changed_its_hash():
    class Hashed(Options):
        def __hash__(self):
            return hash(self.value)

    build, options = er.compile_cache(lambda fn, options: Options(0)), Hashed(1)
    result = weakref.ref(build(step, options))
    options.value = 2
    build.clear()
    assert result() is None


def test_tracers_count_by_their_abstract_value_and_do_not_leak(build):
    results = []
    with jax.checking_leaks():
        for array in (jnp.ones(2), jnp.zeros(2), jnp.ones(3), 1.0, jnp.float32(1)):
            jax.eval_shape(lambda x: results.append(build(step, x)), array)
    assert results[0] is results[1]
    assert len({*results, build(step, jnp.ones(2))}) == 5


def test_equinox_models_count_by_structure(build):
    def mlp(seed, width=4, **options):
        return eqx.nn.MLP(2, 2, width, 1, key=jax.random.key(seed), **options)

    assert build(step, mlp(0)) is build(step, mlp(1))
    assert len({build(step, one) for one in (mlp(0), mlp(0, 5), mlp(0, activation=jnp.sin))}) == 3


def test_a_torch_module_counts_by_identity_and_state_and_is_not_kept(build):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.LazyLinear(2))
    results = [build(step, model)]
    assert build(step, model) is results[0]
    changes = [partial(model, torch.ones(2)), model.half, model[1].eval]
    for change in (*changes, partial(model.requires_grad_, False)):
        change()
        results.append(build(step, model))
    assert len(set(results)) == 5
    assert build(step, torch.nn.ReLU()) is not build(step, torch.nn.ReLU())
    gone = weakref.ref(model[0].weight)
    del model, changes, change
    gc.collect()
    assert (gone(), build.info().currsize) == (None, 0)


def test_an_object_at_a_dead_ones_address_does_not_hit(build):
    class Thing:
        pass

    assert len({build(step, Thing()) for _ in range(50)}) == 50
    assert len({build(step, object()) for _ in range(50)}) == 50


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({1}, "options, of type set"),
        ({"a": [0, bytearray()]}, r"options\['a'\]\[1\], of type bytearray"),
        (Point(1, Config({1})), r"options\.y\.value, of type set"),
        (Layer([{1}]), r"options\.weight\[0\], of type set"),
        (Pair(1, {1}), "options, of type Pair .*'set'"),
    ],
)
def test_an_unhashable_argument_is_named(value, text):
    build = er.compile_cache(lambda fn, size, options: 1)
    build(step, 1, 1)
    with pytest.raises(TypeError, match=text) as caught:
        build(step, 1, value)
    assert isinstance(caught.value, er.Error)


def test_an_argument_that_contains_itself_is_named(build):
    build(step)
    loop, config = [], Config(None)
    loop.append(loop)
    config.value = {"parent": config}
    for value in (loop, config):
        with pytest.raises(er.Error, match="argument tree, which contains itself"):
            build(step, tree=value)
