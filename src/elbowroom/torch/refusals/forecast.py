"""The budget that a refused step needs as a whole: forward, backward and the optimizer's update."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.optim import Optimizer

from elbowroom.planning.backward import moments
from elbowroom.report.refusal import Holdings
from elbowroom.torch.parts import weights_of
from elbowroom.torch.refusals.breaches import HOPELESS, Breach
from elbowroom.torch.refusals.optimizers import needs
from elbowroom.torch.refusals.steps import Step, is_distributed, managers
from elbowroom.torch.reports import CHECKPOINT, HOOKS, unmanaged_in

_MARGINS = {"cpu": (4 << 10, 32 << 20), "cuda": (64 << 20, 192 << 20)}
"""Under `extra` and under a `limit`. On a card, each thread's first product takes a workspace."""
_SLACK = 1.02
_UNSEEN = "the rest of the block has not run"
_BACKWARD = 1.5
"""What an operator's backward needs, over its forward: a gradient beside its input and result."""


class Forecast(NamedTuple):
    gradients: int
    state: int
    """These two are still to be made."""
    fixed: int
    """All but activations, once those two are there."""
    floor: int
    """No smaller budget can fit, if they come."""
    needed: int
    """For all that is known of the step."""
    doubt: str | None
    """Why the step may need more."""


class _Update(NamedTuple):
    state: int = 0
    scratch: int = 0
    doubt: str | None = None


def forecast(step: Step, block: Any, breach: Breach, held: Holdings, passing: int) -> Forecast:
    """`passing` are the bytes among the activations that are gradients on their way."""
    ceiling, update = block.ceilings[breach.ceiling], _update(step)
    gradients = 0 if step.update else step.size(*[w for w in step.trained if w.grad is None])
    if not (step.all_weights or step.backward):  # such as in the loss, which is in no module
        gradients = block.awaited_bytes
    here = breach.least or ceiling.size + 1
    if step.counts_all and not step.update:  # from the second step on, the state is there all along
        here += update.state
    fixed = held.total - held.activations + gradients + update.state
    floor, guess = max(here, fixed), int(_BACKWARD * (held.activations + breach.nbytes))
    if step.update:
        working, doubt = max(step.update.working, block.working_bytes), update.doubt
    elif step.backward:
        working = held.activations - passing + _rest_of_backward(step, block, gradients)
        if doubt := _doubt_of_backward(step, block):
            working = max(working, guess - gradients)
        if is_distributed():  # buckets, and what collectives gather
            working += step.size(*step.trained)
        doubt = doubt or update.doubt
    elif step.is_running or gradients:
        # Under `extra`, little else is there by the time that all gradients are.
        working = guess if step.counts_all else max(guess - gradients, guess // 3)
        doubt = "the step has not reached its backward" if gradients or block.training else _UNSEEN
    elif step.counts_all:
        working, doubt = 0, _UNSEEN
    else:
        return Forecast(0, 0, fixed, floor, floor, _UNSEEN)
    needed = max(here, fixed + max(working, update.scratch))
    if breach.kind == HOPELESS:
        needed = max(needed, here + working)
    elif doubt and not (step.is_running or gradients or update.state):
        needed = max(needed, here + block.tensors.level // 2)  # or each try would gain one tensor
    margin = _MARGINS[step.device.type][step.counts_all] + ceiling.gauge.surprise
    return Forecast(gradients, update.state, fixed, floor, int(needed * _SLACK) + margin, doubt)


def _doubt_of_backward(step: Step, block: Any) -> str | None:
    assert step.backward
    if {HOOKS, CHECKPOINT} & set(unmanaged_in(block)):
        return "nothing tells what checkpoints and saved-tensor hooks will bring back"
    if is_distributed():
        return "nothing tells what collectives need"
    return step.backward.doubt


def _rest_of_backward(step: Step, block: Any, gradients: int) -> int:
    """What it needs beside all the gradients. A weight may be cast, reordered or fetched."""
    assert step.backward
    rest, weight = moments(step.backward.nodes, step.backward.running), int(block.largest_weight)
    if step.backward.has_sparse:  # such a table is only read by rows
        weight = max(map(step.size, step.trained), default=0)
    if not (step.counts_all or step.backward.has_custom):
        return max(map(sum, rest)) + weight - gradients
    # What has run may come again beside all the gradients: in a like layer, or in the next step.
    return max(max([one.working for one in rest]) + weight, int(block.working_bytes))


def _update(step: Step) -> _Update:
    total = _Update()
    for optimizer in step.optimizers:
        state, scratch = needs(optimizer, step.trained, step.size)
        doubt = f"nothing tells what {type(optimizer).__name__} needs" if scratch is None else None
        scratch = scratch or 0
        if step.manages_all or is_managed(optimizer):  # only a piece of its state is on the device
            state, scratch = 0, scratch + 3 * max(map(step.size, weights_of(optimizer)), default=0)
        total = _Update(total.state + state, max(total.scratch, scratch), total.doubt or doubt)
    return total


def is_managed(optimizer: Optimizer) -> bool:
    return optimizer in managers and managers[optimizer]() is not None
