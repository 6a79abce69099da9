"""The memory that a kernel takes and gives back before it returns.

On a CPU nothing reports it afterwards, so the estimates must not fall short. They follow what
PyTorch's profiler shows, and `tests/test_workspaces.py` holds them to it. An operator that is not
listed is given room for another copy of everything that it reads and writes.
"""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from elbowroom.planning.trace import Need
from elbowroom.torch import convolutions
from elbowroom.torch.calls import Call
from elbowroom.torch.operators import MATMULS, names

_SLACK = {"cpu": 24 << 10, "cuda": 2 << 20}
_CUBLAS_WORKSPACE = 32 << 20
_ATTENTION_TILE = 256 * 512 * 4

_NONE = names("""
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones
    ones_like new_ones full full_like new_full fill zero scalar_tensor arange clone _to_copy copy
    lift_fresh _local_scalar_dense rand randn rand_like randn_like uniform select_backward
    slice_backward constant_pad_nd nll_loss_forward nll_loss_backward set resize flip
    _fused_adam _fused_adamw _fused_sgd
""")
_ELEMENTWISE = names("""
    gelu gelu_backward silu silu_backward hardswish hardswish_backward hardtanh_backward
    leaky_relu leaky_relu_backward elu_backward softplus_backward masked_fill cat stack
    mse_loss_backward
""")
_WANT_CONTIGUOUS = names("""
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward native_group_norm native_group_norm_backward native_batch_norm
    embedding embedding_dense_backward index_select max_pool2d_with_indices
    max_pool2d_with_indices_backward tril triu
""")
_REDUCTIONS = names("sum mean amax amin max min any all argmax argmin cumsum")


def slack(device: torch.device) -> int:
    """For wrapped scalars, generator states, fingerprints and the allocator's rounding."""
    return _SLACK[device.type]


def workspace(call: Call, made: list[Tensor], device: torch.device) -> Need:
    estimate = _on_cuda if device.type == "cuda" else _on_cpu
    certain, cautious = estimate(call, made)
    return Need(certain, cautious + slack(device))


def _on_cuda(call: Call, made: list[Tensor]) -> tuple[int, int]:
    """Nothing is certain here: the allocator has the last word."""
    name = call.traits.name
    if call.traits.pointwise or name in _NONE or name in _ELEMENTWISE:
        return 0, 0
    if name in MATMULS:
        return 0, _CUBLAS_WORKSPACE + _matmul_copies(call)
    if name in _WANT_CONTIGUOUS or name in _REDUCTIONS:
        return 0, _contiguous_copies(call) + _bytes(made) // 8
    # Short of room, cuDNN would quietly take another algorithm, which rounds differently.
    return 0, 2 * (_bytes(call.tensors) + _bytes(made)) + _CUBLAS_WORKSPACE


def _on_cpu(call: Call, made: list[Tensor]) -> tuple[int, int]:
    name, tensors = call.traits.name, call.tensors
    threads = torch.get_num_threads()
    if name in _NONE or not (tensors or made):
        return 0, 0
    if name.startswith("_foreach_"):
        return 0, 2 * max((tensor.nbytes for tensor in tensors), default=0)
    if call.traits.pointwise or name in _ELEMENTWISE:
        casts = _casts(call, made)
        mixed = len({tensor.dtype for tensor in tensors if tensor.dim()}) > 1
        sure = mixed and name in ("add", "sub", "mul") and bool(made)
        return casts * sure, casts + (_contiguous_copies(call) if "gelu" in name else 0)
    if name in ("convolution", "convolution_backward"):
        return convolutions.workspace(call, made)
    # Kernels for 16-bit floats work on float32 copies.
    narrow = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors)
    if name in MATMULS:
        copies = _matmul_copies(call)
        return 0, copies + narrow * (2 * _bytes([*tensors, *made]) + threads * (1 << 20))
    if name in _WANT_CONTIGUOUS:
        widest = max((size for tensor in made for size in tensor.shape[1:]), default=0)
        return 0, _contiguous_copies(call) + (16 + 16 * threads) * widest + _bytes(made[1:])
    if name in _REDUCTIONS and made and tensors:
        widened = made[0].dtype != tensors[0].dtype and name in ("sum", "mean", "cumsum")
        cast = tensors[0].numel() * max(made[0].itemsize, 4) * (widened or narrow)
        return 0, cast + (threads + 2 * narrow) * _bytes(made) * (name != "cumsum")
    return _special_on_cpu(call, made, narrow)


