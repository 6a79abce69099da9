"""`snapshot`, `MemoryChecker` and `measure`."""

import copy
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import fake_driver
import numpy as np
import pytest
import torch
from support import collector_off, needs_cuda
from torch import nn

import elbowroom as er
from elbowroom.devices import cgroups, host
from elbowroom.leaks import frameworks
from elbowroom.leaks.scans import scanning

KIB, GIB = 1 << 10, 1 << 30


def added(make):
    with collector_off():
        before = er.snapshot("cpu").allocated
        kept = make()  # noqa: F841
        return er.snapshot("cpu").allocated - before


def views():
    whole = torch.ones(256)
    return whole[:1], whole.view(16, 16), whole.detach(), whole.untyped_storage()


def borrowed():
    array = np.ones(256, np.float32)
    return torch.from_numpy(array), torch.from_numpy(array), torch.from_numpy(array[10:])


def gradient():
    leaf = torch.ones(256, requires_grad=True)
    (leaf * 2).sum().backward()
    return leaf


@pytest.mark.parametrize(
    ("make", "nbytes"),
    [
        (views, KIB),
        (borrowed, KIB),
        (gradient, 2 * KIB),
        (lambda: torch.ones(256, requires_grad=True).exp().sum(), 2 * KIB + 4),
        (lambda: nn.Parameter(torch.eye(64).to_sparse()), 64 * 20),
        (lambda: torch.ones(256, device="meta"), 0),
    ],
)
def test_on_a_cpu_each_live_storage_counts_once(make, nbytes):
    assert added(make) == nbytes


def test_what_cannot_be_read_is_none():
    now = er.snapshot("cpu")
    assert (now.reserved, now.peak_allocated, now.peak_reserved) == (None, None, None)
    assert now.used + now.free == now.total > now.resident > 0
    assert "unknown" in str(now)
    absent = er.snapshot("cuda:63")
    assert (absent.total, absent.free, absent.allocated) == (None, None, None)
    with pytest.raises(er.Error, match="nothing can be read on cuda:63"):
        er.MemoryChecker(63).checkpoint()


def test_a_90_gb_container_on_a_1_tb_host(monkeypatch):
    machine = host.psutil.virtual_memory()._replace(total=1024 * GIB, available=900 * GIB)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(cgroups, "allowances", lambda: [cgroups.Allowance(90 * GIB, 70 * GIB)])
    now = er.snapshot("cpu")
    assert (now.total, now.used, now.free) == (90 * GIB, 20 * GIB, 70 * GIB)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (" CPU ", "cpu"),
        (torch.device("cuda", 9), "cuda:9"),
        ("gpu:9", "cuda:9"),
        (np.int64(9), "cuda:9"),
    ],
)
def test_devices_as_people_name_them(device, name):
    assert er.snapshot(device).device == name


@pytest.mark.parametrize("device", ["", "cuda:x", "cuda:-1", True, "meta", 1.5])
def test_an_unknown_device_is_refused_at_once(device):
    for call in (er.snapshot, er.MemoryChecker, lambda name: er.measure(device=name)):
        with pytest.raises(er.Error, match="unknown device"):
            call(device)


def test_growth_fails_once_with_the_readings_and_what_is_new():
    checker, history, last = er.MemoryChecker("cpu"), [], torch.ones(100)
    first = checker.checkpoint("before")
    history.append(torch.ones(256))
    last = torch.ones(100)
    with pytest.raises(er.MemoryGrew, match=r"allocated by 1\.0 KiB") as caught:
        checker.checkpoint("after")
    text = str(caught.value)
    assert text.splitlines()[1].split() == ["before", "after", "change"]
    assert "1.0 KiB  history[0]: float32[256]" in text
    assert "last" not in text
    assert checker.checkpoint().allocated == first.allocated + KIB
    assert [one.title for one in checker.history] == ["before", "after", "checkpoint 3"]
    del last


def test_the_tolerance_is_allowed_and_a_byte_more_is_not(capsys):
    checker = er.MemoryChecker("cpu", tolerance="1KB", verbose=True)
    checker.checkpoint("start")
    kept = [torch.ones(KIB, dtype=torch.uint8)]
    checker.checkpoint("next")
    assert "+1.0 KiB" in capsys.readouterr().out
    kept.append(torch.ones(KIB + 1, dtype=torch.uint8))
    with pytest.raises(er.MemoryGrew, match=r"with 1\.0 KiB allowed"):
        checker.checkpoint()


