"""Each change that a refusal suggests is made, and has to save what it said."""

import re
from functools import partial

import pytest
import torch
from support import ACTIVATION, RAW_ROOM, ROWS, Tower, raw_tower, refusal, suggestion, train
from torch import nn
from torch.nn import functional as F

import elbowroom as er
from elbowroom.core.calls import COMMAND, Call
from elbowroom.report.advice import advise

pytestmark = pytest.mark.usefixtures("one_thread")


def least(step, **settings):
    """The least `extra` in which the step runs, to within 2%."""
    low, high = 1 << 14, 1 << 26
    while high > 1.02 * low:
        middle = int((low * high) ** 0.5)
        try:
            with er.budget(extra=middle, **settings):
                step()
            high = middle
        except er.BudgetExceeded:
            low = middle
    return high


def stepper(model, *args):
    def step():
        model.zero_grad()
        model(*args).backward()

    return step


def follows(code, step):
    """Runs the step under the budget that the code makes."""
    with eval(code) as fit:
        step()
    assert fit.report.evictions or fit.report.row_ops
    return fit.report


def test_a_larger_budget_keeps_the_other_arguments():
    step = stepper(Tower())
    fit = er.budget(extra=3 * ACTIVATION + 5000, device="cpu", min_size="1KB", exact=False)
    code, _ = suggestion(refusal(fit, step), "extra=")
    assert code.endswith('min_size="1KB", device="cpu", exact=False)')
    follows(code, step)


def test_offload(folder):
    step = stepper(raw_tower())
    error = refusal(er.budget(extra=RAW_ROOM), step)
    code, saves = suggestion(error, "offload=")
    assert f"Try: {code}" in str(error)
    assert follows(code.replace("/var/tmp", str(folder)), step).offloaded_bytes >= saves
    assert least(step) - least(step, offload=folder) >= saves > RAW_ROOM / 2


def test_min_size():
    step = stepper(Tower())
    error = refusal(er.budget(extra=16 * ACTIVATION, min_size="1MB"), step)
    code, saves = suggestion(error, "min_size=0")
    follows(code, step)
    assert least(step, min_size="1MB") - least(step) >= saves > 10 * ACTIVATION


def test_inexact():
    head, h, labels = nn.Linear(8, 2003), torch.randn(512, 8), torch.randint(2003, (512,))

    def step():
        head.zero_grad()
        F.cross_entropy(head(h), labels).backward()

    exact = least(step)
    code, saves = suggestion(refusal(er.budget(extra=int(0.8 * exact)), step), "exact=False")
    assert follows(code, step).reordered
    assert saves <= exact - least(step, exact=False) <= 1.25 * saves


@pytest.mark.parametrize("build", [Tower, partial(raw_tower, depth=8)])
def test_half_the_batch(build):
    model = build()
    whole, half = stepper(model), stepper(model, model.x[: ROWS // 2])
    needed = least(whole)
    _, saves = suggestion(refusal(er.budget(extra=int(0.95 * needed)), whole), "batch_size")
    assert needed - least(half) == pytest.approx(saves, rel=0.15)


def wide():
    layers, x = nn.Sequential(*[nn.Linear(256, 256) for _ in range(12)]), torch.randn(2, 256)

    def step():
        layers.zero_grad()
        layers(x).float().sum().backward()

    return layers, step


def test_freezing():
    layers, step = wide()
    needed = least(step)
    _, saves = suggestion(refusal(er.budget(extra=needed // 2), step), "requires_grad_")
    layers[:6].requires_grad_(False)
    assert needed - least(step) == pytest.approx(saves, rel=0.05)


def test_a_smaller_batch_is_not_advised_for_the_casts_of_weights():
    step = torch.autocast("cpu", torch.bfloat16)(wide()[1])
    assert "batch_size" not in str(refusal(er.budget(extra="1MB"), step))


def test_no_budget_is_advised_that_the_device_cannot_give():
    error = refusal(er.budget(), lambda: torch.ones(1 << 40))
    assert "Try: print(er.release())" in str(error)


def test_temporaries_of_backward_are_not_taken_for_the_gradients_of_weights():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.sum()

        @staticmethod
        def backward(ctx, gradient):
            parts = [gradient.repeat(ROWS, 64) for _ in range(40)]
            return sum(parts)

    layer, x = nn.Linear(64, 64), torch.randn(ROWS, 64)
    fit = er.budget(extra="5MB")
    error = refusal(fit, lambda: Loss.apply(layer(x)).backward())
    assert "requires_grad_" not in str(error)
    assert fit.report.picture.highest.gradients <= 65 * 64 * 4
    assert fit.report.picture.highest.activations > 4 << 20


def test_the_budgets_that_a_report_names():
    fit = er.budget(extra=12 * ACTIVATION, detail=True)
    train(Tower(), fit)
    sizes = re.findall(r"(\d+ KiB)", " ".join(advise(fit.report)))
    for size, evicts in zip(sizes[:2], (True, False), strict=True):
        train(Tower(), fit := er.budget(extra=size))
        assert bool(fit.report.evictions) == evicts


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.long)])
def test_managing(python, folder, frozen):
    python(
        """
        import sys, torch, elbowroom as er
        from elbowroom.devices import host
        from support import refusal, suggestion

        folder, frozen = sys.argv[1], sys.argv[2] == "True"
        depth = 32 if frozen else 16
        model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(depth)])
        model[: 31 * frozen].requires_grad_(False)
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 1024)

        def step():
            with fit:
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        fit = er.budget()
        step(), er.release()
        fit = er.budget(host.resident() - ((40 if frozen else 0) << 20), device="cpu")
        error = refusal(er.budget(), step)
        code, saves = suggestion(error, "fit.manage")
        assert f"Try: {code}" in str(error), error
        assert code.endswith("(model)" if frozen else "(optimizer)"), code
        exec(code.replace("/var/tmp", folder))
        step(), step()
        assert fit.report.offloaded_bytes or any(fit.report.tier_bytes.values())
        # So it also trains in the budget that was called enough, less what was said to be saved.
        fit = er.budget(error.least_bytes - saves, offload=folder)
        fit.manage(model, optimizer)
        step(), step()
        assert saves > 100 << 20
        """,
        folder,
        frozen,
    )


@pytest.mark.parametrize(
    ("prefix", "code"),
    [
        ("BudgetCallback(", r'BudgetCallback("9GB", offload="/my \"disk\"", exact=False)'),
        (COMMAND, "elbowroom run --budget=9GB '--offload=/my \"disk\"' --inexact ..."),
    ],
)
def test_advice_is_in_the_form_that_made_the_budget(prefix, code):
    assert Call({"offload": '/my "disk"'}, prefix).code(limit="9GB", exact=False) == code
