"""One refusal says what did not fit, what holds the memory, and how much the whole step needs."""

import gc
import re
import traceback
import weakref
from contextlib import suppress
from functools import partial

import pytest
import torch
import workloads
from support import ACTIVATION, WIDTH, Raw, Tower, peak_of, raw_tower, refusal, train
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import elbowroom as er
from elbowroom.core.sizes import showing_gap
from elbowroom.torch.parts import state_of
from elbowroom.torch.refusals.optimizers import needs

pytestmark = pytest.mark.usefixtures("one_thread")

WEIGHT = 256 * 256 * 4


def wide(depth=16):
    return nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(depth)])


def sizes_in(line):
    pairs = re.findall(r"([a-z][a-z ]*) ([\d.]+ \w+)", line)
    return {name: er.parse_size(size) for name, size in pairs}


def follow(step, extra):
    """The refusals on the way to a budget that fits, and that budget's report."""
    errors = []
    while True:
        try:
            with er.budget(extra=extra) as fit:
                step()
            return errors, fit.report
        except er.BudgetExceeded as error:
            assert all(["only a lower bound" in earlier for earlier in errors])
            assert error.least_bytes > extra  # noqa: PT017
            errors, extra = [*errors, str(error)], error.least_bytes


def test_the_first_three_lines():
    model, x = wide(), torch.randn(4, 256)
    error = refusal(er.budget(extra="1MB"), lambda: model(x).sum().backward())
    problem, holders, change = str(error).split("\n")[:3]
    assert problem.startswith("CPU out of memory. 256.0 KiB more does not fit")
    held, coming = map(sizes_in, holders.split("Still to come:"))
    assert held["gradients"] == 3 * WEIGHT
    assert coming == {"gradients": pytest.approx(13 * WEIGHT, rel=0.02)}
    assert held["activations"] < WEIGHT / 8
    assert re.fullmatch(
        r'Try: er.budget\(extra="\d+KiB"\)  # fits all of forward and backward', change
    )
    assert 16 * WEIGHT < error.least_bytes < 18.5 * WEIGHT


MODELS = {
    "gpt2": partial(workloads.gpt2, 3, 2, width=64, tokens=64),
    "llama": partial(workloads.llama, 3, 2, width=64, tokens=64, vocabulary=4000),
    "resnet": partial(workloads.build, "resnet", "cpu", batch=2),
    "unet": partial(workloads.build, "unet", "cpu", batch=1),
    "lstm": partial(workloads.build, "fused_lstm", "cpu", layers=3, batch=2),
}


