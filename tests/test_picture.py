"""What a report's picture says of a step, against the allocator and against real runs."""

import gc
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import workloads
from support import ACTIVATION, DEVICES, Tower, assert_identical, observe, train
from torch import nn

import elbowroom as er
from elbowroom.report.reasons import Reason
from elbowroom.torch.tools.meter import allocator_peak

TIGHT = 20 * ACTIVATION


def run(model, fit, steps=1):
    for _ in range(steps):
        model.zero_grad()
        train(model, fit)
    return fit.report


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def samples(report, name):
    return [one for phase in report.picture.phases if phase.name == name for one in phase.samples]


@pytest.mark.parametrize("name", workloads.TRANSFORMERS)
@pytest.mark.usefixtures("one_thread")
def test_the_peak_and_the_plain_curve_agree_with_the_allocator(name):
    work = workloads.build(name, layers=3, batch=2, width=64)
    plain = allocator_peak(lambda: work.loss().backward())
    work.model.zero_grad()
    fit = er.budget(extra=int(0.7 * plain))
    peak = allocator_peak(fit(lambda: work.loss().backward()))
    picture = fit.report.picture
    assert fit.report.evictions > 0
    assert fit.report.peak_bytes == pytest.approx(peak, rel=0.02)
    assert picture.highest.total == pytest.approx(peak, rel=0.02)
    assert picture.plain_bytes == pytest.approx(plain, rel=0.02)
    assert picture.older_weights == weight_bytes(work.model)


def test_the_layers_are_what_they_say():
    model = Tower()
    report = run(model, er.budget(extra=TIGHT))
    forward, backward = samples(report, "forward"), samples(report, "backward")
    assert report.evictions > 0
    assert {one.gradients for one in forward} == {0}
    assert forward[-1].activations > 15 * ACTIVATION
    assert forward[-1].plain > 36 * ACTIVATION
    assert backward[-1].activations < 2 * ACTIVATION
    assert backward[-1].gradients >= weight_bytes(model)
    assert sum(phase.replays for phase in report.picture.phases) == report.recomputed_ops


def test_under_a_limit_weights_and_earlier_gradients_are_in_the_stack():
    model, fit = Tower(), er.budget(device="cpu")
    model().backward()
    train(model, fit)
    first, picture = samples(fit.report, "forward")[0], fit.report.picture
    assert first.weights == first.gradients == weight_bytes(model)
    assert picture.older_weights == 0
    assert picture.highest.total == pytest.approx(fit.report.peak_bytes, rel=0.02)


def test_a_model_that_is_made_in_the_block_is_weights_from_the_first_operator():
    with er.budget(extra=TIGHT) as fit:
        model = Tower()
        model().backward()
        torch.optim.Adam(model.parameters()).step()
    assert fit.report.evictions > 0
    assert {one.weights for one in samples(fit.report, "forward")} == {weight_bytes(model)}
    last = samples(fit.report, "no graph")[-1]
    assert last.gradients == weight_bytes(model)
    assert last.rest >= 2 * weight_bytes(model)
    assert fit.report.kept_bytes[Reason.WEIGHT] == weight_bytes(model)


@pytest.mark.parametrize("device", DEVICES)
def test_detail_changes_no_result_and_its_rows_add_up(device):
    peak, plain = observe(Tower, train, nullcontext(), device)
    fit = er.budget(extra=peak // 2 + (device == "cuda") * (4 << 20), detail=True)
    for _ in range(4):
        assert_identical(observe(Tower, train, fit, device)[1], plain)
        report, sites = fit.report, fit.report.picture.sites
        assert sum(site.evictions for site in sites) == report.evictions > 0
        assert sum(site.recomputed_ops for site in sites) == report.recomputed_ops
    assert report.planned_steps == 1
    saved = {site.module: site.saved_bytes for site in sites if "layers" in site.module}
    assert saved == {f"Tower.layers.{n} (Linear)": ACTIVATION for n in range(12)}
    assert any("silu(layer(h)" in site.code and "support.py:" in site.line for site in sites)


def test_detail_can_be_switched_on_for_one_step():
    model, fit = Tower(), er.budget(extra=TIGHT)
    assert not run(model, fit, steps=3).picture.sites
    fit.detail = True
    assert run(model, fit, steps=3).picture.frontier
    fit.detail = False
    assert run(model, fit).planned_steps == 1
    with pytest.raises(TypeError, match="True or False"):
        er.budget(detail="no")


def test_the_least_budget_works_and_the_largest_evicts_nothing():
    model = Tower(nn.Dropout(0.1))
    points = run(model, er.budget(extra="1GB", detail=True)).picture.frontier
    least, most = points[0].budget_bytes, points[-1].budget_bytes
    assert all(1 <= point.planned <= point.first for point in points)
    assert points[0].planned > points[-1].planned == 1
    fit = er.budget(extra=least)
    for _ in range(3):
        assert allocator_peak(lambda: run(model, fit)) <= least
        assert fit.report.evictions > 0
    assert run(model, er.budget(extra=most)).evictions == 0
    assert run(model, er.budget(extra=int(0.95 * most))).evictions > 0
    with pytest.raises(er.BudgetExceeded):
        run(model, er.budget(extra=int(0.7 * least)))


def test_other_budgets_are_not_simulated_from_a_part_of_the_step():
    def twice(model):
        (loss := model()).backward(retain_graph=True)
        loss.backward()

    def long(model):
        loss = model()
        for _ in range(26_000):
            loss = loss.neg()
        loss.backward()

    for step in (twice, long):
        model = Tower(depth=4)
        with er.budget(extra="1GB", detail=True) as fit:
            step(model)
        assert not fit.report.picture.frontier
        assert "were not simulated" in fit.report.picture.notes[0]


def test_too_many_modules_share_rows(monkeypatch):
    monkeypatch.setattr("elbowroom.planning.drawing._MOST_SITES", 5)
    report = run(Tower(), er.budget(extra=TIGHT, detail=True))
    saved = {site.module: site.saved_bytes for site in report.picture.sites}
    assert saved["Tower.layers.* (Linear)"] == 12 * ACTIVATION
    assert sum(site.evictions for site in report.picture.sites) == report.evictions > 0


def test_a_graph_left_from_an_earlier_block_does_not_hide_the_step():
    model, fit = Tower(depth=3), er.budget(extra="1GB", detail=True)
    with fit:
        left = model()
    assert run(model, fit).picture.frontier
    left.backward()


def test_a_backward_into_an_earlier_steps_graph_is_not_simulated():
    maker, judge = Tower(depth=4), Tower(depth=2)
    with er.budget(extra="1GB", detail=True) as fit:
        fake = maker() * maker.x
        judge(fake.detach()).backward()
        judge(fake).backward()
    assert not fit.report.picture.frontier
    assert "were not simulated" in fit.report.picture.notes[-1]


def test_an_outer_budget_simulates_the_step_of_an_inner_one():
    model = Tower(depth=4)
    with er.budget(extra="1GB", detail=True) as outer:
        held = torch.ones(10 * ACTIVATION, dtype=torch.uint8)
        inner = run(model, er.budget(extra="1GB", detail=True))
    added = outer.report.picture.frontier[-1][0] - inner.picture.frontier[-1][0]
    assert added == held.nbytes


def test_lazy_unhashable_and_frozen_modules_and_a_removed_folder(tmp_path, monkeypatch):
    class Loss(nn.Module):
        __hash__ = None

        def forward(self, h):
            return h.tanh().sum()

    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.LazyLinear(8))
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    for detail in (True, False):
        with er.budget(extra="1GB", detail=detail) as fit:
            x = torch.randn(64, 8)
            Loss()(model(x) * x.clone().requires_grad_()).backward()
        last = samples(fit.report, "backward")[-1]
        assert fit.report.picture.older_weights + last.weights == weight_bytes(model)
        assert ("Loss" in [site.module for site in fit.report.picture.sites]) is detail


