"""`largest_batch` on real steps. Only the machine's free memory is ever made up."""

import gc
import mmap
import random
import resource
import subprocess
import sys
import tempfile
import weakref
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from support import bits, collector_off, needs_cuda
from torch import nn
from torch.nn.functional import cross_entropy

import elbowroom as er
from elbowroom.devices import host, malloc, rlimits

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and /proc")


@pytest.fixture(autouse=True)
def small_heap(monkeypatch):
    """Every search collects and scans, which is slow among all that other tests have imported."""
    monkeypatch.setattr(gc, "unfreeze", lambda: None)
    with budget("1MB"):
        gc.freeze()
    yield
    monkeypatch.undo()
    gc.unfreeze()


def budget(extra):
    return er.budget(extra=extra, device="cpu")


class Job:
    """A `make_step` that notes the batches that it was asked for, and those that ran to the end."""

    def __init__(self, model, shape, loss=lambda y: y.square().mean(), optimizer=None):
        self.model, self.shape, self.loss = model, shape, loss
        self.optimizer = optimizer and optimizer(model.parameters())
        self.tried, self.finished = [], []

    def __call__(self, n):
        self.tried.append(n)
        x = torch.randn(n, *self.shape, device=next(self.model.parameters()).device)

        def step():
            self.loss(self.model(x)).backward()
            if self.optimizer:
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.finished.append(n)

        return step

    def fits(self, n, fit):
        self.model.zero_grad()
        step = self(n)
        with suppress(er.BudgetExceeded), fit:
            step()
            return True
        return False


def mlp(width=32, **options):
    layers = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(3)]
    return Job(nn.Sequential(*layers), [width], **options)


def transformer():
    return Job(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), [16, 16])


def convolutions():
    stem = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    return Job(nn.Sequential(*stem, nn.Flatten(), nn.BatchNorm1d(16 * 64)), [3, 12, 12])


JOBS = {
    "mlp": mlp,
    "mostly gradients": lambda: mlp(256),
    "adam": lambda: mlp(optimizer=torch.optim.Adam),
    "quadratic": lambda: mlp(loss=lambda y: cross_entropy(y @ y.T, torch.arange(len(y)))),
    "transformer": transformer,
    "convolutions": convolutions,
}


@pytest.mark.parametrize("name", JOBS)
def test_the_batch_has_run_and_goes_on_fitting_and_the_next_does_not(name):
    job, fit = JOBS[name](), budget("1MB")
    n = er.largest_batch(job, fit)
    assert len(job.tried) <= 8
    assert n in job.finished
    for _ in range(3):  # as a first step, traced, and by its plan
        assert job.fits(n, fit)
        assert fit.report.evictions > 0
    assert not job.fits(n + 1, budget("1MB"))


@pytest.mark.parametrize("fails", [False, True])
def test_generators_and_gradients_are_restored_and_errors_pass(fails):
    job, seen = mlp(), []
    weight = job.model[0][0].weight
    weight.grad = gradient = torch.ones_like(weight)
    limits = resource.getrlimit(resource.RLIMIT_DATA)

    def make_step(n):
        seen.append((er.profiling.value, random.random(), np.random.rand(), torch.rand(1).item()))
        step = job(n)
        return (lambda: [step(), {}["label"]]) if fails and n > 2 else step

    def generators():
        return random.getstate(), np.random.get_state()[1].tobytes(), bits(torch.get_rng_state())

    before = generators()
    if fails:
        with pytest.raises(KeyError, match=r"(?s)label.*trying a batch of 8"):
            er.largest_batch(make_step, budget("1MB"))
    else:
        er.largest_batch(make_step, budget("1MB"), at_most=8)
    assert generators() == before
    assert set(seen) == {(True, random.random(), np.random.rand(), torch.rand(1).item())}
    assert not er.profiling.value
    assert weight.grad is gradient
    assert gradient.eq(1).all()
    assert [p for p in job.model.parameters() if p.grad is not None] == [weight]
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits


