"""What the code that asks for the storage or address of a tensor with no bytes wants of it.

Unknown code may hand the address to a kernel, so the tensor is fetched and stays. The libraries
that save checkpoints ask for every tensor's, only to find those that are tied.
"""

from __future__ import annotations

import sys
from types import FrameType

from elbowroom.torch import private
from elbowroom.torch.private import compiler

UNKNOWN, NAME, TRACE, COPY = range(4)
"""As in native/torch/host.h."""

_COMPARING = {
    "safetensors.torch": "storage_ptr storage_size _end_ptr _filter_shared_not_shared _is_complete",
    "huggingface_hub.serialization._torch": (
        "storage_ptr get_torch_storage_size _end_ptr _filter_shared_not_shared _is_complete"
    ),
    "transformers.modeling_utils": "_end_ptr _find_disjoint _find_identical",
    "accelerate.utils.modeling": "id_tensor_storage",
    private.__name__: "has_storage",
}


def of_caller(for_pointer: bool) -> int:
    frame = sys._getframe(1).f_back  # the engine's shield is in between
    if frame is None:
        return UNKNOWN
    module = _module(frame)
    if frame.f_code.co_name in _COMPARING.get(module, "").split():
        return NAME
    if (module, frame.f_code.co_name) == compiler.DESCRIBER:
        return TRACE
    if module.startswith("elbowroom.") and not for_pointer:
        return NAME  # our own code reads a storage only by operators
    if module == private.PRINTING:
        return COPY
    methods = []
    while frame is not None and _module(frame) == private.TENSOR_METHODS:
        methods.append(frame.f_code.co_name)
        frame = frame.f_back
    if "__reduce_ex__" in methods and frame and _is_saving(frame):
        return NAME  # `checkpoints` fetches each storage as it is written
    return COPY if any([name in private.COPYING_METHODS for name in methods]) else UNKNOWN


def _is_saving(frame: FrameType) -> bool:
    through_ours = frame.f_back and _module(frame.f_back).startswith("elbowroom.")
    return bool(_module(frame) == "torch.serialization" and through_ours)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
