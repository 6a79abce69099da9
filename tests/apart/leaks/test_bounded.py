"""Containers that have a bound and are still filling. One search looks at all of them."""

import asyncio
import functools
import itertools
import queue
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import elbowroom as er

KIB = 1024
BOUND = 1000
OUTPUT, SAVED = KIB, 5 * KIB
"""Of one call of the policy. Its graph saves the input and the hidden layer."""

Pair = namedtuple("Pair", "reward output")


@dataclass
class Transition:
    output: torch.Tensor


class Ring:
    """Its bound is only a number that its own code knows."""

    def __init__(self, capacity):
        self.capacity, self.data, self.count = capacity, [], 0

    def append(self, item):
        if len(self.data) < self.capacity:
            self.data.append(None)
        self.data[self.count % self.capacity] = item
        self.count += 1


class Touchy(queue.Queue):
    def __getattribute__(self, name):
        assert name not in ("__dict__", "__class__"), "a scan ran the user's code"
        return super().__getattribute__(name)


WRAPPERS = {
    "bare": lambda one: one,
    "tuple": lambda one: (1.0, one),
    "list": lambda one: [None, one],
    "dict": lambda one: {"output": one},
    "namedtuple": lambda one: Pair(1.0, one),
    "dataclass": Transition,
}
KNOWN = [
    *(f"kept.deques[{name!r}]" for name in WRAPPERS),
    *("kept.slots", "kept.zeros", "kept.keys", "kept.objects"),
    *("kept.fifo.queue", "kept.lifo.queue", "kept.awaited._queue"),
]


def make_policy():
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))


def containers():
    return SimpleNamespace(
        deques={name: deque(maxlen=BOUND) for name in WRAPPERS},
        slots=[None] * BOUND,
        zeros=[0] * BOUND,
        keys=dict.fromkeys(range(BOUND)),
        objects=np.empty(BOUND, object),
        fifo=Touchy(BOUND),
        lifo=queue.LifoQueue(BOUND),
        awaited=asyncio.Queue(BOUND),
        rows=deque(maxlen=BOUND),
        prefilled=deque([torch.ones(16, 16) for _ in range(50)], 50),
        tensor=torch.zeros(50, 16, 16),
    )


def store(kept, number, act):
    for name, wrap in WRAPPERS.items():
        kept.deques[name].append(wrap(act()))
    for slots in (kept.slots, kept.zeros, kept.keys, kept.objects):
        slots[number] = Transition(act())
    for one in (kept.fifo, kept.lifo, kept.awaited):
        one.put_nowait(act())
    kept.rows.extend([act() for _ in range(4)])
    kept.prefilled.append(act())
    kept.tensor[number] = act()


@pytest.fixture(scope="module")
def found():
    policy, kept, turns = make_policy(), containers(), itertools.count()
    ring, unbounded, chained = Ring(BOUND), queue.Queue(), [None] * BOUND
    full, filled = deque(maxlen=2), deque(maxlen=5)
    window, losses = deque(maxlen=100), deque(maxlen=100_000)
    state, sums = torch.ones(16, 16), [0] * 10

    def act():
        return policy(torch.ones(16, 16))

    @functools.lru_cache(BOUND)
    def cached(number):
        return act()

    def step():
        nonlocal state
        number = next(turns)
        store(kept, number, act)
        cached(number)
        unbounded.put(act())
        for one in (ring, full, filled):
            one.append(act())
        for one in (window, losses):
            one.append(act().sum())
            one[-1].backward()
        sums[number] += policy[0].bias.sum()
        chained[number] = state = policy(state)

    return er.find_leaks(step)


@pytest.fixture(scope="module")
def leaks(found):
    return {leak.path: leak for leak in found.leaks}


@pytest.mark.parametrize("path", KNOWN)
def test_graphs_in_a_container_that_is_filling_are_a_leak(leaks, path):
    leak = leaks[path]
    assert (leak.kind, leak.bytes_per_step) == ("held by a path", OUTPUT + SAVED)
    assert (leak.when_full.items, leak.when_full.nbytes) == (BOUND, BOUND * (OUTPUT + SAVED))
    assert ".detach()" in leak.fix
    assert "torch.no_grad()" in leak.fix
    assert "when full, at 1,000 items, it will hold about 5.9 MiB and 5,000 graph" in str(leak)


def test_the_size_when_full_goes_by_items_and_not_by_steps(leaks):
    leak = leaks["kept.rows"]
    assert leak.bytes_per_step == 4 * (OUTPUT + SAVED)
    assert leak.when_full.nbytes == BOUND * (OUTPUT + SAVED)


def test_a_cache_of_graphs(leaks):
    (leak,) = [leak for path, leak in leaks.items() if path.startswith("cached.<lru_cache")]
    assert (leak.kind, leak.when_full.nbytes) == ("held by a path", BOUND * (OUTPUT + SAVED))
    assert ".detach()" in leak.fix


def test_graphs_that_replace_plain_tensors(leaks):
    leak = leaks["kept.prefilled"]
    assert (leak.kind, leak.bytes_per_step) == ("held by a path", SAVED)
    assert leak.when_full.nbytes == 50 * SAVED


@pytest.mark.parametrize("path", ["ring.data", "unbounded.queue"])
def test_no_size_is_given_where_no_bound_is_known(leaks, path):
    assert (leaks[path].bytes_per_step, leaks[path].when_full) == (OUTPUT + SAVED, None)
    assert ".detach()" in leaks[path].fix


@pytest.mark.parametrize("path", ["kept.tensor", "chained"])
def test_no_bound_stops_one_graph(leaks, path):
    assert (leaks[path].kind, leaks[path].when_full) == ("growing graph", None)
    assert ".detach()" in leaks[path].fix


def test_graphs_that_backward_has_emptied_leak_only_in_numbers(found, leaks):
    assert leaks["losses"].when_full.nodes == 100_000 * leaks["losses"].nodes_per_step
    (note,) = [note for note in found.notes if note.startswith("window grows")]
    assert "will stop at 100 items" in note
    assert ".detach()" in note


def test_sums_that_have_each_had_one_turn_are_not_taken_for_a_window(leaks):
    assert ".detach()" in leaks["sums"].fix


def test_windows_that_are_full_are_not_blamed(leaks):
    others = {"kept.rows", "kept.prefilled", "kept.tensor", "chained", "losses"}
    others |= {"ring.data", "unbounded.queue", "sums"}
    assert {path for path in leaks if not path.startswith("cached.")} == {*KNOWN, *others}


def test_with_either_fix_they_are_only_noted():
    policy, kept, other, turns = make_policy(), containers(), containers(), itertools.count()

    def step():
        number = next(turns)
        store(kept, number, lambda: policy(torch.ones(16, 16)).detach())
        store(other, number, torch.no_grad()(lambda: policy(torch.ones(16, 16))))

    found = er.find_leaks(step, warmup=0, repeats=2)
    assert found.leaks == []
    for path in (*KNOWN, *(path.replace("kept", "other") for path in KNOWN)):
        assert f"{path} grows by 1.0 KiB a step, and will stop at 1,000 items" in found.notes
