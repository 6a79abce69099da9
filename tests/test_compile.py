"""`torch.compile` with Inductor stays compiled, and gives the same bits under a budget."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from support import (
    ACTIVATION,
    ROWS,
    WIDTH,
    Tower,
    assert_identical,
    backward_outside,
    bits,
    check,
    observe,
    refusal,
    storm,
    train,
    two_backwards,
)
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import elbowroom as er
from elbowroom.torch import generated

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a Tensor"
)

long = pytest.mark.long


@pytest.fixture(autouse=True)
def compiler():
    torch.compiler.reset()
    counters.clear()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    assert not counters["graph_break"]


def graphs():
    return counters["stats"]["unique_graphs"]


def compiled_once_each_side():
    """Dynamo guards on the thread's dispatch keys, which differ inside a block."""
    return graphs() == 2


def outcome(build, step, scope):
    torch.manual_seed(0)
    model = build()
    returned = step(model, scope)
    gradients = [weight.grad for weight in model.parameters()]
    return bits([returned, gradients, model.state_dict(), torch.get_rng_state()])


def check_storm(build, step=train, **settings):
    """The step gives plain's bits, though all that can go is evicted at every kernel."""
    plain, fit = outcome(build, step, nullcontext()), er.budget(extra="1TB", **settings)
    same = outcome(build, step, storm(fit)) == plain
    assert same
    assert fit.report.evictions > 0
    return fit.report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        return h + F.dropout(self.linear(h).sin(), 0.1)


class Chain(nn.Module):
    """Nothing but its blocks saves an activation, so whatever is evicted was compiled."""

    def __init__(self, block, depth=12, rows=ROWS):
        super().__init__()
        self.blocks = nn.Sequential(*[block() for _ in range(depth)])
        self.x = nn.Parameter(torch.randn(rows, WIDTH))

    def forward(self, rows=None):
        return self.blocks(self.x[:rows].clone()).sum()


def blocks(block=Block, depth=12, rows=ROWS, **options):
    return Chain(lambda: torch.compile(block(), **{"fullgraph": True} | options), depth, rows)


def whole(block=Block, depth=8, rows=ROWS):
    model = Chain(block, depth, rows)
    model.compile(fullgraph=True)
    return model


# Budgets


@pytest.mark.parametrize("first", ["plain", "under the budget"])
def test_block_by_block(first):
    outcome(blocks, train, nullcontext() if first == "plain" else er.budget(extra="1GB"))
    assert check(blocks, share=0.5).offloaded_bytes == 0
    check_storm(blocks)
    assert compiled_once_each_side()


def test_a_whole_model_evicts_during_its_forward():
    check_storm(whole)
    assert check(whole, share=0.7).offloaded_bytes == 0
    assert "The cause" not in str(refusal(er.budget(extra=2 * ACTIVATION), whole()))
    assert compiled_once_each_side()


@pytest.mark.parametrize("build", [blocks, whole])
def test_a_loose_budget_evicts_nothing_and_keeps_no_more(build):
    check_storm(build)
    plain_peak, plain = observe(build, train, nullcontext())
    fit = er.budget(extra="1GB")
    for _ in range(3):
        peak, ours = observe(build, train, fit)
        assert_identical(ours, plain)
        assert fit.report.evictions == 0
        assert peak <= plain_peak + 8 * 12  # the seeds of the masks


def test_what_compiled_blocks_save_is_offloaded(folder, instant_tier):
    assert check_storm(blocks, offload=folder).evictions
    assert check(blocks, share=0.4, offload=folder).offloaded_bytes > 0


@long
def test_varying_lengths_and_budgets_compile_no_more_than_plain():
    def step(rows, model, scope):
        with scope:
            model(rows).backward()

    lengths = [partial(step, rows) for rows in (ROWS, 900, 777, 1000)]
    plain = [outcome(blocks, one, nullcontext()) for one in lengths]
    without = graphs()
    torch.compiler.reset()
    counters.clear()
    for room, one, expected in zip((14, 13, 12, 15), lengths, plain, strict=True):
        same = outcome(blocks, one, fit := er.budget(extra=room * ACTIVATION)) == expected
        assert same
        assert fit.report.evictions > 0
    assert graphs() == without == 2


def test_compiles_outside_a_block_leave_it_the_whole_recompile_limit():
    function = torch.compile(torch.sin, backend="eager", dynamic=False, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for scope in (nullcontext(), er.budget(), nullcontext()):
            with scope:
                function(torch.ones(2)), function(torch.ones(3))
        assert graphs() == 4
        for scope in (nullcontext(), er.budget()):
            with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit), scope:
                function(torch.ones(4))
    counters.clear()


