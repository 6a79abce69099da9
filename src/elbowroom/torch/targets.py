"""The device that a budget is for."""

from __future__ import annotations

import torch

from elbowroom.core.errors import BadValue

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
