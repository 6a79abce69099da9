"""`er.budget` in each of its forms, and what it says."""

import pickle
import weakref
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from support import (
    ACTIVATION,
    Tower,
    assert_identical,
    check,
    device_type,
    numpy_view,
    observe,
    peak_of,
    train,
)
from torch import nn

import elbowroom as er
from elbowroom.devices import host, malloc

pytestmark = pytest.mark.on_device

TIGHT = 12 * ACTIVATION


def test_extra_holds_with_the_same_results():
    rows = 1024 if device_type() == "cpu" else 1 << 18
    report = check(lambda: Tower(nn.Dropout(0.1), rows=rows), share=0.3)
    assert report.device.startswith(device_type())
    assert report.recomputed_ops > 0


def test_a_loose_budget_recomputes_nothing_and_keeps_no_more():
    def build():
        return Tower(lambda h: h + torch.as_tensor(numpy_view(h) * 2))

    plain_peak, plain = observe(build, train, nullcontext())
    fit = er.budget(extra=2 * plain_peak)
    peak, ours = observe(build, train, fit)
    assert_identical(ours, plain)
    assert (fit.report.evictions, fit.report.recomputed_ops) == (0, 0)
    assert peak <= plain_peak * 1.01


def test_as_a_decorator():
    fit, model = er.budget(extra=TIGHT), Tower()

    @fit
    def step(scale):
        """Documented."""
        (model() * scale).backward()
        return scale

    assert (step(scale=2), step.__name__, step.__doc__) == (2, "step", "Documented.")
    assert fit.report.evictions > 0


def test_decorating_what_runs_later_is_refused():
    def steps():
        yield

    with pytest.raises(TypeError, match="Use `with`"):
        er.budget("1GB")(steps)
    with pytest.raises(TypeError, match="parentheses"):
        er.budget(steps)


@pytest.mark.cpu_only
def test_a_percentage_is_of_the_device():
    with er.budget("90%", device="cpu") as fit:
        torch.ones(3)
    assert fit.report.budget_bytes == host.total() * 9 // 10
    assert fit.report.peak_bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.05)


@pytest.mark.parametrize("limit", [None, "1TB"])
@pytest.mark.cpu_only
def test_what_the_device_can_give_is_always_a_ceiling(limit, monkeypatch):
    model = Tower(rows=1 << 15)
    train(model, er.budget())
    malloc.trim()
    room = psutil.Process().memory_info().rss + (80 << 20)
    monkeypatch.setattr(host, "capacity", lambda: room)
    train(model, fit := er.budget(limit))
    assert fit.report.evictions > 0
    assert fit.report.peak_bytes <= room


@pytest.mark.parametrize("device", ["cpu", " CPU", "cpu:0", torch.device("cpu")])
@pytest.mark.cpu_only
def test_ways_to_name_the_device(device):
    train(Tower(), fit := er.budget(extra=TIGHT, device=device))
    assert fit.report.device == "cpu"
    assert fit.report.evictions > 0


def test_tensors_elsewhere_are_left_alone():
    with er.budget(extra="1MB", device=device_type()) as fit, torch.device("meta"):
        Tower(rows=1 << 20)().backward()
    assert fit.report.peak_bytes < 1024


def test_min_size():
    train(Tower(), fit := er.budget(extra=TIGHT, min_size=ACTIVATION - 1))
    assert fit.report.evictions > 0
    with pytest.raises(er.BudgetExceeded, match="at or under min_size"):
        train(Tower(), er.budget(extra=TIGHT, min_size=ACTIVATION))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": "2 gorillas"}, "cannot read '2 gorillas' as a size"),
        ({"limit": 0.9}, "cannot read 0.9"),
        ({"extra": "50%"}, "cannot read '50%'"),
        ({"min_size": -1}, "cannot read -1"),
        ({"limit": "1GB", "extra": "1GB"}, "either limit or extra"),
        ({"device": "npu"}, "unknown device 'npu'. A budget can be for: cpu"),
        ({"extra": "50%"}, "Only limit takes a percentage"),
        ({"device": "cuda:99"}, "unknown device 'cuda:99'"),
        ({"device": "meta"}, "unknown device"),
        ({"offload": "cpu"}, 'a folder on a disk, or "host".*no folder'),
        ({"offload": ""}, "no folder ''"),
        ({"offload_limit": "1GB"}, "needs a place"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        er.budget(**arguments)
    assert isinstance(caught.value, er.Error)


@pytest.mark.parametrize("value", ["none", "2", "disabled", "1,0"])
def test_an_off_switch_that_says_neither_yes_nor_no_is_refused(value, monkeypatch):
    fit = er.budget(extra=TIGHT)
    monkeypatch.setenv("ELBOWROOM_DISABLE", value)
    with pytest.raises(ValueError, match=f"ELBOWROOM_DISABLE='{value}'"), fit:
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("value", "off"),
    [
        *[(yes, True) for yes in ("1", "True", " Y\r", '"on"')],
        *[(no, False) for no in ("0", "", "n", "F", "'No'")],
    ],
)
def test_the_off_switch(value, off, monkeypatch):
    monkeypatch.setenv("ELBOWROOM_DISABLE", value)
    with er.budget(extra=TIGHT) as fit:
        Tower()().backward()
    assert (fit.report.evictions == 0) == off


