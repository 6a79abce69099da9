"""A refusal is about the user's step, so its traceback shows none of our frames."""

from __future__ import annotations

import contextlib
import os
from types import TracebackType

from elbowroom.core.errors import BudgetExceeded

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def hide_our_frames(error: BaseException | None) -> None:
    if not isinstance(error, BudgetExceeded):
        return
    kept, entry = list[TracebackType](), error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if not (file.startswith(_OURS) or file == contextlib.__file__):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    error.__traceback__ = entry


class _Hiding:
    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        hide_our_frames(error)


our_frames_hidden = _Hiding()
"""For a function that the user's code calls. It hides that function's own frame too."""
