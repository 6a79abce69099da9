"""Every private PyTorch call that elbowroom makes is in this package, for torch 2.11 to 2.16.

Each of these would be retired by a public equivalent; none has one today.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C
_Key = _C.DispatchKey
_RECORDER_KEY = _C._parse_dispatch_key("CustomRNGKeyId")
_RECORDER = _C.DispatchKeySet(_RECORDER_KEY)
_F = TypeVar("_F", bound=Callable[..., Any])


no_torch_function: Callable[[], Any] = _C.DisableTorchFunction
no_modes: Callable[[], Any] = _C._DisableTorchDispatch
backward_id: Callable[[], int] = _C._current_graph_task_id
"""The backward pass that this thread is running, or -1."""


_frames = _C._dynamo.eval_frame
dynamo_callback: Callable[[], object] = _frames.get_eval_frame_callback
"""None, unless the frames that are called from here are given to Dynamo."""


def never_compiled(function: _F, callees: bool = True) -> _F:
    """Keep Dynamo out of a function and its callees, without importing Dynamo."""
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if callees else default)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def asked_while_tracing(function: _F) -> _F:
    """Dynamo calls it once, and takes the answer as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def may_break_graph() -> bool:
    """While Dynamo traces: False under `fullgraph`."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


def break_graph() -> None:
    torch._dynamo.graph_break()


# Tensors and storages


_dispatch_keys = _C._dispatch_keys


PRINTING, TENSOR_METHODS = "torch._tensor_str", "torch._tensor"
COPYING_METHODS = "_reduce_ex_internal", "__deepcopy__", "is_shared"
"""In the second. They keep no pointer."""


def has_storage(tensor: Tensor) -> bool:
    return bool(_C._has_storage(tensor))


def is_strided(tensor: Tensor) -> bool:
    """Whether it has a storage with real bytes of its own: it is not sparse, fake or a wrapper."""
    plain = tensor.layout is torch.strided and not (tensor.is_meta or has_python_kernels(tensor))
    return plain and unwrapped(tensor) is None and has_storage(tensor)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


address: Callable[[Tensor], int] = _C._data_address
"""Where a tensor's storage starts. Unlike `data_ptr`, it does not ask for a writable pointer."""


def extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum([(size - 1) * step for size, step in steps]) if tensor.numel() else 0
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + length) * tensor.itemsize


def storage_id(tensor: Tensor) -> int:
    number: int = tensor.untyped_storage()._cdata
    return number


def inner_tensors(tensor: Any) -> list[Any]:
    """Those in which a subclass keeps its data, as `DTensor` does."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def dense_parts(tensor: Any) -> list[Tensor]:
    """Those that hold its bytes. A `DTensor` has only this rank's."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
    if is_plain and tensor.layout is torch.strided:
        return [tensor]
    parts = inner_tensors(tensor) or sparse_parts(tensor)
    found = [one for part in parts if isinstance(part, Tensor) for one in dense_parts(part)]
    return found or [tensor] * (tensor.layout is torch.strided)


def heard() -> Any:
    """A guard under which this thread's operators reach the engine, though no block is open."""
    return _C._IncludeDispatchKeyGuard(_RECORDER_KEY)


@contextmanager
def unheard() -> Iterator[None]:
    """No mode hears of the operators in it, and neither does the recorder."""
    with no_modes(), no_torch_function(), _C._ExcludeDispatchKeyGuard(_RECORDER):
        yield


def bytes_of(storage: UntypedStorage) -> Tensor:
    with unheard():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def backend_only() -> Any:
    """A guard under which operators go straight to their kernels, and no budget hears of them."""
    above = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python)
    lazy_bits = _C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)
    included = _C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
    return _C._ForceDispatchKeyGuard(included, above - lazy_bits)


