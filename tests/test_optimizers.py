"""An optimizer's step is under the limit, and is all or nothing."""

import copy
import tempfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import assert_identical, bits, peak_of
from torch import nn, optim

import elbowroom as er
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.optimizers import pieces, whole

pytestmark = pytest.mark.on_device

WIDTH, DEPTH = 128, 16
WEIGHT = WIDTH * WIDTH * 4
ALL = DEPTH * WEIGHT


class Lion(optim.Optimizer):
    """It scales by a norm over all weights, so it cannot be run in pieces."""

    def __init__(self, weights, scratch=0):
        super().__init__(weights, {"count": 0})
        self.scratch = scratch

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        (group,) = self.param_groups
        group["count"] += 1
        norm = sum([weight.grad.abs().sum() for weight in group["params"]])
        for index, weight in enumerate(group["params"]):
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.sub_(mean.lerp_(weight.grad / norm, 0.1).sign(), alpha=0.01)
            if index == DEPTH // 2:
                torch.ones(self.scratch, dtype=torch.uint8)
        return loss


class Clipping(optim.AdamW):
    def step(self, closure=None):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 1e-4)
        return super().step(closure)


def build(make, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, False, dtype=dtype) for _ in range(DEPTH)])
    return model, make(model.parameters())


def backward(model):
    model.zero_grad()
    loss = model(torch.ones(2, WIDTH, dtype=model[0].weight.dtype)).sum() * 1e3
    loss.backward()
    return loss


def state(model, optimizer):
    gradients = [weight.grad for weight in model.parameters()]
    return bits([model.state_dict(), optimizer.state_dict(), gradients])


def case(name, **options):
    words = [name, *[f"{option}={value}" for option, value in options.items()]]
    return pytest.param(partial(getattr(optim, name), **options), id=" ".join(words))


@pytest.mark.parametrize(
    "make",
    [
        *[
            case(name.removesuffix(".step"), foreach=True)
            for name in pieces._SEPARABLE
            if "Muon" not in name
        ],
        case("Muon"),
        case("AdamW", foreach=False),
        case("RAdam", foreach=False),
        case("AdamW", fused=True),
        case("Adam", foreach=True, amsgrad=True, maximize=True, weight_decay=0.1),
        case("SGD", foreach=True, momentum=0.9, nesterov=True, weight_decay=0.1),
        case("RMSprop", foreach=True, centered=True, momentum=0.5),
    ],
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.long)]
)
def test_pytorchs_own_run_in_the_least_budget_that_they_name(make, dtype):
    plain, ours = build(make, dtype), build(make, dtype)
    for _ in range(7 if make.func is optim.RAdam else 3):
        backward(plain[0]), backward(ours[0])
        before, least = state(*ours), 1 << 17
        try:
            with er.budget(extra=least):
                ours[1].step()
        except er.BudgetExceeded as error:
            assert "was refused" in str(error)  # noqa: PT017
            assert state(*ours) == before
            least = error.least_bytes
            assert peak_of(er.budget(extra=least)(ours[1].step)) <= least
        plain_peak = peak_of(plain[1].step)
        assert least <= max(plain_peak + 5 * WEIGHT, 1 << 17)
        assert state(*ours) == state(*plain)
    assert least < ALL / 2


def test_hooks_schedulers_and_closures_see_one_step():
    def run(scope):
        model, optimizer = build(partial(optim.AdamW, foreach=True))
        scheduler, seen = optim.lr_scheduler.StepLR(optimizer, 1), []
        optimizer.register_step_pre_hook(lambda one, *_: seen.append(one is optimizer))
        optimizer.register_step_post_hook(lambda one, *_: seen.append(one is optimizer))
        for extra in (3.5 * ALL, 1.5 * ALL):
            with scope(extra=int(extra)):
                seen.append(optimizer.step(lambda: seen.append("closure") or backward(model)))
            scheduler.step()
        return state(model, optimizer), bits(seen)

    assert run(er.budget) == run(lambda **_: nullcontext())


def test_an_optimizer_inside_another_runs_in_pieces_too():
    optim.AdamW([nn.Parameter(torch.ones(1))])  # PyTorch hooks a class when it is first made
    plain, ours = [build(partial(Clipping, foreach=True)) for _ in range(2)]
    for extra in (2.5 * ALL, 0.5 * ALL, 0.5 * ALL):
        backward(plain[0]), backward(ours[0]), plain[1].step()
        assert peak_of(er.budget(extra=int(extra))(ours[1].step)) <= extra
        assert state(*ours) == state(*plain)