@pytest.mark.parametrize("frozen", [False, True], ids=["all train", "few train"])
@pytest.mark.parametrize("name", MODELS)
def test_least_bytes_leads_to_a_budget_that_fits_in_few_refusals(name, frozen):
    workload = MODELS[name]()
    for weight in workload.model.parameters():
        weight.requires_grad_(not frozen or weight.dim() == 1)

    def step():
        workload.model.zero_grad()
        workload.loss().backward()

    plain = follow(step, 1 << 40)[1].peak_bytes
    errors, report = follow(step, plain // 10)
    assert 1 <= len(errors) <= 3
    assert report.budget_bytes < 1.4 * plain
    assert report.recompute_share < 0.5


def test_in_backward_one_refusal_is_enough_at_any_budget():
    model, x = wide(), torch.randn(64, 256)

    def step():
        model.zero_grad()
        model(x).tanh().sum().backward()

    for weights in range(2, 16, 3):
        (error,), _ = follow(step, weights * WEIGHT)
        assert "is enough for all of forward and backward" in error


@pytest.mark.parametrize(
    ("middle", "doubt"),
    [
        (Raw.apply, "nothing tells what RawBackward needs"),
        (partial(checkpoint, torch.sin, use_reentrant=True), "nothing tells what checkpoints"),
    ],
)
def test_what_has_yet_to_run_and_cannot_be_judged_is_named(middle, doubt):
    first, model, x = nn.Linear(256, 256), wide(), torch.randn(4, 256)
    error = refusal(er.budget(extra="1MB"), lambda: model(middle(first(x))).sum().backward())
    assert f"only a lower bound: {doubt}" in str(error)
    assert error.least_bytes > 17 * WEIGHT


def test_inference_awaits_no_gradients():
    model, x = wide(), torch.randn(4096, 256)
    with torch.no_grad():
        error = refusal(er.budget(extra="6MB"), lambda: model(x))
    assert "Still to come" not in str(error)
    assert 2 * x.nbytes <= error.least_bytes < 3.1 * x.nbytes


def test_a_loss_outside_any_module_awaits_the_gradients_of_the_model():
    model, x = wide(), torch.randn(4, 256)
    error = refusal(er.budget(extra="1MB"), lambda: model(x).repeat(1024, 1))
    assert "Still to come: gradients 4.0 MiB." in str(error)


def test_so_it_does_under_a_limit_with_no_optimizer(python):
    python(
        """
        import torch, elbowroom as er
        from elbowroom.devices import host
        from support import refusal

        model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024, bias=False) for _ in range(4)])
        with er.budget():
            pass
        fit = er.budget(host.resident() + (100 << 20), device="cpu")
        text = str(refusal(fit, lambda: model(torch.ones(4, 1024)).repeat(1 << 14, 1)))
        assert "Still to come: gradients 16.0 MiB." in text, text
        """
    )


def test_gradients_that_will_not_come_are_not_awaited():
    table, model = nn.Embedding(20_000, 256, sparse=True), wide(4)
    tokens, x = torch.randint(100, (4,)), torch.randn(256, 256, requires_grad=True)
    error = refusal(er.budget(extra=2 * WEIGHT), lambda: model(table(tokens)).sum().backward())
    assert error.least_bytes < 8 * WEIGHT
    assert "Still to come: gradients 768.0 KiB." in str(error)
    loss = wide()(x).sum()
    error = refusal(er.budget(extra=1.5 * WEIGHT), lambda: torch.autograd.grad(loss, x))
    assert "Still to come: gradients 256.0 KiB." in str(error)


def test_an_optimizer_whose_closure_is_refused_is_counted():
    model, x = wide(), torch.randn(4, 256)
    optimizer = optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        model(x).sum().backward()

    (error,), report = follow(partial(optimizer.step, closure), 4 * WEIGHT)
    assert "optimizer state 8.0 MiB" in error
    assert "is enough for the whole step" in error
    assert report.budget_bytes < 3.4 * 16 * WEIGHT


def test_optimizers_that_step_inside_backward_are_counted():
    def step():
        model = models.pop()
        optimizers = {weight: optim.Adam([weight]) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda one: optimizers[one].step())
        model(torch.randn(4, 256)).sum().backward()

    for weights in (0.5, 4, 20):
        models = [wide(), wide()]
        (error,), _ = follow(step, weights * WEIGHT)
        assert "optimizer state" in error.split("Still to come:")[1]


def test_a_second_optimizer_is_counted_if_its_gradients_are_from_this_step():
    model, stale, x = wide(), wide(), torch.randn(4, 256)
    stale(x).sum().backward()
    optimizers = [optim.Adam(part.parameters()) for part in (model[:8], model[8:], stale)]

    def step():
        model.zero_grad()
        model(x).sum().backward()
        optimizers[0].step(), optimizers[1].step()

    (error,), _ = follow(step, 20 * WEIGHT)
    assert "Still to come: optimizer state 8.0 MiB" in error


def test_after_backward_the_step_is_not_said_to_be_before_it():
    def step():
        Tower()().backward()
        torch.ones(1).exp().repeat(1 << 24)

    assert "the rest of the block has not run" in str(refusal(er.budget(extra="32MB"), step))


@pytest.mark.long
def test_under_a_limit_what_else_is_in_the_process_misleads_no_refusal(python):
    python(
        """
        import torch, warnings, elbowroom as er
        from elbowroom.devices import host
        from support import refusal
        from torch import nn, optim

        class Lookahead(optim.Optimizer):
            def __init__(self, inner):
                self.inner = inner

        def text(room, step):
            model.zero_grad(), er.release()
            return str(refusal(er.budget(host.resident() + (room << 20), device="cpu"), step))

        def train():
            model(torch.ones(4, 1024)).sum().backward()

        model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)])
        optimizer = optim.Adam(model.parameters())
        with er.budget(), warnings.catch_warnings(action="ignore"):
            nested = nn.Parameter(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
        assert "is enough for the whole step" in text(30, train)
        other = optim.Adam(nn.Linear(8, 8).parameters())
        assert "another optimizer (Adam) has yet to make its state" in text(30, train)
        other = Lookahead(optimizer)
        assert "nothing tells what Lookahead needs" in text(30, train)

        def loss(h):
            for _ in range(100):
                h = h.sin()
            return h.sum()

        x, optimizer, other = torch.ones(1 << 18), None, None
        error = text(50, lambda: torch.func.grad(loss)(x))
        assert "The cause: what torch.func" in error, error
        """
    )


def test_an_object_that_cannot_be_read_does_not_replace_the_refusal():
    class Odd(optim.Optimizer):
        def step(self):
            self.param_groups = None
            torch.ones(WEIGHT)

    model = wide(1)
    model(torch.ones(256)).sum().backward()
    error = refusal(er.budget(extra=WEIGHT), Odd(model.parameters(), {}).step)
    assert "the step could not be read" in str(error)
    assert error.least_bytes >= 4 * WEIGHT


@pytest.mark.long
def test_a_trace_for_the_report_gives_way_under_a_limit(python):
    python(
        """
        import torch, elbowroom as er
        from elbowroom.devices import host

        cell, x = torch.nn.GRUCell(4, 4), torch.randn(1, 4)

        def step(fit, length):
            with fit:
                h = None
                for _ in range(length):
                    h = cell(x, h)
                h.sum().backward()

        step(er.budget(detail=True), 2), er.release()
        start = host.resident()
        step(fit := er.budget(min_size="1MB"), 1500)
        room = fit.report.peak_bytes - start + (12 << 20)
        er.release()
        step(fit := er.budget(start + room, min_size="1MB", detail=True), 1500)
        assert "room for their trace" in fit.report.picture.notes[0]
        """
    )


def test_a_limit_names_the_optimizers_state_and_leads_to_one_that_trains(python):
    python(
        """
        import torch, elbowroom as er
        from elbowroom.devices import host
        from support import refusal

        model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(16)])
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(64, 1024)

        def train(limit):
            fit = er.budget(limit, device="cpu")
            for _ in range(2):
                with fit:
                    model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        def afresh():
            optimizer.state.clear(), optimizer.zero_grad(), er.release()

        train(None)
        text = str(refusal(er.budget("1MB", device="cpu"), int))
        assert "weights 64.1 MiB, optimizer state 128.1 MiB, the rest" in text, text
        for room, part in ((-30, "taken already"), (130, "optimizer's step")):
            afresh()
            start, errors = host.resident(), []
            limit = start + (room << 20)
            while True:
                try:
                    train(limit)
                    break
                except er.BudgetExceeded as error:
                    errors.append(str(error))
                    limit = error.least_bytes
                afresh()
            assert len(errors) == 1 and part in errors[0], errors
            assert "optimizer state 128.1 MiB" in errors[0].split("\\n")[1], errors
            assert limit - start < 280 << 20, (limit - start, errors)
        """
    )


OPTIMIZERS = [
    *[getattr(optim, name) for name in "Adadelta Adafactor Adagrad Adam Adamax ASGD".split()],
    *[getattr(optim, name) for name in "Muon NAdam RAdam RMSprop Rprop SGD".split()],
    partial(optim.AdamW, amsgrad=True, maximize=True),
    partial(optim.RMSprop, centered=True, momentum=0.9, weight_decay=0.1),
    partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_what_pytorchs_optimizers_need_is_foretold(make):
    weight = nn.Parameter(torch.randn(256, 256))
    weight.grad, optimizer = torch.randn(256, 256), make([weight])

    def size(*tensors):
        return sum([one.nbytes for one in tensors])

    before = size(*state_of(optimizer, [weight]))
    state, scratch = needs(optimizer, [weight], size)
    for _ in range(7):
        optimizer.step()
    assert size(*state_of(optimizer, [weight])) - before == pytest.approx(state, abs=WEIGHT / 50)
    assert peak_of(optimizer.step) <= scratch + WEIGHT / 50


def test_another_optimizer_is_judged_by_the_state_that_it_has_made_so_far():
    class Momentum(optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight] = weight.grad.clone()

    model = wide()
    optimizer = Momentum(model.parameters(), {})
    model(torch.randn(4, 256)).sum().backward()
    (error,), _ = follow(optimizer.step, 3 * WEIGHT + 100)
    assert "optimizer state 768.0 KiB" in error
    assert "Still to come: optimizer state 3.2 MiB" in error
    assert "only a lower bound: nothing tells what Momentum needs" in error


@pytest.mark.parametrize("gap", [1, 1000, 40_000, 3 << 20])
@pytest.mark.parametrize("budget", [5 << 20, 77 << 30])
def test_figures_have_the_digits_to_show_the_gap(budget, gap):
    parts = [budget - 70_000 + gap, 70_000]
    show = showing_gap(parts, budget)
    shown = sum([er.parse_size(show(one)) for one in parts]) - er.parse_size(show(budget))
    assert shown == pytest.approx(gap, rel=0.5)
    assert gap < 1 << 20 or len(show(budget)) <= len("77.000 GiB")


def in_a_block(fit):
    with fit:
        Tower()().backward()


def decorated(fit):
    fit(lambda: Tower()().backward())()


def on_entry(_):
    er.budget("1MB", device="cpu")(int)()


def in_an_optimizer(fit):
    model = wide(2)
    model(torch.randn(4, 256)).sum().backward()
    optimizer = optim.Adam(model.parameters())
    with fit:
        optimizer.step()


def verified(fit):
    model = Tower()
    er.verify(lambda: model().backward(), model, fit)


@pytest.mark.parametrize("run", [in_a_block, decorated, on_entry, in_an_optimizer, verified])
def test_the_traceback_has_no_frame_of_ours_and_no_other_error(run):
    with pytest.raises(er.BudgetExceeded) as caught:
        run(er.budget(extra=2 * ACTIVATION))
    text = "".join(traceback.format_exception(caught.value))
    assert text.count("Traceback") == 1
    assert f"in {run.__name__}" in text
    assert er.__path__[0] not in text
    assert "contextlib" not in text
    assert ".BudgetExceeded: CPU out of memory." in text


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_a_refusal_inside_torchscript_leaves_the_block_as_a_refusal():
    grow = torch.jit.CompilationUnit("def grow(x, n: int): return x.repeat([n])\n").grow
    fit, x = er.budget(extra="1MB"), torch.ones(1024)

    def step(count):
        grow(x + 1, count)

    def retried():
        with suppress(RuntimeError):
            step(1024)
        step(-1)

    with pytest.raises(er.BudgetExceeded) as caught, fit:
        step(1024)
    assert caught.value.least_bytes >= 4 << 20
    text = "".join(traceback.format_exception(caught.value))
    assert [text.count(one) for one in ("Traceback", "in step", "in test_a")] == [1, 1, 1]
    with pytest.raises(RuntimeError, match="negative") as caught, fit:
        retried()
    assert not isinstance(caught.value, er.BudgetExceeded)


def test_a_refusal_keeps_nothing_once_it_is_dropped():
    made = []

    def middle(h):
        made.append(weakref.ref(h))
        return h.repeat(100, 1)

    model = Tower(middle)
    gc.disable()
    try:
        with suppress(er.BudgetExceeded), er.budget(extra=8 * ACTIVATION):
            model()
        assert made
        assert all([one() is None for one in made])
    finally:
        gc.enable()


def test_torch_func_is_named_as_the_cause():
    model = Tower()
    weights = dict(model.named_parameters())
    gradient = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, ()))
    fit = er.budget(extra=16 * ACTIVATION)
    problem, _, change = str(refusal(fit, partial(gradient, weights))).split("\n")[:3]
    assert "The cause: what torch.func saved" in problem
    assert change.startswith("Try: torch.autograd.grad(loss, weights)")
    with fit:
        torch.autograd.grad(model(), list(weights.values()))
    assert fit.report.evictions > 0