def empty_backward() -> int:
    """Returns the number of that pass, which is one more than that of the process's last."""
    numbers: list[int] = []
    with unheard(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros(0, device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(backward_id()))  # type: ignore[no-untyped-call]
        torch.autograd.backward(leaf, leaf.detach())
    return numbers[0]


def backward_depth(frames: list[FrameType]) -> int:
    """How many backward passes these frames have begun."""
    return sum([frame.f_code.co_name == "_engine_run_backward" for frame in frames])


def is_in_vmap(frames: list[FrameType]) -> bool:
    return any([frame.f_code.co_name == "vmap_impl" for frame in frames])


COMPILED_BACKWARD = "CompiledFunctionBackward"


def saved_result(node: Any) -> Tensor:
    result: Tensor = node._saved_result
    return result


def applies_function(code: CodeType | None) -> bool:
    """Whether this is the code that saves a custom function's tensors. Torch 2.16 has it in C++."""
    return code is not None and code.co_qualname == "Function.apply"


CHECKPOINTING = "torch.utils.checkpoint"
WRAPPING_FUNCTIONS = CHECKPOINTING, "torch._functorch."
"""The modules of custom functions that keep no address, and whose contexts lead to whole models."""


def function_of(context: Any) -> type:
    function: type = context._forward_cls
    return function


def is_latest_result(tensor: Tensor) -> bool:
    """Whether its backward node is the last that this thread has made."""
    node: Any = tensor.grad_fn
    return node is not None and node._sequence_nr() + 1 >= _C._autograd._get_sequence_nr()


def is_marked(tensor: Tensor) -> bool:
    """Whether it has attributes, beside the hints that compiled code leaves on dynamic shapes."""
    return any([not name.startswith("_dynamo_") for name in vars(tensor)])


def saves_checkpoint_inputs(code: CodeType | None) -> bool:
    """In torch 2.13, checkpointing saves its inputs with no node of its own."""
    return code is not None and code.co_qualname.startswith("_CheckpointFrame.save_inputs")


def saved_tensor_hooks() -> Any:
    """This thread's innermost pair of `saved_tensors_hooks`, or None. The engine's are not one."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def packed(context: Any) -> list[Any]:
    """What the hooks made of each tensor that a custom function saved."""
    return [saved and saved.data for saved in context._raw_saved_tensors]


MODULE_CALL = torch.nn.Module._call_impl.__code__
"""On the stack once for each module that is being called, with the module as `self`."""
children_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")
"""The public walks hash each module, which not all allow, and run the user's overrides."""


save_to_archive = torch.serialization._save
"""It pickles the object, and then gives each storage to the archive's `write_record`."""


def allocations(profile: Any) -> list[int]:
    """The signed sizes of all that a finished profile saw the CPU allocate and free, in order."""
    events = [
        event
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name == "CPU"
    ]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


# Optimizers


def wrap_running_step(wrap: Callable[[Any], Any]) -> None:
    """Called by a step's pre-hook: that step, and all later ones of its class, get the wrapper.

    No hook runs after a step that fails, and a scheduler keeps the method that it first found. So
    this replaces the function that PyTorch's own wrapper is about to call.
    """
    frame = sys._getframe(2)
    variables = frame.f_locals
    step = variables.get("func")
    if step is not None and not getattr(step, "__module__", "").startswith("elbowroom."):
        variables["func"] = wrap(step)
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Whether something runs as soon as its gradient is complete, such as an optimizer."""
    return bool(leaf._post_accumulate_grad_hooks)


def gatherer_of(optimizer: object) -> object:
    """The method by which PyTorch's optimizers list a group's tensors, and make their state."""
    return getattr(type(optimizer), "_init_group", None)


def is_caching() -> bool:
    """Whether CUDA's caching allocator is on. Before torch 2.12, nothing tells."""
    return bool(getattr(_C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)())


# For the leak tools

TensorBase: Any = _C.TensorBase
"""Its descriptors read a tensor whatever a subclass overrides."""
base_of: Callable[[Tensor], Tensor | None] = TensorBase._base.__get__
version_of: Callable[[Tensor], int] = TensorBase._version.__get__
BASE = "._base"
STORAGE: Any = _C.StorageBase
FUNCTION_BASE: type = _C._FunctionBase
SAVED_PREFIX = "_raw_saved_"
"""A node's attributes that give what it saved without running an unpack hook."""


class _Gate:
    """Stands for autograd's engine, and makes other threads wait for it."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.opened = engine, threading.Event()
        self._process, self._thread = os.getpid(), threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if os.getpid() == self._process and threading.get_ident() != self._thread:
            self.opened.wait()
        return getattr(self.engine, name)


@contextmanager
def no_new_backward() -> Iterator[bool]:
    """Other threads start no backward pass meanwhile. Gives whether one is in a pass already."""
    home: Any = torch.autograd.Variable
    gate = _Gate(home._execution_engine)
    try:
        home._execution_engine = gate
        yield _is_backward_elsewhere()
    finally:
        gate.opened.set()
        while type(top := home._execution_engine) is _Gate and top.opened.is_set():
            home._execution_engine = top.engine


def _is_backward_elsewhere() -> bool:
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    frames = [frame for top in tops.values() for frame, _ in traceback.walk_stack(top)]
    return backward_depth(frames) > 0


def node_types() -> list[type]:
    built_in = [cls for cls in vars(_C._functions).values() if isinstance(cls, type)]
    return [FUNCTION_BASE, *built_in]


def checkpoint_types() -> list[type]:
    module = sys.modules.get("torch.utils.checkpoint")
    return [] if module is None else [module._CheckpointFrame]


def checkpoint_inputs(frame: object) -> list[tuple[str, object]]:
    """What a non-reentrant checkpoint keeps in C++, with the way to each."""
    saved = enumerate(vars(frame).get("saved_args", ()))
    kept = [(at, one) for at, one in saved if type(one) is _C._autograd.SavedTensor]
    return [(f".saved_args[{at}].data", one.data) for at, one in kept]


def unwrapped(tensor: Tensor) -> Tensor | None:
    """What a tensor of `torch.func` stands for."""
    wrapped = _C._functorch.is_functorch_wrapped_tensor(tensor)
    return _C._functorch.get_unwrapped(tensor) if wrapped else None


def has_python_kernels(tensor: Tensor) -> bool:
    return bool(_dispatch_keys(tensor).has(_Key.Python))


def opaque_memory(tensor: Tensor) -> tuple[int, int]:
    """The address and bytes of an MKL-DNN tensor."""
    return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)


def around_forward(module: torch.nn.Module) -> list[object]:
    """What else a call of the module runs: its hooks, and the result of `module.compile()`."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [*hooks, module._compiled_call_impl, vars(module).get("_forward")]


def empty_pinned_cache() -> None:
    _C._host_emptyCache()