def test_a_planned_step_is_drawn_as_any_other():
    model, fit = Tower(), er.budget(extra=TIGHT)
    first, planned = run(model, fit), run(model, fit, steps=3)
    assert (planned.planned_steps, planned.evictions > 0) == (1, True)
    assert samples(planned, "backward")
    assert planned.picture.plain_bytes == pytest.approx(first.picture.plain_bytes, rel=0.03)
    assert planned.picture.older_weights == first.picture.older_weights


@pytest.mark.parametrize("detail", [False, True])
def test_of_many_steps_in_a_block_the_heaviest_is_shown(detail):
    model = Tower()
    with er.budget(extra=TIGHT, detail=detail) as fit:
        for rows in (256, 1024, 256, 256, 256, 256):
            model(model.x[:rows]).backward()
    picture = fit.report.picture
    assert fit.report.evictions > 0
    assert picture.plain_bytes > 36 * ACTIVATION
    assert "heaviest of the block's 6 steps" in picture.notes[0]


def test_a_refusal_shows_the_step_up_to_it_and_what_was_pinned():
    held = []
    model = Tower(lambda h: held.append(h) or h)
    fit = er.budget(extra=8 * ACTIVATION, detail=True)
    with pytest.raises(er.BudgetExceeded, match=r"in Tower at \S*support.py:\d+") as caught:
        train(model, fit)
    report = fit.report
    assert report.least_bytes == caught.value.least_bytes
    assert report.refusal in str(caught.value)
    assert report.picture.older_weights == weight_bytes(model)
    largest = report.picture.pinned[0]
    assert (largest.reason, largest.tensors) == (Reason.IN_USE, len(held))
    assert largest.what == "float32[1024, 32] from silu"


def test_a_refusal_that_the_program_got_over_is_not_the_picture():
    model = Tower()
    with er.budget(extra=TIGHT) as fit:
        with pytest.raises(er.BudgetExceeded) as kept:
            model(model.x.repeat(5, 1)).backward()
        model(model.x[:64]).backward()
    del kept
    assert fit.report.refusal is None
    assert fit.report.evictions > 0
    assert samples(fit.report, "backward")


def test_a_report_holds_no_tensor_or_module_and_can_be_pickled():
    report = run(Tower(), er.budget(extra=TIGHT, detail=True))
    seen, todo = {}, [report]
    while todo:
        if id(one := todo.pop()) not in seen and not callable(one):
            seen[id(one)] = one
            todo += gc.get_referents(one)
        elif isinstance(one, partial):
            todo += one.args
        assert not isinstance(one, torch.Tensor | torch.UntypedStorage | nn.Module)
    assert len(seen) > 1000
    assert pickle.loads(pickle.dumps(report)).picture == report.picture


def test_thinning_keeps_the_peak():
    x = torch.ones(8)
    with er.budget(extra="1GB") as fit, torch.no_grad():
        for at in range(10_000):
            x.repeat(1 << 18 if at == 4321 else 1)
    (phase,) = fit.report.picture.phases
    assert phase.operators >= 10_000
    assert 256 <= len(phase.samples) <= 512
    highest = fit.report.picture.highest
    assert (highest.total, highest.at) == ((8 << 20) + x.nbytes, 4321)
