"""What a report says is on the device, and what is in the tier."""

import gc

import pytest
import torch
from support import ACTIVATION, Raw, Tower, storm, train
from torch import nn

import elbowroom as er
from elbowroom.report.advice import advise
from elbowroom.report.reasons import Reason

WEIGHT, BATCH = 256 * 256 * 4, 128 * 256 * 4
TRAINED, FROZEN = 2 * WEIGHT, 4 * WEIGHT
STATE = 2 * TRAINED


@pytest.fixture(autouse=True)
def nothing_stays_managed(nothing_stays_on):
    yield
    gc.collect()
    torch.ones(1).neg()


def build():
    layers = [nn.Linear(256, 256, bias=False).requires_grad_(at % 3 == 0) for at in range(6)]
    model = nn.Sequential(*(one for layer in layers for one in (layer, nn.Tanh())))
    return model, torch.optim.Adam([one for one in model.parameters() if one.requires_grad])


def managed_report(folder, enter=storm, **settings):
    """Of the second step, which has state from its start."""
    (model, optimizer), x = build(), torch.randn(128, 256)
    fit = er.budget(offload=folder, device="cpu", **settings)
    fit.manage(model, optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        with enter(fit):
            model(x).sum().backward()
            optimizer.step()
    return fit.report


def samples(report, name=None):
    phases = [phase for phase in report.picture.phases if name in (None, phase.name)]
    return [one for phase in phases for one in phase.samples]


def test_each_weight_and_all_state_is_in_one_place_at_every_operator(folder):
    report = managed_report(folder)
    assert {one.weights + one.tier_weights for one in samples(report)} == {TRAINED + FROZEN}
    assert {one.state + one.tier_state for one in samples(report)} == {STATE}
    forward = samples(report, "forward")
    assert {one.weights for one in forward} == {TRAINED, TRAINED + WEIGHT}
    assert {(one.state, one.gradients) for one in forward} == {(0, 0)}
    assert max(one.activations for one in forward) == 2 * BATCH
    assert any(one.state for one in samples(report, "no graph"))
    assert report.picture.highest.total == pytest.approx(report.peak_bytes, rel=0.02)


def test_the_curve_without_a_budget_has_what_is_in_the_tier(folder):
    last = samples(managed_report(folder), "forward")[-1]
    assert last.tier_total >= FROZEN + STATE
    assert last.plain - last.total == pytest.approx(FROZEN + STATE + 6 * BATCH, abs=3 * BATCH)


def test_the_printed_table_and_the_fields_need_no_picture(folder):
    report = managed_report(folder)
    here, away = report.device_bytes, report.tier_bytes
    rows = [line.split() for line in str(report).splitlines()]
    assert "picture" not in vars(report)
    assert here["weights"] + away["weights"] == TRAINED + FROZEN
    assert (here["state"], away["state"], away["gradients"]) == (0, STATE, 0)
    assert here["gradients"] >= TRAINED
    assert ["state", "-", "1.0", "MiB"] in rows
    assert [
        "weights",
        *" ".join(er.format_size(one["weights"]) for one in (here, away)).split(),
    ] in rows
    assert away in [one.tier_bytes for one in samples(report)]


def test_a_budget_that_does_not_bind_has_all_on_the_device_and_no_table(folder):
    report = managed_report(folder, enter=lambda fit: fit)
    assert (report.device_bytes["weights"], report.device_bytes["state"]) == (
        TRAINED + FROZEN,
        STATE,
    )
    assert not any(report.tier_bytes.values())
    assert not report.picture.uses_tier
    assert "in the tier" not in str(report)


def test_state_that_is_not_managed_is_in_the_rest():
    with er.budget(extra="1GB") as fit:
        model, optimizer = build()
        model(torch.ones(1, 256)).sum().backward()
        optimizer.step()
    last = samples(fit.report)[-1]
    assert (last.weights, last.state, last.rest >= STATE) == (TRAINED + FROZEN, 0, True)
    assert fit.report.device_bytes["weights"] == TRAINED + FROZEN


def test_a_model_that_is_made_and_managed_in_the_block_is_counted_once(folder):
    with storm(er.budget(offload=folder, device="cpu")) as fit:
        model, _ = build()
        fit.manage(model)
        model(torch.ones(1, 256)).sum().backward()
    assert {one.weights + one.tier_weights for one in samples(fit.report)} == {TRAINED + FROZEN}
    assert fit.report.kept_bytes[Reason.WEIGHT] == TRAINED
    assert Reason.UNANNOUNCED not in fit.report.kept_bytes


def test_offloaded_activations_are_in_the_tier_until_backward_has_used_them(folder):
    train(Tower(Raw.apply), storm(fit := er.budget(extra="1GB", offload=folder)))
    forward, backward = samples(fit.report, "forward"), samples(fit.report, "backward")
    away = [one.tier_activations for one in forward]
    assert away == sorted(away)
    assert 12 * ACTIVATION <= away[-1] <= fit.report.offloaded_bytes
    assert backward[-1].tier_activations == 0
    assert fit.report.tier_bytes["activations"] >= 12 * ACTIVATION
    assert "in the tier" in str(fit.report)


def test_an_inner_block_names_the_outer_tier(folder):
    with storm(er.budget(extra="1GB", offload=folder)):
        train(Tower(Raw.apply), inner := er.budget(extra="1GB"))
    assert inner.report.tier_bytes["activations"] >= 12 * ACTIVATION
    assert "offloaded to an outer block's tier" in str(inner.report)


@pytest.mark.long
def test_thinning_keeps_each_reading_with_what_was_in_the_tier_then(folder):
    model, _ = build()
    fit, x = er.budget(offload=folder, device="cpu"), torch.ones(256)
    with storm(fit), torch.no_grad():
        for at in range(3_000):
            if at == 1_000:
                fit.manage(model)
            x.neg()
    (phase,) = fit.report.picture.phases
    assert len(phase.samples) <= 512
    assert {one.tier_weights for one in phase.samples if one.at < 1_000} == {0}
    assert {one.tier_weights for one in phase.samples if one.at > 1_005} == {FROZEN}


@pytest.mark.parametrize("binds", [False, True])
def test_other_budgets_are_not_simulated_for_a_managed_step(folder, binds):
    report = managed_report(folder, storm if binds else lambda fit: fit, detail=True)
    assert not report.picture.frontier
    assert "does not move managed" in report.picture.notes[0]
    advice = " ".join(advise(report))
    assert ("waited in the tier" in advice, "room for a larger batch" in advice) == (
        binds,
        not binds,
    )