@pytest.mark.parametrize("guard", [er.warming_up, er.profiling])
def test_under_a_guard_only_the_baseline_moves(guard):
    checker = er.MemoryChecker("cpu")
    start = checker.checkpoint().allocated
    kept = torch.ones(256)
    with guard(True):
        checker.checkpoint()
    assert checker.checkpoint().allocated == start + kept.nbytes
    assert len(copy.deepcopy(checker).history) == 3


def test_garbage_counts_only_with_the_collector_off():
    def litter():
        cycle = [torch.ones(256)]
        cycle.append(cycle)

    checker = er.MemoryChecker("cpu")
    checker.checkpoint()
    litter()
    checker.checkpoint()
    with collector_off():
        litter()
        with pytest.raises(
            er.MemoryGrew, match=r"(?s)<cycle list\[1\]>.*waiting for the collector"
        ):
            checker.checkpoint()
    assert gc.isenabled()


@pytest.mark.long
def test_checkpoints_of_a_clean_transformers_loop_under_python_o(python):
    steps = 200
    python(
        """
        import sys, torch, transformers
        import elbowroom as er

        config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
        model = transformers.GPT2LMHeadModel(config)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, 300)
        checker, losses = er.MemoryChecker(), []

        def step():
            tokens = torch.randint(100, (2, 8 + len(losses) * 7 % 16))
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            losses.append(loss.item())

        for number in range(int(sys.argv[1])):
            step()
            checker.checkpoint(number)
        if found := er.find_leaks(step, repeats=2):
            raise SystemExit(str(found))
        kept = torch.ones(1)
        try:
            checker.checkpoint()
        except er.MemoryGrew:
            raise SystemExit(len(checker.history))
        """,
        steps,
        command=["-O"],
        code=steps + 1,
    )


@pytest.mark.long
def test_a_card_with_another_process_on_it(python):
    python(
        """
        import fake_driver, pytest, torch
        import elbowroom as er
        from fake_driver import GiB

        card = fake_driver.add_card(total=8 * GiB, used=GiB)
        ours = {"allocated": [0, 0], "reserved": [0, 0]}

        def stats(index):
            return {
                f"{kind}_bytes": {"all": {"current": current, "peak": peak}}
                for kind, (current, peak) in ours.items()
            }

        torch.cuda.device_count, torch.cuda.current_device = lambda: 1, lambda: 0
        torch.cuda.memory_stats_as_nested_dict = stats
        torch.cuda.max_memory_reserved = lambda index: ours["reserved"][1]
        assert er.snapshot().device == "cpu"
        assert (er.snapshot("cuda").total, er.snapshot("cuda").allocated) == (8 * GiB, 0)

        torch.cuda.is_initialized = lambda: True
        with er.measure() as first_use:
            ours.update(allocated=[100, 200], reserved=[300, 400])
        assert (first_use.after.device, first_use.change_bytes) == ("cuda:0", 100)
        now = er.snapshot()
        assert (now.total, now.used, now.free) == (8 * GiB, GiB, 7 * GiB)
        assert now.frameworks == {"torch": (100, 300, 200, 400)}

        default, wide = er.MemoryChecker(), er.MemoryChecker(device_wide=True)
        default.checkpoint(), wide.checkpoint()
        card.used += GiB
        default.checkpoint()
        with pytest.raises(er.MemoryGrew, match="used by 1.0 GiB"):
            wide.checkpoint()
        ours["reserved"][1] += 1024
        with pytest.raises(er.MemoryGrew, match="peak_reserved by 1.0 KiB"):
            default.checkpoint()

        def cache_more():
            ours["reserved"][0] += 64 << 20

        def hide_more():
            cache_more()
            ours["allocated"][0] += 64 << 20

        for step, kind in ((cache_more, "held by the allocator"), (hide_more, "held outside")):
            (leak,) = er.find_leaks(step, repeats=2).leaks
            assert leak.kind.startswith(kind) and leak.path == "<cuda:0 allocator>"
            assert leak.bytes_per_step == 64 << 20

        card.error = 15  # lost: PyTorch is asked instead
        torch.cuda.mem_get_info = lambda device: (GiB, 4 * GiB)
        assert (er.snapshot().used, er.snapshot().peak_allocated) == (3 * GiB, 200)

        torch.cuda.empty_cache = lambda: ours["reserved"].__setitem__(0, ours["allocated"][0])
        torch._C._host_emptyCache = lambda: None
        share = er.release().steps["held by the allocator (device caches)"]
        assert abs(share - (256 << 20)) < 1 << 20
        """,
        **fake_driver.environment(),
    )


