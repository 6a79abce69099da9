"""Recording the trace of a step on request, for the simulator."""

from __future__ import annotations

from collections.abc import Callable

from elbowroom.core.errors import BadValue
from elbowroom.core.settings import Settings
from elbowroom.planning.trace import Trace
from elbowroom.torch import session


def trace_of(step: Callable[[], object], extra: int, device: str = "cpu") -> Trace:
    """Run a forward and backward twice within `extra` bytes, which must be too few for it.

    The trace does not depend on what was evicted, so it can be simulated in any room.
    """
    settings, traces = Settings(extra=extra, device=device), list[Trace]()
    for _ in range(2):
        block, failed = session.current().open(settings), True
        try:
            block.engine.routines[block.account].on_trace = traces.append
            step()
            failed = False
        finally:
            block.close(failed)
    if not traces or traces[0].room is None:
        raise BadValue("the step has to repeat, with a backward, and to need more than its budget.")
    return traces[0]
