"""Copies of tensors in a temporary file, where they take none of a step's room."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from elbowroom.core.errors import BadFile
from elbowroom.torch import private

_CHUNK = 1 << 20


class Stash:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._buffer = bytearray(_CHUNK)
        self._words = torch.frombuffer(self._buffer, dtype=torch.uint8)

    def close(self) -> None:
        self._file.close()

    def keep(self, tensor: Tensor) -> Callable[[], None]:
        """Returns what writes a strided tensor's bytes back."""
        storage, (start, end) = tensor.untyped_storage(), private.extent(tensor)
        end, place = min(end, storage.nbytes()), self._file.seek(0, 2)
        try:
            for chunk in _chunks(storage, start, end):
                self._words[: len(chunk)] = chunk
                self._file.write(memoryview(self._buffer)[: len(chunk)])
            self._file.flush()
        except OSError as error:
            raise BadFile(
                f"cannot keep a copy of the weights in {tempfile.gettempdir()} ({error.strerror}), "
                "so nothing was run. Set TMPDIR to a folder with room for them."
            ) from None
        return partial(self._put_back, storage, storage.nbytes(), start, end, place)

    def _put_back(
        self, storage: torch.UntypedStorage, nbytes: int, start: int, end: int, place: int
    ) -> None:
        if storage.nbytes() < end:
            storage.resize_(nbytes)
        self._file.seek(place)
        for chunk in _chunks(storage, start, end):
            self._file.readinto(memoryview(self._buffer)[: len(chunk)])
            saved = self._words[: len(chunk)]
            if not torch.equal(chunk.cpu(), saved):  # its memory may be read-only
                chunk.copy_(saved)


def _chunks(storage: torch.UntypedStorage, start: int, end: int) -> Iterator[Tensor]:
    if start < end:
        yield from private.bytes_of(storage)[start:end].split(_CHUNK)  # type: ignore[no-untyped-call]
