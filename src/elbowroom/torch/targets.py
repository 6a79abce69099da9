"""The device that a budget is for, and the ceilings that its settings mean there."""

from __future__ import annotations

from functools import partial

import torch

from elbowroom.core.errors import BadValue
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Share
from elbowroom.devices import host
from elbowroom.planning.accounts import Account, Capacity, Ceiling, Threshold
from elbowroom.planning.gauges import Gauge, TensorBytes
from elbowroom.planning.tiers import Tier
from elbowroom.torch import cuda
from elbowroom.torch.cells import next_number

CPU = torch.device("cpu")


def device_name(device: object) -> str:
    """The canonical name of a device that a budget can manage."""
    text = f"cuda:{device}" if type(device) is int else str(device).strip().lower()
    kind, colon, index = text.partition(":")
    kind, cards = "cuda" if kind == "gpu" else kind, torch.cuda.device_count()
    if not colon or (index.isascii() and index.isdigit()):
        if kind == "cpu":
            return kind
        if kind == "cuda" and int(index or 0) < cards:
            return f"cuda:{int(index)}" if index else kind
    known = ", ".join(["cpu", *(f"cuda:{card}" for card in range(cards))])
    why = " PyTorch sees no GPU: elbowroom doctor says why." * (kind == "cuda" and not cards)
    raise BadValue(f"unknown device {device!r}.{why} A budget can be for: {known}.")


def resolve(name: str | None) -> torch.device:
    if name == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(name) if name else CPU


def open_account(settings: Settings, device: torch.device, tier: Tier | None = None) -> Account:
    tensors = TensorBytes()
    ceilings = _ceilings(settings, device, tensors)
    return Account(
        str(device),
        ceilings,
        tensors,
        min_size=settings.min_size,
        first_storage=next_number(),
        surprise=settings.surprise,
        detail=settings.detail,
        tier=tier,
    )


def _ceilings(settings: Settings, device: torch.device, tensors: TensorBytes) -> list[Ceiling]:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    if settings.extra is not None:
        return [Ceiling(cuda.Allocated(device.index) if on_gpu else tensors, settings.extra)]

    def gauge(cap: int | None = None) -> Gauge:
        return cuda.Reserved(device.index, cap) if on_gpu else host.Resident(cap)

    limit = settings.limit
    if isinstance(limit, Share):
        limit = limit.of(cuda.total(device.index) if on_gpu else host.total())
    capacity = Capacity(gauge(), partial(cuda.capacity, device.index) if on_gpu else host.capacity)
    if limit is not None:
        return [Ceiling(gauge(limit), limit), capacity]
    if settings.threshold is not None:
        return [Threshold(gauge(), settings.threshold), capacity]
    return [capacity]
