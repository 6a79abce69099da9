"""Recording the trace of a step on request, for the simulator."""

from __future__ import annotations

from collections.abc import Callable

from elbowroom.core.errors import BadValue
from elbowroom.core.settings import Settings
from elbowroom.planning.drawing import StepLog
from elbowroom.planning.simulator import decode
from elbowroom.planning.trace import Trace
from elbowroom.torch.blocks import Block


def trace_of(step: Callable[[], object], extra: int, device: str = "cpu") -> Trace:
    """Run a forward and backward within `extra` bytes, which must be too few for it.

    The trace does not depend on what was evicted, so it can be simulated in any room.
    """
    with Block(Settings(extra=extra, device=device, detail=True)) as block:
        step()
    encoded = StepLog(*block.native.log()).trace
    if encoded is None or (trace := decode(encoded)).room is None:
        raise BadValue("the step has to have one backward, and to need more than its budget.")
    return trace
