"""Steps on which recomputation is known to go wrong."""

import gc
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support import (
    ACTIVATION,
    ROWS,
    WIDTH,
    Tower,
    assert_identical,
    check,
    device_type,
    dlpack_view,
    foreign,
    numpy_view,
    observe,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import elbowroom as er

pytestmark = pytest.mark.on_device

TIGHT = 12 * ACTIVATION


def write_to_views(h):
    h[:, :4] = h[:, 4:8] * 3
    h.t()[::2].add_(1)
    return h.relu_()


def gates_of_one_storage(h):
    left, right = (h * 2).unsafe_chunk(2, 1)
    return torch.cat([left.sigmoid_(), right.tanh_()], 1)


def old_and_new_version(h):
    before = (h + 1).sin()
    return before * h.mul_(0.5)


def out_argument(h):
    scale, grown = torch.empty_like(h), torch.zeros(1) + 1
    torch.cos(h.detach(), out=scale)
    torch.sin(h.detach(), out=grown.resize_(0))
    return h * scale + grown


def conjugate_view(h):
    z = torch.view_as_complex(h.view(ROWS, -1, 2))
    return torch.view_as_real(z.conj() * z.exp()).flatten(1) * z.conj().imag.sum(1, keepdim=True)


def numpy_write_after_saving(h):
    out = h.sin()
    numpy_view(h)[::2] *= 0.5
    return out


def pointer_read(h):
    out = (h * 2).sin()
    h.data_ptr()
    return out


def dlpack_view_written_later(h):
    scale = torch.full_like(h, 2.0)
    view = dlpack_view(scale)
    out = (h + scale).sin()
    view[:] = 7
    return out


def data_assigned_after_saving(h):
    out = h.sin()
    h.data = h.data.sign()
    return out


def data_assigned_after_a_checkpoint(h):
    out = checkpoint(torch.sin, h, use_reentrant=False)
    h.data = h.data.sign()
    return out


def data_assigned_after_a_gradient(h):
    (slope,) = torch.autograd.grad(h.sin().sum(), h, create_graph=True)
    h.data = h.data.sign()
    return slope


def other_default_dtype(h):
    torch.set_default_dtype(torch.float64)
    scale = (torch.arange(h.numel()) / 7).sin().view_as(h)
    torch.set_default_dtype(torch.float32)
    return (h * scale).float()


def data_dependent_shapes(h):
    rows = (h[:, 0] > h[:, 0].median()).nonzero()[:, 0]
    return h.index_add(0, rows, h[rows].sin()) + h[h > 1].sin().mean()


def checkpointed(h):
    h = checkpoint(lambda t: F.dropout(t.cos(), 0.1), h, use_reentrant=False)
    return checkpoint(torch.sin, h, use_reentrant=True)


def formulas_that_notice_modes(h):
    filled = h.masked_fill(h > 1, h[0, 0] * 0.3)
    return filled * (h[:, :5] + 0.5).prod(1, keepdim=True) + (h[:, :5] + 0.5).cumprod(1)[:, -1:]


def the_same_inside_a_checkpoint(h):
    return checkpoint(lambda t: formulas_that_notice_modes(t).sin(), h, use_reentrant=False)


def the_same_at_the_end_of_a_reentrant_checkpoint(h):
    return checkpoint(lambda t: t.masked_fill(t > 0.3, t.mean()), h, use_reentrant=True)


def fill_through_a_view(h):
    out = h * 2
    out[:, 1:].masked_fill_(h[:, 1:] > 0.5, h[0, 0] * 0.3)
    return out


@torch.library.custom_op("tests::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return (x @ torch.full((WIDTH, WIDTH), 1 / 3)).float()


def custom_operator_under_autocast(h):
    with torch.autocast(device_type(), torch.bfloat16):
        return h + project(h.detach())


MIDDLES = [
    write_to_views,
    gates_of_one_storage,
    old_and_new_version,
    out_argument,
    conjugate_view,
    numpy_write_after_saving,
    pointer_read,
    dlpack_view_written_later,
    data_assigned_after_saving,
    data_assigned_after_a_checkpoint,
    data_assigned_after_a_gradient,
    other_default_dtype,
    data_dependent_shapes,
    checkpointed,
    formulas_that_notice_modes,
    the_same_inside_a_checkpoint,
    the_same_at_the_end_of_a_reentrant_checkpoint,
    fill_through_a_view,
    custom_operator_under_autocast,
]


@pytest.mark.parametrize("middle", MIDDLES)
def test_behaviour_in_every_layer(middle):
    check(lambda: Tower(middle), share=0.7)


@pytest.mark.parametrize(
    "module",
    [
        lambda: nn.Dropout(0.3),
        lambda: nn.RReLU(),
        lambda: nn.BatchNorm1d(WIDTH),
        lambda: nn.BatchNorm1d(WIDTH).eval(),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        lambda: lambda h: h * torch.randn_like(h),
    ],
    ids=["dropout", "rrelu", "batch norm", "frozen batch norm", "spectral norm", "noise"],
)
def test_modules_with_state(module):
    check(lambda: Tower(module()), share=0.6)


def test_a_formula_that_notices_modes_in_a_graph_from_before_the_block():
    x, gradient = (torch.rand(64, 9) + 0.5).requires_grad_(), torch.rand(64)
    product = x.prod(1)
    plain = torch.autograd.grad(product, x, gradient, retain_graph=True)
    with er.budget(extra="1GB"):
        assert_identical(torch.autograd.grad(product, x, gradient), plain)


def test_small_weights_may_be_clipped_between_the_block_and_its_backward():
    def step(model, scope):
        with scope:
            loss = model()
        for layer in model.layers:
            layer.weight.data.clamp_(-0.1, 0.1)
        loss.backward()

    check(Tower, step, bounded=False)


def test_an_explicit_generator_is_advanced_once():
    generator = torch.Generator(device_type())

    def step(model, scope):
        generator.manual_seed(1)
        return train(model, scope), generator.get_state()

    check(lambda: Tower(lambda h: h * torch.rand(h.shape, generator=generator)), step)


def test_a_custom_operator_runs_once():
    calls = []

    @torch.library.custom_op("tests::counted", mutates_args=["x"])
    def counted(x: torch.Tensor) -> None:
        calls.append(1)
        x.add_(len(calls))

    def middle(h):
        counted(scale := h.detach().clone())
        return h * scale

    def step(model, scope):
        calls.clear()
        return train(model, scope), len(calls)

    check(lambda: Tower(middle), step)


@contextmanager
def no_mkldnn():
    torch.backends.mkldnn.enabled = False
    yield
    torch.backends.mkldnn.enabled = True


@contextmanager
def flushing_denormals():
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "state", [lambda: torch.autocast(device_type(), torch.bfloat16), no_mkldnn, flushing_denormals]
)
def test_replay_runs_under_the_state_of_the_forward(state):
    def middle(h):
        image = h.view(8, 4, WIDTH, WIDTH)
        blurred = F.conv2d(image, torch.full((4, 4, 5, 5), 0.01), padding=2).view_as(h)
        return (blurred + (h * 1e-39) * 1e38).sin()

    def step(model, scope):
        with scope:
            with state():
                loss = model()
            loss.backward()

    check(lambda: Tower(middle), step, share=0.6, bounded=False)


@pytest.mark.parametrize("overwrite", ["operator", "foreach", "resize", "numpy", "after the block"])
def test_an_input_that_autograd_did_not_save_may_be_overwritten(overwrite):
    def step(model, scope):
        x = foreign(model.x) if overwrite == "numpy" else model.x
        with scope:
            loss = model(x + 1)
            match overwrite:
                case "operator":
                    x.zero_()
                case "foreach":
                    torch._foreach_mul_([x, model.layers[0].bias.data], 2.0)
                case "resize":
                    x.untyped_storage().resize_(0)
                case "numpy":
                    numpy_view(x)[:] = 0
            if overwrite != "after the block":
                return loss.backward()
        x.zero_()
        return loss.backward()

    check(Tower, step, share=0.25, bounded=overwrite != "after the block")


@pytest.mark.parametrize("inside", [True, False])
def test_an_unseen_write_under_an_evicted_tensor_raises(inside):
    model = Tower()
    with pytest.raises(er.CannotRecompute, match="could not see"):  # noqa: PT012
        with er.budget(extra=8 * ACTIVATION):
            loss = model()
            if inside:
                numpy_view(model.layers[0].weight)[:] *= -1
                loss.backward()
        model.x.data.copy_(model.x.roll(1, 0))
        loss.backward()


def test_an_unseen_read_under_an_evicted_tensor_does_not():
    def step(model, scope):
        with scope:
            loss = model()
            for tensor in [model.x, *model.parameters()]:
                numpy_view(tensor).sum()
            loss.backward()

    check(Tower, step, share=0.25)


def test_weights_in_memory_that_pytorch_does_not_own():
    def build():
        model = Tower()
        for weight in model.parameters():
            weight.data = foreign(weight.detach().clone())
        return model

    check(build, share=0.25)


@pytest.mark.parametrize("target", ["weight", "foreach", "activation", "after a failed eviction"])
def test_autograd_still_refuses_a_modified_saved_tensor(target):
    seen = []
    model = Tower(lambda h: seen.append(h.exp()) or seen[-1] + 0, depth=6)
    with er.budget(extra=(14 if "eviction" in target else 99) * ACTIVATION):
        loss = model()
        with torch.no_grad():
            if target == "weight":
                model.layers[-1].weight.mul_(2)
            elif target == "foreach":
                torch._foreach_mul_([model.layers[-1].weight], 2.0)
            else:
                seen[0].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def gradient_penalty(model, scope):
    with scope:
        x = model.x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        slope.square().sum().backward()


def two_backwards(model, scope):
    with scope:
        loss = model()
        loss.backward(retain_graph=True)
        (2 * loss).backward()


def whole_loop(model, scope):
    optimizer = torch.optim.AdamW(model.parameters())
    with scope:
        for rows in (1024, 300, 900):
            model(torch.randn(rows, WIDTH)).backward()
            optimizer.step()
            optimizer.zero_grad()


def per_sample_gradients(model, scope):
    with scope:
        loss = model()
        slopes = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(model.x[:8])
        (loss * slopes.sum()).backward()


@pytest.mark.parametrize(
    "step", [gradient_penalty, two_backwards, whole_loop, per_sample_gradients]
)
def test_kinds_of_step(step):
    report = check(Tower, step, share=0.6)
    assert ("torch.func" in str(report)) == (step is per_sample_gradients)


def test_forward_and_backward_in_separate_blocks():
    def step(model, scope):
        with scope:
            loss = model()
        assert isinstance(scope, nullcontext) or scope.report.evictions > 0
        with scope:
            loss.backward()

    ours = observe(Tower, step, fit := er.budget(extra=8 * ACTIVATION))[1]
    assert_identical(ours, observe(Tower, step, nullcontext())[1])
    assert fit.report.recomputed_ops > 0


def test_an_unused_head_does_not_make_the_optimizer_copy_the_weights():
    model = nn.Sequential(*(m for _ in range(20) for m in (nn.Linear(128, 128), nn.Tanh())))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(128, 128)
    model(x).sum().backward()
    with er.budget(extra=10 * x.nbytes) as fit:
        features = model(x)
        unused = (features * 2).sin()
        features = features.sum()
        features.backward()
        optimizer.step()
    assert fit.report.evictions > 0
    assert unused.grad_fn is not None


def test_a_mode_around_the_budget_sees_each_operator_once_and_its_changes_are_replayed():
    class Swap(TorchDispatchMode):
        swaps = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.cos.default:
                self.swaps += 1
                func = torch.ops.aten.erf.default
            return func(*args, **(kwargs or {}))

    def step(model, scope):
        with Swap() as mode:
            return train(model, scope), mode.swaps

    check(Tower, step)


def test_hooks_around_the_budget_keep_their_tensors():
    def step(model, scope):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            return train(model, scope)

    ours = observe(Tower, step, fit := er.budget(extra="1GB"))[1]
    assert_identical(ours, observe(Tower, step, nullcontext())[1])
    assert "other saved-tensor hooks" in str(fit.report)


def test_what_the_program_holds_keeps_its_data_and_can_be_resized():
    seen = []
    model = Tower(lambda h: seen.append((h, h.data_ptr() if len(seen) % 2 else 0)) or h.sin(), 4)
    model()
    plain, seen[:] = [h.detach() for h, _ in seen], []
    with er.budget(extra=11 * ACTIVATION) as fit:
        loss = model()
    assert fit.report.evictions > 0
    assert_identical([h for h, _ in seen], plain)
    assert all(type(h) is torch.Tensor and address in (0, h.data_ptr()) for h, address in seen)
    model.x.resize_(2 * ROWS, WIDTH).zero_()
    seen[0][0].untyped_storage().resize_(2 * ACTIVATION).fill_(0)
    del loss
    gc.collect()