@pytest.mark.parametrize("make", [Lion, Clipping])
def test_any_other_is_put_back_if_it_is_refused(make):
    plain, ours = build(make), build(make)
    backward(plain[0]), backward(ours[0])
    before = state(*ours)
    with pytest.raises(er.BudgetExceeded, match="as they were"), er.budget(extra=WEIGHT + 5000):
        ours[1].step()
    assert state(*ours) == before
    for _ in range(2):
        plain[1].step(), er.budget(extra=3 * ALL)(ours[1].step)()
    assert state(*ours) == state(*plain)


def test_a_refusal_in_a_later_closure_puts_the_weights_back():
    model, optimizer = build(partial(optim.LBFGS, lr=1e-3))
    before, calls = copy.deepcopy(model.state_dict()), []

    def closure():
        calls.append(torch.ones(len(calls) * 99 * ALL, dtype=torch.uint8))
        return backward(model)

    with pytest.raises(er.BudgetExceeded, match="as they were"), er.budget(extra=9 * ALL):
        optimizer.step(closure)
    assert len(calls) == 1
    assert_identical(model.state_dict(), before)


def test_it_is_copied_only_until_a_step_has_been_measured(monkeypatch):
    made, plain = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(1) or plain())
    model, optimizer = build(Lion)
    for _ in range(4):
        with er.budget(extra=3 * ALL):
            optimizer.step(partial(backward, model))
    assert made == [1]


@pytest.mark.parametrize("why", ["it took less before", "there is no room for a copy"])
def test_a_step_that_cannot_be_put_back_is_finished_before_it_raises(why, monkeypatch):
    plain, ours = build(Lion), build(Lion)
    backward(plain[0]), backward(ours[0])
    if why == "it took less before":
        plain[1].step(), er.budget(extra=2 * ALL)(ours[1].step)()
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb", 1 << 20))  # noqa: SIM115
    ours[1].scratch = 9 * ALL
    plain[1].step()
    with er.budget(extra=2 * ALL):
        with pytest.raises(er.BudgetExceeded, match="every weight is updated"):
            ours[1].step()
        with pytest.raises(er.BudgetExceeded, match="does not fit"):
            torch.ones(9 * ALL)
    assert state(*ours) == state(*plain)


class Sharp(Lion):
    """As SAM does, it moves the weights before it calls the closure."""

    def step(self, closure):
        for weight in self.param_groups[0]["params"]:
            weight.data.add_(weight.grad)
        return super().step(closure)


class Counter:
    steps = 0


class Rebinding(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, scratch=0):
        for weight in self.param_groups[0]["params"]:
            own = self.state[weight]
            own["mean"] = own.get("mean", 0) * 0.9 + weight.grad
            own.setdefault("counter", Counter()).steps += 1
            weight -= own["mean"] * 1e-3
        torch.ones(scratch, dtype=torch.uint8)


