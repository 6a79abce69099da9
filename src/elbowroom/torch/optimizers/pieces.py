"""PyTorch's own optimizers, a few tensors at a time.

They update each weight from its own gradient and state, so the pieces give the bits of the whole.
What they need is in proportion to the weights, and is measured on a small one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from itertools import zip_longest
from math import isqrt
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from elbowroom.torch import private
from elbowroom.torch.engine import is_absent, native
from elbowroom.torch.managers import Manager
from elbowroom.torch.optimizers.room import MOST_PER_BYTE, Room, refusing, trained
from elbowroom.torch.parts import state_of
from elbowroom.torch.private import dense_parts
from elbowroom.torch.refusals.optimizers import PYTORCHS

_SEPARABLE = {f"{name}.step": getattr(torch.optim, name) for name in PYTORCHS}
_FOR_MATRICES = "Adafactor.step", "Muon.step"
_SAMPLE = {"cpu": 512, "cuda": 4096}
"""Elements. Their bytes make the scalars beside them less than a quarter."""
_SCALARS = {"cpu": 64, "cuda": 3 * 512}
"""Bytes for each weight, such as those of its count of steps."""
_STREAMED = 64 << 20
"""The bytes of a piece whose state comes from a tier. Larger ones would crowd other state out."""

Group = dict[str, Any]


class _Rates(NamedTuple):
    """For each byte of a weight."""

    state: float
    scratch: float


class _Piece(NamedTuple):
    group: Group
    weights: list[Tensor]
    scratch: int
    state: int
    """Its bytes once the piece has run."""

    @property
    def nbytes(self) -> int:
        return self.scratch + self.state


_known: dict[object, _Rates] = {}


def is_separable(step: Callable[..., Any], optimizer: Optimizer) -> bool:
    """Whether the step is one of those, and nobody has added to it."""
    code = [step, inspect.unwrap(step), private.gatherer_of(optimizer)]
    homes = [getattr(one, "__globals__", {}).get("__name__", "") for one in code]
    return all([home.startswith("torch.") for home in homes]) and step.__qualname__ in _SEPARABLE


def can_size(optimizer: Optimizer) -> bool:
    dense = all([weight.grad.layout is torch.strided for weight in trained(optimizer)])
    return dense and not optimizer.defaults.get("differentiable")


def run(step: Callable[..., Any], optimizer: Optimizer, room: Room) -> None:
    known = state_of(optimizer, trained(optimizer)) if room.manager else []
    away = sum([one.nbytes for one in known if is_absent(one)])
    if not away and room.spares(MOST_PER_BYTE * sum(map(room.bytes_of, trained(optimizer)))):
        with room.finished(), native().Use(known) as use:
            step(optimizer)
            use.send()
        return
    with refusing(optimizer):
        state, pieces = _least_pieces(step, optimizer, room)
    least = max([piece.scratch for piece in pieces], default=0)
    if room.manager and (away or not room.spares(state + least)):
        return _stream(step, optimizer, room, room.manager, state, pieces)
    with refusing(optimizer):
        room.make(state + least)
    most = sum([piece.scratch for piece in pieces])
    while most > least and not room.spares(state + most):
        most = most * 2 // 3
    with room.finished(), native().Use(known) as use:
        for piece in _joined(pieces, most, attrgetter("scratch")):
            _run_piece(step, optimizer, piece)
        use.send()


def _stream(
    step: Callable[..., Any],
    optimizer: Optimizer,
    room: Room,
    manager: Manager,
    new_state: int,
    singles: list[_Piece],
) -> None:
    """While one piece is computed, the next one's state is fetched and the last one's is sent.

    This takes far longer than a plain step, so Ctrl-C waits for its end.
    """
    most = _STREAMED
    least = max([piece.nbytes for piece in singles], default=0)
    with refusing(optimizer):
        if room.tier and (unplaced := new_state - room.tier.free()) > 0:
            room.tier.problem = room.tier.problem or "it has no room for the optimizer's state"
            room.make(least + unplaced)
            room.tier.problem = None
        room.make(least)
        while most > least and not room.can_make(2 * most):
            most //= 2
        overlaps = room.can_make(2 * max(most, least))
    pieces = list(_joined(singles, most, attrgetter("nbytes")))
    with native().HeldSignals(), room.finished():
        for piece, later in zip_longest(pieces, pieces[1:] * overlaps):
            coming = state_of(optimizer, later.weights) if later else []
            with native().Use(state_of(optimizer, piece.weights)) as now:
                now.bring()
                with native().Use(coming) as ahead:
                    ahead.bring_ahead()
                    _run_piece(step, optimizer, piece)
                now.send()
            manager.take_state(optimizer, piece.weights)


def _run_piece(step: Callable[..., Any], optimizer: Optimizer, piece: _Piece) -> None:
    part = object.__new__(type(optimizer))
    vars(part).update(vars(optimizer), param_groups=[piece.group | {"params": piece.weights}])
    step(part)


def _least_pieces(
    step: Callable[..., Any], optimizer: Optimizer, room: Room
) -> tuple[int, list[_Piece]]:
    """The bytes of the state that is still to be made, and the pieces."""
    state, scalars = 0, _SCALARS[room.device.type]
    pieces: list[_Piece] = []
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        sizes, singles = list(map(room.bytes_of, weights)), []
        rates = {}
        for weight, nbytes in sorted(zip(weights, sizes, strict=True), key=lambda one: -one[1]):
            if weight.dtype not in rates:
                count = min(nbytes // weight.itemsize, _SAMPLE[room.device.type])
                rates[weight.dtype] = _rates(step, group, weight.dtype, count, room)
        for weight, nbytes in zip(weights, sizes, strict=True):
            new, scratch = [int(rate * nbytes) + scalars for rate in rates[weight.dtype]]
            state += 0 if optimizer.state.get(weight) else new
            singles.append(_Piece(group, [weight], scratch, new))
        alike = _are_alike(optimizer, group, weights)
        pieces += singles if alike else _joined(singles, 1 << 62, attrgetter("scratch"))
    return state, pieces


def _are_alike(optimizer: Optimizer, group: Group, weights: list[Any]) -> bool:
    """Whether any few of them take the kernels that all of them would, which may round otherwise.

    On a card, one odd tensor keeps its whole list off the `foreach` kernels.
    """
    has_momentum = {bool(optimizer.state.get(w)) for w in weights if "nesterov" in group}
    if len(set(map(id, weights))) < len(weights) or len(has_momentum) > 1:
        return False
    if all([weight.is_cpu for weight in weights]):
        return True
    kinds = {(weight.device, type(weight)) for weight in weights}
    return len(kinds) == 1 and all([_is_regular(weight, optimizer) for weight in weights])


def _is_regular(weight: Any, optimizer: Optimizer) -> bool:
    state = [one for one in optimizer.state.get(weight, {}).values() if isinstance(one, Tensor)]
    others = [weight.grad, *[one for one in state if one.shape == weight.shape and one.dim()]]
    layouts = {(one.dtype, _strides(one)) for one in [weight, *others]}
    extents = [(private.extent(part), part.nbytes) for part in dense_parts(weight)]
    return len(layouts) == 1 and all([end - start == nbytes for (start, end), nbytes in extents])


def _strides(tensor: Tensor) -> tuple[int, ...]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple([step for size, step in steps if size > 1])


def _joined(pieces: list[_Piece], most: int, size: Callable[[_Piece], int]) -> Iterator[_Piece]:
    """Neighbours in one group, as far as their size stays within `most`."""
    joined: _Piece | None = None
    for piece in pieces:
        if joined and joined.group is piece.group and size(joined) + size(piece) <= most:
            joined.weights.extend(piece.weights)
            scratch, state = joined.scratch + piece.scratch, joined.state + piece.state
            joined = joined._replace(scratch=scratch, state=state)
            continue
        if joined:
            yield joined
        joined = piece._replace(weights=list(piece.weights))
    if joined:
        yield joined


def _rates(
    step: Callable[..., Any], group: Group, dtype: torch.dtype, count: int, room: Room
) -> _Rates:
    if not count:
        return _Rates(0, 0)
    options = {name: one for name, one in group.items() if name not in ("params", "param_names")}
    switches = {name: _switch(one) for name, one in options.items()}
    key = step.__qualname__, dtype, count, room.device, *switches.items()
    if key not in _known:
        with private.unheard(), torch.inference_mode(False):
            shape = (isqrt(count),) * 2 if step.__qualname__ in _FOR_MATRICES else (count,)
            weight = torch.ones(shape, dtype=dtype, device=room.device)
            weight.grad = torch.ones_like(weight)
            sample = _SEPARABLE[step.__qualname__]([options | {"params": [weight]}])
            with room.measured() as first:
                step(sample)
            with room.measured() as second:
                step(sample)
                if "step" in sample.state[weight]:  # RAdam and ASGD take another path later on
                    sample.state[weight]["step"] += 1 << 23
                    step(sample), step(sample)
        found = first.kept, max(first.peak - first.kept, second.peak)
        # On a card, what other threads allocate meanwhile is counted too.
        rates = [min(max(4 * one // weight.nbytes / 4, 0), MOST_PER_BYTE) for one in found]
        _known[key] = _Rates(*rates)
    return _known[key]


def _switch(option: object) -> object:
    """As much of an option as decides which tensors a step makes."""
    return bool(option) if isinstance(option, int | float) else type(option)
