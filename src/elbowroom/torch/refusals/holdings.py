"""What holds the memory as a step is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Holdings, Kept
from elbowroom.torch import private
from elbowroom.torch.engine import is_absent
from elbowroom.torch.parts import state_of
from elbowroom.torch.refusals.steps import Step

_KINDS = {
    Reason.WEIGHT: "weights",
    Reason.STATE: "rest",
    Reason.EXISTING: "rest",
    Reason.EARLIER: "rest",
}


def holdings(step: Step, kept: list[Kept], level: int) -> Holdings:
    """The engine knows only the tensors that the block has used, and not whose they are."""
    owned: dict[str, Sequence[Tensor | None]] = {
        "state": [one for each in step.all_optimizers for one in state_of(each, list(each.state))],
        "gradients": [one.grad for one in step.all_weights if one.is_leaf],
        "weights": step.all_weights,
    }
    known = {
        private.address(one): (kind, one.nbytes)
        for kind, tensors in owned.items()
        for one in step.parts(tensors)
        if not is_absent(one)
    }
    sums: Counter[str] = Counter()
    for one in kept:
        kind = _KINDS.get(Reason(one.reason), "activations" if step.is_running else "rest")
        if one.reason == Reason.GRADIENT and not step.backward:
            kind = "gradients"
        sums[known.pop(one.address, (kind,))[0]] += one.nbytes
    for kind, nbytes in known.values() if step.counts_all else ():
        sums[kind] += nbytes
    del sums["rest"]
    return Holdings(**sums, rest=max(level - sums.total(), 0))
