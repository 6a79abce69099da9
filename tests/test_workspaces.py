"""Forecasts against PyTorch's profiler: each peak lies between the certain and the cautious."""

import pytest
import torch
from probe import misses
from torch.nn import functional as F


def like(x, *shape):
    return torch.randn(shape, dtype=x.dtype, requires_grad=True)


def conv(out, kernel, **options):
    def layer(x):
        weight = like(x, out, x.shape[1] // options.get("groups", 1), kernel, kernel)
        return F.conv2d(x, weight, like(x, out), **options)

    return layer


def ids(x, *shape):
    return torch.randint(x.shape[-1], shape or x.shape)


LAYERS = {
    "conv 3x3": conv(48, 3, padding=1),
    "conv 1x1": conv(128, 1),
    "conv to one channel": conv(1, 1),
    "conv strided": conv(40, 3, stride=2),
    "conv 1x1 strided": conv(64, 1, stride=2),
    "conv dilated": conv(24, 3, dilation=2),
    "conv grouped": conv(24, 3, groups=4),
    "conv depthwise": conv(24, 7, groups=24, padding=3),
    "conv of an image": lambda x: conv(32, 7, stride=2)(x[:, :3].contiguous()),
    "conv of patches": lambda x: conv(96, 16, stride=16)(x[:, :3].contiguous()),
    "conv of one small image": lambda x: conv(24, 3)(x[:1, :, :28, :28]),
    "conv transposed": lambda x: F.conv_transpose2d(x, like(x, 24, 20, 4, 4), stride=2),
    "conv 1d": lambda x: F.conv1d(x.flatten(2), like(x, 30, 24, 5)),
    "conv 3d": lambda x: F.conv3d(x.unflatten(1, (6, 4)), like(x, 8, 6, 3, 3, 3), padding=1),
    "linear": lambda x: F.linear(x, like(x, 300, 48), like(x, 300)),
    "matmul": lambda x: x @ x.mT,
    "attention": lambda x: F.scaled_dot_product_attention(*[x.reshape(2, 4, -1, 48)] * 3),
    "attention with dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "attention with a mask": lambda x: F.scaled_dot_product_attention(x, x, x, x.detach() > -1),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(1),
    "layer norm": lambda x: F.layer_norm(x, [48, 48], like(x, 48, 48), like(x, 48, 48)),
    "rms norm": lambda x: F.rms_norm(x, [48], like(x, 48)),
    "group norm": lambda x: F.group_norm(x, 4, like(x, 24), like(x, 24)),
    "batch norm": lambda x: F.batch_norm(x, None, None, like(x, 24), like(x, 24), True),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.elu(x) + F.glu(x, 1).repeat(1, 2, 1, 1),
    "dropout": lambda x: F.dropout(x, 0.2),
    "promotion": lambda x: x * (x > 0) + ids(x) / 3 + (ids(x) > 0.5) + x.double(),
    "masks": lambda x: torch.where(x > 0, x, 0.1).masked_fill(x > 1, 2).tril(),
    "reductions": lambda x: x.sum(0) + x.mean(1, keepdim=True) + x.amax(0) + (x > 0).sum(0),
    "statistics": lambda x: x.var(1) + x.norm(dim=1) + x.logsumexp(1) + x.max(1).values,
    "scans": lambda x: x.cumsum(1) + (x > 0).cumsum(-1),
    "pooling": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 24),
    "upsampling": lambda x: F.interpolate(x, 96) + F.interpolate(x, 96, mode="bilinear"),
    "padding": lambda x: F.pad(x, [1, 1]) + F.pad(x, [1, 1, 0, 0], mode="reflect"),
    "joining": lambda x: torch.cat([x, x.float()], 1).roll(1, 2).flip(1),
    "embedding": lambda x: F.embedding(ids(x, 100, 100), x.reshape(-1, 48)),
    "gather": lambda x: x.gather(-1, ids(x)).scatter_add(-1, ids(x), x),
    "index": lambda x: x[:, :, ids(x, 48)].index_add(2, ids(x, 48), x.index_select(2, ids(x, 48))),
    "mask index": lambda x: x[x > 0].sum() + x[:, x[0, :, 0, 0] > 0].sum() + x.masked_select(x > 1),
    "nonzero": lambda x: x.sum() * x.nonzero().sum() * ids(x).unique().sum(),
    "repeats": lambda x: (
        x.repeat_interleave(ids(x, 8) % 3 + 1, 0) * ids(x, 9999).bincount(None, 48)
    ),
    "sort": lambda x: x.sort(1).values.topk(4).values,
    "losses": lambda x: F.cross_entropy(x, ids(x, 8, 48, 48) % 24) + F.mse_loss(x, x.flip(0)),
    "smoothed loss": lambda x: F.cross_entropy(x.flatten(1), ids(x, 8), label_smoothing=0.1),
    "logit loss": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
    "lstm": lambda x: torch.nn.LSTM(48, 64, dtype=x.dtype)(x.flatten(0, 1))[0],
}
INPUTS = {
    "float32": lambda x: x,
    "bfloat16": lambda x: x.bfloat16(),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_forward_and_backward(layer):
    def step(prepare):
        x = prepare(torch.randn(8, 24, 48, 48)).requires_grad_()
        return lambda: LAYERS[layer](x).sum().backward()

    torch.manual_seed(0)
    found = {name: misses(step(prepare)) for name, prepare in INPUTS.items()}
    assert not any(found.values()), "\n".join(f"{k}: {m}" for k, ms in found.items() for m in ms)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer(options):
    weights = [torch.randn(300, 300, requires_grad=True) for _ in range(3)]
    sum(weights).sum().backward()

    def step():
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        torch.optim.AdamW(weights, **options).step()

    assert misses(step) == []
