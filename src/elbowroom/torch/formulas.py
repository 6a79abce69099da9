"""Some of PyTorch's formulas take other paths under any dispatch mode. This undoes that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from elbowroom.planning.trace import Need
from elbowroom.planning.values import nothing
from elbowroom.torch import private
from elbowroom.torch.calls import Call
from elbowroom.torch.operators import MODE_SENSITIVE_NODES, SCATTERING_NODES, traits_of
from elbowroom.torch.wrappers import Listener

_aten = torch.ops.aten
_CROSS_ENTROPY = torch.nn.functional.cross_entropy.__code__
_UNSEEN_TENSORS = 8
"""How many of its input's size a formula may hold at once, while no mode counts them."""


class Detours:
    """Follows one thread's operators, and puts back those that plain PyTorch would have called."""

    def __init__(self) -> None:
        self._sensitive_nodes = MODE_SENSITIVE_NODES
        self._class_weights: Callable[[], Tensor | None] = nothing
        self._ignored: Tensor | None = None

    @contextmanager
    def during_backward(self, roots: Iterable[Any]) -> Iterator[None]:
        """Have the mode-sensitive nodes below `roots`, tensors or edges, run with no mode."""
        with ExitStack() as hooks:
            for node in nodes_below(roots):
                if type(node).__name__ in self._sensitive_nodes:
                    hooks.callback(node.register_prehook(_step_aside).remove)
            node = None
            yield

    def run(self, call: Call, caller: FrameType | None, run: Callable[[Call], Any]) -> Any:
        """`caller` is the Python code that led to the call. Autograd's own threads have none."""
        traits, code = call.traits, caller and caller.f_code
        if code is _CROSS_ENTROPY:
            return self._in_cross_entropy(call, run)
        if traits.in_place_twin and code in (None, private.RUN_BACKWARD) and _scatters_into_zeros():
            return run(Call(traits_of(traits.in_place_twin), call.args, call.kwargs))
        if traits.writes and _hides_a_sensitive_node(call):
            self._sensitive_nodes |= {"CopySlices"}
        return run(call)

    def _in_cross_entropy(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """With label smoothing, it sums the class weights of the targets that are not ignored.

        Plain PyTorch leaves the others out. Under a mode it zeroes them, which reorders the sum.
        """
        name = call.traits.name
        if call.tensors and call.tensors[0] is self._class_weights():
            if name == "masked_fill":
                self._ignored = call.tensors[1]
            elif name == "sum" and self._ignored is not None:
                weights, ignored, self._ignored = call.tensors[0], self._ignored, None
                counted = run(Call(traits_of(_aten.bitwise_not.default), (ignored,), {}))
                weights = run(Call(traits_of(_aten.masked_select.default), (weights, counted), {}))
                call = Call(call.traits, (weights,), call.kwargs)
        result = run(call)
        if name == "gather":
            self._class_weights = ref(result)
        return result


def nodes_below(roots: Iterable[Any]) -> Iterator[Any]:
    """The backward nodes that can be reached from tensors or edges."""
    todo = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen = {None, *todo}
    while todo:
        if (node := todo.pop()) is not None:
            yield node
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    todo.append(earlier)


def _scatters_into_zeros() -> bool:
    return (
        type(private.running_node()).__name__ in SCATTERING_NODES
        and not torch.is_grad_enabled()
        and not private.in_transform()
    )


def _hides_a_sensitive_node(call: Call) -> bool:
    """The node of a write through a view is wrapped in one that does not tell its name."""
    target, value = call.args[0], call.argument("value")
    sensitive = call.traits.name == "cumprod" or (isinstance(value, Tensor) and value.requires_grad)
    return sensitive and private.base(target) is not target and torch.is_grad_enabled()


@private.never_compiled
def _step_aside(gradients: object) -> None:
    listener: Listener | None = private.our_mode()
    if listener is None:
        return

    def count(made: tuple[Tensor | None, ...], given: object) -> None:
        hook.remove()
        for gradient in made:
            if gradient is not None:
                listener.allocated(gradient)

    node = private.running_node()
    for device, nbytes in private.gradient_sizes(node):
        listener.allocating(str(device), Need(0, _UNSEEN_TENSORS * nbytes))
    hook = node.register_hook(count)
    private.remove_mode()  # autograd puts it back after this node
