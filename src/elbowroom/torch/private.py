"""Every private PyTorch call that elbowroom makes. Checked against torch 2.11 and 2.13.

Each of these would be retired by a public equivalent; none has one today.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C
_Key = _C.DispatchKey
_F = TypeVar("_F", bound=Callable[..., Any])

Operator = Any
"""An `OpOverload`, or a higher-order operator."""

no_torch_function: Callable[[], Any] = _C.DisableTorchFunction
no_modes: Callable[[], Any] = _C._DisableTorchDispatch
backward_id: Callable[[], int] = _C._current_graph_task_id
"""The backward pass that this thread is running, or -1."""
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
modes_below: Callable[[], int] = _C._len_torch_dispatch_stack
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_flagged: Callable[[Tensor], bool] = _C._is_cow_tensor


def never_compiled(function: _F) -> _F:
    """Keep Dynamo out of a function and its callees, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


# Tensors and storages


class Kind(NamedTuple):
    dense: bool
    """An ordinary strided tensor with a storage of its own: not sparse, nested, or a subclass."""
    conj: bool
    neg: bool


_DENSE_KEYS = {"CPU", "CUDA", "ADInplaceOrView", "Conjugate", "Negative", "Named"} | {
    feature + device for feature in ("Autograd", "Autocast") for device in ("CPU", "CUDA")
}
_kinds: dict[int, Kind] = {}
_dispatch_keys = _C._dispatch_keys


def kind(tensor: Tensor) -> Kind:
    keys = _dispatch_keys(tensor)
    found = _kinds.get(keys.raw_repr())
    if found is None:
        names = set(str(keys).removeprefix("DispatchKeySet(").removesuffix(")").split(", "))
        found = Kind(names <= _DENSE_KEYS, "Conjugate" in names, "Negative" in names)
        _kinds[keys.raw_repr()] = found
    return found


def set_bits(tensor: Tensor, bits: Kind) -> None:
    _C._set_conj(tensor, bits.conj)
    _C._set_neg(tensor, bits.neg)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the bytes of a sparse or nested one."""
    return sparse_parts(tensor) if type(tensor) is Tensor else []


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


flag_ours: Callable[[Tensor], object] = _C.TensorBase._lazy_clone
"""As `flag`, for a storage that is known to come from PyTorch's allocator."""


def flag(tensor: Tensor) -> bool:
    """Mark a storage copy-on-write. With the clone gone at once, nothing will ever be copied."""
    try:
        flag_ours(tensor)
    except RuntimeError:  # memory that PyTorch's allocator does not own
        return False
    return True


def unflag(storage: UntypedStorage) -> None:
    try:
        storage.data_ptr()
    except RuntimeError:  # a thread that has no mode resized the storage while it was flagged
        return


address: Callable[[Tensor], int] = _C._data_address
"""Where a tensor's storage starts. Unlike `data_ptr`, it leaves the flag alone."""


@cache
def shared_empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor with no elements. Its `.data` is a new one, made quickly. Never resize either."""
    with no_modes(), torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def holders(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


version: Callable[[Tensor], int] = attrgetter("_version")


def with_version_of(owner: Tensor, data: Tensor) -> Tensor:
    """A tensor with the storage and layout of `data` that shares the version counter of `owner`."""
    with views_only():
        tensor = owner.detach()
        tensor.data = data
    return tensor


def hollow(tensor: Tensor) -> None:
    """Leave a tensor its version counter, and no data."""
    with views_only():
        tensor.data = shared_empty(tensor.dtype, tensor.device)


def base(tensor: Tensor) -> Tensor:
    found = tensor._base
    return tensor if found is None else found


def hooks_ever() -> int:
    """How many hooks have been registered in this process: on tensors, nodes or modules."""
    return RemovableHandle.next_id


def have_hooks(leaves: list[Tensor]) -> bool:
    kinds = "_backward_hooks", "_post_accumulate_grad_hooks"
    return any([any(map(attrgetter(kind), leaves)) for kind in kinds])


def is_custom(node: Any) -> bool:
    """Whether a backward node is that of a custom function, in Python or C++."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def node_number(tensor: Tensor) -> int:
    """When the tensor's backward node was made on its thread; -1 if it has none."""
    node: Any = tensor.grad_fn
    return -1 if node is None else int(node._sequence_nr())


def made_by_saver(tensor: Tensor) -> bool:
    """Whether the tensor is a result of the custom function that is saving its tensors now."""
    return isinstance(tensor.grad_fn, BackwardCFunction) and tensor.grad_fn.to_save is not None


def is_marked(tensor: Tensor) -> bool:
    """Whether it has attributes, beside the hints that compiled code leaves on dynamic shapes."""
    return any([not name.startswith("_dynamo_") for name in vars(tensor)])


