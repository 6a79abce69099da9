"""Writes through a pointer that was taken before the block."""

import io

import pytest
import torch
from support import Tower, check, dlpack_view

import elbowroom as er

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
