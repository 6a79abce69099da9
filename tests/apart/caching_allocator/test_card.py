"""The engine's logic for a card, against a caching allocator that fragments and throws.

It stands in for the CPU's allocator, which cannot be undone, so these tests have their own process.
"""

import gc
import warnings
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import pytest
import torch
from fake_card import CARD, GIB, MIB, Card, compiled
from support import (
    ACTIVATION,
    RAW_ROOM,
    Tower,
    assert_identical,
    assert_nothing_is_on,
    bits,
    check,
    collector_off,
    dlpack_view,
    observe,
    raw_tower,
    storm,
    train,
)
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import elbowroom as er
from elbowroom.torch import ceilings, selftest
from elbowroom.torch.engine import native

ROWS = 1 << 15  # an activation of 4 MiB, five to a segment


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    native()  # its self-test is for the CPU's own allocator
    return compiled("caching_allocator", tmp_path_factory.mktemp("card"))


@pytest.fixture(params=[False, True], ids=["segments", "expandable"])
def card(request, library, monkeypatch):
    gc.collect()
    card = Card(library, expandable=request.param)
    for name in Card.CALLS:
        monkeypatch.setattr(torch.cuda, name, getattr(card, name))
    memory = ceilings.memory_of(CARD)
    monkeypatch.setattr(ceilings, "memory_of", lambda _: memory)
    return card


@pytest.fixture
def configure():
    """Takes what PYTORCH_ALLOC_CONF would."""
    yield torch._C._accelerator_setAllocatorSettings
    torch._C._accelerator_setAllocatorSettings("")


def tower():
    """A plain step takes about 130 MiB."""
    return Tower(nn.Dropout(0.1), depth=7, rows=ROWS)


@pytest.fixture(scope="module")
def plain(library):
    Card(library, expandable=False)
    return observe(tower, train, nullcontext())[1]


def nbytes(count):
    return torch.empty(count, dtype=torch.uint8)


def test_a_buffer_that_is_refilled_through_a_kept_pointer(card):
    def step(model, scope):
        buffer = torch.zeros(32)
        view = dlpack_view(buffer)

        def middle(h):
            view[:] += 0.25
            return (h + buffer).sin()

        model.middle = middle
        return train(model, scope)

    check(lambda: Tower(depth=7, rows=ROWS), step, share=0.7)


@pytest.mark.parametrize("rows", [1, 1 << 12])
def test_a_write_that_is_undone_before_anything_is_evicted_is_noticed(card, rows):
    weight = nn.Parameter(torch.randn(rows, 32))
    view, model = dlpack_view(weight), tower()
    with er.budget(extra=70 * MIB) as fit:
        early = (model.x.view(-1, rows, 32) + weight).sin().sum()
        view *= -1
        changed = (model.x.view(-1, rows, 32) + weight).sin().sum()
        view *= -1
        loss = early + changed + model()
        with pytest.raises(er.CannotRecompute, match=r"result of add.*could not see"):
            loss.backward()
    assert fit.report.evictions


def test_a_convolution_that_rounds_otherwise_on_its_replay_is_noticed(card):
    def convolution(x, *_):
        runs.append(1)
        return x * (1 + 1e-6 * len(runs))

    x, runs = torch.randn(1, 1, 256, 256, requires_grad=True), []
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_convolution", convolution, "CPU")
        with storm(), pytest.raises(er.CannotRecompute, match="another algorithm"):
            nn.functional.conv2d(x, torch.ones(1, 1, 1, 1)).sin().sum().backward()


def test_an_optimizer_after_the_block_runs_in_pieces_under_the_limit(card):
    def run(scope):
        torch.manual_seed(0)
        model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(40)])
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            optimizer.zero_grad()
            with scope:
                model(torch.ones(2, 1024)).sum().backward()
            optimizer.step()
        return model[0].weight.detach().numpy().copy()

    fit = er.budget(limit := card.counts().allocated + 740 * MIB)
    card.empty_cache()
    with watched(card) as reserved:
        ours = run(fit)
    assert max(reserved) <= limit
    assert card.fraction == 1
    with watched(card) as reserved:
        assert (ours == run(nullcontext())).all()
    assert max(reserved) > limit


