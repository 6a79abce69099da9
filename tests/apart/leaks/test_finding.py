"""`find_leaks`. A search scans the heap four times, so one step has many faults at once."""

import functools
import gc
import itertools
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import collector_off, needs_cuda
from torch import nn
from torch.utils.checkpoint import checkpoint

import elbowroom as er
from elbowroom.leaks.growth import steady

KIB = 1024


def floats(kib):
    return torch.ones(kib * KIB // 4)


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(floats(3))

    @functools.lru_cache  # noqa: B019
    def size(self):
        return self.weight.numel()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.output = x * 2
        return ctx.output

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Trainer:
    def __init__(self):
        self.model = nn.Linear(32, 32, bias=False)
        self.model.trainer = self


def by_path(found):
    return {leak.path: leak for leak in found.leaks}


@pytest.fixture(scope="module")
def faulty():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    model[0].outputs = []
    model[0].register_forward_hook(lambda layer, _, out: layer.outputs.append(out.detach()))

    def recorder():
        seen = []

        def record(layer, inputs, output):
            seen.append(output.detach())

        return record

    model[2].register_forward_hook(recorder())
    weight = floats(2).requires_grad_()
    state = SimpleNamespace(joined=floats(0), chain=None, by_step={}, arrays=[], members=set())
    history = {"loss": [], "rows": [], "sometimes": [], "front": []}
    total = unused = 0
    counter = itertools.count()

    def step():
        nonlocal total, unused
        number = next(counter)
        loss = model(torch.ones(16, 16)).sum()
        loss.backward()
        total += loss
        unused += (weight * floats(2)).sum()
        history["loss"].append((weight * floats(2)).sum())
        history["rows"].append(torch.ones(100, 256)[0])
        history["sometimes"] += [floats(8)] * (number % 2 == 0)
        history["front"].insert(0, floats(7))
        state.joined = torch.cat([state.joined, floats(5)])
        state.chain = SimpleNamespace(data=floats(6), earlier=state.chain)
        state.by_step[f"step {number}"] = {"a": floats(4), "b": floats(5)}
        state.arrays += [floats(1).numpy(), floats(2).numpy().copy(), bytes(8 * KIB)]
        state.members.add(floats(12))
        Embedder().size()
        Scale.apply(weight).sum().backward()
        Trainer()

    with collector_off():
        found = er.find_leaks(step)
        assert not gc.isenabled()
    Embedder.size.cache_clear()
    return found


def test_a_sum_of_losses_is_a_growing_graph_though_no_tensor_grows(faulty):
    leak = by_path(faulty)["total"]
    assert (leak.kind, leak.bytes_per_step) == ("growing graph", 0)
    assert leak.nodes_per_step >= 5
    assert "detach" in str(leak)


def test_without_backward_it_has_the_tensors_that_only_the_graph_holds(faulty):
    leak = by_path(faulty)["unused"]
    assert (leak.kind, leak.bytes_per_step) == ("growing graph", 2 * KIB)
    assert "<MulBackward0>.saved_other" in leak.example


def test_a_list_of_losses_has_their_graphs(faulty):
    leak = by_path(faulty)["history['loss']"]
    assert (leak.kind, leak.bytes_per_step) == ("held by a path", 2 * KIB + 4)
    assert "detach" in leak.fix


def test_a_hook_that_stores_on_its_module(faulty):
    assert by_path(faulty)["model[0].outputs"].bytes_per_step == KIB


def test_a_hook_that_stores_in_a_closure(faulty):
    (leak,) = [leak for leak in faulty.leaks if leak.path.startswith("model[2]._forward_hooks[")]
    assert leak.path.endswith(".<closure of record>.seen")
    assert "remove()" in leak.fix


def test_a_cache_on_a_method_is_named(faulty):
    leak = by_path(faulty)["Embedder.size.<lru_cache of Embedder.size>"]
    assert leak.bytes_per_step == 3 * KIB
    assert "cache_clear" in leak.fix


def test_a_view_counts_its_whole_storage(faulty):
    leak = by_path(faulty)["history['rows']"]
    assert leak.bytes_per_step == 100 * KIB
    assert "a view of 100.0 KiB" in leak.example


def test_a_cycle_is_waiting_for_the_collector(faulty):
    leak = by_path(faulty)["<cycle Linear.trainer.model>"]
    assert (leak.kind, leak.bytes_per_step) == ("waiting for the collector", 4 * KIB)


def test_a_custom_function_that_keeps_its_output(faulty):
    (leak,) = [leak for leak in faulty.leaks if "ScaleBackward.output" in leak.path]
    assert leak.bytes_per_step == 2 * KIB
    assert "save_for_backward" in leak.fix


@pytest.mark.parametrize(
    ("path", "kib"),
    [
        ("state.joined", 5),
        ("state.by_step", 9),
        ("state.arrays", 11),
        ("state.members", 12),
        ("state.chain.earlier.earlier", 6),
        ("history['sometimes']", 4),
        ("history['front']", 7),
    ],
)
def test_other_ways_to_pile_up(faulty, path, kib):
    assert by_path(faulty)[path].bytes_per_step == kib * KIB


def test_nothing_else_is_blamed_and_the_largest_is_first(faulty):
    assert len(faulty.leaks) == 16
    assert str(faulty).startswith("elbowroom: 16 leaks in 3 steps\nhistory['rows']: held by a path")
    assert "and 6 more" in str(faulty)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_what_is_made_once_replaced_or_bounded_is_no_leak(device):
    model = nn.Linear(64, 64).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    recent, window, calls = deque(maxlen=100), {}, []
    last = SimpleNamespace()

    def step():
        calls.append(er.warming_up.value)
        optimizer.zero_grad()
        last.loss = model(torch.ones(8, 64, device=device)).square().mean()  # a cuBLAS workspace
        last.loss.backward()
        optimizer.step()
        recent.append(floats(1))
        window[len(calls)] = floats(2)
        window.pop(len(calls) - 1, None)

    found = er.find_leaks(step, warmup=0)
    assert (found.leaks, bool(found), calls) == ([], False, [False] * 3)
    assert "recent grows by 1.0 KiB a step, and will stop at 100 items" in str(found)


def test_the_step_is_a_root_small_leaks_can_be_allowed_and_results_hold_nothing():
    class Job:
        def __init__(self):
            self.small, self.large, self.calls = [], [], []

        def __call__(self):
            self.calls.append(er.warming_up.value)
            self.small.append(floats(1))
            self.large.append(floats(2))
            made.append(weakref.ref(self.large[-1].untyped_storage()))
            calls[:] = self.calls

    made, calls = [], []
    with collector_off():
        found = er.find_leaks(Job(), warmup=1, repeats=1, tolerance="1KB")
        assert [storage() for storage in made] == [None, None]
    assert ([leak.path for leak in found.leaks], calls) == (["step.large"], [True, False])


def test_a_step_under_a_budget_is_clean():
    from support import Tower, train

    model, fit = Tower(), er.budget(extra="2MB")
    found = er.find_leaks(lambda: train(model, fit), warmup=3, repeats=2)
    assert found.leaks == []
    assert fit.report.evictions > 0


def test_growth_in_no_tensor_is_still_seen():
    texts = []
    found = er.find_leaks(lambda: texts.append("x" * (4 << 20) + str(len(texts))), repeats=2)
    (leak,) = found.leaks
    assert (leak.kind, leak.path) == ("held outside visible tensors", "<host memory>")
    assert leak.bytes_per_step == pytest.approx(4 << 20, rel=0.1)


def test_an_error_in_the_step_passes_and_leaves_nothing_on():
    def step():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        er.find_leaks(step)
    assert gc.isenabled()
    assert not er.warming_up.value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None,), "takes a function"),
        ((lambda: (yield),), "takes a function"),
        ((lambda: (n for n in ()),), "returned a generator"),
        ((int, -1), "warmup must be"),
        ((int, 2, 0), "repeats must be"),
        ((int, 2, 2.5), "repeats must be"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(er.Error, match=words):
        er.find_leaks(*arguments)


@pytest.mark.parametrize(
    ("changes", "leaks"),
    [
        ("+++", True),
        ("+0+", True),
        ("0++", True),
        ("+0+0", True),
        ("+", True),
        ("+00", False),
        ("00+", False),
        ("++0", False),
        ("++-", False),
        ("0", False),
    ],
)
def test_what_counts_as_steady(changes, leaks):
    assert steady(["-0+".index(sign) - 1 for sign in changes]) is leaks


@pytest.mark.long
def test_memory_that_malloc_keeps_is_told_apart_and_released(python):
    python(
        """
        import torch
        import elbowroom as er

        pins, sizes = [], iter(range(16_384, 1 << 20, 1024))

        def step():  # each step's blocks are too large for the holes that the last one left
            size, blocks = next(sizes), []
            for _ in range(150):
                blocks += [torch.ones(size) for _ in range(10)]
                pins.append("x" * 600 + str(len(pins)))

        found = er.find_leaks(step, warmup=3)
        assert "held by the allocator" in str(found), found
        assert {leak.kind for leak in found.leaks} <= {"held by the allocator"}, found
        given = er.release()
        assert given.steps["held by the allocator (heap)"] > 32 << 20, given
        """
    )


@pytest.mark.long
def test_growth_in_workers_is_told_apart(python):
    python(
        """
        import torch
        import elbowroom as er

        class Cached(torch.utils.data.Dataset):
            def __init__(self, keep):
                self.keep, self.cache = keep, {}

            def __len__(self):
                return 100

            def __getitem__(self, index):
                self.cache[index * self.keep] = torch.ones(2 << 20)
                return torch.ones(4)

        for keep, kinds in ((0, []), (1, ["growing in worker processes"])):
            batches = iter(torch.utils.data.DataLoader(Cached(keep), num_workers=1))
            found = er.find_leaks(lambda: next(batches), warmup=6)
            assert [leak.kind for leak in found.leaks] == kinds, found
        assert 6 << 20 < found.leaks[0].bytes_per_step < 12 << 20, found
        """,
        MALLOC_MMAP_THRESHOLD_="1048576",  # or the worker that keeps nothing may fragment its heap
    )


@pytest.fixture(scope="module")
def subtle():
    weight, turns = floats(2).requires_grad_(), itertools.count()
    slots = [floats(1) for _ in range(8)]
    running = {name: weight.sum() for name in range(8)}
    recent, losses = deque(maxlen=100), deque(maxlen=100)
    summed = checkpointed = 0

    def step():
        nonlocal summed, checkpointed
        number = next(turns)
        slots[number] = floats(3)
        running[number] = running[number] + weight.sum()
        summed = summed + weight.sum()
        recent.append(summed)
        losses.append(weight.sum())
        loss = checkpoint(torch.sin, weight * 2, use_reentrant=False).sum()
        checkpointed += loss

    return er.find_leaks(step)


def test_slots_that_take_turns_to_grow(subtle):
    assert by_path(subtle)["slots"].bytes_per_step == 2 * KIB
    assert by_path(subtle)["running"].kind == "growing graph"


def test_a_bounded_deque_does_not_bound_one_graph(subtle):
    assert by_path(subtle)["recent"].kind == "growing graph"
    assert any([note.startswith("losses grows") for note in subtle.notes])


def test_a_checkpointed_graph_is_one_leak(subtle):
    assert set(by_path(subtle)) == {"slots", "running", "recent", "checkpointed"}


@pytest.mark.long
def test_memory_that_only_moves_is_no_leak():
    whole = np.ones((8, 256), np.float32)
    waiting, done, rows = [floats(1) for _ in range(8)], [], []

    def step():
        done.append(waiting.pop())
        rows.append(torch.from_numpy(whole[len(rows)]))

    found = er.find_leaks(step, warmup=0)
    assert found.leaks == []
    assert "done grows by 1.0 KiB a step, all of it memory that was there before" in found.notes


@pytest.mark.long
def test_small_python_objects_are_not_blamed_on_the_allocator():
    kept = []
    found = er.find_leaks(lambda: kept.append(torch.rand(1 << 20).tolist()), warmup=1)
    assert [leak.path for leak in found.leaks] == ["<host memory>"]
    assert found.leaks[0].bytes_per_step == pytest.approx(40 << 20, rel=0.25)