@long
def test_dynamic_shapes():
    check_storm(partial(blocks, dynamic=True))
    check(partial(blocks, dynamic=True))
    assert compiled_once_each_side()


# Refusals


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "aot_eager"}, "a graph that Inductor has not compiled"),
        pytest.param({"options": {"cpp_wrapper": True}}, "a compiled graph ran whole", marks=long),
    ],
)
def test_a_graph_that_runs_whole_is_named_as_the_cause_of_a_refusal(options, cause):
    fit = er.budget(extra=12 * ACTIVATION)
    text = str(refusal(fit, torch.compile(Chain(Block, 8), **options)))
    problem, _, change = text.split("\n")[:3]
    assert f"The cause: {cause}" in problem
    assert change.startswith("Try: torch.compile(model)")
    train(whole(), fit)
    assert fit.report.evictions > 0


def test_a_refusal_while_compiling_leaves_the_block_as_a_refusal():
    def greedy(graph, inputs):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            torch.ones(ACTIVATION)

    function = torch.compile(torch.sin, backend=greedy)
    for extra in (ACTIVATION, 1024):  # in the back end, and as Dynamo copies the generator's state
        assert refusal(er.budget(extra=extra), lambda: function(torch.ones(1))).least_bytes > extra


def test_a_compilers_own_error_after_a_refusal_stays_as_it_is():
    def retry():
        try:
            torch.ones(ACTIVATION)
        except er.BudgetExceeded:
            torch.compile(torch.sin, backend=lambda *_: 1 / 0)(torch.ones(1))

    with pytest.raises(RuntimeError, match="ZeroDivisionError"), er.budget(extra=ACTIVATION):
        retry()


def test_inexact_is_not_advised_for_logits_that_a_compiled_loss_reads():
    head, h, labels = nn.Linear(8, 2003), torch.randn(512, 8), torch.randint(2003, (512,))

    def advice(loss):
        return str(refusal(er.budget(extra="7MB"), lambda: loss(head(h), labels).backward()))

    assert "exact=False" in advice(F.cross_entropy)
    assert "exact=False" not in advice(torch.compile(F.cross_entropy, backend="aot_eager"))


# What a step does with the graph


def test_backward_after_the_block():
    check_storm(blocks, backward_outside)
    check_storm(whole, backward_outside)


def test_a_retained_graph():
    """At the usual size, Inductor's cache would give a backward that overwrites what is saved."""
    build = partial(blocks, rows=ROWS + 16)
    with torch._functorch.config.patch(donated_buffer=False):
        check_storm(build, two_backwards)
        check(build, two_backwards, share=0.6)


@long
def test_autocast():
    def step(model, scope):
        with scope:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model()
            loss.backward()

    check_storm(blocks, step)
    check(blocks, step, share=0.7)


@long
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_autograd_traces_without_bringing_back_what_is_saved():
    def step(model, scope):
        with scope, torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: model().backward())()

    build, fit = partial(Chain, Block, 12), er.budget(extra=20 * ACTIVATION)
    same = outcome(build, step, fit) == outcome(build, step, nullcontext())
    assert same
    assert fit.report.evictions > 0
    assert counters["compiled_autograd"]["captures"]
    counters.clear()


def test_a_saved_output_that_is_changed_raises_as_in_plain():
    grow = torch.compile(lambda h, weight: (h @ weight).tanh(), fullgraph=True)
    weight = torch.eye(WIDTH, requires_grad=True)
    for scope in (nullcontext(), storm()):
        with scope as fit:
            out = grow(torch.randn(ROWS, WIDTH).sin(), weight)
            loss = out.mul_(2).sum()
            del out
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert fit.report.evictions > 0


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant=False):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, h):
        return checkpoint(self.inner, h, use_reentrant=self.reentrant).sin()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_compiled_code(reentrant):
    check_storm(lambda: Chain(lambda: Checkpointed(torch.compile(Block()), reentrant), 4))


@long
def test_checkpointing_inside_compiled_code():
    check_storm(partial(blocks, lambda: Checkpointed(Block()), 4))


# What a graph holds


class Broken(Block):
    def forward(self, h):
        inner = self.linear(h).sin()
        torch._dynamo.graph_break()
        return h + self.linear(inner).cos()


@long
def test_graph_breaks():
    check_storm(partial(blocks, Broken, fullgraph=False))
    check(partial(blocks, Broken, fullgraph=False))
    assert counters.pop("graph_break")


calls = []


@torch.library.custom_op("tests::counted", mutates_args=[])
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + len(calls)


