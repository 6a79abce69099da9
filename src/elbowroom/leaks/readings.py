"""`snapshot`: the device's, the frameworks' and the host's figures in one reading."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from numbers import Integral

from elbowroom.core.errors import BadValue
from elbowroom.devices import host, nvml
from elbowroom.devices.adapters import CPU, Adapter, Buffer
from elbowroom.leaks import frameworks
from elbowroom.leaks.census import census, total
from elbowroom.report.readings import Allocator, Snapshot

_NAME = re.compile(r"(cpu|cuda|gpu|rocm|xpu|mps|tpu)(?::([0-9]{1,4}))?")
_PADDLE_PLACE = re.compile(r"place\((.*)\)")


@frameworks.uncompiled
def snapshot(device: object = None) -> Snapshot:
    """Read a device's memory. It starts no device, collects nothing and resets no peak.

    On a CPU, `allocated` is live tensors, each storage once, the device is the host or the tightest
    cgroup, and only Paddle counts reserved bytes and peaks. With several frameworks, peaks are
    sums.

    NVML numbers cards differently from CUDA. Before CUDA has started, a card's own figures are None
    unless there is one card, `CUDA_VISIBLE_DEVICES` has UUIDs, or `CUDA_DEVICE_ORDER` is
    `PCI_BUS_ID`.

    Args:
        device: A name such as "cpu" or "cuda:1", a card's number, or a device of any framework.
            Default: the accelerator that the program is using, or else the CPU.
    """
    adapters = frameworks.loaded()
    return read(resolve(device_name(device), adapters), adapters)


def device_name(device: object) -> str | None:
    """As "cpu" or "cuda:1", or as "cuda" for the current card."""
    if device is None:
        return None
    if isinstance(device, Integral) and not isinstance(device, bool):
        text = f"cuda:{device}"
    elif hasattr(device, "platform"):  # JAX's
        text = f"{device.platform}:{getattr(device, 'local_hardware_id', None) or 0}"
    else:
        text = _PADDLE_PLACE.sub(r"\1", str(device).strip().lower())
    match = _NAME.fullmatch(text)
    if match is None:
        raise BadValue(
            f"unknown device {device!r}. Give cpu, cuda, xpu, mps or tpu, with or without a "
            'number as in "cuda:1", or a device object.'
        )
    kind = "cuda" if match[1] in ("gpu", "rocm") else match[1]
    return kind if kind == CPU or match[2] is None else f"{kind}:{int(match[2])}"


def resolve(name: str | None, adapters: Sequence[Adapter]) -> str:
    if name == CPU or ":" in (name or ""):
        return name or CPU
    used = [device for device in accelerators(adapters) if device.startswith(name or "")]
    return next(iter(used), f"{name}:0" if name else CPU)


def accelerators(adapters: Sequence[Adapter]) -> list[str]:
    return list(dict.fromkeys(device for adapter in adapters for device in adapter.devices()))


def read(
    device: str,
    adapters: Sequence[Adapter],
    buffers: Collection[Buffer] | None = None,
    title: str = "",
) -> Snapshot:
    """`buffers` saves a census, if the caller has made one."""
    resident = host.resident()  # before a census adds to it
    whole, free = _whole(device, adapters)
    shares = counters(device, adapters)
    summed = list(shares.values())
    if device == CPU:
        uncounted = [adapter for adapter in adapters if adapter.name not in shares]
        found = census(uncounted) if buffers is None else buffers
        here = [
            buffer for buffer in found if buffer.device == CPU and buffer.framework not in shares
        ]
        summed.append(Allocator(total(here)))
        for adapter in uncounted:
            own = [buffer for buffer in here if buffer.framework == adapter.name]
            shares[adapter.name] = summed[-1] if len(own) == len(here) else Allocator(total(own))
    used = None if whole is None or free is None else whole - free
    return Snapshot(device, whole, used, free, *_add(summed), resident, shares, title)


def counters(device: str, adapters: Sequence[Adapter]) -> dict[str, Allocator]:
    found = {adapter.name: adapter.allocator(device) for adapter in adapters}
    return {name: share for name, share in found.items() if share is not None}


def _add(shares: list[Allocator]) -> Allocator:
    """A figure is known if every framework that has used the device knows it."""
    active = [share for share in shares if any(share)] or shares
    figures = zip(*active, strict=True)
    return Allocator(*(None if None in column else sum(column) for column in figures))


def _whole(device: str, adapters: Sequence[Adapter]) -> tuple[int | None, int | None]:
    """Total and free."""
    if device == CPU:
        return host.total(), host.free()
    kind, _, index = device.partition(":")
    if kind == "cuda" and (card := nvml.memory(int(index))) is not None:
        return card.total, card.free
    for adapter in adapters:
        if (told := adapter.card(device)) is not None:
            return told[1], told[0]
    return None, None
