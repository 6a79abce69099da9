"""The budget that a refused step needs as a whole: forward, backward and the optimizer's update."""

from __future__ import annotations

from typing import Any, NamedTuple

from elbowroom.planning.backward import moments
from elbowroom.report.refusal import Holdings
from elbowroom.torch.managers import is_managed
from elbowroom.torch.parts import weights_of
from elbowroom.torch.refusals.breaches import HOPELESS, Breach
from elbowroom.torch.refusals.graphs import Backward
from elbowroom.torch.refusals.optimizers import needs, only_forwards
from elbowroom.torch.refusals.steps import Step, is_distributed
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
    margin: int
    """The part of `needed` that is for memory which no tensor has."""


class _Update(NamedTuple):
    state: int = 0
    scratch: int = 0
    doubt: str | None = None


class _Activations(NamedTuple):
    """The room that they need beside all the gradients."""

    nbytes: int
    doubt: str | None


def forecast(step: Step, block: Any, breach: Breach, held: Holdings, in_flight: int) -> Forecast:
    """`in_flight` are the bytes among the activations that are gradients on their way."""
    ceiling = block.ceilings[breach.ceiling]
    update, gradients = _update(step), _gradients(step, block)
    here = breach.least or ceiling.size + 1
    if step.counts_all and not step.update:  # from the second step on, the state is there all along
        here += update.state
    fixed = held.total - held.activations + gradients + update.state
    floor, guess = max(here, fixed), int(_BACKWARD * (held.activations + breach.nbytes))
    if step.update:
        room = _Activations(max(step.update.working, block.working_bytes), update.doubt)
    elif step.backward:
        room = _in_backward(step, block, held.activations - in_flight, gradients, guess)
    elif step.is_running or gradients:
        room = _in_forward(step, block, gradients, guess)
    elif step.counts_all:
        room = _Activations(0, _UNSEEN)
    else:
        return Forecast(0, 0, fixed, floor, floor, _UNSEEN, 0)
    needed, doubt = max(here, fixed + max(room.nbytes, update.scratch)), room.doubt or update.doubt
    if breach.kind == HOPELESS:
        needed = max(needed, here + room.nbytes)
    elif doubt and not (step.is_running or gradients or update.state):
        needed = max(needed, here + block.tensors.level // 2)  # or each try would gain one tensor
    margin = _MARGINS[step.device.type][step.counts_all] + ceiling.gauge.surprise
    needed = int(needed * _SLACK) + margin
    return Forecast(gradients, update.state, fixed, floor, needed, doubt, margin)


def _gradients(step: Step, block: Any) -> int:
    """The bytes of those that are still to be made."""
    if step.update:
        return 0
    if not step.knows_weights:
        return int(block.expected_gradients)
    return step.size(*[weight for weight in step.trained if weight.grad is None])


def _in_forward(step: Step, block: Any, gradients: int, guess: int) -> _Activations:
    # Under `extra`, little else is there by the time that all gradients are.
    nbytes = guess if step.counts_all else max(guess - gradients, guess // 3)
    trains = gradients or block.in_step
    return _Activations(nbytes, "the step has not reached its backward" if trains else _UNSEEN)


def _in_backward(step: Step, block: Any, kept: int, gradients: int, guess: int) -> _Activations:
    """`kept` are the bytes of the activations that could not be evicted."""
    assert step.backward
    nbytes = kept + _rest_of_backward(step, step.backward, block, gradients)
    if {HOOKS, CHECKPOINT} & set(unmanaged_in(block)):
        doubt: str | None = "nothing tells what checkpoints and saved-tensor hooks will bring back"
    else:
        doubt = "nothing tells what collectives need" if is_distributed() else step.backward.doubt
    if doubt:
        nbytes = max(nbytes, guess - gradients)
    if is_distributed():  # buckets, and what collectives gather
        nbytes += step.size(*step.trained)
    return _Activations(nbytes, doubt)


def _rest_of_backward(step: Step, backward: Backward, block: Any, gradients: int) -> int:
    """What it needs beside all the gradients. A weight may be cast, reordered or fetched."""
    rest, weight = moments(backward.nodes, backward.running), int(block.largest_weight)
    if len(backward.dense_leaves) < len(backward.leaves):  # a sparse table is only read by rows
        weight = max(map(step.size, step.trained), default=0)
    if not (step.counts_all or backward.has_custom):
        return max(map(sum, rest)) + weight - gradients
    # What has run may come again beside all the gradients: in a like layer, or in the next step.
    return max(max([one.working for one in rest]) + weight, int(block.working_bytes))


def _update(step: Step) -> _Update:
    total = _Update(doubt=_doubt_of_others(step))
    for optimizer in step.optimizers:
        state, scratch = needs(optimizer, step.trained, step.size)
        doubt = f"nothing tells what {type(optimizer).__name__} needs" if scratch is None else None
        scratch = scratch or 0
        if step.manages_all or is_managed(optimizer):  # only a piece of its state is on the device
            state, scratch = 0, scratch + 3 * max(map(step.size, weights_of(optimizer)), default=0)
        total = _Update(total.state + state, max(total.scratch, scratch), total.doubt or doubt)
    return total


def _doubt_of_others(step: Step) -> str | None:
    """Optimizers that may take part in the step, and are not counted."""
    for wrapper in step.wrappers:
        if not only_forwards(wrapper):
            return f"nothing tells what {type(wrapper).__name__} needs"
    for other in step.all_optimizers if step.counts_all else ():
        trained = [weight for weight in weights_of(other) if weight.requires_grad]
        if other not in step.optimizers and needs(other, trained, step.size).state:
            return f"another optimizer ({type(other).__name__}) has yet to make its state"
    return None
