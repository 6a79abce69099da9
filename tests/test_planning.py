"""Policy and bookkeeping on a toy framework whose "tensors" are strings. No torch here."""

import gc
import warnings
from weakref import WeakSet, ref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elbowroom as er
from elbowroom.planning import policy
from elbowroom.planning.accounts import Account, Ceiling, Threshold
from elbowroom.planning.budgeted import BudgetedPool
from elbowroom.planning.gauges import TensorBytes
from elbowroom.planning.trace import Need
from elbowroom.planning.values import Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Kept


class Data:
    def __init__(self, toy, content, nbytes):
        self.gauge, self.content, self.nbytes = toy.gauge, content, nbytes
        self.gauge.add(nbytes)
        toy.live.add(self)

    def __del__(self):
        self.gauge.add(-self.nbytes)


class Toy(BudgetedPool):
    def __init__(self, size, ceiling=Ceiling):
        super().__init__()
        self.gauge, self.live, self.replayed, self.clock = TensorBytes(), WeakSet(), [], 0
        self.account = Account("cpu", [ceiling(self.gauge, size)], self.gauge)
        self.accounts.append(self.account)
        self.update_accounts()

    def source(self, content, nbytes=0):
        data = Data(self, content, nbytes)
        self.house(Value(nbytes, Reason.EXISTING), data)
        return data

    def op(self, name, *inputs, nbytes=1, cost=1.0, in_place=False):
        need = Need(*[0 if in_place else nbytes] * 2)
        self.make_room(need)
        self.count_operator(cost)
        inputs = list(dict.fromkeys(inputs))
        values, content = tuple(x.value for x in inputs), hash((name, *(x.content for x in inputs)))
        if in_place:
            out = inputs[0]
            self.preserve(out.value)
            out.content, old, out.value = content, out.value, Value(out.nbytes, Reason.EXISTING)
            self.supersede(old, out.value)
        else:
            out = self.source(content, nbytes)
        self.position = self.clock = self.clock + 1
        if not in_place or values[0].recipe:
            Recipe((name, nbytes), self.clock, values, [out.value], need, cost, (0,) * in_place)
        return out

    def keep(self, data):
        return self.save(data.value), self.clock

    def fetch(self, saved):
        slot, self.position = saved
        return self.restore(slot.claim).content

    def run(self, recipe, inputs):
        self.count_replay(recipe)
        name, nbytes = recipe.call
        self.replayed.append(name)
        content = hash((name, *(x.content for x in inputs)))
        if recipe.overwrites:
            inputs[0].content = content
            return inputs[:1]
        return [Data(self, content, nbytes)]

    def house(self, value, data):
        data.value, value.home = value, ref(data)

    def duplicate(self, data):
        return Data(self, data.content, data.nbytes)

    def pack_data(self, value, data):
        return None

    def census(self, account, pinned):
        return [Kept(data.nbytes, "toy", Reason.IN_USE) for data in self.live if data.nbytes]

    def isolate(self, value):
        return True

    def check(self, value):
        pass

    vouch = check


def chain(toy, length):
    """Forward and backward over a chain in which every result is saved."""
    x = h = toy.source("x")
    tape = []
    for index in range(length):
        h = toy.op(index, h)
        tape.append((toy.keep(h), h.content))
    del h
    while tape:
        saved, content = tape.pop()
        assert toy.fetch(saved) == content
    return x


def test_this_file_needs_no_framework(python):
    python(
        """
        import sys
        sys.modules["torch"] = None
        import test_planning
        test_planning.test_a_chain_fits_in_the_square_root_of_its_length_for_one_more_forward()
        """
    )


def test_a_loose_budget_evicts_nothing():
    toy = Toy(100)
    chain(toy, 100)
    assert (toy.account.evictions, toy.replayed, toy.gauge.level) == (0, [], 0)


def test_a_chain_fits_in_the_square_root_of_its_length_for_one_more_forward():
    toy = Toy(60)
    chain(toy, 900)
    assert toy.account.report().peak_bytes == 60
    assert 840 <= len(toy.replayed) <= 900 * 1.2


def test_a_long_replay_needs_no_recursion():
    toy = Toy(3)
    x = h = toy.source("x")
    for index in range(20_000):
        h = toy.op(index, h, cost=1e-9)
    saved, content = toy.keep(h), h.content
    del h
    assert toy.evict(1) == 1
    assert toy.fetch(saved) == content
    assert toy.replayed == list(range(20_000))
    del x


