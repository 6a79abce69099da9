"""Refusals that PyTorch turns into an error of its own.

TorchScript, Dynamo and Inductor do, and Inductor's C++ wrapper even drops the text. No handler of
out-of-memory errors would know those, so a block raises the refusal in their place as it ends.
"""

from __future__ import annotations

import copy
from types import FrameType, TracebackType

from elbowroom.core.errors import BudgetExceeded


class LastRefusal:
    """It keeps no frame alive."""

    def __init__(self, error: BudgetExceeded, caller: FrameType | None, work: float) -> None:
        """`caller` has called the native code. `work` rises with each operator of the block."""
        self._error, self._work = copy.copy(error), work
        self._place = caller and (caller.f_code, caller.f_lasti)

    def behind(self, error: BaseException | None, work: float) -> BudgetExceeded | None:
        """The refusal, if that is what `error` stands for."""
        if error is None or error.__traceback__ is None:
            return None
        if type(error) is RuntimeError:  # from the same native call, with nothing run since
            last = _last(error.__traceback__)
            is_ours = (last.tb_frame.f_code, last.tb_lasti) == self._place and work == self._work
        else:  # the compiler's errors quote their cause
            problem = str(self._error).partition("\n")[0]
            is_ours = type(error).__module__.startswith("torch.") and problem in str(error)
        if not is_ours:
            return None
        self._error.__suppress_context__ = True
        return self._error.with_traceback(error.__traceback__.tb_next)


def _last(entry: TracebackType) -> TracebackType:
    while entry.tb_next:
        entry = entry.tb_next
    return entry
