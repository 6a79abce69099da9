"""`describe`: finding the device that a name means."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec

from elbowroom.core.errors import BadValue
from elbowroom.core.frameworks import require_jax, require_torch
from elbowroom.devices import hardware, names
from elbowroom.devices.hardware import Listing
from elbowroom.devices.info import DeviceInfo


def describe(device: object = None) -> DeviceInfo:
    """What a device is. A device that is not there is an error that names the cause.

    The frameworks that the program has imported are asked, or else the first one installed. **That
    starts their drivers**, so fork, set `CUDA_VISIBLE_DEVICES` and call
    `jax.distributed.initialize` first. For "cpu" and a record nothing is started. An NVIDIA card
    that no framework sees is read through NVML.

    Args:
        device: A name ("cpu", "gpu", "cuda:1", "rocm", "mps", "xpu", "xla", "tpu"), a card's
            number, a device of any framework, or a record. Default: the current accelerator, or
            else the CPU.
    """
    if isinstance(device, DeviceInfo):
        return device
    if hardware.is_jax_device(device):
        return hardware.jax_device(device)
    kinds, index = names.ANY_ACCELERATOR if device is None else names.parse(device)
    if "cpu" in kinds:
        return hardware.cpu()
    frameworks, causes, failed = _frameworks(), [], False
    for name in frameworks:
        try:
            listing = LISTINGS[name](kinds)
        except (RuntimeError, ImportError) as error:  # such as CUDA in a forked child
            listing, failed = Listing({}, f"{name} could not look ({error})"), True
        if listing.devices:
            return _pick(device, listing, index)
        causes.append(listing.why_none)
    # A card that the program's framework cannot use is no default, but can be asked about.
    if "cuda" in kinds and (device is not None or failed or not frameworks):
        listing = hardware.nvidia()
        if listing.devices:
            return _pick(device, listing, index)
        causes.append(listing.why_none)
    if device is None and not failed:
        return hardware.cpu()
    if kinds == ("xla",) and "jax" not in frameworks:
        causes.append("JAX has not been imported")
    cause = "; ".join(causes) or "only PyTorch or JAX can find it, and neither is installed"
    asked = "cannot tell the default device" if device is None else f"unknown device {device!r}"
    raise BadValue(f'{asked}: {cause}. The CPU is "cpu".')


def _pick(device: object, listing: Listing, index: int | None) -> DeviceInfo:
    devices = listing.devices
    if index is None:
        return next(iter(devices.values()))
    if index not in devices:
        there = ", ".join(f"{one.kind}:{n} ({one.name})" for n, one in sorted(devices.items()))
        raise BadValue(f"unknown device {device!r}: this process can see only {there}.")
    return devices[index]


def _frameworks() -> list[str]:
    imported = [name for name in LISTINGS if sys.modules.get(name) is not None]
    return imported or [name for name in LISTINGS if find_spec(name)][:1]


def _from_torch(kinds: Sequence[str]) -> Listing:
    require_torch()
    from elbowroom.torch.tools.hardware import listing

    return listing(kinds)


def _from_jax(kinds: Sequence[str]) -> Listing:
    require_jax()
    devices, why_none = hardware.jax_devices(import_module("jax").local_devices())
    return Listing({n: one for n, one in devices.items() if one.kind in kinds}, why_none)


LISTINGS: dict[str, Callable[[Sequence[str]], Listing]] = {"torch": _from_torch, "jax": _from_jax}
"""For each framework, its accelerators of some kinds."""
