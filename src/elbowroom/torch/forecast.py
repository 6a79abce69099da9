"""What a call will allocate and cost, worked out before it runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from elbowroom.planning.trace import Need
from elbowroom.torch import costs, private, workspaces
from elbowroom.torch.calls import Call, results
from elbowroom.torch.layouts import describe

_MOST_CACHED = 50_000
_META = torch.device("meta")
_INDEX_BYTES = 8
_broadcast: Callable[..., torch.Size] = torch.broadcast_shapes


@dataclass(slots=True)
class Forecast:
    outputs: int
    """Bytes of the new storages."""
    need: Need
    cost: float
    guessed: bool = False
    """No meta kernel could tell, so the outputs that are seen correct it."""
    mark: int = 0
    """Equal for calls that allocate alike."""
    from_data: bool = False

    def correct(self, outputs: int) -> None:
        """Meta kernels are not always right about auxiliary results."""
        change = outputs - self.outputs
        if change > 0 or not self.guessed:
            certain = max(self.need.certain + min(change, 0), 0)
            self.need = Need(certain, self.need.cautious + max(change, 0) * (1 + self.guessed))
            self.outputs = outputs


_cache: dict[tuple[Any, ...], Forecast] = {}


def forecast(call: Call, device: torch.device, ambient: tuple[Any, ...]) -> Forecast:
    traits = call.traits
    if not call.dense:
        return _guess(call, device)
    if traits.data_dependent and (found := _from_data(call, device)):
        found.from_data = True
        found.mark = hash((traits, found.need, *[layout[:5] for layout in call.layouts]))
        return found
    key = (
        traits,
        device,
        ambient,
        call.form.sizes_key(traits.numbers_matter),
        *[layout[:5] for layout in call.layouts],
    )
    found = _cache.get(key)
    if found is None:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        found = _cache[key] = _from_meta(call, device) or _guess(call, device)
        found.mark = hash(key)
    return found


def _from_meta(call: Call, device: torch.device) -> Forecast | None:
    traits = call.traits
    made: list[Tensor] = []
    outputs = 0
    if traits.returns_new or traits.may_resize:
        if not traits.has_meta:
            return None
        twins = [
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)
            for tensor in call.tensors
        ]
        before = {twin.untyped_storage(): twin.untyped_storage().nbytes() for twin in twins}
        args, kwargs = call.form.fill(twins)
        if "device" in traits.arguments and traits.arguments["device"] >= len(args):
            kwargs["device"] = _META
        elif not twins:
            return None
        for name in kwargs.keys() & {"generator", "pin_memory"}:
            kwargs[name] = None
        try:
            made = results(traits.operator(*args, **kwargs))
        except Exception:  # no meta kernel, or arguments that the real one will refuse too
            return None
        if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in made):
            return None
        after = {tensor.untyped_storage() for tensor in made}
        outputs = sum(data.nbytes() for data in after if data.nbytes() != before.get(data))
    need = workspaces.workspace(call, made, device).plus(outputs)
    return Forecast(outputs, need, costs.seconds(call, made, device))


def _guess(call: Call, device: torch.device) -> Forecast:
    inputs = sum(tensor.nbytes for tensor in call.tensors if private.kind(tensor).dense)
    need = Need(0, 3 * inputs + workspaces.slack(device))
    cost = costs.moving(inputs, device)
    return Forecast(0, need, cost, True, hash((call.traits, inputs)))


def _from_data(call: Call, device: torch.device) -> Forecast | None:
    """For results whose size depends on the data. These operators wait for a GPU in any case."""
    name, first = call.traits.name, call.tensors[0]
    try:
        if name == "nonzero":
            outputs, scratch = _count(first) * first.dim() * _INDEX_BYTES, 0
        elif name == "masked_select":
            mask = call.tensors[1].expand(_broadcast(first.shape, call.tensors[1].shape))
            outputs, scratch = _count(mask) * first.itemsize, 2 * mask.numel() * _INDEX_BYTES
        elif name == "repeat_interleave":
            outputs, scratch = int(first.sum()) * first.itemsize, first.numel() * _INDEX_BYTES
        elif name == "bincount":
            bins = max(int(first.max()) + 1 if first.numel() else 0, call.argument("minlength"))
            outputs, scratch = bins * _INDEX_BYTES, first.nbytes
        elif "unique" in name:
            outputs, scratch = 0, 3 * first.nbytes + 6 * first.numel() * _INDEX_BYTES
        elif name == "index" and any(_is_mask(index) for index in call.args[1]):
            outputs, scratch = _masked_index(first, call.args[1])
        else:
            return None
    except (RuntimeError, IndexError):  # arguments that the operator will refuse in its own words
        return _guess(call, device)
    need = Need(outputs, outputs + scratch + workspaces.slack(device))
    return Forecast(outputs, need, costs.moving(first.nbytes + outputs, device))


def _masked_index(source: Tensor, indices: list[Tensor | None]) -> tuple[int, int]:
    """Bytes of `source[indices]`, and of the integer indices that its masks are turned into."""
    shapes: list[tuple[int, ...]] = []
    dim, untouched, scratch = 0, 1, 0
    for index in indices:
        if index is None:
            untouched *= source.shape[dim]
        elif _is_mask(index):
            shapes.append((_count(index),))
            scratch += 2 * shapes[-1][0] * index.dim() * _INDEX_BYTES
            dim += index.dim() - 1
        else:
            shapes.append(tuple(index.shape))
        dim += 1
    picked = int(_broadcast(*shapes).numel())
    return picked * untouched * source.shape[dim:].numel() * source.itemsize, scratch


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _count(tensor: Tensor) -> int:
    return int(torch.count_nonzero(tensor))


class Label(tuple[str, torch.dtype, torch.Size]):
    """Describes a tensor in messages."""

    __slots__ = ()

    def __str__(self) -> str:
        name, dtype, shape = self
        return describe(dtype, shape) + (f" from {name}" if name else "")


def warm_up() -> None:
    """Meta kernels import tens of megabytes at first use: let that be before any budget is full."""
    with private.no_modes(), private.no_torch_function():
        matrix = torch.empty(2, 2, device=_META)
        torch.addmm(matrix, matrix, matrix).add(matrix).sum(0)