@contextmanager
def watched(card):
    reserved = []
    with register_optimizer_step_post_hook(lambda *_: reserved.append(card.counts().reserved)):
        yield reserved


def test_an_optimizer_that_passes_the_cap_after_all_is_finished(card):
    class Growing(torch.optim.Optimizer):
        def step(self):
            weight.data += 1
            nbytes(int(weight.data) // 2 * 300 * MIB)
            weight.data *= 1.5

    weight = nn.Parameter(torch.zeros(()))
    optimizer = Growing([weight], {})
    card.empty_cache()
    fit = er.budget(card.counts().reserved + 200 * MIB)
    fit(weight.backward)(), optimizer.step()
    fit(weight.backward)()
    with pytest.raises(er.BudgetExceeded, match="every weight is updated"):
        optimizer.step()
    assert (float(weight.detach()), card.fraction) == (3.75, 1)


def test_the_proof_that_allocations_pass_the_hook(card):
    selftest.check_allocator(native(), torch.device("cpu"))


@pytest.mark.parametrize("rows", [1024, ROWS], ids=["small blocks", "large blocks"])
def test_extra_holds_with_the_same_results(card, rows):
    report = check(lambda: Tower(nn.Dropout(0.1), depth=7, rows=rows), share=0.4)
    assert report.planned_steps == 1
    assert card.counts().failures == 0


def test_managed_weights_and_state_keep_to_the_limit(card, folder):
    """Weights take 96 MiB, of which a third train. Gradients take 32, and state 64."""

    def run(room):
        torch.manual_seed(0)
        card.empty_cache()
        limit = card.counts().reserved + room
        layers = [nn.Linear(1024, 1024, False).requires_grad_(at % 3 == 0) for at in range(24)]
        model = nn.Sequential(*[one for layer in layers for one in (layer, nn.Tanh())])
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        (fit := er.budget(limit, offload=folder)).manage(model, optimizer)
        with watched(card) as reserved:
            for _ in range(3):
                with fit:
                    model(torch.ones(64, 1024)).sum().backward()
                optimizer.step(), optimizer.zero_grad()
        assert max(reserved) <= limit
        return fit.report, bits([model.state_dict(), optimizer.state_dict()])

    (loose, plain), (tight, ours) = run(GIB), run(140 * MIB)
    assert ours == plain
    assert (loose.offloaded_bytes, tight.offloaded_bytes > 0) == (0, True)
    gc.collect(), torch.ones(1)


def test_a_limit_holds_the_reserved_bytes(plain, card):
    fit = er.budget(limit := 90 * MIB)
    for _ in range(3):
        assert_identical(observe(tower, train, fit)[1], plain)
        assert fit.report.evictions > 0
        assert fit.report.peak_bytes == card.counts().peak_reserved <= limit


@pytest.mark.parametrize(
    "settings", [{"extra": "1GB"}, {"limit": "1GB"}, {}], ids=["extra", "limit", "no limit"]
)
def test_the_cards_own_error_means_evict_and_retry(plain, card, settings, monkeypatch):
    """Another process has taken most of the card since the budget last looked."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card.TOTAL, card.TOTAL))
    card.leave(90 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="The card is out of memory"):
        train(tower(), nullcontext())
    before = card.counts().failures
    assert_identical(observe(tower, train, fit := er.budget(**settings))[1], plain)
    assert fit.report.evictions > 0
    assert card.counts().failures > before


def test_a_limit_holds_when_the_cache_is_in_fragments(plain, card):
    """By the allocated bytes the whole step would fit, but no gap takes an activation."""
    pins = [nbytes(2 * MIB) for _ in range(140)][::2]
    fit = er.budget(limit := card.counts().reserved + 90 * MIB)
    assert_identical(observe(tower, train, fit)[1], plain)
    assert fit.report.evictions > 0
    assert card.counts().failures > 0
    assert card.counts().peak_reserved <= limit
    del pins


def test_later_steps_leave_room_for_the_fragments(card):
    """Each failure empties the cache, and so waits for the card."""
    pins, model = [nbytes(2 * MIB) for _ in range(100)][::2], tower()
    fit, failures = er.budget(card.counts().reserved + GIB + 80 * MIB), []
    for _ in range(2):
        with fit:
            logits = nbytes(GIB)
            model.zero_grad()
            model().backward()
            del logits
        assert fit.report.evictions > 0
        failures.append(card.counts().failures)
    assert failures[1] == failures[0] > 0
    del pins


@pytest.mark.parametrize("settings", [{"extra": "1GB"}, {"limit": "1GB"}])
def test_the_cards_own_error_with_nothing_to_evict_is_a_refusal(plain, card, settings):
    model, fit = tower(), er.budget(**settings)
    card.set_per_process_memory_fraction(0.5, 0)
    with collector_off():
        start = card.counts().allocated
        with pytest.raises(er.BudgetExceeded, match="allocator found no room"), fit:  # noqa: PT012
            loss = model()
            card.leave(card.counts().reserved)
            nbytes(200 * MIB)
        assert fit.report.evictions > 0
        del loss
        assert (card.counts().allocated, card.fraction) == (start, 0.5)
    assert_nothing_is_on()
    assert not any(map(native().is_flagged, [model.x, *model.parameters()]))
    card.leave(GIB)
    assert_identical(observe(tower, train, fit)[1], plain)


@pytest.mark.parametrize(
    ("settings", "left", "problem"),
    [
        ({"extra": "100MB"}, GIB, "does not fit"),
        ({"limit": "200MB"}, GIB, "does not fit"),
        ({"extra": "1GB"}, 200 * MIB, "allocator found no room"),
    ],
)
def test_a_kernel_gets_no_error_that_would_make_it_take_another_algorithm(
    card, settings, left, problem
):
    card.leave(left)
    assert card.ask_for_workspace(left + 1) == "another algorithm"
    model = tower()
    with er.budget(**settings) as fit:
        loss = model()
        before = card.counts().allocated
        assert card.ask_for_workspace(80 * MIB) == "given"
        assert problem in card.ask_for_workspace(300 * MIB)
        assert card.counts().allocated < before
        loss.backward()
    assert fit.report.evictions > 0


def test_an_operator_is_not_run_twice_for_a_failed_allocation(card):
    calls = []

    @torch.library.custom_op("tests::needy", mutates_args=["x"])
    def needy(x: torch.Tensor) -> None:
        calls.append(x.add_(1))
        nbytes(60 * MIB)

    model, x = tower(), torch.zeros(1)
    with er.budget(extra="1GB") as fit:
        loss = model()
        card.leave(card.counts().reserved)
        needy(x)
        loss.backward()
    assert (len(calls), x.item()) == (1, 1)
    assert fit.report.evictions > 0
    assert card.counts().failures > 0


def test_a_limit_caps_the_allocator_and_gives_the_users_fraction_back(card):
    card.set_per_process_memory_fraction(0.9, 0)
    nbytes(3 * GIB)
    outer, inner = er.budget(2 * GIB), er.budget(4 * GIB)
    outer.__enter__()
    assert (card.fraction, card.counts().reserved) == (0.25, 0)
    with inner:
        assert card.fraction == 0.25
        outer.__exit__(None, None, None)
        assert card.fraction == 0.5
    assert card.fraction == 0.9
    assert card.counts().peak_reserved >= 3 * GIB > outer.report.peak_bytes


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_cap_goes_after_an_error(card, error):
    with pytest.raises(error), er.budget("25%"):  # noqa: PT012
        assert card.fraction == 0.25
        raise error
    assert card.fraction == 1
    held = nbytes(100 * MIB)
    with pytest.raises(er.BudgetExceeded, match="taken already"), er.budget("50MB"):
        pytest.fail("the block ran")
    assert card.fraction == 1
    del held


def test_cached_blocks_count_as_room(card):
    nbytes(400 * MIB)
    model = tower()
    train(model, fit := er.budget(limit := card.counts().reserved))
    assert (fit.report.evictions, fit.report.peak_bytes) == (0, limit)
    start = card.counts().allocated
    with pytest.raises(er.BudgetExceeded) as caught, fit:
        nbytes(limit)
    assert f"so it is {er.format_size(start + MIB)} short" in str(caught.value)
    assert start + limit + MIB < caught.value.least_bytes < 1.2 * limit


def test_no_limit_is_what_the_card_can_give(plain, card):
    card.leave(90 * MIB)
    assert_identical(observe(tower, train, fit := er.budget())[1], plain)
    assert (fit.report.budget_bytes, fit.report.evictions > 0) == (90 * MIB, True)
    card.leave(7 * GIB)
    card.set_per_process_memory_fraction(0.5, 0)
    with er.budget() as fit:
        assert card.fraction == 0.5
    assert fit.report.budget_bytes == 4 * GIB


def test_a_threshold_empties_the_cache_and_sets_no_cap(card):
    model = tower()
    nbytes(GIB)
    er.dtr.eviction_threshold = 110 * MIB
    er.dtr.enable()
    try:
        loss = model()
        assert card.fraction == 1
        assert card.counts().reserved <= 110 * MIB
        loss.backward()
    finally:
        er.dtr.disable()
        er.dtr.eviction_threshold = 0
    assert er.dtr.report().evictions > 0


def test_extra_sees_a_workspace_that_went_round_the_hook(card):
    with pytest.raises(er.BudgetExceeded) as caught, er.budget(extra="10MB"):
        assert card.ask_for_workspace(20 * MIB, hooked=False) == "given"
    assert caught.value.least_bytes == 20 * MIB


@pytest.mark.parametrize(
    ("setting", "size"),
    [("", 29), ("max_split_size_mb:21", 22), ("roundup_power2_divisions:2", 25)],
)
def test_a_block_that_is_larger_than_was_asked_for_stays_within_extra(
    card, configure, setting, size
):
    configure(setting)
    nbytes(30 * MIB)
    model = tower()
    with er.budget(extra=80 * MIB) as fit:
        loss = model()
        nbytes(size * MIB)
        loss.backward()
    assert fit.report.evictions > 0
    assert fit.report.peak_bytes <= 80 * MIB


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.copy_(x.roll(1, 0))])
def test_a_digest_made_by_kernels_tells_an_unseen_write_from_a_read(card, write):
    def step(change, model, scope):
        with scope:
            loss = model()
        change(model.x.data)
        loss.backward()

    check(Tower, partial(step, torch.Tensor.data_ptr), share=0.25, bounded=False)
    with pytest.raises(er.CannotRecompute, match="could not see"):
        step(write, Tower(), er.budget(extra=8 * ACTIVATION))


def test_a_card_that_is_full_as_the_block_ends_is_a_refusal(card):
    """Leaving a block with its graph alive takes digests and copies, which need memory too."""
    model, filling = Tower(), []
    with pytest.raises(er.BudgetExceeded), er.budget(extra="1GB") as fit:  # noqa: PT012
        loss = model()
        card.leave(card.counts().reserved)
        for size in (MIB >> shift for shift in range(12)):
            with suppress(er.BudgetExceeded):
                while True:
                    filling.append(nbytes(size))
    assert fit.report.evictions > 0
    assert loss.requires_grad


def test_offloading(card, folder):
    peak = observe(raw_tower, train, nullcontext())[0]
    assert check(raw_tower, share=RAW_ROOM / peak, offload=folder).offloaded_bytes > 0