@pytest.mark.parametrize("fails", [False, True])
def test_the_search_trains_nothing(fails, monkeypatch):
    monkeypatch.undo()
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16))
    model[3].weight, model.calls = model[0].weight, 0
    average = torch.optim.swa_utils.AveragedModel(model).requires_grad_(False)
    scale, lazy = torch.ones((), requires_grad=True), nn.LazyLinear(4)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    own = {"torch": torch.Generator()}, np.random.default_rng(0), random.Random(0)

    def step(x):
        model.calls += 1
        noise = torch.rand((), generator=own[0]["torch"]) + own[1].random() + own[2].random()
        scaler.scale(lazy(model(x * noise) * scale).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        average.update_parameters(model)
        scale.data = scale.data * 0.9
        assert not fails or len(x) < 8

    def state():
        parts = model, average, optimizer, scheduler, scaler
        generators = own[0]["torch"].get_state(), own[1].bit_generator.state, own[2].getstate()
        return bits([[one.state_dict() for one in parts], scale, model.calls, generators])

    before = state()
    gc.freeze()  # which hides all this from the collector's list
    with pytest.raises(AssertionError) if fails else nullcontext():
        er.largest_batch(lambda n: partial(step, torch.randn(n, 16)), budget("1MB"), at_most=8)
    assert gc.get_freeze_count() > 5000
    assert state() == before
    assert lazy.has_uninitialized_params()
    step(torch.randn(4, 16))
    assert state() != before


def test_with_no_room_for_the_copy_nothing_is_run(monkeypatch):
    model = nn.Linear(64, 64)
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b", 0))
    with pytest.raises(OSError, match="Set TMPDIR"):
        er.largest_batch(lambda n: pytest.fail(f"{model} ran"))


def test_the_budget_keeps_its_report_and_its_plan():
    job, fit = mlp(), budget("1MB")
    assert all(job.fits(1400, fit) for _ in range(3))
    report = fit.report
    er.largest_batch(job, fit)
    assert fit.report is report
    assert job.fits(1400, fit)
    assert fit.report.planned_steps == 1
    assert fit.report.evictions > 0


def test_a_step_may_enter_the_budget_itself_if_it_is_given():
    job, fit = mlp(), budget("256KB")
    assert er.largest_batch(lambda n: fit(job(n)), fit) == er.largest_batch(job, fit)
    with pytest.raises(ValueError, match="a budget of its own"):
        er.largest_batch(lambda n: fit(job(min(n, 350))))


def test_a_refusal_counts_though_the_step_catches_it():
    job, fit = mlp(), budget("256KB")

    def skipping(n):
        def step(inner=job(n)):  # noqa: B008
            with suppress(torch.OutOfMemoryError):
                inner()

        return step

    assert er.largest_batch(skipping, fit) in job.finished
    assert set(job.tried) > set(job.finished)


def test_when_one_sample_does_not_fit_it_says_what_is_pinned_and_keeps_nothing():
    job, made = mlp(256), []
    job.model[0].register_forward_hook(lambda _, x, y: made.extend(map(weakref.ref, (*x, y))))
    with collector_off():
        with pytest.raises(er.BudgetExceeded, match="Not even a batch of 1 fits") as caught:
            er.largest_batch(job, budget("400KB"))
        assert [tensor() for tensor in made] == [None] * 4
    assert "float32[256, 256] from mm: made by backward" in str(caught.value)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert caught.value.least_bytes > 400 << 10


def test_a_limit_below_the_weights_names_them():
    job = mlp(256)
    with pytest.raises(er.BudgetExceeded, match=r"held before.*771\.0 KiB is parameters"):
        er.largest_batch(job, er.budget("1MB", device="cpu"))


def test_one_can_be_the_answer_unless_batch_norm_refuses_it():
    job = mlp()
    job.shape = [1200, 32]
    assert er.largest_batch(job, budget("1MB")) == 1
    job = Job(nn.BatchNorm1d(1 << 16), [1 << 16])
    with pytest.raises(er.BudgetExceeded, match=r"(?s)batch of 2.*on one sample.*out of memory"):
        er.largest_batch(job, budget("1MB"))


def test_an_optimizer_that_is_refused_half_way_through_its_state_can_still_step():
    job = mlp(256, optimizer=torch.optim.Adam)
    with pytest.raises(er.BudgetExceeded, match="batch of 1"):
        er.largest_batch(job, budget("1200KB"))
    assert not job.optimizer.state
    assert job.fits(1, budget("4MB"))


def test_memory_that_does_not_grow_has_no_largest_batch():
    job = mlp()
    with pytest.raises(ValueError, match="no more memory for a batch of 512"):
        er.largest_batch(lambda n: job(4), budget("1MB"))
    assert er.largest_batch(lambda n: job(4), budget("1MB"), at_most=np.int64(999)) == 999


def test_with_budgets_disabled_the_plain_step_has_to_fit(monkeypatch):
    job, fit = mlp(), budget("1MB")
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    n = er.largest_batch(job, fit)
    monkeypatch.delenv("ELBOWROOM_DISABLE")
    loose = budget("1GB")
    assert job.fits(n, loose)
    assert 0.99 * MIB < loose.report.peak_bytes <= MIB


def test_a_plain_optimizers_step_has_to_fit_in_one_piece(monkeypatch):
    job = mlp(256, optimizer=partial(torch.optim.Adam, foreach=True))
    job(2)()
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    with pytest.raises(er.BudgetExceeded, match="batch of 1"):
        er.largest_batch(job, budget("1400KB"))  # gradients and scratch take 771 KiB each


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        MemoryError(),
    ],
)
def test_an_allocators_own_error_means_too_large(error):
    job = mlp()

    def make_step(n):
        if n > 5:
            raise error
        return job(n)

    assert er.largest_batch(make_step, budget("1MB")) == 5


def test_the_first_run_finds_the_device_on_a_machine_with_a_card(monkeypatch):
    job = mlp()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert er.largest_batch(job, er.budget(extra="1MB")) == er.largest_batch(job, budget("1MB"))


