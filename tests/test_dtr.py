"""MegEngine's switches."""

import warnings
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
from support import ACTIVATION, Tower, assert_identical, observe, train

import elbowroom as er
from elbowroom.devices import host, malloc

pytestmark = pytest.mark.on_device

LARGE = 1 << 15


@pytest.fixture(autouse=True)
def defaults():
    assert (er.dtr.eviction_threshold, er.dtr.evictee_minimum_size) == (0, 1 << 20)
    yield
    er.dtr.disable()
    er.dtr.eviction_threshold, er.dtr.evictee_minimum_size = 0, "1MB"


def resident():
    malloc.trim()
    return psutil.Process().memory_info().rss


def test_settings_read_back_as_integers():
    er.dtr.eviction_threshold, er.dtr.evictee_minimum_size = "2GB", np.int32(7)
    assert (er.dtr.eviction_threshold, er.dtr.evictee_minimum_size) == (2 << 30, 7)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("eviction_threshold", None, TypeError),
        ("eviction_threshold", True, TypeError),
        ("evictee_minimum_size", [1], TypeError),
        ("eviction_threshold", "lots", ValueError),
        ("eviction_threshold", -1, ValueError),
        ("eviction_treshold", 1, AttributeError),
    ],
)
def test_bad_settings_change_nothing(name, value, kind):
    with pytest.raises(kind) as caught:
        setattr(er.dtr, name, value)
    assert isinstance(caught.value, er.Error)
    assert er.dtr.eviction_threshold == 0
    assert not hasattr(er.dtr, "eviction_treshold")


@pytest.mark.cpu_only
def test_settings_change_while_enabled():
    model = Tower(rows=LARGE)
    er.dtr.enable()
    er.dtr.enable()
    model().backward()
    assert er.dtr.report().evictions == 0
    er.dtr.evictee_minimum_size = "1GB"
    er.dtr.eviction_threshold = threshold = resident() + (80 << 20)
    with pytest.warns(er.ThresholdWarning):
        model().backward()
    assert er.dtr.report().evictions == 0
    er.dtr.evictee_minimum_size = "1MB"
    loss = model()
    assert er.dtr.report().evictions > 0
    assert resident() <= threshold
    loss.backward()
    er.dtr.disable()
    er.dtr.disable()
    assert er.dtr.report().recomputed_ops > 0


def test_an_unreachable_threshold_warns_once_and_the_graph_outlives_disable():
    def step(model, _):
        er.dtr.enable()
        model().backward()
        loss = model()
        er.dtr.disable()
        loss.backward()

    def plain_step(model, _):
        model().backward()
        model().backward()

    er.dtr.eviction_threshold, er.dtr.evictee_minimum_size = "1MB", 0
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        ours = observe(Tower, step, None)[1]
    assert [one.category for one in seen] == [er.ThresholdWarning]
    assert er.dtr.report().evictions > 0
    assert_identical(ours, observe(Tower, plain_step, None)[1])


@pytest.mark.cpu_only
def test_only_a_full_device_raises(monkeypatch):
    room = resident() + (100 << 20)
    monkeypatch.setattr(host, "capacity", lambda: room)
    er.dtr.enable()
    Tower(rows=LARGE)().backward()
    assert er.dtr.report().evictions > 0
    with pytest.raises(er.BudgetExceeded, match="that the device can give"):
        torch.ones(200 << 20)


def test_switches_and_blocks_can_end_in_any_order():
    model = Tower()
    with er.budget(extra=12 * ACTIVATION) as fit, torch.autograd.graph.save_on_cpu():
        er.dtr.enable()
    with fit:
        er.dtr.disable()
        train(model, nullcontext())
    assert fit.report.evictions > 0
