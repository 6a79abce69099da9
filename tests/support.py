"""Small models, and the comparison of a step under a budget with the plain step."""

import gc
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import elbowroom as er
from elbowroom.planning.accounts import Ceiling
from elbowroom.planning.gauges import TensorBytes
from elbowroom.torch import session
from elbowroom.torch.tools.meter import allocator_peak

ROWS, WIDTH = 1024, 32
ACTIVATION = ROWS * WIDTH * 4
RAW_ROOM = 10 * ACTIVATION

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


class Tower(nn.Module):
    """Layers that save three activations each, with the behaviour under test in the middle."""

    def __init__(self, middle=lambda h: h, depth=12, rows=ROWS):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.middle = middle
        self.register_buffer("x", torch.randn(rows, WIDTH), persistent=False)

    def forward(self, x=None):
        h = self.x if x is None else x
        for layer in self.layers:
            h = self.middle(nn.functional.silu(layer(h).cos() + 0.5)).tanh()
        return h.square().mean()


class Raw(torch.autograd.Function):
    """Writes through a raw pointer, as a Triton kernel does, so its result has no recipe."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        np.tanh(1.2 * x.detach().numpy(), out=out.numpy())
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors).mul_(1.2)


class RawTower(Tower):
    def forward(self, x=None):
        h = self.layers[0](self.x if x is None else x)
        for _ in self.layers:
            h = self.middle(Raw.apply(h))
        return h.square().mean()


def raw_tower(middle=lambda h: h, depth=20, rows=ROWS):
    """Each layer saves one activation, which cannot be recomputed. It does not fit `RAW_ROOM`."""
    return RawTower(middle, depth, rows)


def train(model, scope):
    with scope:
        loss = model()
        loss.backward()
    return loss.detach()


def two_backwards(model, scope):
    with scope:
        loss = model()
        loss.backward(retain_graph=True)
        loss.backward()


def observe(build, step, scope, device="cpu"):
    """The peak of `step(build(), scope)`, and all that must not depend on the scope."""
    torch.manual_seed(0)
    model, returned = build().to(device), []
    peak = allocator_peak(lambda: returned.append(step(model, scope)), device)
    state = {
        "returned": returned,
        "gradients": [p.grad for p in model.parameters()],
        "weights": model.state_dict(),
        "generator": torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state(),
    }
    return peak, state


def assert_identical(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


def check(build, step=train, share=0.5, bounded=True, device="cpu", **settings):
    """The step gives plain's results under `share` of plain's peak, by evicting.

    It is run three times: by the online policy, traced, and by its plan.
    """
    plain_peak, plain = observe(build, step, nullcontext(), device)
    extra = int(plain_peak * share)
    fit = er.budget(extra=extra, **settings)
    for _ in range(3):
        peak, ours = observe(build, step, fit, device)
        assert_identical(ours, plain)
        assert fit.report.evictions > 0
        assert peak <= extra or not bounded
    return fit.report


class Storm(Ceiling):
    """Evicts all that it can before every operator and every replay, and refuses nothing."""

    def admit(self, need, evict):
        evict(1 << 60)


@contextmanager
def storm(fit=None):
    with fit or er.budget(extra="1TB", device="cpu") as fit:
        block = session.current().blocks[-1]
        block.account.ceilings.append(Storm(TensorBytes(), 1 << 60))
        block.engine.update_accounts()
        yield fit


def bits(value):
    """Something that compares equal only for the same bits, NaNs and signed zeros included."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg().flatten()
        raw = dense.new_empty(dense.shape).copy_(dense).view(torch.uint8).numpy().tobytes()
        return value.dtype, value.shape, value.layout is torch.strided and value.stride(), raw
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def assert_nothing_is_on():
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert torch.get_rng_state is torch.random.get_rng_state
    assert "saved_tensors" not in vars(torch.autograd.function.BackwardCFunction)
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
    assert "elbowroom" not in torch.autograd.function.FunctionCtx.save_for_backward.__module__
    assert "retain_grad" not in vars(torch.Tensor)
    assert torch.utils.swap_tensors.__module__ == "torch.utils"
    assert torch._C._len_torch_function_stack() == 0
    assert "resize_" not in vars(torch.UntypedStorage)
    assert "elbowroom" not in torch._C._autograd._saved_tensors_hooks_disable.__module__


@contextmanager
def collector_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def live_storage_bytes():
    """A budget gives every storage that it meets a Python object, so this sees them all."""
    storages = (o for o in gc.get_objects() if type(o) is torch.UntypedStorage)
    return sum(storage.nbytes() for storage in storages if storage.device.type == "cpu")
