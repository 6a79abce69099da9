"""The CUDA paths: against a made-up allocator everywhere, and on a card where there is one."""

from contextlib import nullcontext

import pytest
import torch
from support import ACTIVATION, Tower, assert_identical, check, needs_cuda, observe, train
from torch import nn

import elbowroom as er
from elbowroom.core.settings import Settings
from elbowroom.planning.trace import Need
from elbowroom.torch import recorder, targets
from elbowroom.torch.ambient import Ambient

MIB, GIB = 1 << 20, 1 << 30
CARD = torch.device("cuda", 0)
ROWS = 1 << 18


class Allocator:
    """An 80 GiB card on which another process holds 10."""

    def __init__(self):
        self.allocated = self.reserved = self.peak = 0
        self.fraction = 0.9

    def hold(self, allocated, reserved):
        self.allocated, self.reserved, self.peak = allocated, reserved, max(self.peak, reserved)

    def evict(self, nbytes):
        freed = min(nbytes, self.allocated - GIB)
        self.allocated -= freed
        return freed

    def memory_stats_as_nested_dict(self, index):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak}},
            "reserved_bytes": {"all": {"current": self.reserved, "peak": self.peak}},
        }

    def mem_get_info(self, index):
        return 70 * GIB - self.reserved, 80 * GIB

    def empty_cache(self):
        self.reserved = self.allocated

    def get_per_process_memory_fraction(self, index):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, index):
        self.fraction = fraction

    def init(self):
        pass


@pytest.fixture
def card(monkeypatch):
    allocator = Allocator()
    for name in vars(Allocator):
        if not name.startswith("_") and hasattr(torch.cuda, name):
            monkeypatch.setattr(torch.cuda, name, getattr(allocator, name))
    return allocator


def test_a_limit_caps_the_allocator_and_gives_the_users_fraction_back(card):
    card.hold(2 * GIB, 30 * GIB)
    outer = targets.open_account(Settings(limit=20 * GIB), CARD)
    assert (card.fraction, card.reserved) == (0.25, 2 * GIB)
    inner = targets.open_account(Settings(limit=40 * GIB), CARD)
    assert card.fraction == 0.25
    assert outer.close() is None
    assert card.fraction == 0.5
    assert inner.close() is None
    assert (card.fraction, card.peak) == (0.9, 30 * GIB)


def test_cached_blocks_count_as_room(card):
    account = targets.open_account(Settings(limit=8 * GIB), CARD)
    ceiling = account.ceilings[0]
    card.hold(4 * GIB, 8 * GIB)
    assert ceiling.admit(Need(3 * GIB, 3 * GIB), card.evict) is None
    assert (card.allocated, card.reserved) == (4 * GIB, 8 * GIB)
    assert ceiling.admit(Need(5 * GIB, 5 * GIB), card.evict) is None
    assert 2.5 * GIB < card.allocated < 3 * GIB
    assert ceiling.admit(Need(8 * GIB, 8 * GIB), card.evict).least == 9 * GIB
    account.close()
    assert account.report().peak_bytes == 8 * GIB


def test_no_limit_is_what_the_card_can_give(card):
    card.hold(GIB, 5 * GIB)
    assert targets.open_account(Settings(), CARD).report().budget_bytes == 70 * GIB
    card.fraction = 0.5
    assert targets.open_account(Settings(), CARD).report().budget_bytes == 40 * GIB


def test_a_threshold_empties_the_cache_and_sets_no_cap(card):
    ceiling = targets.open_account(Settings(threshold=8 * GIB), CARD).ceilings[0]
    card.hold(4 * GIB, 9 * GIB)
    ceiling.gauge.poll()
    ceiling.admit(Need(MIB, MIB), card.evict)
    assert (card.allocated, card.reserved, card.fraction) == (4 * GIB, 4 * GIB, 0.9)


