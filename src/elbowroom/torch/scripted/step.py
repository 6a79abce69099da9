"""A scripted step as a whole: the choice of script, and the bare backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from elbowroom.planning.routines import Routine
from elbowroom.planning.schedule import Leg
from elbowroom.torch import private
from elbowroom.torch.following import Following
from elbowroom.torch.handles import Handle
from elbowroom.torch.scripted.forward import Forward
from elbowroom.torch.scripted.script import Line, Script

if TYPE_CHECKING:
    from elbowroom.torch.engine import Engine


class ScriptedStep(Forward):
    def __init__(self, engine: Engine, following: Following, routine: Routine) -> None:
        super().__init__(engine, following, routine)
        self.loads = 0
        self.leg: Leg | None = None
        """Where backward is, once it has begun."""
        self.most_made = 0
        """The most that backward can have made and still hold, before its next load."""
        self.on_surprise: Callable[[], None] = lambda: None
        self._tried = {routine}
        self._loaded: list[tuple[int, Tensor]] = []
        """What the running node has loaded before its first kernel."""

    def switch(self, routines: Sequence[Routine]) -> None:
        """Change to another script that has the same beginning. If there is none, it is stuck."""
        tick, saves = self.tick, len(self.handles)
        for routine in () if self.is_stuck or self.has_acted or self.leg else routines:
            if routine in self._tried or routine.marks[:tick] != self.routine.marks[:tick]:
                continue
            self._tried.add(routine)
            other: Script = routine.script
            if (
                other.savings[:saves] == self.script.savings[:saves]
                and all(map(Line.same_as, other.lines[:tick], self.script.lines))
                and not any([stop.actions for stop in routine.schedule.forward[:tick]])
                and self.unguarded <= other.unread
                and all([n in other.weights for n in self.script.weights if n < len(self.homes)])
            ):
                self.take(routine)
                return
        self.is_stuck = True

    def begin_backward(self, given: Sequence[Tensor]) -> bool:
        """`given` are the gradients of the roots. False if there is no room for the first leg."""
        self.leg = leg = self.schedule.backward[0]
        if not (self.perform(leg.actions) and (leg.need is None or self.has_room(leg.need))):
            return False
        for gradient in filter(private.is_flagged, given):
            storage, numbers = gradient.untyped_storage(), reversed(range(len(self.homes)))
            if (number := next((n for n in numbers if self.home(n) is storage), None)) is None:
                return False
            self.lift(number, gradient)
        self.most_made = leg.need.certain if leg.need else 0
        return True

    def load(self, handle: Handle) -> Tensor | None:
        """None if the script expects something else."""
        loads, legs = self.loads + 1, self.schedule.backward
        if self.leg is None or loads >= len(legs):
            return None
        actions, need, expected, value, made, _ = leg = legs[loads]
        if expected != handle.number - self.first:
            return None
        if self.borrowed:
            self.take_back()
        self.leg, self.most_made, cells = leg, made, self.engine.cells
        self.tensors.level += made - cells.assumed  # as `assume` does, for the one account
        cells.assumed = made
        if (actions and not self.perform(actions)) or (need and not self.has_room(need)):
            return None
        # These kernels never look at a version counter, so a rebuilt tensor needs none.
        tensor = handle.tensor if handle.layout is None else handle.layout.over(self.held[value])
        self.loads = loads
        if need:
            self.most_made += need[0]
        if loads in self.script.lifting:
            self._loaded.append((value, tensor))
            while need is not None and self._loaded:
                self.lift(*self._loaded.pop())
        return tensor

    def report(self) -> None:
        """Add what was run by the script to the block's counts."""
        legs = self.schedule.backward[: self.loads + 1] if self.leg else []
        cost = sum([line.cost for line in self._lines[: self.tick]])
        self.engine.count_operator(cost + sum([leg.cost for leg in legs]))
        self.following.recompute_cost += self.recompute_cost
        self.following.pressed = self.following.pressed or self.has_acted
        shown = self.account.ceilings[0]
        if legs and not shown.gauge.sees_workspaces:
            shown.doubt = max(shown.doubt, self.schedule.doubt)
        self._loaded.clear()
        self.borrowed.clear()
