"""What did not fit."""

from __future__ import annotations

from typing import NamedTuple

from elbowroom.core.sizes import format_size, showing_gap
from elbowroom.torch.ceilings import Ceiling

NO_ROOM, OVERSHOOT, ALLOCATOR, HOPELESS = range(4)
"""As in native/pool/ceilings.h."""
UNANNOUNCED = " It was not allocated through PyTorch, on this thread."


class Breach(NamedTuple):
    """Why a ceiling cannot be kept."""

    kind: int
    level: int
    nbytes: int
    ceiling: int

    @property
    def least(self) -> int | None:
        """The budget that would have got past it."""
        if self.kind == NO_ROOM:
            return self.level + max(self.nbytes, 1)
        return self.level if self.kind == OVERSHOOT else None

    def problem(self, ceiling: Ceiling) -> str:
        if self.kind == ALLOCATOR:
            return f"The allocator found no room within {ceiling.named()}."
        if self.kind == HOPELESS:
            return (
                f"So little of {ceiling.named()} is left for activations that recomputation has "
                "cost over 20 times the step itself."
            )
        size = ceiling.native.size
        show = showing_gap([self.level, self.nbytes], size)
        level, gap = show(self.level), format_size(self.level + self.nbytes - size)
        if self.kind == OVERSHOOT:
            return (
                f"Memory reached {level}, which is {gap} over {ceiling.named(show)}.{UNANNOUNCED}"
            )
        if self.nbytes:
            return (
                f"{show(self.nbytes)} more does not fit: {level} of {ceiling.named(show)} is "
                f"taken, so it is {gap} short."
            )
        return f"{level} is taken already, which is {gap} over {ceiling.named(show)}."