def saves_checkpoint_inputs(code: CodeType | None) -> bool:
    """In torch 2.13, checkpointing saves its inputs with no node of its own."""
    return code is not None and code.co_qualname.startswith("_CheckpointFrame.save_inputs")


def gradient_sizes(node: Any) -> list[tuple[torch.device, int]]:
    """The device and the bytes of each gradient that a node makes."""
    edges = [earlier._input_metadata[index] for earlier, index in node.next_functions if earlier]
    return [(edge.device, math.prod(edge.shape) * edge.dtype.itemsize) for edge in edges]


def packed(context: Any) -> list[Any]:
    """What the hooks made of each tensor that a custom function saved."""
    return [saved and saved.data for saved in context._raw_saved_tensors]


in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
running_node: Callable[[], Any] = _C._current_autograd_node
FUNCTION_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
BACKWARD_ENTRY = torch.autograd, "_engine_run_backward"
"""What `backward` and `grad` both call, and look up each time."""
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
MODULE_CALL = torch.nn.Module._call_impl.__code__
"""On the stack once for each module that is being called, with the module as `self`."""
children_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")
"""The public walks hash each module, which not all allow, and run the user's overrides."""


def buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, with the buffers that are None."""
    return module._buffers


def allocations(profile: Any) -> list[int]:
    """The signed sizes of all that a finished profile saw the CPU allocate and free, in order."""
    events = [
        event
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name == "CPU"
    ]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


INDUCTOR_ALLOCATORS = {"cpu": "empty_strided_cpu", "cuda": "empty_strided_cuda"}
INDUCTOR_RUNTIME = _C._dynamo.guards
"""Has those allocators, with a leading underscore. Generated modules copy them at import."""


def inductor_modules() -> list[Any]:
    cache = sys.modules.get("torch._inductor.codecache")
    return list(cache.PyCodeCache.modules) if cache and hasattr(cache, "PyCodeCache") else []


# Operators


def schema(operator: Operator) -> Any:
    """None for a higher-order operator."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


def entry(operator: Operator) -> Callable[..., Any]:
    """Calls the operator with one Python frame less."""
    return operator._op if type(operator) is torch._ops.OpOverload else operator