counted.register_fake(torch.empty_like)
counted.register_autograd(lambda context, gradient: gradient)


class Stateful(Block):
    """Its buffers are read, and then written by the same graph."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, h):
        h = self.linear(self.norm(self.linear(h + self.scale)).sin())
        self.scale.mul_(0.5).add_(h.detach().mean(0))
        return self.linear(counted(h).cos())


@long
def test_batch_norm_buffers_and_a_custom_operator_run_once():
    def step(model, scope):
        calls.clear()
        with scope:
            (model() + model()).backward()
        assert len(calls) == 6

    check_storm(partial(blocks, Stateful, 3), step)


class Joined(Block):
    """Each concatenation is written through its parts. The last is not named again after that."""

    def forward(self, h):
        h = self.linear(self.linear(h).sin() + 1)
        left, right = h.chunk(2, 1)
        h = self.linear(torch.cat([left.softmax(1), right.cos()], 1))
        top, bottom = h.chunk(2)
        return torch.cat([self.linear(top), self.linear(bottom.sin())])


class Scattered(Block):
    def forward(self, h):
        rows = torch.arange(len(h)) * 7 % (len(h) // 2)
        h = self.linear(self.linear(h).sin())
        h = self.linear(h.index_add(0, rows, h.cos()))
        h = self.linear(h.scatter(1, h.argmax(1, keepdim=True), 0.5))
        patch, h = h[1::2, :6].sin(), h.clone()
        h[::2, 3:9] = patch
        return self.linear(F.pad(h[rows, 2:], (1, 1))).tanh()


class Attention(Block):
    def forward(self, h):
        heads = self.linear(F.layer_norm(h, [WIDTH])).view(4, -1, 2, WIDTH // 2).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads.sin(), heads, is_causal=True)
        mixed = F.dropout((mixed @ heads.mT).softmax(-1), 0.1) @ heads
        return h + self.linear(mixed.transpose(1, 2).reshape(h.shape))


class Branching(Block):
    def forward(self, h):
        h = self.linear(h).sin()
        return self.linear(torch.cond(h.sum() > 0, lambda t: t.cos(), lambda t: t.tanh(), [h]))


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 1, 1)
        )

    def forward(self, h):
        return self.layers(h.view(-1, 4, 8, WIDTH)).reshape(h.shape)


@pytest.mark.parametrize(
    "block",
    [
        Joined,
        *[pytest.param(one, marks=long) for one in (Scattered, Attention, Branching, Convolved)],
    ],
)
def test_kinds_of_kernels(block, one_thread):
    check_storm(partial(blocks, block, 3))
    check(partial(blocks, block, 8), share=0.8)


class Nested(Block):
    def forward(self, h):
        return self.region(h)

    @torch.compiler.nested_compile_region
    def region(self, h):
        return h + self.linear(self.linear(h).sin()).tanh()


@long
@pytest.mark.filterwarnings("ignore:invoke_subgraph traced multiple")
def test_a_repeated_region_is_recomputed_too():
    check_storm(partial(whole, Nested))
    check(partial(whole, Nested), share=0.7)


@long
def test_kernels_that_are_not_recognised_are_kept(monkeypatch):
    """So it is with templates and the user's own kernels, which write to buffers declared blank."""
    known = generated._kernels
    monkeypatch.setattr(generated, "_kernels", lambda tree: list(known(tree))[1::2])
    check_storm(partial(blocks, Joined, 3, 512))


@long
@pytest.mark.parametrize(
    "options",
    [{"memory_planning": True}, {"cpp_wrapper": True}, {"size_asserts": False, "cpp.threads": 2}],
    ids=lambda options: next(iter(options)),
)
def test_other_settings_of_inductor(options):
    def build():
        return Tower(torch.compile(Joined(), options=options), depth=3)

    notes = " ".join(check_storm(build).notes)
    assert ("C++ wrapper" in notes or "cpp_wrapper" in notes) == ("cpp_wrapper" in options)


@long
def test_the_example(python):
    done = python((Path(__file__).parents[1] / "examples" / "compiled.py").read_text())
    assert "identical" in done.stdout.lower()
    assert "evictions" in done.stdout


@long
def test_compiled_code_without_gradients_inside_a_step():
    class Taught(Block):
        def forward(self, h):
            with torch.no_grad():
                target = joined(h)
            with torch.inference_mode():
                unused = joined(h)
            return (self.linear(h) * target).sin() + unused.clone()

    joined = torch.compile(Joined().requires_grad_(False))
    check_storm(partial(Chain, Taught, 3))