def test_no_change_is_advised_that_cannot_stand_in_for_vmap():
    model, x = wide(), torch.randn(4, 256, 256)
    gradients = torch.vmap(torch.func.grad(lambda one: model(one).sum()))
    text = str(refusal(er.budget(extra="8MB"), partial(gradients, x)))
    assert "The cause: what torch.func saved" in text
    assert "torch.autograd.grad" not in text


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_noted_and_other_hooks_are_not_taken_for_it(reentrant):
    fit = er.budget(extra="1GB")
    train(Tower(partial(checkpoint, torch.sin, use_reentrant=reentrant)), fit)
    (note,) = fit.report.notes
    assert note.startswith("torch.utils.checkpoint")
    with fit, torch.autograd.graph.save_on_cpu():
        Tower()().backward()
    (note,) = fit.report.notes
    assert "other saved-tensor hooks" in note
    train(Tower(), fit)
    assert fit.report.notes == ()


@pytest.mark.parametrize("build", [Tower, partial(raw_tower, depth=4)])
def test_detail_changes_no_decision(build):
    def outcomes(extra, detail):
        fit, found = er.budget(extra=extra, detail=detail), []
        for _ in range(3):
            try:
                train(build(), fit)
            except er.BudgetExceeded:
                found.append(None)
            else:
                report = fit.report
                found.append((report.peak_bytes, report.evictions, report.recomputed_ops))
        return found

    seen = []
    gc.collect()  # the graphs of earlier tests
    for extra in range(3 * ACTIVATION, 9 * ACTIVATION, ACTIVATION // 2 + WIDTH):
        seen += (plain := outcomes(extra, False))
        assert outcomes(extra, True) == plain
    assert None in seen
    assert any(seen)
