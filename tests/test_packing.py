"""Masks are kept at a bit an element, and come back the same."""

from contextlib import nullcontext

import pytest
import torch
from elbowroom.torch.calls import Call
from support import ACTIVATION, DEVICES, Tower, assert_identical, bits, check, observe, train
from torch import nn
from torch.nn import functional as F

import elbowroom as er
from elbowroom.torch import packing
from elbowroom.torch.operators import traits_of

aten = torch.ops.aten


def packing_of(operator, *args, source=None):
    call = Call(traits_of(operator), args, {})
    return packing.packing_of(call, operator(*args), source)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [1 << 15, (1 << 15) + 1, (1 << 15) + 63])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.half, torch.float, torch.double]
)
@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_a_mask_comes_back_bit_for_bit(device, length, dtype, share):
    mask = torch.empty(length, dtype=dtype, device=device)
    how = packing_of(aten.bernoulli_.float, mask, share)
    if dtype.is_floating_point:
        how = packing_of(aten.div_.Scalar, mask, 0.9, source=how)
    packed = packing.pack(how, mask.untyped_storage())
    assert packed.nbytes() == how.nbytes < length / 7
    assert bits(packing.unpack(how, packed).cpu()) == bits(mask.cpu())


def test_only_what_is_certainly_a_mask_is_packed():
    mask = torch.empty(256, 256)
    unit = packing_of(aten.bernoulli_.float, mask, 0.5)
    scaled = packing_of(aten.mul.Tensor, mask, 2.0, source=unit)
    assert unit
    assert scaled
    assert not packing_of(aten.mul.Tensor, mask, -2.0, source=unit)  # zeros would turn negative
    assert not packing_of(aten.mul.Tensor, mask, float("inf"), source=unit)
    assert not packing_of(aten.mul.Tensor, mask, 2.0, source=scaled)
    assert not packing_of(aten.mul.Tensor, mask, mask + 1, source=unit)
    assert not packing_of(aten.mul.Tensor, mask.view(torch.half), 2.0, source=unit)
    assert not packing_of(aten.mul.Tensor, mask, 2.0)
    assert not packing_of(aten.mul_.Tensor, mask[::2], 2.0, source=unit)
    assert not packing_of(aten.bernoulli_.float, mask[:128], 0.5)


def test_dropout_masks_are_packed_and_never_drawn_again(monkeypatch):
    monkeypatch.setattr("elbowroom.torch.randomness.Draw.again", None)
    report = check(lambda: Tower(nn.Dropout(0.3), rows=4096), share=0.4)
    assert report.packed_bytes >= 16 * ACTIVATION


def test_packed_masks_go_too_before_a_budget_is_refused():
    def deep():
        return Tower(lambda h: F.dropout(h.repeat(1, 4), 0.5)[:, :32], depth=40)

    plain = observe(deep, train, nullcontext())[1]
    peak, ours = observe(deep, train, fit := er.budget(extra=21 * ACTIVATION))
    assert_identical(ours, plain)
    assert peak <= 21 * ACTIVATION
    assert fit.report.packed_bytes > 0


def test_a_mask_that_was_written_unseen_is_not_packed():
    def middle(h):
        mask = torch.empty_like(h).bernoulli_(0.5)
        out = h * mask
        mask.numpy()[0] = 0.25
        return out

    assert check(lambda: Tower(middle, rows=4096), share=0.8).packed_bytes == 0


def test_a_like_operator_does_not_keep_its_operand():
    def middle(h):
        return h * torch.full_like(torch.from_numpy(h.detach().clone().numpy()), 0.9)

    report = check(lambda: Tower(middle), share=0.3)
    assert not any("made from" in reason for reason in report.kept_bytes)
