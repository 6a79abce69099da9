"""What holds the memory as a step is refused."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import filterfalse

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
    # By address, then by kind and offset, since views share an address.
    known: defaultdict[int, dict[tuple[str, int], int]] = defaultdict(dict)
    for kind, tensors in owned.items():
        for tensor in filterfalse(is_absent, step.on_device(tensors)):
            known[private.address(tensor)][kind, int(tensor.storage_offset())] = tensor.nbytes
    sums: Counter[str] = Counter()
    for one in kept:
        if views := known.pop(one.address, None):
            kind, _ = max(views, key=views.__getitem__)
        elif one.reason == Reason.GRADIENT and not one.is_passing:
            kind = "gradients"  # an earlier backward's, or a bucket of DDP's
        else:
            kind = _KINDS.get(Reason(one.reason), "activations" if step.is_running else "rest")
        sums[kind] += one.nbytes
    for views in known.values() if step.counts_all else ():
        for (kind, _), nbytes in views.items():
            sums[kind] += nbytes
    del sums["rest"]
    return Holdings(**sums, rest=max(level - sums.total(), 0))
