"""The kernels that Inductor generates for a card are read rightly, and replay to the same bits."""

import re
from functools import partial

import pytest
from support import train
from test_compile import (
    Attention,
    Block,
    Joined,
    Scattered,
    Stateful,
    blocks,
    calls,
    check_storm,
    whole,
)

from elbowroom.report.reasons import Reason
from elbowroom.torch import generated

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore:The .grad attribute of a Tensor",
    "ignore:Could not find an active CPU backend",
)


@pytest.fixture
def kernels(monkeypatch):
    """All that the graphs launch, by name. None for those that were not recognised."""
    found, read = {}, generated.Module.__init__

    def noting(module, source):
        read(module, source)
        found.update(
            {name: module.kernels.get(name) for name in re.findall(r" (\w+)\.run\(", source)}
        )

    monkeypatch.setattr(generated.Module, "__init__", noting)
    return found


def step(model, scope):
    calls.clear()
    return train(model, scope)


@pytest.mark.parametrize(
    "block",
    [
        Attention,
        *[pytest.param(one, marks=pytest.mark.long) for one in (Joined, Scattered, Stateful)],
    ],
)
def test_every_kernel_is_recognised_and_the_bits_are_the_same(block, kernels):
    assert check_storm(partial(blocks, block, 2, 8), step).recomputed_ops
    assert kernels
    assert None not in kernels.values()
    assert all([one.repeats for one in kernels.values()]) == (block is not Scattered)


class Waves(Block):
    def forward(self, h):
        return self.linear(h.sin()).cos()


def test_the_check_of_an_inputs_alignment_does_not_keep_it():
    assert not check_storm(partial(blocks, Waves, 4, 8)).kept_bytes.get(Reason.EXPOSED)


def test_a_whole_model():
    assert check_storm(partial(whole, Block, 2, 8)).recomputed_ops