def test_what_a_step_does_before_its_closure_is_put_back():
    model, optimizer = build(Sharp)
    backward(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(er.BudgetExceeded, match="as they were"), er.budget(extra=ALL // 2):
        optimizer.step(partial(backward, model))
    assert_identical(model.state_dict(), before)


def test_a_first_closure_is_refused_as_any_backward_is():
    model, optimizer = build(Lion)
    fit = er.budget(extra=3 * ALL)
    fit(optimizer.step)(partial(backward, model))
    with pytest.raises(er.BudgetExceeded, match="does not fit"), fit:
        optimizer.step(lambda: torch.ones(ALL))


def test_state_that_a_step_replaces_is_not_held_and_comes_back():
    def means():
        return bits([(one["mean"], one["counter"].steps) for one in optimizer.state.values()])

    model, optimizer = build(Rebinding)
    backward(model)
    with er.budget(extra="1GB"):
        optimizer.step()
        whole._measured.clear()
        before = means()
        with pytest.raises(er.BudgetExceeded, match="as they were") as caught:
            optimizer.step(1 << 30)
        assert means() == before
        assert caught.value.least_bytes < 1.03 * (1 << 30)


def test_an_argument_that_is_no_closure_is_passed_as_it_is():
    class Taking(Lion):
        def step(self, given):
            return given

    with er.budget():
        assert build(Taking)[1].step(len) is len


@pytest.mark.filterwarnings("ignore")
def test_a_step_can_still_be_compiled_as_one_graph():
    class Simple(optim.Optimizer):
        def step(self):
            weight.data.add_(1)

    optimizer = Simple([weight := nn.Parameter(torch.zeros(1))], {})
    with er.budget():
        optimizer.step()
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    torch.compiler.reset()
    assert weight.item() == 2


def test_a_sparse_gradient():
    def run(scope):
        torch.manual_seed(0)
        table = nn.Embedding(1000, 64, sparse=True)
        optimizer = optim.SGD(table.parameters(), momentum=0.9)
        for _ in range(2):
            with scope:
                table(torch.arange(9)).square().sum().backward()
                optimizer.step()
        return table.weight

    assert_identical(run(er.budget(extra="100KB")), run(nullcontext()))


def limits_around(optimizer):
    seen = []
    plain = torch.Tensor.sign

    def sign(tensor):
        seen.append([block.settings.limit for block in open_blocks()])
        return plain(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "sign", sign)
        optimizer.step()
    return seen[0]


def test_a_limit_covers_the_optimizer_whose_gradients_its_block_made():
    limit = 1 << 42
    (first, optimizer), (second, other), (third, unrelated) = [build(Lion) for _ in range(3)]
    with er.budget(limit):
        backward(first)
    with er.budget(limit + 1):
        backward(second)
    backward(third)
    assert [limits_around(one) for one in (optimizer, other, unrelated)] == [
        [limit],
        [limit + 1],
        [],
    ]

    first(torch.ones(WIDTH)).sum().backward()
    assert limits_around(optimizer) == []
    with er.budget(limit):  # this adds to gradients that are there
        first(torch.ones(WIDTH)).sum().backward()
    assert limits_around(optimizer) == [limit]
    with er.budget(extra="1GB"):
        backward(first)
    assert limits_around(optimizer) == []


def test_so_do_the_limits_of_nested_blocks_but_not_those_of_earlier_ones():
    limit, (model, optimizer) = 1 << 42, build(Lion)
    er.budget(limit + 2)(backward)(model)
    with er.budget(limit + 1):
        for _ in range(3):
            with er.budget(limit):
                model(torch.ones(WIDTH)).sum().backward()
    assert limits_around(optimizer) == [limit + 1, limit]
    er.budget(limit + 1)(backward)(model)
    assert limits_around(optimizer) == [limit + 1]


def test_so_it_does_copies_of_them_unless_a_later_limit_is_open():
    limit, (model, optimizer) = 1 << 42, build(Lion)
    for scope, expected in [(nullcontext(), limit), (er.budget(2 * limit), 2 * limit)]:
        er.budget(limit)(backward)(model)
        for weight in model.parameters():
            weight.grad = weight.grad / 2
        with scope:
            assert limits_around(optimizer) == [expected]


def test_each_of_many_models_has_its_own_limit_though_a_graph_lives():
    weights, limits = [nn.Parameter(torch.ones(2)) for _ in range(20)], range(1 << 42, 1 << 43)
    with er.budget():
        alive = weights[0].sin().sin()
    for weight, limit in zip(weights, limits, strict=False):
        with er.budget(limit):
            weight.sin().sum().backward()
    assert [limits_around(Lion([one]))[0] for one in weights] == list(limits[:20])
    assert alive.grad_fn


def test_so_it_does_gradients_that_no_operator_has_touched():
    class Unseen(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            ctx.save_for_backward(weight)
            return weight.sum()

        @staticmethod
        def backward(ctx, gradient):
            return torch.empty(ctx.saved_tensors[0].shape)

    with er.budget(1 << 42):
        Unseen.apply(weight := nn.Parameter(torch.ones(4))).backward()
    assert limits_around(Lion([weight])) == [1 << 42]


@pytest.mark.cpu_only
def test_the_process_stays_under_its_limit(python):
    python(
        """
        import pytest, torch
        import elbowroom as er
        from elbowroom.devices import host

        model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(24)])
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

        def closure():
            with fit:
                model(torch.ones(2, 1024)).sum().backward()

        with er.budget():
            start, first = host.resident(), model[0].weight.clone()
        fit = er.budget(limit := start + (200 << 20))
        with pytest.raises(er.BudgetExceeded, match="AdamW. was refused"):
            optimizer.step(closure)
        assert torch.equal(model[0].weight, first) and not optimizer.state

        fit = er.budget(limit := start + (360 << 20))  # the whole step would take 384 MiB
        for _ in range(3):
            optimizer.zero_grad()
            closure()
            optimizer.step()
        with open("/proc/self/status") as status:
            assert int(status.read().split("VmHWM:")[1].split()[0]) << 10 <= limit
        assert not torch.equal(model[0].weight, first)
        """
    )


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_is_covered_and_stays_compiled():
    def run(scope):
        def backend(graph, _):
            return lambda *inputs: seen.append(len(open_blocks())) or graph(*inputs)

        (model, optimizer), seen = build(partial(optim.SGD, momentum=0.5)), []
        step = torch.compile(lambda: optimizer.step(), backend=backend)
        for _ in range(3):
            with scope:
                backward(model)
            step()
        torch.compiler.reset()
        return state(model, optimizer), seen

    ours, plain = run(er.budget("4TB")), run(nullcontext())
    assert (ours, plain[1]) == ((plain[0], [1] * 3), [0] * 3)
