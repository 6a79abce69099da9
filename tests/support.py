"""Small models, and the comparison of a step under a budget with the plain step."""

import gc
import re
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import elbowroom as er
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.engine import native
from elbowroom.torch.tools.meter import allocator_peak

ROWS, WIDTH = 1024, 32
ACTIVATION = ROWS * WIDTH * 4
RAW_ROOM = 10 * ACTIVATION

RECORDER = torch._C._parse_dispatch_key("CustomRNGKeyId")

needs_cuda = pytest.mark.needs_cuda
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def device_type():
    """That of the test's tensors. See `placement` in conftest.py."""
    return torch.get_default_device().type


def numpy_view(tensor):
    """Reads and writes a tensor's memory unseen. NumPy cannot reach a card's, so an alias does."""
    return tensor.detach().numpy() if tensor.is_cpu else dlpack_view(tensor)


def dlpack_view(tensor):
    """The same, and it leaves the storage resizable."""
    return (np if tensor.is_cpu else torch).from_dlpack(tensor.detach())


def foreign(tensor):
    """The tensor in memory that its storage does not own."""
    return torch.from_numpy(numpy_view(tensor)) if tensor.is_cpu else dlpack_view(tensor)


def random_state(device=None):
    return (torch.cuda if (device or device_type()) == "cuda" else torch).get_rng_state()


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


def backward_outside(model, scope):
    with scope:
        loss = model()
    loss.backward()


def two_backwards(model, scope):
    with scope:
        loss = model()
        loss.backward(retain_graph=True)
        loss.backward()


def observe(build, step, scope, device=None):
    """The peak of `step(build(), scope)`, and all that must not depend on the scope."""
    device = device or device_type()
    torch.manual_seed(0)
    model, returned = build().to(device), []
    peak = allocator_peak(lambda: returned.append(step(model, scope)), device)
    state = {
        "returned": returned,
        "gradients": [p.grad for p in model.parameters()],
        "weights": model.state_dict(),
        "generator": random_state(device),
    }
    return peak, state


def peak_of(step):
    return allocator_peak(step, device_type())


def assert_identical(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


def check(build, step=train, share=0.5, bounded=True, device=None, **settings):
    """The step gives plain's results under `share` of plain's peak, by evicting.

    It is run three times: as a first step, traced, and by its plan.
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


@contextmanager
def storm(fit=None):
    """Evicts all that it can at every operator, allocation and replay, and refuses nothing."""
    with fit or er.budget(extra="1TB", device=device_type()) as fit:
        open_blocks()[-1].ceilings[0].native.spare = 1 << 50
        yield fit


@contextmanager
def erf_draws_unannounced():
    """Breaks an operator's word, so that its replay gives another result."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("erf", lambda x: x * torch.rand(x.shape), "CPU")
        yield


def bits(value):
    """Something that compares equal only for the same bits, NaNs and signed zeros included."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg().flatten()
        raw = dense.new_empty(dense.shape).copy_(dense).view(torch.uint8).cpu().numpy().tobytes()
        return value.dtype, value.shape, value.layout is torch.strided and value.stride(), raw
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def assert_nothing_is_on():
    assert not native().is_managing()
    assert not torch._C._dispatch_tls_local_include_set().has(RECORDER)
    assert not torch._C._dispatch_tls_local_exclude_set().has(RECORDER)
    assert "elbowroom" not in torch.autograd.function.FunctionCtx.save_for_backward.__module__
    assert "resize_" not in vars(torch.UntypedStorage)


@contextmanager
def collector_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def live_storage_bytes():
    """On a CPU, of all that has ever been allocated in a block."""
    return torch.cuda.memory_allocated() if device_type() == "cuda" else native().counted_bytes()


def refusal(fit, step):
    with pytest.raises(er.BudgetExceeded) as caught, fit:
        step()
    return caught.value.with_traceback(None)


def suggestion(error, word):
    """The code of the change that has this word in it, and the bytes that it is said to save."""
    changes = re.findall(r"^(?:Try| or): (.*)  # (?:saves about (\S+ \S+))?", str(error), re.M)
    found = [(code, er.parse_size(size or 0)) for code, size in changes if word in code]
    assert found, error
    return found[0]
