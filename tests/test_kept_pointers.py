"""Writes through a pointer that was taken before the block."""

import io
from contextlib import nullcontext

import pytest
import torch
from support import Tower, assert_identical, check, dlpack_view, storm
from torch import nn

import elbowroom as er

pytestmark = pytest.mark.on_device

SIDE = 768
ROOM = 8 * SIDE * SIDE * 4


def terms(weight, x):
    return [(weight + x).sin().sum() for _ in range(16)]


def test_a_later_operator_does_not_hide_one():
    weight, x = torch.randn(SIDE, SIDE, requires_grad=True), torch.randn(SIDE)
    view = dlpack_view(x)
    with er.budget(extra=ROOM) as fit:
        loss = sum(terms(weight, x))
        view[:] = 0
        x.add_(1)
        # What is still in memory loses its recipe too, so room may run out first.
        with pytest.raises((er.CannotRecompute, er.BudgetExceeded)):
            loss.backward()
    assert fit.report.evictions


def test_one_between_two_replays_is_noticed():
    weight, x = torch.randn(SIDE, SIDE, requires_grad=True), torch.randn(SIDE, SIDE)
    view = dlpack_view(x)

    def overwrite(_):
        view[:] = 0

    with er.budget(extra=ROOM) as fit:
        parts = terms(weight, x)
        parts[4].register_hook(overwrite)
        with pytest.raises(er.CannotRecompute):
            sum(parts).backward()
    assert fit.report.recomputed_ops


def test_weights_may_be_stepped_that_way():
    def step(model, scope):
        view = dlpack_view(model.layers[0].weight)
        with scope:
            for _ in range(2):
                loss = model()
                torch.save(model.state_dict(), io.BytesIO())
                loss.backward()
                view *= 0.5

    check(Tower, step)


def swap_two(view):
    first, last = (0,) * view.ndim, (-1,) * view.ndim
    view[first], view[last] = float(view[last]), float(view[first])


def negate(view):
    view *= -1


READS = {
    "a weight": (lambda: nn.Parameter(torch.randn(64, 64)), lambda kept: kept),
    "a frozen weight": (lambda: nn.Parameter(torch.randn(64, 64), False), lambda kept: kept),
    "a large input": (lambda: torch.ones(2200, 64, 64).tril(), lambda kept: kept.sum(0) / 2200),
    "a slice": (lambda: torch.randn(80, 64, 64), lambda kept: kept[0]),
    "a strided slice": (lambda: torch.randn(64, 80, 64), lambda kept: kept[:, 0]),
    "a large table": (
        lambda: nn.Parameter(torch.randn(8000, 64)),
        lambda kept: nn.functional.embedding(torch.arange(64), kept),
    ),
}


def reading(kept, read, scope, between=lambda: None, after=lambda: None, during=lambda _: None):
    """Two terms read `kept`, which autograd does not save."""
    h = torch.full((64, 64), 0.5, requires_grad=True)
    with scope:
        first = (h + read(kept)).sin().sum()
        between()
        second = (h * 2 + read(kept)).sin().sum()
        after()
        first.register_hook(during)
        (first + second).backward()
    return h.grad


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("when", ["after", "during", "undone"])
def test_each_kind_of_read_gives_the_plain_result_or_raises(name, when):
    make, read = READS[name]

    def run(scope):
        torch.manual_seed(0)
        view = dlpack_view(kept := make())

        def write(*_):
            return negate(view)

        moments = {"between": write, "after": write} if when == "undone" else {when: write}
        return reading(kept, read, scope, **moments)

    plain, fit = run(nullcontext()), er.budget(extra="1TB")
    try:
        assert_identical(run(storm(fit)), plain)
    except er.CannotRecompute as error:
        assert "could not see" in str(error)  # noqa: PT017
    assert fit.report.evictions


@pytest.mark.parametrize("name", READS)
def test_each_kind_of_read_is_replayed_if_nothing_is_written(name):
    make, read = READS[name]
    kept, fit = make(), er.budget(extra="1TB")
    ours = reading(kept, read, storm(fit), after=kept.data_ptr)
    assert_identical(ours, reading(kept, read, nullcontext()))
    assert fit.report.recomputed_ops


def test_a_change_of_order_is_noticed():
    view = dlpack_view(kept := nn.Parameter(torch.randn(3, 64, 64)))
    with pytest.raises(er.CannotRecompute, match="could not see"):
        reading(kept, lambda all: all[:2].mean(0), storm(), after=lambda: swap_two(view))


@pytest.mark.cpu_only
def test_what_is_still_in_memory_is_kept_once_a_change_is_seen():
    def step(model, scope):
        view = dlpack_view(model.layers[0].bias)
        with scope:
            early = (model.x[:64] + model.layers[0].bias).sin().sum()
            negate(view)
            (model() + early).backward()

    check(Tower, step)


def test_a_factorys_result_that_is_filled_by_slices_keeps_its_recipe():
    x = torch.randn(16, 4096, requires_grad=True)
    with storm() as fit:
        filled = torch.zeros(16, 4096)
        for row in range(16):
            filled[row] = x[row]
        loss = filled.sin().sum()
        del filled
        loss.backward()
    assert fit.report.recomputed_ops > 16
    assert_identical(x.grad, x.detach().cos())
