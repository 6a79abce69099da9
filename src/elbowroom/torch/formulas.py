"""PyTorch's backward formulas take other paths under any dispatch mode. This undoes that."""

from __future__ import annotations

from functools import partial
from types import FrameType

import torch
from torch import Tensor

from elbowroom.planning.values import Need
from elbowroom.torch import private
from elbowroom.torch.operators import SCATTERING_NODES
from elbowroom.torch.wrappers import Listener

_UNSEEN_TENSORS = 8
"""How many of its input's size a formula may hold at once, while no mode counts them."""


def scatters_into_new_zeros(caller: FrameType | None) -> bool:
    """Whether such a formula is calling, and not a hook of the user's that runs in its node."""
    return (
        type(private.running_node()).__name__ in SCATTERING_NODES
        and (caller is None or caller.f_code is private.RUN_BACKWARD)
        and not torch.is_grad_enabled()
        and not private.in_transform()
    )


def run_backward_without_mode(result: Tensor, input_elements: int) -> None:
    if (node := private.base(result).grad_fn) is not None:
        nbytes = _UNSEEN_TENSORS * input_elements * result.itemsize
        node.register_prehook(partial(_step_aside, str(result.device), nbytes))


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