def test_pricing_work_per_operator_does_not_grow_with_depth(monkeypatch):
    calls, cost = [], policy.eviction_cost
    monkeypatch.setattr(policy, "eviction_cost", lambda *args: calls.append(1) or cost(*args))
    per_layer = []
    for length in (1000, 10_000):
        calls.clear()
        chain(Toy(length // 10), length)
        per_layer.append(len(calls) / length)
    assert 0 < per_layer[1] <= 1.2 * per_layer[0]


@pytest.mark.parametrize(
    ("first", "second", "victim"),
    [
        ({"cost": 9.0}, {}, "second"),
        ({}, {"nbytes": 9}, "second"),
        ({}, {}, "first"),
    ],
    ids=["the cheaper", "the larger", "the one that backward needs later"],
)
def test_the_victim(first, second, victim):
    toy = Toy(100)
    x = toy.source("x")
    saved = [toy.keep(toy.op("first", x, **first)), toy.keep(toy.op("second", x, **second))]
    toy.evict(1)
    for one in saved:
        toy.fetch(one)
    assert toy.replayed == [victim]


def test_what_the_program_holds_or_cannot_be_rebuilt_stays():
    toy = Toy(100)
    x = toy.source("x")
    held = toy.op("held", x)
    saved = [toy.keep(held), toy.keep(toy.op("orphan", toy.source("dies at once")))]
    assert toy.evict(100) == 0
    assert saved[1][0].claim.value.why is Reason.INPUT_GONE
    del held
    assert toy.evict(100) == 1


def test_dropping_the_handles_frees_all_without_the_collector():
    gc.disable()
    try:
        toy = Toy(10)
        h = toy.source("x", 1)
        x, tape = ref(h), [h]
        for index in range(50):
            h = toy.op(index, h)
            tape.append(toy.keep(h))
        first = ref(tape[1][0].claim.value)
        del h, tape[0]
        assert toy.account.evictions > 0
        assert x() is not None, "an evicted value needs it"
        tape.clear()
        assert (toy.gauge.level, x(), first()) == (0, None, None)
    finally:
        gc.enable()


@pytest.mark.parametrize(("weight", "brought_back"), [(10, True), (1, False)])
def test_overwriting_a_source_keeps_the_smaller_of_it_and_its_dependents(weight, brought_back):
    toy = Toy(100)
    x = toy.source("x", weight)
    y = toy.op("y", x, nbytes=5)
    saved, content = toy.keep(y), y.content
    del y
    toy.evict(5)
    toy.op("overwrite", x, in_place=True)
    assert bool(toy.replayed) == brought_back
    assert toy.gauge.level == weight + min(weight, 5)
    assert toy.fetch(saved) == content


def test_a_budget_that_would_thrash_is_refused():
    toy = Toy(2)
    with pytest.raises(er.BudgetExceeded, match="20 times"):
        chain(toy, 2000)
    assert len(toy.replayed) < 21 * 2000


def test_a_refusal_names_the_least_budget():
    toy = Toy(10)
    held = toy.op("held", toy.source("x"), nbytes=7)
    with pytest.raises(er.BudgetExceeded, match="out of memory") as caught:
        toy.op("more", held, nbytes=6)
    assert caught.value.least_bytes == 13


@pytest.mark.parametrize("size", [1, 3])
def test_a_threshold_that_cannot_be_kept_warns_once_and_does_not_thrash(size):
    toy = Toy(size, Threshold)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        chain(toy, 2000)
    assert [one.category for one in seen] == [er.ThresholdWarning]
    assert 0 < len(toy.replayed) < 10 * 2000
    assert toy.account.report().peak_bytes < 1000


STEP = st.tuples(
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
    st.sampled_from(["new", "saved", "saved", "in place"]),
    st.integers(1, 3),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(STEP, min_size=20, max_size=80), st.randoms(use_true_random=False))
def test_any_program_reads_back_what_it_would_without_a_budget(steps, random):
    order = list(range(len(steps)))
    random.shuffle(order)

    def run(toy, evict):
        x = toy.source("x")
        registers, tape = [x] * 4, {}
        for index, (reads, kind, nbytes) in enumerate(steps):
            inputs = [registers[read] for read in reads]
            out = toy.op(index, *inputs, nbytes=nbytes, in_place=kind == "in place")
            registers[index % 4] = out
            if kind == "saved":
                tape[index] = toy.keep(out)
            toy.evict(evict)
        del registers, inputs, out
        return [(toy.fetch(tape[i]), toy.evict(evict))[0] for i in order if i in tape]

    assert run(Toy(1000), evict=4) == run(Toy(1000), evict=0)
