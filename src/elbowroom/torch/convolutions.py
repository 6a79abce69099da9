"""The workspace of a convolution on a CPU, which can be several times its result."""

from __future__ import annotations

import torch
from torch import Tensor

from elbowroom.torch import private
from elbowroom.torch.calls import Call

_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_SCRATCH_PER_THREAD = 256 << 10
_READ_IN_PLACE = 3
"""oneDNN reads an image of up to this many channels without reordering it."""


def workspace(call: Call, made: list[Tensor]) -> tuple[int, int]:
    """Certain and cautious bytes beyond the results."""
    backward = call.traits.name == "convolution_backward"
    source, weight = call.argument("input"), call.argument("weight")
    result = call.args[0] if backward else made[0]
    stride, _, _, transposed, _, groups = geometry = [call.argument(name) for name in _GEOMETRY]
    copies = sum(tensor.nbytes for tensor in call.tensors if not tensor.is_contiguous())
    threads = torch.get_num_threads()
    columns = (source if transposed else result).shape[2:].numel() * weight.shape[1:].numel()
    columns *= weight.itemsize * groups
    backend = private.conv_backend(source, weight, None, *geometry)
    if not backend.startswith("Mkldnn"):
        # These unfold the input into a matrix, and go through the groups one by one.
        return 0, 2 * len(source) * columns // groups + copies + 2 * (source.nbytes + result.nbytes)

    # oneDNN works on copies whose channels are padded to whole vectors.
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    per_group = 1 < groups < source.shape[1]

    def blocked(tensor: Tensor) -> int:
        step = block * (groups if per_group else 1)
        channels = tensor.shape[1]
        return int(tensor.nbytes // max(channels, 1) * -(-channels // step) * step)

    x, y = blocked(source), blocked(result)
    padded = -(-weight.shape[0] // block) * block * (-(-weight.shape[1] // block) * block)
    w = padded * weight.shape[2:].numel() * 4
    strided = max(stride) > 1
    ordinary = groups == 1 and not transposed and source.dtype is torch.float32
    wants = call.argument("output_mask")
    if not backward:
        held = result.nbytes
        read = 0 if source.shape[1] <= _READ_IN_PLACE else x
        least = max(read + weight.nbytes + y, y + held)
        most = max(x + w + y + strided * x // 4, y + held)
    else:
        held = source.nbytes * wants[0]
        read = 0 if source.shape[1] <= _READ_IN_PLACE else x
        least = max((y + x) * wants[0], (x + held) * wants[0], (held + y + read) * wants[1])
        most = max(y + w + x, (1 + strided) * x + held) * wants[0]
        most = max(most, (held + y + x + (threads + 2) * w + strided * x // 2) * wants[1])
        held = sum(tensor.nbytes for tensor in made)
    scratch = threads * (_SCRATCH_PER_THREAD + (0 if ordinary else columns))
    if not ordinary:
        most += x + y if source.itemsize >= 4 else 2 * (x + y)
    known = ordinary and source.is_contiguous() and weight.is_contiguous()
    return max(least - held, 0) * known, max(most - held, 0) + copies + scratch
