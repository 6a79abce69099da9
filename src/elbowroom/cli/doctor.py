"""`elbowroom doctor`: what the machine has, and what wastes its memory. Loads no framework."""

from __future__ import annotations

import json
import os
import platform
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache

from elbowroom import __version__, native
from elbowroom.cli import probes
from elbowroom.core.frameworks import disabled
from elbowroom.core.sizes import format_size
from elbowroom.devices import advice, hardware, machine, nvml, policy
from elbowroom.devices.machine import Device, Framework, Machine
from elbowroom.report.tables import table

FORMAT = 2
"""Rises when a key of the JSON is added, goes or changes its meaning."""

_WIDTH = 100


def main(as_json: bool) -> int:
    """Findings are advice, so the exit code is 0 with them too."""
    probe = cache(probes.probe_all)
    found = examine(probe)
    engine = next((one.engine for one in probe() if one.engine), None)
    if as_json:
        print(json.dumps(as_data(found, engine), indent=2, default=sorted))
    else:
        print(as_text(found, engine))
    return 0


def examine(probe: Callable[[], Sequence[probes.Probe]]) -> Machine:
    # Free memory is read first, since the probes take some.
    limits, cards = machine.limits(), hardware.nvidia().devices
    free = {f"cuda:{n}": memory.free for n in cards if (memory := nvml.memory(n))}
    answers = probe()
    infos = {f"cuda:{n}": info for n, info in cards.items()}
    users: dict[str, list[str]] = {}
    for framework, devices, _ in answers:
        for n, info in sorted(devices.items()):
            name = f"{info.kind}:{n}"
            if name not in users:  # a framework knows the order, where NVML may not
                infos[name] = info
            users.setdefault(name, []).append(framework.name)
    working = [one.name for one, devices, _ in answers if devices or one.no_accelerator]
    listed = [Device(name, one, free.get(name), users.get(name, [])) for name, one in infos.items()]
    return Machine(
        limits,
        [*listed, Device("cpu", hardware.cpu(), limits.available, working)],
        [one.framework for one in answers],
        nvml.count(),
        {name: os.environ[name] for name in advice.VARIABLES if name in os.environ},
        disabled(),
    )


def as_data(found: Machine, engine: native.State | None = None) -> dict[str, object]:
    return {
        "format": FORMAT,
        "elbowroom": __version__,
        "python": platform.python_version(),
        "system": _system(),
        "devices": [_device_data(one) for one in found.devices],
        "limits": asdict(found.limits),
        "frameworks": [asdict(one) for one in found.frameworks],
        "engine": engine._asdict() if engine else None,
        "environment": dict(found.environment),
        "findings": [one._asdict() for one in _findings(found, engine)],
    }


def _findings(found: Machine, engine: native.State | None) -> list[advice.Finding]:
    findings = advice.findings(found)
    if engine and engine.problem:
        lack, _, fix = engine.problem.rpartition(". ")
        problem = f"No PyTorch budget can start: {lack}."
        findings.insert(0, advice.Finding("no-compiler", problem, fix))
    return findings


def _device_data(device: Device) -> dict[str, object]:
    choices = policy.choose(device.info).choices
    return {
        "id": device.id,
        **asdict(device.info),
        "free_memory": device.free,
        "frameworks": list(device.frameworks),
        "bfloat16": policy.bfloat16(device.info)[0],
        "precision": {name: one._asdict() for name, one in choices.items()},
    }


def as_text(found: Machine, engine: native.State | None = None) -> str:
    findings = _findings(found, engine)
    sections = {
        "Devices": table(_device_rows(found.devices), "<<>><<"),
        "Limits": table(_limit_rows(found.limits), "<>"),
        "Frameworks": table([_framework_row(one, found) for one in found.frameworks], "<<<"),
        "Engine": [_engine_line(engine)] if engine else [],
        **dict(_precisions(found.devices)),
        "Environment": [f"  {name}={value!r}" for name, value in found.environment.items()],
        "Findings": [line for one in findings for line in _finding(one)] or ["  None."],
    }
    heading = f"elbowroom {__version__}, Python {platform.python_version()}, {_system()}"
    blocks = ["\n".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join([heading, *blocks])


def _system() -> str:
    return f"{platform.system()} {platform.machine()}"


def _device_rows(devices: Sequence[Device]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("device", "name", "memory", "free", "bfloat16", "details")]
    for one in devices:
        sizes = (_size(size, "unknown") for size in (one.info.total_memory, one.free))
        native = "yes" if policy.bfloat16(one.info)[0] else "no"
        rows.append((one.id, one.info.name, *sizes, native, ", ".join(one.info.details())))
    return rows


def _limit_rows(limits: machine.Limits) -> list[tuple[str, str]]:
    return [
        ("host memory", format_size(limits.host_memory)),
        ("cgroup limit", _size(limits.cgroup_limit, "none")),
        ("address space", _size(limits.address_space, "unlimited")),
        ("/dev/shm", _size(limits.shared_memory, "none")),
        ("malloc", limits.malloc),
    ]


def _framework_row(framework: Framework, found: Machine) -> tuple[str, str, str]:
    usable = ", ".join(one.id for one in found.devices if framework.name in one.frameworks)
    state = "cannot be used: see below" if framework.error else usable
    return framework.name, framework.version or "not installed", state


def _engine_line(engine: native.State) -> str:
    otherwise = (
        "see below" if engine.problem else "the first budget compiles it, or elbowroom build"
    )
    return f"  {engine.state}: {engine.path or otherwise}"


def _precisions(devices: Sequence[Device]) -> Iterator[tuple[str, list[str]]]:
    """One table for all the devices with the same choices."""
    alike: dict[tuple[tuple[str, str, str], ...], list[str]] = {}
    for one in devices:
        choices = policy.choose(one.info).choices
        rows = tuple((name, *choice) for name, choice in choices.items())
        alike.setdefault(rows, []).append(one.id)
    for rows, names in alike.items():
        yield f"Precision on {', '.join(names)}", table(rows, "<<<")


def _finding(finding: advice.Finding) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False
    )
    return [*wrapper.wrap(f"- {finding.problem}"), *wrapper.wrap(f"  fix: {finding.fix}")]


def _size(nbytes: int | None, otherwise: str) -> str:
    return otherwise if nbytes is None else format_size(nbytes)