@needs_cuda
def test_on_a_real_card():
    kept = [torch.ones(1 << 20, device="cuda")]
    now = er.snapshot()
    assert (now.device, now.allocated) == ("cuda:0", torch.cuda.memory_allocated())
    assert now.total >= now.used >= now.reserved >= now.allocated
    found = er.find_leaks(lambda: kept.append(torch.ones(1 << 20, device="cuda")))
    assert [(leak.path, leak.bytes_per_step) for leak in found.leaks] == [("kept", 4 << 20)]
    kept.clear()
    assert er.release().steps["held by the allocator (device caches)"] >= 16 << 20


def test_measure_logs_the_signed_change_even_after_an_error(caplog):
    caplog.set_level(logging.INFO, "elbowroom")
    with collector_off():
        with er.measure("load", device="cpu") as loading:
            kept = [torch.ones(256)]
            assert loading.change_bytes is None

        @er.measure(device="cpu")
        def drop():
            raise KeyError(len(kept.pop()))

        with pytest.raises(KeyError):
            drop()
    assert loading.change_bytes == loading.after.allocated - loading.before.allocated == KIB
    assert caplog.messages[0].startswith("load: +1.0 KiB of tensors on cpu, ")
    assert ".drop: -1.0 KiB of tensors" in caplog.messages[1]


def test_a_measured_function_can_call_itself():
    kept, meter = [], er.measure("deep", device="cpu")

    @meter
    def deep(levels):
        kept.append(torch.ones(256))
        return levels and deep(levels - 1)

    with collector_off():
        deep(2)
    assert meter.change_bytes == 3 * KIB
    with pytest.raises(TypeError, match="parentheses"):
        er.measure(deep)


def test_a_measured_block_can_end_in_another_thread():
    def blocks():
        with er.measure(device="cpu") as block:
            yield block

    running = blocks()
    block = next(running)
    with ThreadPoolExecutor() as pool:
        pool.submit(list, running).result()
    assert block.after is not None


def test_scans_leave_alone_a_tuple_that_another_thread_is_building():
    x, started, finish = torch.ones(4), threading.Event(), threading.Event()

    def slowly():
        yield x
        started.set()
        while not finish.is_set():
            tuple(one for one in [x] * 1000)

    with ThreadPoolExecutor() as pool:
        building = pool.submit(tuple, slowly())
        try:
            started.wait()
            assert er.snapshot("cpu").allocated >= x.nbytes
            assert "x" in er.holders(x)
        finally:
            finish.set()
    assert building.result() == (x,)


@pytest.mark.long
def test_readings_inside_torch_compile(python):
    python(
        """
        import torch
        import elbowroom as er

        model, checker, seen = torch.nn.Linear(4, 4), er.MemoryChecker(tolerance="1MB"), []
        model.register_forward_hook(lambda *_: seen.append(checker.checkpoint().allocated))

        @torch.compile(backend="eager")
        def step(x):
            with er.measure() as block:
                y = model(x).sin()
            return er.snapshot().allocated, block.change_bytes, er.holders(model), y.cos()

        allocated, change, paths, _ = step(torch.ones(256, 4))
        assert min(allocated, change, *seen) >= 4096 and "model" in paths
        """
    )


def test_what_another_threads_backward_is_freeing_is_not_read():
    inside, scanned = threading.Event(), threading.Event()
    saved = torch.ones(2, requires_grad=True) + 1
    loss = saved.sin().sum()
    loss.register_hook(lambda _: (inside.set(), scanned.wait(60))[0])
    with ThreadPoolExecutor(1) as pool:
        before, done = er.holders(saved), pool.submit(loss.backward)
        inside.wait(60)
        during = er.holders(saved)
        scanned.set()
        done.result()
    assert ["saved_self" in str(paths) for paths in (before, during)] == [True, False]


def test_another_threads_backward_waits_for_a_scan_to_end():
    weight, engine = torch.ones(2, requires_grad=True), torch.autograd.Variable._execution_engine
    loss = weight.sum()
    with ThreadPoolExecutor(1) as pool:
        with scanning(frameworks.loaded()):
            done = pool.submit(loss.backward)
            with pytest.raises(TimeoutError):
                done.result(1)
        done.result(60)
    assert weight.grad.tolist() == [1, 1]
    assert torch.autograd.Variable._execution_engine is engine
