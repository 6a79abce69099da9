"""How long a kernel takes, by a model. Only the ratios matter, and nothing is ever timed."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from elbowroom.torch.calls import Call


class _Speed(NamedTuple):
    launch: float
    bytes_per_second: float
    flops: float
    half_flops: float
    draws_per_second: float


_SPEEDS = {
    "cpu": _Speed(3e-5, 1.5e10, 1.5e11, 1.5e11, 1.4e8),
    "cuda": _Speed(3e-5, 1.5e12, 4e13, 2.5e14, 1e11),
}
_SLOW_ON_CPU = {
    name: nanoseconds * 1e-9
    for nanoseconds, group in (
        (0.2, "gelu silu tanh sigmoid exp log pow erf sin cos native_layer_norm native_group_norm"),
        (0.5, "_softmax _log_softmax"),
        (1.5, "upsample_nearest2d upsample_bilinear2d avg_pool2d"),
        (2.5, "native_batch_norm _native_batch_norm_legit _safe_softmax"),
        (6.0, "max_pool2d_with_indices max_pool3d_with_indices"),
    )
    for name in group.split()
}
"""Seconds for each element, beyond moving it. Measured on one core of a Xeon with AVX-512."""
_SHORT_OF_PEAK = 1.5
"""How much longer a FLOP takes in a convolution or in attention than in a matrix product."""
_QUICK_LAUNCH = 5e-6
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation", "_scaled_mm"}
_GATHERS = {"embedding", "index", "index_select", "gather", "take", "_embedding_bag"}


def moving(nbytes: int, device: torch.device) -> float:
    speed = _SPEEDS[device.type]
    return speed.launch + nbytes / speed.bytes_per_second


def passes(count: int, nbytes: int, device: torch.device) -> float:
    """Several kernels that are launched together, and move `nbytes` in all."""
    return moving(nbytes, device) + count * _QUICK_LAUNCH


def seconds(call: Call, made: list[Tensor], device: torch.device) -> float:
    speed = _SPEEDS[device.type]
    made = made or call.tensors[:1]
    written = sum(tensor.nbytes for tensor in made)
    if call.traits.uninitialized or not made:
        return speed.launch
    read = written if call.traits.name in _GATHERS else sum(map(_extent, call.tensors))
    rate = speed.flops if made[0].itemsize > 2 else speed.half_flops
    draws = made[0].numel() * call.traits.draws(call.args, call.kwargs)
    computing = _flops(call, made) / rate + draws / speed.draws_per_second
    if device.type == "cpu" and call.traits.name in _SLOW_ON_CPU:
        elements = max(tensor.numel() for tensor in (*made, *call.tensors))
        computing += elements * _SLOW_ON_CPU[call.traits.name]
    return moving(read + written, device) + computing


def _extent(tensor: Tensor) -> int:
    """The bytes behind a tensor, which may be broadcast."""
    sizes = [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
    return prod(sizes) * tensor.itemsize


def _flops(call: Call, made: list[Tensor]) -> float:
    name = call.traits.name
    if name in _MATMULS:
        left = call.args[1 if "add" in name else 0]
        return float(2 * made[0].numel() * left.shape[-1])
    if name in ("convolution", "convolution_backward"):
        weight, backward = call.argument("weight"), name.endswith("backward")
        output = call.args[0] if backward else made[0]
        swept = call.argument("input") if call.argument("transposed") else output
        return float(_SHORT_OF_PEAK * 2 * (1 + backward) * swept.numel() * weight.shape[1:].numel())
    if name.startswith("_scaled_dot_product"):
        query, key = call.argument("query"), call.argument("key")
        products = 10 if name.endswith("backward") else 4
        return float(_SHORT_OF_PEAK * products * query.numel() * key.shape[-2])
    return 0.0
