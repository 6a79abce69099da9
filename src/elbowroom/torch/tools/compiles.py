"""PyTorch's tensors, modules and pytrees for compile caches, and its compiles for the watch."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from elbowroom.devices.adapters import shaped
from elbowroom.torch import private

COMPILER = private.DYNAMO
_FACTS = "shape", "dtype", "device", "layout", "requires_grad"


def array_facts(value: object) -> Sequence[str]:
    """The attributes that a compiled function depends on, or none if this is no tensor."""
    if not issubclass(type(value), Tensor):
        return ()
    return (*_FACTS, "placements", "device_mesh") if hasattr(value, "placements") else _FACTS


def node_readers(value: object) -> tuple[Callable[[Any], Any], Callable[[Any], list[str]]] | None:
    """For a registered type, what gives its children and static data, and the children's names."""
    node = private.TREES.get(type(value))
    return None if node is None else (node.flatten_fn, partial(_labels, node))


def _labels(node: Any, value: object) -> list[str]:
    if node.flatten_with_keys_fn is None:
        return [f"[{index}]" for index in range(len(node.flatten_fn(value)[0]))]
    return [str(key) for key, _ in node.flatten_with_keys_fn(value)[0]]


def module_state(root: Module) -> dict[str, object]:
    """What `.to()`, `.eval()`, freezing and swapping a layer change."""
    state: dict[str, object] = {}
    for path, module in root.named_modules():
        mode = "train" if module.training else "eval"
        state[path and f".{path}"] = (
            f"{type(module).__name__}({module.extra_repr()}) in {mode} mode"
        )
    for name, tensor in chain(root.named_parameters(), root.named_buffers()):
        state[f".{name}"] = "uninitialized" if is_lazy(tensor) else _describe(tensor)
    return state


def _describe(tensor: Tensor) -> str:
    trained = ", requiring a gradient" if tensor.requires_grad else ""
    return f"{shaped(tensor.dtype, tensor.shape)} on {tensor.device}{trained}"


never_compiled = private.never_compiled


def listening(report: Callable[..., None]) -> AbstractContextManager[None]:
    """Call `report` after each compile. Dynamo must have been imported."""
    return private.after_each_compile(partial(_tell, report))


def _tell(report: Callable[..., None], frame: private.Converted) -> None:
    code, name = frame.code, frame.code.co_qualname.rpartition("<locals>.")[2]
    line: object = code.co_firstlineno
    if (resumed := private.resumed(code)) is not None:
        name, line = f"{resumed[0]} after a graph break", resumed[1]
    # Dynamo puts the number of the compile before its reason, and source lines and advice after.
    guard = re.sub(r"^\d+/\d+: ", "", frame.failed_guard).partition("\n")[0].partition("  #")[0]
    variables = frame.variables
    if private.is_shared(code):
        guard = guard if guard.startswith("GLOBAL_STATE") else ""  # it may be another module's
        if isinstance(frame.function, Module):
            variables = {"self": frame.function} | variables
    report(
        "torch",
        frame.seconds,
        function=frame.function,
        source=(name, f"{code.co_filename}:{line}"),
        kwargs={label: (value, True) for label, value in variables.items()},
        cause=guard and f"Dynamo's guard failed: {guard.strip()}",
        can_raise=not frame.swallows_errors,
    )
