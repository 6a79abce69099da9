"""Trouble that users of similar tools have had."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from support import (
    ACTIVATION,
    Tower,
    assert_identical,
    assert_nothing_is_on,
    check,
    collector_off,
    live_storage_bytes,
    observe,
    train,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elbowroom as er
from elbowroom.devices import malloc
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.engine import native

pytestmark = pytest.mark.on_device

TIGHT = 12 * ACTIVATION


@pytest.mark.cpu_only  # a card's margin would be a third of this budget
def test_a_budget_far_under_the_gradients_is_refused_promptly_with_what_is_pinned():
    model = nn.Sequential(*(m for _ in range(60) for m in (nn.Linear(256, 256), nn.Tanh())))
    fit = er.budget(extra="2MB")
    with pytest.raises(er.BudgetExceeded, match=r"float32\[256, 256\].*gradient"), fit:
        model(torch.randn(64, 256)).sum().backward()
    assert fit.report.peak_bytes <= 2 << 20
    assert fit.report.recomputed_ops < 5 * 120


def test_ten_budgets_from_loose_to_tight():
    def build():
        return Tower(nn.Dropout(0.1), depth=20)

    plain_peak, plain = observe(build, train, nullcontext())
    for tenths in range(10, 0, -1):
        extra = plain_peak * tenths // 10
        peak, ours = observe(build, train, fit := er.budget(extra=extra))
        assert peak <= extra
        assert fit.report.evictions > 0 or tenths == 10
        assert_identical(ours, plain)


def forwards_alone(model, fit):
    for _ in range(100):
        with fit:
            model()


def failing_backward(model, fit):
    def fail(gradient):
        raise ZeroDivisionError

    hook = model.layers[5].weight.register_hook(fail)
    try:
        train(model, fit)
    except ZeroDivisionError:
        hook.remove()
    else:
        pytest.fail("backward did not raise")


def ctrl_c(model, fit):
    hook = model.layers[9].register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        train(model, fit)
    except KeyboardInterrupt:
        hook.remove()
    else:
        pytest.fail("the interrupt was lost")


@pytest.mark.parametrize("mishap", [forwards_alone, failing_backward, ctrl_c])
def test_after_a_mishap_memory_is_back_and_the_next_step_works(mishap):
    model, fit = Tower(), er.budget(extra=TIGHT)
    train(model, fit)
    expected = [p.grad.clone() for p in model.parameters()]
    model.zero_grad()
    with collector_off():
        start = live_storage_bytes()
        mishap(model, fit)
        assert fit.report.evictions > 0
        model.zero_grad()
        assert live_storage_bytes() == start
    assert_nothing_is_on()
    assert not any(map(native().is_flagged, [model.x, *model.parameters()]))
    train(model, fit)
    assert_identical([p.grad for p in model.parameters()], expected)


@pytest.mark.parametrize("detail", [False, True])
def test_an_interrupt_at_any_python_call_leaves_nothing_on(detail):
    """Those are on entry, for the plan, on exit, and with `detail` inside each operator."""
    model, fit = Tower(depth=2), er.budget(extra=6 * ACTIVATION, detail=detail)
    train(model, fit)
    expected = [p.grad.clone() for p in model.parameters()]

    def interrupt(frame, event, arg):
        nonlocal calls
        calls += "elbowroom" in frame.f_code.co_filename and "<" not in frame.f_code.co_name
        if calls == moment:
            raise KeyboardInterrupt

    interrupted = 0
    for moment in range(1, 160, 1 + detail):  # noqa: B007
        calls = 0
        model.zero_grad()
        try:
            sys.settrace(interrupt)
            train(model, fit)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert not native().is_managing()
        assert torch.is_grad_enabled()
    assert interrupted > 20
    for _ in range(3):
        model.zero_grad()
        train(model, fit)
    assert (fit.report.evictions > 0, fit.report.planned_steps) == (True, 1)
    assert_identical([p.grad for p in model.parameters()], expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("offloads", [False, True])
def test_a_signal_at_any_time_leaves_nothing_on(offloads, folder, instant_tier):
    model = Tower(nn.Dropout(0.1), depth=6)
    fit = er.budget(extra=TIGHT, offload=folder if offloads else None)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in range(1, 100):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay * 1e-4)
                train(model, fit)
                time.sleep(0.02)
            for block in open_blocks():  # it came between `__enter__` and the block's first line
                block.close(failed=True)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    build = partial(Tower, nn.Dropout(0.1), depth=6)
    assert_identical(observe(build, train, fit)[1], observe(build, train, nullcontext())[1])
    assert fit.report.evictions > 0


@pytest.mark.long
@pytest.mark.parametrize("stale_branch", [False, True])
def test_a_thousand_steps_with_a_running_total_stay_flat(stale_branch, monkeypatch):
    """Time follows the work done, so this counts bytes and function calls."""
    model = Tower(nn.Dropout(0.1), depth=2, rows=64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    total, readings = torch.zeros(()), {}

    def step():
        nonlocal total
        loss = model()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = total + loss.detach()

    def calls_in_a_step():
        events = []
        sys.setprofile(lambda frame, event, arg: events.append(event))
        step()
        sys.setprofile(None)
        return len(events)

    er.dtr.enable()
    try:
        with collector_off():
            stale = model() if stale_branch else None
            for number in range(1, 1001):
                step()
                if number in (100, 1000):
                    calls = min(calls_in_a_step() for _ in range(5))
                    readings[number] = live_storage_bytes(), calls, malloc.usage().used
            del stale
    finally:
        er.dtr.disable()
    early, late = readings[100], readings[1000]
    assert late[0] == early[0]
    assert late[1] <= 1.1 * early[1]
    assert late[2] <= early[2] + (200 << 10), "one step's recipes take 20 KiB"


@pytest.mark.cpu_only
def test_two_threads_keep_separate_accounts():
    sizes, both_inside = (10 * ACTIVATION, 100 * ACTIVATION), threading.Barrier(2, timeout=60)
    models = [Tower(), Tower()]
    expected = [torch.autograd.grad(model(), list(model.parameters())) for model in models]

    def work(model, size):
        with er.budget(extra=size) as fit:
            loss = model()
            both_inside.wait()
            loss.backward()
        return fit.report

    with ThreadPoolExecutor(2) as threads:
        tight, loose = threads.map(work, models, sizes, timeout=120)
    assert tight.evictions > 0
    assert tight.peak_bytes <= sizes[0]
    assert loose.evictions == 0
    for model, gradients in zip(models, expected, strict=True):
        assert_identical([p.grad for p in model.parameters()], list(gradients))


@pytest.mark.cpu_only
def test_dropout_masks_survive_another_thread_that_draws():
    stop = threading.Event()

    def draw():
        while not stop.is_set():
            torch.rand(10)

    x = torch.ones(1024, 32, requires_grad=True)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(draw)
        try:
            with er.budget(extra=TIGHT) as fit:
                out = sum(nn.functional.dropout(x, 0.5) for _ in range(60))
                out.sum().backward()
        finally:
            stop.set()
    assert fit.report.evictions > 0
    assert_identical(x.grad, out.detach())


@pytest.mark.parametrize("sizes", [(TIGHT, 100 * TIGHT), (100 * TIGHT, TIGHT)])
def test_of_two_nested_budgets_the_tighter_holds(sizes):
    outer, inner = (er.budget(extra=size) for size in sizes)

    def step(model, _):
        with outer:
            return train(model, inner)

    peak, ours = observe(Tower, step, None)
    assert peak <= TIGHT
    assert_identical(ours, observe(Tower, train, nullcontext())[1])
    assert outer.report.evictions == inner.report.evictions > 0


def test_a_budget_can_be_entered_twice():
    def step(model, scope):
        with scope:
            return train(model, scope)

    check(Tower, step)


def worker_batch(rows):
    managed = native().is_managing()
    torch.ones(100 * ACTIVATION)  # far over the parent's budget
    return torch.stack([row for (row,) in rows]), managed, os.getpid()


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
@pytest.mark.cpu_only
def test_data_loader_workers_run_unmanaged(start):
    def step(model, scope):
        loader = DataLoader(
            TensorDataset(model.x.repeat(2, 1)),
            batch_size=1024,
            num_workers=1,
            collate_fn=worker_batch,
            multiprocessing_context=start,
            timeout=120,
        )
        with scope:
            open_graph = model()
            for batch, managed, process in loader:
                assert (managed, process != os.getpid()) == (False, True)
                model(batch).backward()
            open_graph.backward()

    check(Tower, step, bounded=False)