@long
def test_outputs_that_are_saved_and_share_memory():
    @torch.compile(fullgraph=True)
    def several(h, weight):
        inner = (h @ weight).relu()
        return inner, inner.t(), (inner @ weight).tanh(), inner.detach()[1:], h @ weight > 0

    class Several(Block):
        def forward(self, h):
            inner, turned, outer, rest, mask = several(h, self.linear.weight)
            rest.data.mul_(0.5)
            return inner + turned.t() + outer * mask

    check_storm(partial(Chain, Several, 4))


def test_a_compiled_function_that_writes_its_input():
    @torch.compile(fullgraph=True)
    def decay(scale):
        scale.mul_(0.5)

    def middle(h):
        scale = h.detach().cos()
        before = (h + scale).sin()
        decay(scale)
        return before * scale

    observe(lambda: Tower(middle), train, nullcontext())
    check(lambda: Tower(middle), share=0.7)
    assert compiled_once_each_side()


@long
def test_a_graph_that_runs_whole_may_write_what_a_recipe_has_read():
    decay = torch.compile(lambda scale: scale.mul_(0.5), options={"cpp_wrapper": True})

    def step(model, scope):
        scale = torch.ones(WIDTH)
        with scope:
            loss = (model.x + scale).sin().cos().sum()
            decay(scale)
            loss.backward()

    check_storm(partial(Chain, Block, 0), step)


def test_torch_func_inside_a_compiled_function():
    slopes = torch.compile(torch.func.grad(lambda x: x.sin().sum()), backend="aot_eager")

    def step(model, scope):
        with scope:
            (model() * slopes(model.x).sum()).backward()

    observe(Tower, step, er.budget(extra="1GB"))
    check(Tower, step)
    assert compiled_once_each_side()


def test_a_budget_inside_a_compiled_step():
    def step(model, scope):
        return torch.compile(train, backend="eager")(model, scope)

    ours = observe(Tower, step, fit := er.budget(extra="2MB"))[1]
    assert fit.report.evictions > 0
    assert_identical(ours, observe(Tower, train, nullcontext())[1])
    counters.clear()


# With the rest of the library


@long
@pytest.mark.parametrize("compiled", ["whole", "blocks"])
def test_frozen_weights_that_are_managed_stay_movable(python, folder, compiled):
    python(
        """
        import sys, torch, elbowroom as er
        from contextlib import nullcontext
        from support import bits, storm
        from torch import nn
        from elbowroom.torch.engine import native

        def gradients(fit):
            torch.manual_seed(0)
            frozen = [nn.Linear(160, 160).requires_grad_(False) for _ in range(3)]
            model = nn.Sequential(*[one for it in frozen for one in (nn.LayerNorm(160), it)])
            for part in model if sys.argv[2] == "blocks" else [model]:
                part.forward = torch.compile(part.forward, fullgraph=True)
            if fit:
                fit.manage(model)
            for _ in range(2):
                with storm(fit) if fit else nullcontext():
                    model(torch.randn(256, 160)).sum().backward()
                    torch.ones(256, 160)
                    assert not fit or all([native().is_away(one.weight) for one in frozen])
            return bits([weight.grad for weight in model.parameters()])

        assert gradients(None) == gradients(fit := er.budget("1TB", offload=sys.argv[1]))
        assert fit.report.evictions > 0
        """,
        folder,
        compiled,
    )


@long
def test_torch_compile_in_the_trainer(tmp_path):
    import transformers
    from test_trainer import LENGTH, VOCABULARY, llama

    from elbowroom.integrations.transformers import apply_budget

    def trainer():
        transformers.set_seed(0)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(VOCABULARY, (24, LENGTH))]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, save_strategy="no", use_cpu=True, torch_compile=True
        )
        return transformers.Trainer(llama(depth=2), arguments, train_dataset=data)

    (plain := trainer()).train()
    fit = apply_budget(ours := trainer(), extra="1.3MB")
    ours.train()
    assert_identical(ours.model.state_dict(), plain.model.state_dict())
    assert fit.report.evictions > 0
    assert graphs()
    counters.clear()


@long
def test_an_unchanged_script_through_elbowroom_run(python, tmp_path):
    script = """
        import hashlib, torch
        from test_compile import blocks

        torch.manual_seed(0)
        model = blocks(depth=24, rows=1 << 16)
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        for _ in range(2):
            model().backward()
            optimizer.step(), optimizer.zero_grad()
        print([hashlib.sha1(one.detach().numpy()).hexdigest() for one in model.parameters()])
        """
    report = tmp_path / "step.json"
    command = "-m", "elbowroom", "run", "--budget", "700MB", "--report", report
    assert python(script, command=command).stdout == python(script).stdout
    assert er.Report.load(report).evictions > 0
