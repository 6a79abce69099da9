"""Asking each framework for its devices in a process of its own, which may crash or hang."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

from elbowroom import native
from elbowroom.devices.info import DeviceInfo
from elbowroom.devices.machine import Framework
from elbowroom.devices.names import ANY_ACCELERATOR
from elbowroom.discovery import LISTINGS

PATIENCE = 90
"""Seconds. A first import from a network disk can take a minute."""

_OTHERS = ("paddle", "transformers", "lightning", "diffusers")
_DISTRIBUTIONS = {"paddle": ("paddlepaddle", "paddlepaddle-gpu")}


class Probe(NamedTuple):
    framework: Framework
    devices: dict[int, DeviceInfo]
    engine: native.State | None = None
    """Only from a PyTorch that works."""


def probe_all() -> list[Probe]:
    """PyTorch and JAX, and the versions of the other libraries that are installed."""
    with ThreadPoolExecutor() as pool:
        probes = list(pool.map(probe, LISTINGS))
    others = [Framework(name, _version(name)) for name in _OTHERS]
    return probes + [Probe(one, {}) for one in others if one.version]


def probe(name: str) -> Probe:
    version = _version(name)
    if version is None:
        return Probe(Framework(name), {})
    answer = _ask(name)
    devices = {int(n): DeviceInfo(**fields) for n, fields in answer.get("devices", {}).items()}
    why_none = None if devices else answer.get("why_none")
    engine = native.State(*answer["engine"]) if "engine" in answer else None
    return Probe(Framework(name, version, answer.get("error"), why_none), devices, engine)


def _version(name: str) -> str | None:
    for distribution in _DISTRIBUTIONS.get(name, (name,)):
        for found in metadata.distributions(name=distribution):
            return found.version
    spec = find_spec(name)
    return "unknown" if spec and spec.origin else None  # a bare folder of that name has no origin


def _ask(name: str) -> dict[str, Any]:
    # The child sees our modules and no others, and must not fill a card that is in use.
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, name],
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it did not start within {PATIENCE} s."}
    if done.stdout:
        return json.loads(done.stdout)  # type: ignore[no-any-return]
    code = done.returncode
    ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    last = done.stderr.strip().splitlines()[-1:]
    return {"error": " ".join([f"it ended the process ({ending}).", *last])}


def _answer(name: str) -> None:
    """The child's side. Whatever the framework prints goes to stderr."""
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer: dict[str, object]
    try:
        devices, why_none = LISTINGS[name](ANY_ACCELERATOR.kinds)
        answer = {"devices": {n: asdict(one) for n, one in devices.items()}, "why_none": why_none}
        if name == "torch":
            answer["engine"] = native.state()
    except Exception as error:
        answer = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
    with channel:
        json.dump(answer, channel, default=sorted)
    os._exit(0)  # a driver's teardown is slow, and can hang


if __name__ == "__main__":
    _answer(sys.argv[1])