def test_the_report_describes_the_last_block_and_holds_no_tensor():
    fit, model = er.budget(extra=TIGHT), Tower()
    assert "nothing has run" in str(fit.report)
    peak = peak_of(partial(train, model, fit))
    report, weight = fit.report, weakref.ref(model.layers[0].weight)
    assert report.peak_bytes == pytest.approx(peak, rel=0.02)
    assert 0 < report.recompute_share < 1
    assert 0 < sum(report.kept_bytes.values()) <= report.peak_bytes
    assert report.offloaded_bytes == 0
    for part in ("of 1.5 MiB", f"{report.evictions} evictions", "there was room for it"):
        assert part in str(report)
    del model
    assert weight() is None
    assert pickle.loads(pickle.dumps(fit)).report == report
    with fit:
        pass
    assert (fit.report.evictions, fit.report.peak_bytes) == (0, 0)


def test_a_refusal_is_every_kind_of_out_of_memory_and_says_what_to_do():
    def step(extra):
        with er.budget(extra=extra):
            first = torch.ones(1000, 1000)
            return first + first

    with pytest.raises(torch.OutOfMemoryError) as caught:
        step("6MB")
    error = pickle.loads(pickle.dumps(caught.value))
    assert all(isinstance(error, kind) for kind in (er.BudgetExceeded, er.Error, MemoryError))
    assert "out of memory" in str(error)
    assert "float32[1000, 1000] from fill: the program still refers to it" in str(error)
    assert step(error.least_bytes)[0, 0] == 2
    with pytest.raises(er.BudgetExceeded):
        step(error.least_bytes - 1)


def test_a_refusal_comes_before_the_allocation_and_the_block_can_go_on():
    with er.budget(extra=TIGHT) as fit:
        with pytest.raises(er.BudgetExceeded):
            torch.ones(1 << 40)
        Tower()().backward()
    assert fit.report.evictions > 0


@pytest.mark.cpu_only
def test_a_limit_under_what_the_process_holds_is_refused_on_entry():
    with pytest.raises(er.BudgetExceeded, match="least budget"), er.budget("1MB", device="cpu"):
        pytest.fail("the block ran")


@torch.library.custom_op("tests::balloon", mutates_args=())
def balloon(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1 << 20)


def test_what_a_custom_operator_allocates_is_refused_before_it_is_made():
    x, fit = torch.ones(1), er.budget(extra="1MB")
    most = 4 if device_type() == "cpu" else 5  # a card's allocator may give a larger block
    with pytest.raises(er.BudgetExceeded, match=rf"{most}\.0 MiB more does not fit"), fit:
        balloon(x)
    assert fit.report.peak_bytes < 1024


@pytest.mark.cpu_only
def test_an_overshoot_raises_at_the_next_operator_or_on_exit():
    x = torch.ones(1)
    malloc.trim()
    fit = er.budget(host.resident() + (100 << 20), device="cpu")
    with pytest.raises(er.BudgetExceeded, match="not allocated through PyTorch"), fit:
        held = np.ones(1 << 25)
    del held
    with fit:
        held = np.ones(1 << 25)
        with pytest.raises(er.BudgetExceeded, match="does not fit"):
            x + 1
        del held


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_inference_is_counted_too(scope):
    model = Tower()
    with scope():
        plain = model()
        with er.budget(extra=TIGHT) as fit:
            assert model() == plain
        assert fit.report.peak_bytes >= 3 * ACTIVATION
        with pytest.raises(er.BudgetExceeded), er.budget(extra=ACTIVATION // 2):
            model.x.t().reshape(-1)


@pytest.mark.parametrize("ours_ends_first", [True, False])
def test_another_librarys_patch_stays_and_ours_comes_off(ours_ends_first):
    owner, calls = torch.autograd.function.FunctionCtx, []
    plain, ours, theirs = owner.save_for_backward, ExitStack(), ExitStack()

    def patch():
        beneath = owner.save_for_backward
        wrapper = lambda *args: (calls.append(1), beneath(*args))  # noqa: E731
        theirs.enter_context(mock.patch.object(owner, "save_for_backward", wrapper))
        return wrapper

    if ours_ends_first:
        ours.enter_context(er.budget(extra=TIGHT))
        wrapper = patch()
        ours.close()
        assert owner.save_for_backward is wrapper
        owner().save_for_backward()
        assert calls == [1]
        theirs.close()
        with er.budget(extra=TIGHT):
            pass
    else:
        patch()
        with suppress(KeyError), er.budget(extra=TIGHT):
            theirs.close()
            raise KeyError
    assert owner.save_for_backward is plain