def test_mistakes_are_named():
    job = mlp()
    for call, kind, text in [
        (lambda: er.largest_batch(32), TypeError, "make_step must be a function"),
        (lambda: er.largest_batch(budget(1), job), TypeError, "and is Budget"),
        (lambda: er.largest_batch(job, "2GB"), TypeError, "fit must be a budget"),
        (lambda: er.largest_batch(job, at_most=2.5), TypeError, "whole number"),
        (lambda: er.largest_batch(job, at_most=0), ValueError, "at least 1"),
        (lambda: er.largest_batch(lambda n: job(n)()), TypeError, "returned NoneType"),
        (lambda: er.largest_batch(lambda n: lambda: np.ones(n)), ValueError, "For JAX"),
        (budget("1MB")(lambda: er.largest_batch(job)), ValueError, "outside any budget"),
    ]:
        with pytest.raises(kind, match=text) as caught:
            call()
        assert isinstance(caught.value, er.Error)


@pytest.fixture
def machine(monkeypatch):
    """A machine with 64 MiB for this process to grow into, and the resident size that fills it."""
    mlp()(64)()
    malloc.trim()
    full = host.resident() + 64 * MIB
    monkeypatch.setattr(host, "capacity", lambda: full)
    monkeypatch.setattr(host, "free", lambda: max(full - host.resident(), 0))
    host.reset_resident_peak()
    return full


# This comes before the tests that make malloc fail. glibc then moves the thread to another arena,
# whose top `malloc_trim` leaves resident, and the edge of a limit shifts from step to step.
@on_linux
def test_a_limit_counts_the_batch_and_holds_for_the_steps_that_follow(machine):
    job, fit = mlp(), er.budget(machine - 10 * MIB, device="cpu")
    n = er.largest_batch(job, fit)
    for _ in range(3):
        assert job.fits(n, fit)
        assert fit.report.evictions > 0
    assert host.resident_peak() <= machine - 10 * MIB
    assert not job.fits(int(1.6 * n), fit)


@on_linux
@pytest.mark.parametrize("settings", [None, {"limit": "1TB"}, {"extra": "1TB"}])
def test_the_machine_is_never_filled_however_large_the_budget(machine, settings):
    job = mlp()
    n = er.largest_batch(job, settings and er.budget(**settings, device="cpu"))
    assert n in job.finished
    assert machine - 40 * MIB < host.resident_peak() < machine


@on_linux
def test_nor_by_what_making_a_batch_takes_unannounced(machine):
    job = mlp()

    def make_step(n):
        np.ones((n, n, 8))
        return job(n)

    assert 400 < er.largest_batch(make_step) < 1500
    assert host.resident_peak() < machine + 128 * MIB  # it asked for gigabytes


@on_linux
@pytest.mark.parametrize("settings", [None, {"limit": "1TB"}, {"extra": "1TB"}])
def test_pages_that_are_mapped_and_unused_do_not_starve_a_kernel(machine, settings):
    """oneDNN compiles for each new shape, and never again once it has failed to map the code."""
    job = mlp(37)

    def make_step(n):
        step = job(n)

        def crowded():
            with mmap.mmap(-1, rlimits.spare() - (128 << 10), flags=mmap.MAP_PRIVATE):
                step()

        return crowded

    own = resource.getrlimit(resource.RLIMIT_DATA)
    fit = settings and er.budget(**settings, device="cpu")
    assert er.largest_batch(make_step, fit, at_most=500) == 500
    assert resource.getrlimit(resource.RLIMIT_DATA) == own


@on_linux
def test_a_worker_that_starts_during_a_run_loses_the_cap_with_it():
    with rlimits.growth_capped(256 * MIB) as allow:
        assert rlimits.spare() <= 257 * MIB
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        allow(512 * MIB)
        assert 500 * MIB < rlimits.spare() <= 513 * MIB
    with worker:
        own = resource.getrlimit(resource.RLIMIT_DATA)
        assert psutil.Process(worker.pid).rlimit(resource.RLIMIT_DATA) == own


@needs_cuda
@pytest.mark.parametrize("kind", ["plain", "limit", "extra"])
def test_on_a_card_the_batch_fits_and_the_memory_is_given_back(kind):
    job = mlp(1024)
    job.model.cuda()
    assert job.fits(8, er.budget())
    job.model.zero_grad()
    torch.cuda.empty_cache()
    before, generator = torch.cuda.memory_reserved(), bits(torch.cuda.get_rng_state())
    fit = {"limit": er.budget(before + 1024 * MIB), "extra": er.budget(extra="1GB")}.get(kind)
    n = er.largest_batch(job, fit)
    assert torch.cuda.memory_reserved() <= before + 32 * MIB
    assert bits(torch.cuda.get_rng_state()) == generator
    for _ in range(3):
        if fit is None:
            job(n)()
        else:
            assert job.fits(n, fit)
            assert fit.report.evictions > 0
    if fit is not None:
        assert not job.fits(int(1.25 * n), fit)
