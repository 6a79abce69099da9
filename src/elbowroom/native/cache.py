"""Where compiled binaries are kept: one for each torch, Python, platform and state of the sources.

Each key has a folder of its own. A binary arrives there by one rename, under a name that holds the
digest of its bytes, so a reader needs no lock and can tell a damaged file before mapping it. Of
ranks that start together, one compiles. If the cache is read-only, full or mounted `noexec`, a
private folder under `TMPDIR` is used.

A binary that another user could replace is not loaded. It and its folder must belong to this user
or to root and be writable by no other, and a folder above that all can write needs the sticky bit.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from elbowroom.core.errors import CannotBuild
from elbowroom.native.sources import Target

_ROOM = 64 << 20
"""Bytes that a build may need for its objects and assembly."""

_ABANDONED = 3600
"""Seconds after which a scratch folder is taken for a killed build's."""


def find(target: Target, key: str) -> Path | None:
    for folder, _ in _folders(target, key):
        with suppress(OSError):
            for path in folder.glob(f"{key}-*.so") if _can_load_from(folder) else ():
                if _is_protected(path) and is_whole(path):
                    return path
    return None


def writable_folder(target: Target, key: str) -> Path:
    tried = []
    for folder, mode in _folders(target, key):
        tried.append(str(folder.parent))
        with suppress(OSError):
            for parent in reversed(folder.parents):
                if not parent.exists():
                    parent.mkdir(0o755, exist_ok=True)
            folder.mkdir(mode, exist_ok=True)
            if _can_load_from(folder) and shutil.disk_usage(folder).free >= _ROOM:
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    raise CannotBuild(
        f"there is no place for the compiled engine in {' or '.join(dict.fromkeys(tried))}. Set "
        "ELBOWROOM_CACHE to a folder that only you can write, on a disk that has room and allows "
        "programs to run."
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The lock dies with this one, and a fork does not inherit it."""
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        with suppress(OSError):  # on a file system without locks, each process builds its own
            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    # By age, since on some network file systems a lock does not keep other machines out.
    for old in folder.glob("build-*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED:
                shutil.rmtree(old)
    name = tempfile.mkdtemp(prefix="build-", dir=folder)
    try:  # a TemporaryDirectory would also be deleted by a forked child's exit
        yield Path(name)
    finally:
        shutil.rmtree(name, ignore_errors=True)


def store(binary: Path, folder: Path, key: str) -> Path:
    binary.chmod(0o755)
    return binary.replace(folder / f"{key}-{_digest(binary)}.so")


def is_whole(path: Path) -> bool:
    """Loading a truncated library would end the process with SIGBUS."""
    with suppress(OSError):
        return path.stem.endswith(f"-{_digest(path)}")
    return False


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _folders(target: Target, key: str) -> Iterator[tuple[Path, int]]:
    """The places for one key, best first, each with the mode to make it in."""
    libc = "".join(platform.libc_ver())  # machines that share a home may differ in it
    name = f"torch{target.torch}-python{target.python}-{libc or platform.system()}-{key}"
    root = os.path.expanduser(os.environ.get("ELBOWROOM_CACHE", ""))
    if not root:
        bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
        root = next((f"{base}/elbowroom" for base in bases if os.path.isabs(base)), "")
    if root:  # readable by all, so that root can build for an image's other users
        yield Path(os.path.realpath(root), name), 0o755
    with suppress(OSError):
        temporary = Path(os.path.realpath(tempfile.gettempdir()))
        for spare in ("", "-1", "-2"):  # another user may have taken a name
            yield temporary / f"elbowroom-{os.geteuid()}-{name}{spare}", 0o700


def _can_load_from(folder: Path) -> bool:
    modes = [parent.stat().st_mode for parent in folder.parents]
    replaceable = any(mode & stat.S_IWOTH and not mode & stat.S_ISVTX for mode in modes)
    no_programs = os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    return _is_protected(folder) and not replaceable and not no_programs


def _is_protected(path: Path) -> bool:
    """Whether only this user and root can change it."""
    status = path.lstat()
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or stat.S_ISLNK(status.st_mode)
    return status.st_uid in (os.geteuid(), 0) and not shared
