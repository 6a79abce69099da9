"""How long a kernel takes, by a model. Only the ratios matter, and nothing is ever timed."""

from __future__ import annotations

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
    "cpu": _Speed(3e-5, 1.2e10, 7e10, 7e10, 1.5e8),
    "cuda": _Speed(3e-5, 1.5e12, 4e13, 2.5e14, 1e11),
}
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation", "_scaled_mm"}
_GATHERS = {"embedding", "index", "index_select", "gather", "take", "_embedding_bag"}


def moving(nbytes: int, device: torch.device) -> float:
    speed = _SPEEDS[device.type]
    return speed.launch + nbytes / speed.bytes_per_second


def seconds(call: Call, made: list[Tensor], device: torch.device) -> float:
    speed = _SPEEDS[device.type]
    made = made or call.tensors[:1]
    written = sum(tensor.nbytes for tensor in made)
    if call.traits.uninitialized or not made:
        return speed.launch
    read = written if call.traits.name in _GATHERS else sum(t.nbytes for t in call.tensors)
    rate = speed.flops if made[0].itemsize > 2 else speed.half_flops
    draws = made[0].numel() * call.traits.draws(call.args, call.kwargs)
    return (
        moving(read + written, device) + _flops(call, made) / rate + draws / speed.draws_per_second
    )


def _flops(call: Call, made: list[Tensor]) -> float:
    name = call.traits.name
    if name in _MATMULS:
        left = call.args[1 if "add" in name else 0]
        return float(2 * made[0].numel() * left.shape[-1])
    if name in ("convolution", "convolution_backward"):
        weight, backward = call.argument("weight"), name.endswith("backward")
        output = call.args[0] if backward else made[0]
        swept = call.argument("input") if call.argument("transposed") else output
        return float(2 * (1 + backward) * swept.numel() * weight.shape[1:].numel())
    if name.startswith("_scaled_dot_product"):
        query, key = call.argument("query"), call.argument("key")
        return float((10 if name.endswith("backward") else 4) * query.numel() * key.shape[-2])
    return 0.0