def _special_on_cpu(call: Call, made: list[Tensor], narrow: bool) -> tuple[int, int]:
    name, tensors = call.traits.name, call.tensors
    if name == "_safe_softmax":
        return made[0].numel(), made[0].numel() * 2 + _contiguous_copies(call)
    if name == "native_batch_norm_backward":
        copies = _contiguous_copies(call)
        spare = tensors[0].nbytes  # it allocates the input's gradient twice
        sure = not copies and call.argument("train") and call.argument("output_mask")[0]
        return spare * sure, spare + copies + _bytes(made[1:]) * 8
    if name == "bernoulli":
        return 0, 4 * (made or tensors)[0].numel()
    if name == "gather":
        return 0, narrow * 2 * _bytes(made)
    if name.startswith("_scaled_dot_product_flash"):
        query, key = call.argument("query"), call.argument("key")
        tile = min(_ATTENTION_TILE, query.shape[-2] * key.shape[-2] * 4)
        buffers = 3 * torch.get_num_threads() * (tile + 256 * (query.shape[-1] + 2) * 4)
        return 0, buffers + tensors[0].nbytes + narrow * 2 * _bytes(tensors)
    if name == "mkldnn_rnn_layer":  # mostly a result whose size the meta kernel does not know
        width = max(tensors[0].shape[-1], call.argument("hidden_size"))
        return 0, 24 * 4 * tensors[0].shape[:-1].numel() * width + 4 * _bytes(tensors[1:])
    everything = _bytes(tensors) + _bytes(made)
    if "index_put" in name:  # masks are turned into integer indices
        everything += sum(8 * t.numel() * t.dim() for t in tensors if t.dtype is torch.bool)
    hungry = narrow or any(word in name for word in ("sort", "linalg", "loss", "entropy"))
    return 0, everything * (3 if hungry else 1)


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _casts(call: Call, made: list[Tensor]) -> int:
    """CPU kernels take operands of one type, so any other operand is converted whole first."""
    operands = call.tensors
    if call.traits.name in ("where", "masked_fill"):
        operands = [tensor for tensor in operands if tensor.dtype is not torch.bool]
    targets = made or operands[:1]
    dtypes = {tensor.dtype for tensor in operands if tensor.dim()}
    dtypes |= {tensor.dtype for tensor in targets if tensor.dtype is not torch.bool}
    floats = any(isinstance(value, float) for value in call.args) or any(
        tensor.is_floating_point() for tensor in operands
    )
    if floats and not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        dtypes.add(torch.float64)
    if len(dtypes) < 2:
        return 0
    try:
        common = reduce(torch.promote_types, dtypes)
    except RuntimeError:  # types with no promotion rule, such as float8
        common = torch.float64
    converted = [tensor for tensor in (*operands, *targets) if tensor.dtype is not common]
    return sum(tensor.numel() for tensor in converted) * common.itemsize


def _contiguous_copies(call: Call) -> int:
    return _bytes([tensor for tensor in call.tensors if not tensor.is_contiguous()])


def _matmul_copies(call: Call) -> int:
    """BLAS takes matrices by rows or by columns. Others, such as expanded ones, are copied."""

    def usable(matrix: Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        return (across == 1 and down >= columns) or (down == 1 and across >= rows)

    factors = [tensor for tensor in call.tensors if tensor.dim() > 1]
    return _bytes([tensor for tensor in factors if not usable(tensor) or tensor.is_complex()])