def test_extra_sees_a_workspace_that_came_and_went(card):
    card.hold(GIB, GIB)
    account = targets.open_account(Settings(extra=GIB), CARD)
    card.hold(GIB, 3 * GIB)
    assert account.close().least == 2 * GIB


def test_the_settings_of_cuda_libraries_are_replayed_and_put_back():
    ambient, matmul = Ambient("cuda"), torch.backends.cuda.matmul
    usual = ambient.read(pointwise=False)
    matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction = "tf32", False
    recorded = ambient.read(pointwise=False)
    matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction = "none", True

    def replay():
        return matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction

    assert ambient.run(recorded, replay) == ("tf32", False)
    assert ambient.read(pointwise=False) == usual


def refusing(monkeypatch, name, times):
    """Make an operator fail as the allocator does, after it has drawn its random numbers."""
    plain, calls = recorder.kernel, []

    def kernel(call, args, kwargs):
        result = plain(call, args, kwargs)
        calls.extend([1] * (call.traits.name == name))
        if call.traits.name == name and len(calls) in times:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    monkeypatch.setattr(recorder, "kernel", kernel)
    return calls


@pytest.mark.parametrize("name", ["addmm", "bernoulli", "tanh_backward"])
def test_an_allocator_error_means_evict_and_retry(monkeypatch, name):
    def build():
        return Tower(nn.Dropout(0.1))

    calls = refusing(monkeypatch, name, times={8})
    ours = observe(build, train, fit := er.budget(extra="1GB"))[1]
    assert_identical(ours, observe(build, train, nullcontext())[1])
    assert len(calls) == 13
    assert fit.report.evictions > 0


def test_an_allocator_error_with_nothing_to_evict_is_a_refusal(monkeypatch):
    refusing(monkeypatch, "addmm", times=range(8, 99))
    with pytest.raises(er.BudgetExceeded, match="allocator found no room"):
        train(Tower(), er.budget(extra="1GB"))


def test_an_operator_that_may_be_half_done_is_not_retried(monkeypatch):
    calls = refusing(monkeypatch, "_foreach_add", times={1})
    model, pair = Tower(), [torch.zeros(1), torch.zeros(1)]
    with pytest.raises(er.BudgetExceeded), er.budget(extra="1GB"):  # noqa: PT012
        loss = model()
        torch._foreach_add_(pair, 1)
    assert (len(calls), pair[0].item(), loss.requires_grad) == (1, 1, True)


def test_beside_a_card_cpu_work_is_limited_only_once_it_trains(monkeypatch):
    model = Tower()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with er.budget(extra=12 * ACTIVATION) as fit:
        torch.ones(100 * ACTIVATION)
        model().backward()
    assert fit.report.evictions > 0


@needs_cuda
def test_limit_holds_reserved_bytes_and_leaves_the_counters_alone():
    model = Tower(nn.Dropout(0.1), depth=24, rows=ROWS).cuda()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit = torch.cuda.memory_reserved() + 700 * MIB
    train(model, fit := er.budget(limit))
    assert fit.report.evictions > 0
    assert fit.report.peak_bytes == torch.cuda.max_memory_reserved() <= limit
    assert torch.cuda.get_per_process_memory_fraction() == 1
    with fit:
        torch.ones(1, device="cuda")
    assert torch.cuda.max_memory_reserved() > limit - 200 * MIB


@needs_cuda
def test_autocast_attention_and_batch_norm_on_a_card():
    def middle(h):
        heads = h.view(-1, 4, 64, 32)
        with torch.autocast("cuda", torch.bfloat16):
            seen = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return nn.functional.batch_norm(seen.float().reshape(h.shape), None, None, training=True)

    check(lambda: Tower(middle, rows=ROWS), device="cuda")


@needs_cuda
def test_work_on_a_side_stream_is_kept():
    side = torch.cuda.Stream()

    def middle(h):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = h.sin()
        torch.cuda.current_stream().wait_stream(side)
        return out

    check(lambda: Tower(middle, rows=ROWS), share=0.8, device="cuda")