def has_kernel(operator: Operator, key: str) -> bool:
    name = operator.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def decompose(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Run the C++ kernel of a composite operator."""
    return operator._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def conv_backend(*args: Any) -> str:
    return str(_C._select_conv_backend(*args).name)


def raw_stream(device: torch.device) -> int:
    return int(_C._cuda_getCurrentRawStream(device.index))


def _keys(*names: str) -> Any:
    keys = _C.DispatchKeySet(getattr(_Key, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(_Key, name))
    return keys


_ABOVE_MODES = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python)
_LAZY_BITS = _keys("Conjugate", "Negative", "ZeroTensor")
_VERSIONS = _keys("ADInplaceOrView")
_DEFAULT_INCLUDE = _keys("BackendSelect", "ADInplaceOrView")
_BACKEND_ONLY = _ABOVE_MODES - _LAZY_BITS
_VIEWS_ONLY = _ABOVE_MODES - _VERSIONS
"""With the conjugate key on, even assigning to `.data` makes a resolved copy."""


def backend_only() -> Any:
    """A guard under which operators go straight to their kernels: no autograd, autocast or mode."""
    return _C._ForceDispatchKeyGuard(_DEFAULT_INCLUDE, _BACKEND_ONLY)


def views_only() -> Any:
    """As `backend_only`, but views share version counters. It can be entered again once left."""
    return _C._ForceDispatchKeyGuard(_DEFAULT_INCLUDE, _VIEWS_ONLY)


def as_without_mode(versions: bool, autocast: tuple[str, ...]) -> Any:
    """A guard that gives a kernel's inner calls back what a mode's handler switches off.

    They obey conjugate bits again; with `versions` their writes bump version counters; and the
    keys in `autocast` apply to them if they did to the outer call.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_BITS
    if versions:
        excluded = excluded - _VERSIONS
    if autocast:
        with _C._RestorePythonTLSSnapshot():
            outside = _C._dispatch_tls_local_exclude_set()
        for name in autocast:
            if not outside.has(getattr(_Key, name)):
                excluded = excluded - _keys(name)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


# Process-wide settings that change what a kernel computes


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    not_for_matmul: bool = False


def _switch(name: str) -> Setting:
    setter = getattr(_C, f"_set_{name}")
    return Setting(
        getattr(_C, f"_get_{name}"),
        lambda value: setter(*value) if isinstance(value, tuple) else setter(value),
        name.startswith(("nnpack", "cudnn", "linalg")),
    )


def _precision(backend: str, operator: str) -> Setting:
    return Setting(
        partial(_C._get_fp32_precision_getter, backend, operator),
        partial(_C._set_fp32_precision_setter, backend, operator),
        operator != "matmul",
    )


GRAD_MODE = Setting(torch.is_grad_enabled, _C._set_grad_enabled)
DETERMINISM = [
    Setting(
        _C._get_deterministic_algorithms,
        lambda on: _C._set_deterministic_algorithms(
            on, warn_only=_C._get_deterministic_algorithms_warn_only()
        ),
    ),
    Setting(
        _C._get_deterministic_algorithms_warn_only,
        lambda on: _C._set_deterministic_algorithms(
            _C._get_deterministic_algorithms(), warn_only=on
        ),
    ),
]
LIBRARY_SETTINGS = {
    "cpu": [
        *map(_switch, ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")),
        _switch("cpu_allow_fp16_reduced_precision_reduction"),
        *(_precision("mkldnn", operator) for operator in ("matmul", "conv", "rnn")),
    ],
    "cuda": [
        *map(_switch, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
        *map(_switch, ("blas_preferred_backend", "linalg_preferred_backend")),
        _switch("cublas_allow_fp16_reduced_precision_reduction"),
        _switch("cublas_allow_bf16_reduced_precision_reduction"),
        _switch("cublas_allow_fp16_accumulation"),
        *(_precision("cuda", operator) for operator in ("matmul", "conv", "rnn")),
    ],
}


# The stacks of dispatch modes and saved-tensor hooks. Ours go at the bottom of each: there the mode
# sees the operators that really run, the user's hooks win, and blocks can end in any order.


class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does it for less

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class Tripwire(TorchFunctionMode):
    """Notices any call to PyTorch from Python. Kernels and backward formulas pass it by."""

    def trip(self) -> None:
        raise NotImplementedError

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.trip()
        return func(*args, **(kwargs or {}))


def trip_wires() -> None:
    """For calls that no torch function mode hears of."""
    if _C._is_torch_function_mode_enabled():
        for index in range(_C._len_torch_function_stack()):
            if isinstance(mode := _C._get_function_stack_at(index), Tripwire):
                mode.trip()


def can_lay_wires() -> bool:
    return not _C._is_torch_function_all_disabled()


def _restack_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    stack = [_C._pop_torch_dispatch_stack(None) for _ in range(modes_below())]
    for mode in change(stack[::-1]):
        _C._push_on_torch_dispatch_stack(mode)


def our_mode() -> Any:
    """Autograd carries the stack to its own threads, so this works in backward too."""
    stack = (_C._get_dispatch_stack_at(index) for index in range(modes_below()))
    return next((mode for mode in stack if isinstance(mode, Mode)), None)


def install_mode(mode: Mode) -> None:
    _restack_modes(lambda stack: [mode, *stack])


def reinstall_mode(mode: Mode) -> None:
    _restack_modes(lambda stack: [mode, *(other for other in stack if other is not mode)])


def remove_mode() -> None:
    _restack_modes(lambda stack: [mode for mode in stack if not isinstance(mode, Mode)])


@contextmanager
def pushed(mode: Mode) -> Iterator[None]:
    """Let a mode see the operators that its own handler calls."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
HOOK_SWITCHES = _C._autograd, "_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"


def _restack_hooks(change: Callable[[list[Hooks]], list[Hooks]]) -> list[Hooks]:
    stack: list[Hooks] = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.insert(0, hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    for hooks in change(stack):
        _C._autograd._push_saved_tensors_default_hooks(*hooks)
    return stack


def install_hooks(hooks: Hooks) -> None:
    if _C._autograd._saved_tensors_hooks_is_enabled():
        _restack_hooks(lambda stack: [hooks, *stack])


def remove_hooks(hooks: Hooks) -> bool:
    return hooks in _restack_hooks(lambda stack: [other for other in stack if other != hooks])


def top_hooks() -> Hooks | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[no-any-return]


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
    frames = _C._dynamo.eval_frame
    if codes is None:
        torch._dynamo.reset_code_caches()
        return []
    # What follows a graph break is compiled as a function of its own.
    resumes = sys.modules["torch._dynamo.resume_execution"].ContinueExecutionCache.cache
    codes = list(codes)
    for code in codes:
        codes += resumes.get(code, {}).values()
    known = [code for code in codes if frames._debug_get_cache_entry_list(code)]
    for code in known:
        frames.reset_code(code)
    return known


def empty_pinned_cache() -> None:
    _C._host_emptyCache()


# For compile caches and the watch on compiles

TREES: dict[type, Any] = _pytree.SUPPORTED_NODES
DYNAMO = "torch._dynamo"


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
