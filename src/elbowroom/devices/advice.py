"""`elbowroom doctor` lists settings that waste memory or defeat a budget, each with its fix.

PyTorch and JAX are each tried in a process of their own, for at most 90 s. It builds nothing, and
exits with 0 whatever it finds.

| Finding | When |
|---|---|
| `broken-framework`, `no-framework` | A framework fails to start or is too old, or there is none |
| `disabled`, `no-compiler` | `ELBOWROOM_DISABLE` is set; the engine cannot be built |
| `hidden-cards`, `unknown-cards` | NVIDIA cards are masked, or in no certain order |
| `unused-cards` | A framework cannot see them |
| `busy-card` | Other processes hold over a tenth of one, and over 1 GiB |
| `jax-preallocation`, `jax-two-fractions` | JAX would fill a GPU, or has both fractions set |
| `allocator-fragments` | PyTorch's CUDA allocator runs without `expandable_segments` |
| `allocator-rounding`, `allocator-splitting` | `PYTORCH_ALLOC_CONF` wastes memory |
| `allocator-unreadable`, `allocator-shadowed` | It is malformed, or overridden |
| `no-caching`, `mps-unlimited` | PyTorch's cache, or its limit on a Mac, is off |
| `cgroup-limit`, `address-space` | A cgroup or `ulimit -v` allows less than the host has |
| `small-shm` | `/dev/shm` is under 1 GiB |
| `glibc-malloc` | No better malloc is loaded, and `MALLOC_MMAP_THRESHOLD_` is not set |
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom.core.sizes import format_size
from elbowroom.devices.info import UNKNOWN
from elbowroom.devices.machine import Device, Machine

_GIB = 1 << 30
# PyTorch reads only the first that is set, even if that one is empty.
_ALLOC_CONFS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_NO_CACHING = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING")
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_PREALLOCATE, _JAX_ALLOCATOR = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"
_MPS_LIMIT, _MMAP = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "MALLOC_MMAP_THRESHOLD_"
_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,:=\[\]]+)(?:,|$)")

VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *(*_ALLOC_CONFS, *_NO_CACHING, _MPS_LIMIT),
    *("JAX_PLATFORMS", _PREALLOCATE, _JAX_ALLOCATOR, *_FRACTIONS),
    *(_MMAP, "ELBOWROOM_DISABLE"),
)
"""The only environment variables that are reported, since reports get pasted in public."""


class Finding(NamedTuple):
    id: str
    """Stable, for programs that read the JSON."""
    problem: str
    fix: str


def findings(machine: Machine) -> list[Finding]:
    checks = _frameworks, _cards, _jax_pool, _torch_allocator, _host, _malloc
    return [finding for check in checks for finding in check(machine)]


def _frameworks(machine: Machine) -> Iterator[Finding]:
    for one in machine.frameworks:
        if one.error:
            yield Finding(
                "broken-framework",
                f"{one.name} cannot be used: {one.error}",
                f'Run python -c "import {one.name}" for the whole error. Upgrade or reinstall it, '
                "unless the cause is one of the settings.",
            )
    if not any(one.version for one in machine.frameworks if one.name in ("torch", "jax")):
        yield Finding(
            "no-framework",
            "Neither PyTorch nor JAX is installed, and a budget needs one.",
            'Run pip install "torch>=2.11" or pip install "jax>=0.10".',
        )
    if machine.disabled:
        yield Finding("disabled", "ELBOWROOM_DISABLE is set, so budgets do nothing.", "Unset it.")


def _cards(machine: Machine) -> Iterator[Finding]:
    cards = [one for one in machine.devices if one.info.kind == "cuda"]
    visible = machine.environment.get("CUDA_VISIBLE_DEVICES")
    if machine.nvidia_cards and not cards:
        yield Finding(
            "hidden-cards",
            f"CUDA_VISIBLE_DEVICES={visible!r} hides every NVIDIA card.",
            "Unset it, or list the cards to use, counting from 0.",
        )
    if any(one.info.name == UNKNOWN for one in cards):
        yield Finding(
            "unknown-cards",
            "Which card has which number is not certain until a framework starts CUDA.",
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs in CUDA_VISIBLE_DEVICES.",
        )
    for one in machine.frameworks:
        if cards and one.no_accelerator:
            yield Finding(
                "unused-cards",
                f"There is an NVIDIA card, but {one.no_accelerator}.",
                f"To use it there, install a CUDA build of {one.name} that suits the driver.",
            )
    for card in cards:
        total = card.info.total_memory
        if total and card.free is not None and total - card.free > max(total // 10, _GIB):
            yield Finding(
                "busy-card",
                f"Other processes hold {format_size(total - card.free)} of {card.id}'s "
                f"{format_size(total)}.",
                "nvidia-smi lists them. End those you do not need, or budget for what is free.",
            )


def _jax_pool(machine: Machine) -> Iterator[Finding]:
    env = machine.environment
    fractions = [name for name in _FRACTIONS if env.get(name)]
    if len(fractions) > 1:
        yield Finding(
            "jax-two-fractions",
            f"With both {' and '.join(fractions)} set, JAX cannot start on a GPU.",
            f"Unset {_FRACTIONS[1]}.",
        )
    switch = env.get(_PREALLOCATE, "")
    if switch in ("false", "False", "0") or env.get(_JAX_ALLOCATOR, "").lower() == "platform":
        return
    share = f"the share {fractions[0]}={env[fractions[0]]}" if fractions else "75%"
    fix = f"Set {_PREALLOCATE}=false"
    installed = {one.name for one in machine.frameworks if one.version}
    if switch.strip().lower() in ("false", "0", "no", "off"):
        yield Finding(
            "jax-preallocation",
            f"JAX reads {_PREALLOCATE}={switch!r} as true, so it takes {share} of a GPU at once.",
            f"{fix}.",
        )
    elif {"torch", "jax"} <= installed and (_gpus(machine, "jax") or switch or fractions):
        yield Finding(
            "jax-preallocation",
            f"At its first operation JAX takes {share} of a GPU and keeps it, which leaves "
            "PyTorch only the rest.",
            f"{fix} where both use one card.",
        )


def _torch_allocator(machine: Machine) -> Iterator[Finding]:
    env = machine.environment
    for name in _NO_CACHING:
        if env.get(name) == "1":
            yield Finding(
                "no-caching",
                f"{name} makes every allocation slow, and stops the counters that a budget reads.",
                "Unset it.",
            )
    if re.fullmatch(r"0+\.?0*|\.0+", env.get(_MPS_LIMIT, "")):
        yield Finding(
            "mps-unlimited",
            f"{_MPS_LIMIT}=0 lifts PyTorch's limit, so a large step can exhaust the whole Mac.",
            "Unset it.",
        )
    name, *ignored = [name for name in _ALLOC_CONFS if name in env] or [_ALLOC_CONFS[-1]]
    for other in ignored:
        if env[other] != env[name]:
            yield Finding(
                "allocator-shadowed",
                f"PyTorch ignores {other}, because {name} is set.",
                f"Put all the options in {_ALLOC_CONFS[-1]}, and unset the others.",
            )
    yield from _allocator_options(name, env.get(name, ""), bool(_gpus(machine, "torch", "cuda")))


def _allocator_options(name: str, text: str, has_card: bool) -> Iterator[Finding]:
    packed = "".join(text.split())
    options = dict(_OPTION.findall(packed))
    expandable = options.get("expandable_segments")
    if _OPTION.sub("", packed) or expandable not in (None, "True", "False"):
        yield Finding(
            "allocator-unreadable",
            f"PyTorch cannot read {name}={text!r}.",
            "Write option:value with commas between, and True or False with a capital, as in "
            "expandable_segments:True.",
        )
        return
    if options.get("backend") == "cudaMallocAsync":
        return  # the driver's pool ignores the options below
    if "roundup_power2_divisions" in options:
        yield Finding(
            "allocator-rounding",
            "roundup_power2_divisions rounds blocks up, in the worst case to twice their size.",
            f"Remove it from {name}. For changing shapes use expandable_segments:True.",
        )
    if "max_split_size_mb" in options:
        yield Finding(
            "allocator-splitting",
            "max_split_size_mb keeps large free blocks from serving smaller tensors.",
            f"Remove it from {name}, and try expandable_segments:True first.",
        )
    if expandable == "False" or (has_card and expandable is None):
        setting = ",".join(map(":".join, (options | {"expandable_segments": "True"}).items()))
        yield Finding(
            "allocator-fragments",
            "PyTorch's CUDA allocator uses fixed segments. When shapes change, gaps in them stay "
            "reserved, and count against a budget.",
            f"Set {name}={setting}.",
        )


def _host(machine: Machine) -> Iterator[Finding]:
    limits = machine.limits
    if limits.cgroup_limit is not None and limits.cgroup_limit < limits.host_memory:
        yield Finding(
            "cgroup-limit",
            f"A cgroup holds this process to {format_size(limits.cgroup_limit)} of the host's "
            f"{format_size(limits.host_memory)}. Tools that size themselves by the host's figure "
            "get the process killed. Budgets go by the limit.",
            "Size loaders and caches by the limit, or raise it (docker run --memory, a pod's "
            "limits.memory, sbatch --mem).",
        )
    if limits.address_space is not None:
        yield Finding(
            "address-space",
            f"ulimit -v allows {format_size(limits.address_space)} of addresses. Frameworks "
            "reserve far more than they use, so allocations fail while memory is free.",
            "Run ulimit -v unlimited, and limit memory with a budget or a cgroup.",
        )
    if limits.shared_memory is not None and limits.shared_memory < _GIB:
        yield Finding(
            "small-shm",
            f"/dev/shm has only {format_size(limits.shared_memory)}. DataLoader workers pass "
            "batches through it, and die of a bus error when it fills.",
            "Enlarge it (docker run --shm-size=8g, or a pod's emptyDir with medium: Memory), or "
            "use num_workers=0.",
        )


def _malloc(machine: Machine) -> Iterator[Finding]:
    library = machine.limits.better_malloc
    if machine.limits.malloc == "glibc" and _MMAP not in machine.environment:
        yield Finding(
            "glibc-malloc",
            "glibc's malloc keeps the pages of freed CPU tensors. A step can take several times "
            "their size, and a budget on the CPU spends time handing them back.",
            f"Start with elbowroom run, which preloads {library}, or set LD_PRELOAD={library}."
            if library
            else "Install jemalloc (apt install libjemalloc2). elbowroom run then preloads it.",
        )


def _gpus(machine: Machine, framework: str, *kinds: str) -> list[Device]:
    wanted = kinds or ("cuda", "rocm")
    usable = [one for one in machine.devices if framework in one.frameworks]
    return [one for one in usable if one.info.kind in wanted]
