"""Offloading to a folder: what it makes fit, what it must leave alone, and when it is chosen."""

import pickle
from contextlib import nullcontext

import pytest
import torch
from support import (
    ACTIVATION,
    DEVICES,
    RAW_ROOM,
    Raw,
    Tower,
    assert_identical,
    backward_outside,
    check,
    collector_off,
    live_storage_bytes,
    observe,
    raw_tower,
    storm,
    train,
    two_backwards,
)
from torch import nn

import elbowroom as er
from elbowroom.planning.trace import Speed
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.offload.disk import Disk, _DiskCopy


@torch.library.custom_op("tests::wave", mutates_args=[])
def wave(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


wave.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def test_a_stack_of_raw_kernels_runs_in_a_fraction_of_its_peak(folder):
    report = check(lambda: raw_tower(depth=60), share=0.15, offload=folder)
    assert report.offloaded_bytes == report.evictions * ACTIVATION > 50 * ACTIVATION
    assert (report.recomputed_ops, report.planned_steps) == (0, 1)
    assert f"offloaded to the folder {str(folder)!r}, at " in str(report)


@pytest.mark.parametrize("device", DEVICES)
def test_results_of_custom_operators_are_offloaded_beside_what_is_recomputed(folder, device):
    report = check(lambda: Tower(wave, depth=24), share=0.15, device=device, offload=folder)
    assert report.offloaded_bytes > 0


def test_without_offload_a_refusal_says_when_offloading_would_help():
    with pytest.raises(er.BudgetExceeded, match=r"Try: .*offload=.* cannot be recomputed"):
        train(raw_tower(), fit := er.budget(extra=RAW_ROOM))
    assert "offload=" in fit.report.refusal
    held = []
    for model, room in ((raw_tower(lambda h: held.append(h) or h), RAW_ROOM), (Tower(), 1 << 18)):
        with pytest.raises(er.BudgetExceeded) as caught:
            train(model, er.budget(extra=room))
        assert "Offloading" not in str(caught.value)


def test_a_graph_is_whole_after_a_refusal_has_looked_at_it():
    def step(model, scope):
        with scope:
            loss = model()
            if isinstance(scope, er.Budget):
                with pytest.raises(er.BudgetExceeded, match="offload="):
                    torch.empty(20 * ACTIVATION, dtype=torch.uint8)
            loss.backward()

    ours = observe(raw_tower, step, er.budget(extra=32 * ACTIVATION))[1]
    assert_identical(ours, observe(raw_tower, step, nullcontext())[1])


def test_a_loose_budget_sends_nothing(folder, instant_tier, monkeypatch):
    monkeypatch.delattr(Disk, "submit")
    fit = er.budget(extra=25 * ACTIVATION, offload=folder)
    plain = observe(raw_tower, train, nullcontext())[0] // ACTIVATION
    for _ in range(3):
        train(raw_tower(), fit)
        assert (fit.report.peak_bytes // ACTIVATION, fit.report.evictions) == (plain, 0)


@pytest.mark.parametrize("middle", [nn.Identity(), nn.Dropout(0.2), nn.ReLU(inplace=True)])
def test_a_fast_tier_takes_the_place_of_replays_in_a_plan(folder, instant_tier, middle):
    report = check(lambda: Tower(middle), share=0.3, offload=folder)
    assert (report.planned_steps, report.recomputed_ops) == (1, 0)
    assert report.offloaded_bytes == report.evictions * ACTIVATION


def test_a_slow_tier_changes_nothing(folder, monkeypatch):
    monkeypatch.setattr(MeasuredTier, "speed", lambda _: Speed(1e-2, 1e-7, 1e-7, 1e-4, 1e-9))
    allowed, forbidden = check(Tower, offload=folder), check(Tower)
    assert (allowed.offloaded_bytes, allowed.planned_steps) == (0, 1)
    assert allowed.recomputed_ops == forbidden.recomputed_ops


def test_a_plan_whose_tier_lets_it_down_is_made_again_without_it(folder, monkeypatch):
    monkeypatch.setattr(MeasuredTier, "speed", lambda _: Speed(0, 1e-12, 1e-12, 8e-6))
    plain_wait = Disk.wait_for

    def wait_for(disk, transfer):
        disk.waited += 1
        return plain_wait(disk, transfer)

    monkeypatch.setattr(Disk, "wait_for", wait_for)
    model, fit, offloaded = Tower(depth=6), er.budget(extra=12 * ACTIVATION, offload=folder), []
    while (
        len(offloaded) < 3
        or (offloaded[-1] and len(offloaded) < 40)
        or not fit.report.planned_steps
    ):
        model.zero_grad()
        train(model, fit)
        offloaded.append(fit.report.offloaded_bytes)
    assert offloaded[2] > 0 == offloaded[-1] < fit.report.recomputed_ops


@pytest.mark.parametrize("runs", [1, 3])
def test_tensors_are_sent_ahead_and_fetched_ahead_in_backwards_order(folder, monkeypatch, runs):
    log = []

    def noting(name):
        def method(copy, *args):
            log.append((name, copy._extent.start))
            return plain(copy, *args)

        plain = getattr(_DiskCopy, name)
        monkeypatch.setattr(_DiskCopy, name, method)

    for name in ("arrive", "fetch", "collect"):
        noting(name)
    monkeypatch.setattr(MeasuredTier, "speed", lambda _: Speed(1e-4, 1e-9, 1e-9, 1e-5))
    model = raw_tower(lambda h: log.append(("layer", 0)) or h, depth=30)
    plain_start = Disk.start
    monkeypatch.setattr(
        Disk, "start", lambda *args: log.append(("send", args[2].start)) or plain_start(*args)
    )
    fit = er.budget(extra=16 * ACTIVATION, offload=folder)
    for _ in range(runs):
        log.clear()
        model.zero_grad()
        train(model, fit)
    offloaded, collected = (
        [at for kind, at in log if kind == one] for one in ("arrive", "collect")
    )
    assert collected == offloaded[::-1] == [at for kind, at in log if kind == "fetch"]
    assert len(offloaded) > 12
    for at in offloaded[3:-4]:  # a layer ran meanwhile, or an earlier fetch was collected
        assert ("layer", 0) in log[log.index(("send", at)) : log.index(("arrive", at))]
    for at, before in zip(collected[1:], collected, strict=False):
        assert log.index(("fetch", at)) < log.index(("collect", before))


def two_graphs_in_turn(model, scope):
    with scope:
        first, second = model(), model(model.x * 2)
        first.backward()
        second.backward()


def a_branch_that_is_dropped(model, scope):
    with scope:
        unused = model(model.x * 2)
        model().backward()
        del unused


@pytest.mark.parametrize(
    "step", [two_backwards, backward_outside, two_graphs_in_turn, a_branch_that_is_dropped]
)
def test_kinds_of_step(folder, step):
    bounded = step is not backward_outside
    assert check(raw_tower, step, 0.4, bounded, offload=folder).offloaded_bytes > 0


def test_a_later_block_offloads_what_an_earlier_one_saved(folder):
    def step(model, scope):
        with er.budget(extra="1GB"):
            loss = model()
        with scope:
            (loss + model(model.x * 2)).backward()

    ours = observe(raw_tower, step, fit := er.budget(extra=RAW_ROOM, offload=folder))[1]
    assert_identical(ours, observe(raw_tower, step, nullcontext())[1])
    assert fit.report.offloaded_bytes > 0


class Scribbler(Raw):
    """Its backward uses what it saved as scratch space, as Inductor's and Liger's kernels do."""

    @staticmethod
    def backward(ctx, gradient):
        (out,) = ctx.saved_tensors
        out.detach().numpy()[:] *= gradient.numpy()
        return out.detach().clone()


def test_a_tensor_that_backward_overwrites_is_sent_again(folder):
    def build():
        return raw_tower(Scribbler.apply, depth=8)

    ours = observe(build, two_backwards, storm(fit := er.budget(extra="1GB", offload=folder)))[1]
    assert_identical(ours, observe(build, two_backwards, nullcontext())[1])
    assert fit.report.offloaded_bytes > 24 * ACTIVATION


@pytest.mark.parametrize("holder", ["view", "numpy", "storage", "foreign"])
def test_what_the_program_can_still_write_to_is_not_offloaded(folder, instant_tier, holder):
    def step(model, scope):
        with scope:
            saved = foreign(torch.ones(64, 64)) if holder == "foreign" else None
            h = Raw.apply(torch.ones(64, 64)) if saved is None else saved
            loss = (h * model.layers[0].weight.sum()).sum()
            way = {"view": h.detach, "numpy": h.numpy, "storage": h.untyped_storage}
            kept = way.get(holder, ARRAYS.pop)()
            del h, saved, way
            loss = loss + model()
            if holder == "storage":
                kept.fill_(0)
            else:
                (kept.data if holder == "view" else kept)[...] = 3
            loss.backward()

    ours = observe(raw_tower, step, storm(fit := er.budget(extra="1GB", offload=folder)))[1]
    assert_identical(ours, observe(raw_tower, step, nullcontext())[1])
    assert fit.report.offloaded_bytes > 0


ARRAYS = []


@torch.library.custom_op("tests::foreign", mutates_args=[])
def foreign(x: torch.Tensor) -> torch.Tensor:
    ARRAYS.append(x.numpy().copy())
    return torch.from_numpy(ARRAYS[-1])


def test_a_dropped_graph_frees_its_offloaded_copies_without_the_collector(folder):
    model, fit = raw_tower(), er.budget(extra=RAW_ROOM, offload=folder)
    train(model, fit)
    with collector_off():
        before = live_storage_bytes()
        with fit:
            tier = open_blocks()[0].tier
            model()
        assert fit.report.offloaded_bytes > 0
        tier.drain()
        assert live_storage_bytes() == before
        assert tier.space.take(1 << 40).start == 0


def test_a_copy_of_the_budget_offloads_too(folder):
    train(raw_tower(), fit := er.budget(extra=RAW_ROOM, offload=folder))
    train(raw_tower(), copy := pickle.loads(pickle.dumps(fit)))
    assert copy.report.offloaded_bytes > 0


def test_the_picture_knows_the_tier(folder):
    train(raw_tower(), fit := er.budget(extra=RAW_ROOM, offload=folder, detail=True))
    picture = fit.report.picture
    assert picture.plain_bytes == pytest.approx(observe(raw_tower, train, nullcontext())[0], 0.05)
    least = picture.frontier[0].budget_bytes
    assert least < RAW_ROOM
    train(raw_tower(), er.budget(extra=least, offload=folder))
    fit.report.save(folder / "step.html")
    offloaded = er.format_size(fit.report.offloaded_bytes)
    assert f"{offloaded}</b>offloaded" in (folder / "step.html").read_text()
    fit.report.save(folder / "step.json")
    assert er.Report.load(folder / "step.json") == fit.report
