"""Some of PyTorch's formulas take other paths under any dispatch mode. This undoes that."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from elbowroom.planning.values import Need, nothing
from elbowroom.torch import private
from elbowroom.torch.calls import Call, results
from elbowroom.torch.operators import SCATTERING_NODES, traits_of
from elbowroom.torch.wrappers import Listener

_aten = torch.ops.aten
_CROSS_ENTROPY = torch.nn.functional.cross_entropy.__code__
_UNSEEN_TENSORS = 8
"""How many of its input's size a formula may hold at once, while no mode counts them."""


class Detours:
    """Follows one thread's operators, and puts back those that plain PyTorch would have called."""

    def __init__(self) -> None:
        self.pending: tuple[list[Tensor], int] | None = None
        """The results of a mode-sensitive operator, and the elements of its input."""
        self._class_weights: Callable[[], Tensor | None] = nothing
        self._ignored: Tensor | None = None

    def mark_pending(self) -> None:
        """A result gets its node only after the handler has returned, so this comes a call late."""
        made, elements = self.pending or ([], 0)
        self.pending = None
        for result in made:
            if (node := private.base(result).grad_fn) is not None:
                nbytes = _UNSEEN_TENSORS * elements * result.itemsize
                node.register_prehook(partial(_step_aside, str(result.device), nbytes))
                return

    def run(self, call: Call, caller: FrameType | None, run: Callable[[Call], Any]) -> Any:
        """`caller` is the Python code that led to the call. Autograd's own threads have none."""
        traits, code = call.traits, caller and caller.f_code
        if code is _CROSS_ENTROPY:
            return self._in_cross_entropy(call, run)
        if traits.in_place_twin and code in (None, private.RUN_BACKWARD) and _scatters_into_zeros():
            return run(Call(traits_of(traits.in_place_twin), call.args, call.kwargs))
        result = run(call)
        if traits.mode_sensitive and torch.is_grad_enabled():
            self.pending = results(result), call.tensors[0].numel()
        return result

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


def _scatters_into_zeros() -> bool:
    return (
        type(private.running_node()).__name__ in SCATTERING_NODES
        and not torch.is_grad_enabled()
        and not private.in_transform()
    )


@private.never_compiled
def _step_aside(device_name: str, nbytes: int, gradients: object) -> None:
    listener: Listener | None = private.our_mode()
    if listener is None:
        return

    def count(made: tuple[Tensor | None, ...], given: object) -> None:
        hook.remove()
        for gradient in made:
            if gradient is not None:
                listener.allocated(gradient)

    listener.allocating(device_name, Need(0, nbytes))
    hook = private.running_node().register_hook(count)
    private.remove_mode()  # autograd puts it back after this node
