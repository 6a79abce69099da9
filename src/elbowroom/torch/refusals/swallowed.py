"""Refusals that native code turns into a `RuntimeError` of its own.

TorchScript does, and Inductor's C++ wrapper even drops the text. No handler of out-of-memory errors
would know that one, so the block raises the refusal in its place as it ends.
"""

from __future__ import annotations

import copy
from types import FrameType

from elbowroom.core.errors import BudgetExceeded


class LastRefusal:
    """It keeps no frame alive."""

    def __init__(self, error: BudgetExceeded, caller: FrameType | None, work: float) -> None:
        """`caller` has called the native code. `work` rises with each operator of the block."""
        self._error, self._work = copy.copy(error), work
        self._place = caller and (caller.f_code, caller.f_lasti)

    def behind(self, error: BaseException | None, work: float) -> BudgetExceeded | None:
        """The refusal, if `error` came from the same call and nothing has run since."""
        if type(error) is not RuntimeError or work != self._work or not error.__traceback__:
            return None
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        if (last.tb_frame.f_code, last.tb_lasti) != self._place:
            return None
        self._error.__suppress_context__ = True
        return self._error.with_traceback(error.__traceback__.tb_next)
