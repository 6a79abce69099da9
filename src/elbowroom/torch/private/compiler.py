"""The private calls for what Dynamo and Inductor have compiled."""

from __future__ import annotations

import inspect
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from operator import call
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

_C: Any = torch._C
_frames = _C._dynamo.eval_frame


def compiled_from(function: object) -> object:
    """What Dynamo was given. For a built-in module or operator it is a wrapper, shared by all."""
    own = vars(function) if isinstance(function, FunctionType) else {}
    return own.get("_torchdynamo_orig_callable")


def clear_compiled(codes: list[CodeType] | None) -> list[CodeType]:
    """Drop Dynamo's entries for all code, or for this. Returns the code that had any.

    `torch.compiler.reset` would also drop the user's callbacks, and CUDA graphs that are in use.
    """
    if "torch._dynamo" not in sys.modules:
        return []
    if codes is None:
        torch._dynamo.reset_code_caches()
        return []
    # What follows a graph break is compiled as a function of its own.
    resumes = sys.modules["torch._dynamo.resume_execution"].ContinueExecutionCache.cache
    codes = list(codes)
    for code in codes:
        codes += resumes.get(code, {}).values()
    known = [code for code in codes if _frames._debug_get_cache_entry_list(code)]
    for code in known:
        _frames.reset_code(code)
    return known


DESCRIBER = "torch._subclasses.meta_utils", "describe_tensor"
"""The module and function in which a trace asks for the storage of each of its inputs."""
RECOMPILE_LIMITS = "torch._dynamo.cache_size"


def recompile_check() -> Any:
    """The function that is given a frame's counts and id before each compile, and may forbid it."""
    return sys.modules[RECOMPILE_LIMITS].exceeds_recompile_limit


def without_entries(counts: Any, number: int) -> Any:
    """Those counts, had the frame been compiled that many times less."""
    own = counts.num_cache_entries_with_same_id_matched_objs
    return replace(counts, num_cache_entries_with_same_id_matched_objs=max(own - number, 0))


# What Inductor generates

INDUCTOR_GRAPHS = "torch._inductor.output_code"


def graph_runner() -> Any:
    """The function through which each of Inductor's graphs is called."""
    return sys.modules[INDUCTOR_GRAPHS].CompiledFxGraph.__call__


def input_aligner() -> Any:
    """On a card, it is given a graph's inputs and the places of those whose address to check."""
    return sys.modules["torch._inductor.utils"].copy_misaligned_inputs


def is_aligned(tensor: torch.Tensor) -> bool:
    address = _C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize
    return bool(address % sys.modules["torch._inductor.utils"].ALIGNMENT == 0)


def generated_call(graph: Any) -> FunctionType | None:
    """The Python that launches the graph's kernels. None if C++ or a CUDA graph does that."""
    options = graph.fx_kwargs
    if options.get("cpp_wrapper") or options.get("fx_wrapper") or uses_cuda_graphs(graph):
        return None
    outer = graph.current_callable  # on a card, it may align the inputs first
    for one in [outer, *[cell.cell_contents for cell in getattr(outer, "__closure__", None) or ()]]:
        function = getattr(one, "__func__", one)
        if isinstance(function, FunctionType) and function.__name__ == "call":
            return function
    return None


def runs_other_backend(frames: list[FrameType]) -> bool:
    """Whether these frames, the innermost first, are in a compiled forward but not Inductor's."""
    for frame in frames:
        if frame.f_code.co_qualname == "CompiledFxGraph.__call__":
            return False
        if frame.f_code.co_qualname.endswith("CompiledFunction.forward"):
            return True
    return False


def uses_cuda_graphs(graph: Any) -> bool:
    return bool(graph.fx_kwargs.get("cudagraphs")) and not graph.disabled_cudagraphs_reason


def written_inputs(graph: Any, inputs: list[Any]) -> list[Any]:
    return [inputs[place] for place in graph.mutated_input_idxs]


def is_training_forward(graph: Any) -> bool:
    return not (graph.fx_kwargs.get("is_backward") or graph.fx_kwargs.get("is_inference"))


# For compile caches and the watch on compiles

TREES: dict[type, Any] = _pytree.SUPPORTED_NODES
DYNAMO = "torch._dynamo"
_SETTINGS: list[Callable[[], object]] = [
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    *[
        partial(read, device)
        for read in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        for device in ("cpu", "cuda", "xpu", "mps")
    ],
    *[partial(_C._get_fp32_precision_getter, name, "matmul") for name in ("cuda", "mkldnn")],
    _C._get_deterministic_algorithms,
    _C._get_cudnn_enabled,
    _C._get_mkldnn_enabled,
    *[
        getattr(_C, f"_get_{name}_sdp_enabled")
        for name in ("flash", "mem_efficient", "cudnn", "math")
    ],
]


def settings() -> object:
    """Equal for two calls if PyTorch's own settings would let them share a trace."""
    device = _C._len_torch_function_stack() and torch.get_default_device()
    return device, *map(call, _SETTINGS)


class Converted(NamedTuple):
    """A frame that Dynamo has compiled."""

    code: CodeType
    function: object
    """The one given to `torch.compile`, if this is its frame."""
    variables: dict[str, object]
    seconds: float
    failed_guard: str
    swallows_errors: bool
    """If so, an error raised now would leave the code uncompiled for good."""


@contextmanager
def after_each_compile(then: Callable[[Converted], None]) -> Iterator[None]:
    """Dynamo's own callbacks name no function, are lost in a reset and must not raise."""
    dynamo: Any = sys.modules[DYNAMO]
    module = dynamo.convert_frame
    original, listening = module._compile, True

    @wraps(original)
    def convert(code: CodeType, scope: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = original(code, scope, variables, *args, **kwargs)
        if listening and result.guarded_code is not None:
            seconds = time.perf_counter() - start
            records = dynamo.utils.get_compilation_metrics()[-1:]
            reasons = [one.recompile_reason for one in records if one.co_name == code.co_name]
            guard = "".join(filter(None, reasons))
            function, variables = _compiled_function(code, dict(variables))
            then(
                Converted(code, function, variables, seconds, guard, dynamo.config.suppress_errors)
            )
        return result

    module._compile = convert
    try:
        yield
    finally:
        listening = False
        if module._compile is convert:  # or someone has wrapped ours since
            module._compile = original


def is_shared(code: CodeType) -> bool:
    """Whether it is the one wrapper in which PyTorch's own modules and operators are compiled."""
    return code.co_qualname == "wrap_inline.<locals>.inner"


def _compiled_function(code: CodeType, variables: dict[str, Any]) -> tuple[object, dict[str, Any]]:
    if is_shared(code):
        return variables.pop("fn", None), variables
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    function = None if frame is None else frame.f_locals.get("fn")
    return (function if getattr(function, "__code__", None) is code else None), variables


def resumed(code: CodeType) -> tuple[str, str] | None:
    """For the code that follows a graph break: the name of its function, and the break's line."""
    match = re.fullmatch(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_(\d+))+", code.co_name)
    return None if match is None else (match[1], match[2])
