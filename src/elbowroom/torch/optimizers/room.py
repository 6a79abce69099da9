"""What the open blocks have left for an optimizer's step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from elbowroom.core.errors import BudgetExceeded
from elbowroom.torch import blocks, cuda
from elbowroom.torch.engine import native
from elbowroom.torch.managers import Manager
from elbowroom.torch.private import dense_parts
from elbowroom.torch.refusals.breaches import UNANNOUNCED

MOST_PER_BYTE = 8
"""The most that a usual step adds for each byte of its weights, its first state included."""


@dataclass
class Use:
    """Tensor bytes."""

    peak: int = 0
    kept: int = 0


class Room:
    def __init__(self, block: blocks.Block, optimizer: Optimizer, manager: Manager | None) -> None:
        self.device, self._optimizer, self.tier = block.device, optimizer, block.tier
        self.manager = manager
        """If the optimizer's state may wait in a tier."""
        self._block, self._native = block.native, native().Room(block.native)

    @property
    def work(self) -> float:
        """It rises with each operator."""
        return float(self._block.cost)

    def bytes_of(self, weight: Tensor) -> int:
        return sum([one.nbytes for one in dense_parts(weight) if one.device == self.device])

    def spares(self, nbytes: int) -> bool:
        """Whether they fit with no eviction, and leave the ceilings their margins."""
        return bool(self._native.spares(nbytes))

    def can_make(self, nbytes: int) -> bool:
        return bool(self._native.make(nbytes, False))

    def make(self, nbytes: int) -> None:
        """Evicts until they fit, or refuses."""
        self._native.make(nbytes, True)

    @contextmanager
    def measured(self) -> Iterator[Use]:
        use, (before, _) = Use(), self._native.levels()
        yield use
        after, top = self._native.levels()
        use.peak, use.kept = top - before, after - before

    @contextmanager
    def unrefused(self) -> Iterator[None]:
        """Weights are changing, so a ceiling gives way if it has to."""
        before = self._native.finish(True, partial(cuda.cap, []))
        try:
            yield
        finally:
            self._native.finish(before, partial(cuda.cap, []))
            blocks.sync()

    @contextmanager
    def finished(self) -> Iterator[None]:
        """For a step that was found to fit. Should it not, that is raised once it is complete."""
        with self.unrefused():
            yield
        try:
            self.make(0)
        except BudgetExceeded as error:
            error.args = (
                f"{str(error).replace(UNANNOUNCED, '')}\n{_name(self._optimizer)} took more than "
                "was expected of it. It has run to its end, so every weight is updated.",
            )
            raise


@contextmanager
def refusing(optimizer: Optimizer) -> Iterator[None]:
    """Around what leaves the weights as they were if it is refused."""
    try:
        yield
    except BudgetExceeded as error:
        line = f"{_name(optimizer)} was refused. The weights and the optimizer are as they were."
        if line not in str(error):
            error.args = (f"{error}\n{line}",)
        raise


def trained(optimizer: Optimizer) -> list[Any]:
    return [w for group in optimizer.param_groups for w in group["params"] if w.grad is not None]


def _name(optimizer: Optimizer) -> str:
    return f"The optimizer's step ({type(optimizer).__name__})"
