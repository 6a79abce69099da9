"""`torch.compile` with Inductor stays compiled and exact, and its buffers count."""

from contextlib import nullcontext

import pytest
import torch
from support import WIDTH, Tower, assert_identical, check, observe, train
from torch import nn
from torch._dynamo.utils import counters

import elbowroom as er

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a Tensor"
)

COMPILED = "made by compiled code"


@pytest.fixture(autouse=True)
def compiler():
    torch.compiler.reset()
    counters.clear()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    assert not counters["graph_break"]


def compiled_once_each_side():
    """Dynamo guards on the thread's dispatch keys, which differ inside a block."""
    return counters["stats"]["unique_graphs"] == 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        return h + nn.functional.dropout(self.linear(h).sin(), 0.1)


@pytest.mark.parametrize("first", ["plain", "under the budget"])
def test_block_by_block(first):
    def build():
        return Tower(torch.compile(Block(), fullgraph=True))

    observe(build, train, nullcontext() if first == "plain" else er.budget(extra="1GB"))
    report = check(build, share=0.75)
    assert compiled_once_each_side()
    assert any(COMPILED in reason for reason in report.kept_bytes)


def test_what_compiled_blocks_save_is_offloaded_also_with_dynamic_shapes(folder):
    def build():
        model, block = Tower(depth=30), torch.compile(Block(), fullgraph=True, dynamic=True)
        model.forward = lambda: nn.Sequential(*[block] * 30)(model.layers[0](model.x)).sum()
        return model

    observe(build, train, nullcontext())
    report = check(build, share=0.3, offload=folder)
    assert report.planned_steps == 1
    assert compiled_once_each_side()
    assert report.offloaded_bytes > report.budget_bytes


def test_a_whole_model_runs_if_it_fits_and_is_refused_with_the_reason_if_not():
    def build():
        model = Tower(depth=4)
        model.compile(fullgraph=True)
        return model

    observe(build, train, er.budget(extra="1GB"))
    plain_peak, plain = observe(build, train, nullcontext())
    peak, ours = observe(build, train, fit := er.budget(extra=plain_peak * 11 // 10))
    assert_identical(ours, plain)
    assert peak == plain_peak == pytest.approx(fit.report.peak_bytes, rel=0.02)
    assert COMPILED in max(fit.report.kept_bytes, key=fit.report.kept_bytes.get)
    with pytest.raises(er.BudgetExceeded, match=COMPILED):
        train(build(), fit := er.budget(extra=plain_peak // 2))
    assert fit.report.peak_bytes <= plain_peak // 2
    assert compiled_once_each_side()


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
