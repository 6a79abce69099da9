"""Folders to offload tensors to, and a nameless file whose bytes stay out of the page cache."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import psutil

from elbowroom.core.errors import BadFile

BLOCK = 4096
"""Buffers, offsets and lengths are multiples of this."""
_RESERVE = 1 << 30
"""Or a twentieth of the disk, if that is less: left free for checkpoints and logs."""

_files: WeakSet[ScratchFile] = WeakSet()


def check_folder(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadFile(f"cannot offload tensors to {str(folder)!r}: {error.strerror}.") from None


def is_in_memory(folder: Path) -> bool:
    """Whether its files would take the very memory that offloading is to free."""
    real = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return any([mount.fstype in ("tmpfs", "ramfs", "devtmpfs") for mount in mounts[-1:]])


class ScratchFile:
    """Only its user can open it, and it has no name, so the kernel frees it however we end."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._direct = False
        with suppress(OSError, AttributeError):  # not every file system has direct I/O
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
            self._direct = True
        _files.add(self)

    def capacity(self) -> int:
        """The size to which it may grow."""
        file = self._file.fileno()
        size = os.fstat(file).st_size
        total, _, free = shutil.disk_usage(file)
        reserve = min(_RESERVE, total // 20)
        return size + max(free - reserve, 0) if total else 1 << 60

    def write(self, data: memoryview, offset: int) -> None:
        file, done = self._file.fileno(), 0
        while done < len(data):
            done += os.pwrite(file, data[done:], offset + done)
        self._uncache(dirty=True)

    def read(self, into: memoryview, offset: int) -> None:
        file, done = self._file.fileno(), 0
        while done < len(into):
            count = os.preadv(file, [into[done:]], offset + done)
            if not count or count % BLOCK:
                raise OSError(errno.EIO, "the file is shorter than what was written")
            done += count
        self._uncache(dirty=False)

    def close(self) -> None:
        self._file.close()

    def _uncache(self, dirty: bool) -> None:
        """Cached pages count against a container's limit, and only clean ones can be dropped."""
        if not self._direct:
            if dirty:
                os.fsync(self._file)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _close_in_child() -> None:
    """A DataLoader worker would keep the disk space for as long as it lives."""
    for file in _files:
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
