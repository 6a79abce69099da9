"""The accelerators that PyTorch can use, as records."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from elbowroom.devices.hardware import Listing
from elbowroom.devices.info import DeviceInfo, amd_architecture

_MAKERS = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "mps": "MPS", "xla": "XLA"}


def listing(kinds: Sequence[str]) -> Listing:
    """The devices of the first of these kinds that has any. Asking starts its driver."""
    built = [kind for kind in kinds if kind in built_for()]
    for kind in built:
        if devices := _LISTS[kind]():
            return Listing(devices)
    if built:
        masks = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
        hiding = [f"{name}={os.environ[name]!r}" for name in masks if name in os.environ]
        suspects = f" with {' and '.join(hiding)}" * bool(hiding and built[0] in ("cuda", "rocm"))
        return Listing({}, f"PyTorch finds no {_MAKERS[built[0]]} device{suspects}")
    if list(kinds) == ["xla"]:
        return Listing({}, "torch_xla is not installed")
    wanted = "GPU" if len(kinds) > 2 else _MAKERS[kinds[0]]
    return Listing({}, f"PyTorch {torch.__version__} was built without {wanted} support")


def built_for() -> list[str]:
    built = {
        "cuda": not torch.version.hip and (torch.version.cuda or torch.cuda.is_available()),
        "rocm": torch.version.hip,
        "xpu": torch.version.xpu or torch.xpu.is_available(),
        "mps": torch.backends.mps.is_built() or torch.backends.mps.is_available(),
        "xla": find_spec("torch_xla"),
    }
    return [kind for kind, there in built.items() if there]


def _cards(backend: Any, read: Callable[[Any], DeviceInfo]) -> dict[int, DeviceInfo]:
    if not backend.is_available():
        return {}
    order = dict.fromkeys([backend.current_device(), *range(backend.device_count())])
    return {index: read(backend.get_device_properties(index)) for index in order}


def _cuda_card(card: Any) -> DeviceInfo:
    kind = "rocm" if torch.version.hip else "cuda"
    amd = amd_architecture(card.gcnArchName) if kind == "rocm" else None
    capability, features = (card.major, card.minor), frozenset(amd[:1] if amd else ())
    return DeviceInfo(
        kind, card.name, card.total_memory, capability, card.multi_processor_count, features
    )


def _xpu_card(card: Any) -> DeviceInfo:
    features = frozenset(["bfloat16"] * card.has_bfloat16_conversions)
    return DeviceInfo("xpu", card.name, card.total_memory, None, card.max_compute_units, features)


def _mps() -> dict[int, DeviceInfo]:
    mps = torch.backends.mps
    if not mps.is_available():
        return {}
    major, minor = map(int, f"{platform.mac_ver()[0] or 0}.0".split(".")[:2])
    # A Python built with an old SDK is told that every recent macOS is 10.16.
    version = (major, minor) if major > 10 else None
    features = frozenset(["bfloat16"] * mps.is_macos_or_newer(14, 0))
    shared = psutil.virtual_memory().total
    return {0: DeviceInfo("mps", mps.get_name(), shared, version, mps.get_core_count(), features)}


def _xla() -> dict[int, DeviceInfo]:
    xla = import_module("torch_xla.core.xla_model")
    found = {}
    for index, name in enumerate(xla.get_xla_supported_devices() or ()):
        if xla.xla_device_hw(name) != "CPU":
            total = None
            with suppress(RuntimeError):  # not every runtime counts its memory
                total = xla.get_memory_info(torch.device(name))["bytes_limit"]
            found[index] = DeviceInfo("xla", xla.xla_device_kind(name), total)
    return found


_LISTS: dict[str, Callable[[], dict[int, DeviceInfo]]] = {
    "cuda": lambda: _cards(torch.cuda, _cuda_card),
    "rocm": lambda: _cards(torch.cuda, _cuda_card),
    "xpu": lambda: _cards(torch.xpu, _xpu_card),
    "mps": _mps,
    "xla": _xla,
}
