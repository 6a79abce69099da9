"""The changes that would help a refused step, each as code and with what it saves."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from elbowroom.core.calls import Call
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import format_at_least, format_size
from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Change, Holdings, Kept
from elbowroom.torch import engine
from elbowroom.torch.managers import is_managed
from elbowroom.torch.parts import sharder_among, state_of, weights_of
from elbowroom.torch.refusals.breaches import HOPELESS, Breach
from elbowroom.torch.refusals.forecast import Forecast
from elbowroom.torch.refusals.optimizers import is_pytorchs
from elbowroom.torch.refusals.steps import Step

_TIERS = {"cpu": "/var/tmp", "cuda": "host"}
_SPARED_SHARE = 0.875
"""Of logits that are made by rows. The rest is for a block of rows and what is made from it."""
_SHAPE = re.compile(r"\w*(\[[^]]*\]).*")
_WORTH_SAYING = 0.1
"""Of the floor, for a change that is not enough by itself."""


class Remedies(NamedTuple):
    movable: int
    """The saved bytes that cannot be recomputed, and that a tier could take."""
    pinned: int
    """The managed bytes that stay in memory for the sake of a pointer."""
    avoidable: int
    """The bytes of logits and their like that `exact=False` would never make whole."""
    making: str
    """The tensor that had been put off and was being made whole, and for which reader."""


class Findings(NamedTuple):
    step: Step
    breach: Breach
    kept: list[Kept]
    held: Holdings
    ahead: Forecast
    remedies: Remedies
    in_flight: int
    """The bytes among the activations that are gradients on their way."""

    @property
    def scope(self) -> str:
        """What the forecast has counted."""
        return "the whole step" if self.step.optimizers else "all of forward and backward"


def changes(
    found: Findings, settings: Settings, size: int, most: int, cause: Change | None
) -> list[Change]:
    """The one that helps most comes first. `most` is the largest budget that the device can give.

    That is one which is enough and trains the same model in the same way, if there is one.
    """
    ahead, call = found.ahead, settings.call

    def ranked(some: Iterator[Change] | list[Change]) -> list[Change]:
        least = max(min(ahead.needed - size, _WORTH_SAYING * ahead.floor), 1)
        return sorted([one for one in some if one.saves >= least], key=lambda one: -one.saves)

    harmless = ranked([*([cause] if cause else []), *(_of_budget(found, call) if call else ())])
    others = ranked(_of_training(found))
    larger = [_larger(found, settings, call, most)] if call and size < ahead.floor <= most else []
    if harmless and harmless[0].saves >= ahead.floor - size + ahead.margin // 4:
        return [*harmless, *larger, *others]
    return [*larger, *sorted([*harmless, *others], key=lambda one: -one.saves)]


def _larger(found: Findings, settings: Settings, call: Call, most: int) -> Change:
    ahead = found.ahead
    # A guess that is too low costs another run, and one that is too high costs nothing.
    wanted = ahead.needed + ahead.needed // 2 * bool(ahead.doubt)
    size = format_at_least(wanted).replace(" ", "") if wanted <= most else f"{most >> 20}MiB"
    code = call.code(**{"limit" if settings.extra is None else "extra": size})
    is_sure = wanted <= most and not ahead.doubt
    return Change(code, f"fits {found.scope}" if is_sure else "may fit the whole step", 0)


def _of_budget(found: Findings, call: Call) -> Iterator[Change]:
    tier = {} if "offload" in call.arguments else {"offload": _TIERS[found.step.device.type]}
    step = found.step
    if step.counts_all and not (step.manages_all or sharder_among([*step.all_weights])):
        yield _managing(found, call, tier)
    if tier and found.breach.kind == HOPELESS:
        yield Change(call.code(**tier), "an offloaded tensor needs no replay", found.ahead.floor)
    elif tier:
        yield _saving(
            call.code(**tier), _spared(found, found.remedies.movable), "that cannot be recomputed"
        )
    if not step.in_custom:
        logits = _spared(found, int(found.remedies.avoidable * _SPARED_SHARE))
        yield _saving(
            call.code(exact=False), logits, "of logits, which are summed in another order"
        )
    small = sum([one.nbytes for one in found.kept if one.reason == Reason.SMALL])
    yield _saving(call.code(min_size=0), _spared(found, small), "of small activations")


def _managing(found: Findings, call: Call, tier: dict[str, str]) -> Change:
    """What is in use has to be on the device: the largest weight, and its state."""
    step = found.step

    def movable(tensors: list[Tensor]) -> list[int]:
        free = [one.nbytes for one in step.on_device(tensors) if not engine.is_managed(one)]
        return [nbytes for nbytes in free if nbytes > engine.native().LEAST_MANAGED]

    frozen = movable([one for one in step.all_weights if not one.requires_grad])
    sizes = {"model": sum(frozen) - max(frozen, default=0)}
    optimizers = [one for one in step.optimizers if is_pytorchs(one) and not is_managed(one)]
    if optimizers:
        state = movable([one for each in optimizers for one in state_of(each, list(each.state))])
        weights = [step.size(one) for each in optimizers for one in weights_of(each)]
        share = (sum(movable(step.trained)) - max(weights)) / (step.size(*step.trained) or 1)
        sizes["optimizer"] = (
            int(max(share, 0) * found.ahead.state) + sum(state) - 2 * max(state, default=0)
        )
    names = [name for name, nbytes in sizes.items() if nbytes > 0]
    what = " and ".join(
        [{"model": "frozen weights"}.get(name, "optimizer state") for name in names]
    )
    code = call.code(**tier)
    if not call.manages:
        code = f"fit = {code}; " * bool(tier) + f"fit.manage({', '.join(names)})"
    return _saving(code, sum(map(sizes.__getitem__, names)), f"of {what}")


def _of_training(found: Findings) -> Iterator[Change]:
    step, held, ahead = found.step, found.held, found.ahead
    # The casts of weights, and their gradients on the way, do not shrink with the batch.
    shapes = {
        str([*one.shape][::way]) for one in step.on_device(step.all_weights) for way in (1, -1)
    }
    casts = [one.nbytes for one in found.kept if _SHAPE.sub(r"\1", one.what) in shapes]
    asked = found.breach.nbytes * (
        found.breach.nbytes not in [*casts, *map(step.size, step.trained)]
    )
    listed = sum([one.nbytes for one in found.kept])
    if held.activations:
        scaling = min(held.activations, listed - sum(casts)) + asked
        code = "batch_size //= 2; accumulation_steps *= 2"
        yield _saving(code, _spared(found, scaling // 2), "of activations")
    if step.trained:
        own = step.size(*step.trained) + held.state + ahead.state
        code = "layer.requires_grad_(False)"
        what = "gradients and optimizer state" if held.state + ahead.state else "gradients"
        yield _saving(code, own // 2, f"of {what}, if done to half of the weights")


def _spared(found: Findings, activations: int) -> int:
    """Fewer of them help only until the gradients and the state make the peak."""
    return min(activations, found.ahead.floor - found.ahead.fixed)


def _saving(code: str, nbytes: int, what: str) -> Change:
    return Change(code, f"saves about {format_size(nbytes)} {what}", nbytes)
