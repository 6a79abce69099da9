"""The memory limits that Linux control groups put on this process, v1 or v2."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 1 << 60  # v1 writes "no limit" as a number near 2**63


class Allowance(NamedTuple):
    limit: int
    available: int


class _Files(NamedTuple):
    limit: str
    usage: str
    inactive_file: str


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = _Files("memory.max", "memory.current", "inactive_file")


def allowances(proc: Path = Path("/proc/self")) -> list[Allowance]:
    """One entry for each limited group from this process's own up to the root."""
    found = []
    for folder, files in _groups(proc):
        limit = _read(folder / files.limit).strip()
        if limit.isdigit() and int(limit) < _UNLIMITED:
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            used = int(_read(folder / files.usage) or 0) - int(stats.get(files.inactive_file, 0))
            found.append(Allowance(int(limit), max(int(limit) - used, 0)))
    return found


def _groups(proc: Path) -> Iterator[tuple[Path, _Files]]:
    paths = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths[_V1 if controllers else _V2] = PurePosixPath(path)
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if system.startswith("cgroup2 "):
            files = _V2
        elif system.startswith("cgroup ") and "memory" in system.split()[-1].split(","):
            files = _V1
        else:
            continue
        if files in paths:
            root, point = mount.split()[3:5]
            # A container mounts its own group as the root, and may still be told the host's path.
            inside = paths[files].is_relative_to(root) and ".." not in paths[files].parts
            below = paths[files].relative_to(root) if inside else PurePosixPath()
            for part in (below, *below.parents):
                yield Path(point, part), files


def _read(path: Path) -> str:
    """The file's text; none where this system or this level of the tree lacks it."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
