"""The ceilings of a trial run: walls that refuse it, and a ratchet that measures it."""

from __future__ import annotations

from collections.abc import Callable

from elbowroom.core.trials import Demand
from elbowroom.planning.accounts import Account, Breach, Ceiling, Evict
from elbowroom.planning.gauges import Gauge, TensorBytes
from elbowroom.planning.trace import Need

_AFFORDABLE_RATIO = 10
_AFFORDABLE_SECONDS = 5.0
"""Half of the recomputation at which a budget gives up."""


def _evict_nothing(nbytes: int) -> int:
    return 0


class Wall(Ceiling):
    """A ceiling that remembers its refusal, which the step may catch.

    Where memory is counted in pages, it leaves room for every workspace that an operator may take:
    nothing reports those for certain afterwards.
    """

    def __init__(self, gauge: Gauge, size: int, evicts: bool) -> None:
        super().__init__(gauge, size)
        self.refusal: Breach | None = None
        self.evicts = evicts
        self.on_admit: Callable[[int], None] | None = None
        """Told the bytes that each operator is about to take."""
        self._breach: Breach | None = None

    def admit(self, need: Need, evict: Evict) -> Breach | None:
        need = need._replace(certain=self.insists_on(need))
        self._breach = super().admit(need, evict if self.evicts else _evict_nothing)
        if self.on_admit and not self._breach:
            self.on_admit(need.certain)
        return self._breach

    def insists_on(self, need: Need) -> int:
        return self.for_kernel(need) if self.gauge.counts_pages else need.certain

    def overshoot(self) -> Breach | None:
        """This follows `admit`, unless the pool answers a breach by trying another way."""
        seen = super().overshoot()
        self.refusal, self._breach = self.refusal or self._breach or seen, None
        return seen

    def is_safe_for(self, peak: int) -> bool:
        return False  # a script would run backward unseen


class Ratchet(Ceiling):
    """Finds the least memory in which a step can run. A budget's own peak cannot tell that.

    It starts at nothing, and gives way only by what eviction cannot free. If it does not evict, it
    follows the plain step's peak.
    """

    def __init__(self, account: Account, walls: list[Wall], evicts: bool) -> None:
        super().__init__(account.tensors, 0)
        self._levels: list[int] = []
        """The size after each of the program's operators."""
        self._highs = dict.fromkeys(walls, 0)
        """The most that each wall has had to hold, by its own measure."""
        self._account, self._evicts = account, evicts
        self._budget = walls[0]
        self._cost = self._allowance = 0.0

    def admit(self, need: Need, evict: Evict) -> None:
        account = self._account
        if account.cost != self._cost:
            self._cost = account.cost
            self._levels.append(self.size)
        affordable = max(_AFFORDABLE_RATIO * account.cost, _AFFORDABLE_SECONDS)
        if account.recompute_cost > affordable + self._allowance:
            self._allowance += account.cost / 2
            self.size += self.size // 4
        certain = self._budget.insists_on(need._replace(unpaged=0))
        wanted = Need(certain, max(certain, need.cautious))
        if super().admit(wanted, evict if self._evicts else _evict_nothing):
            self.size = account.tensors.level + certain
            for wall, high in self._highs.items():
                self._highs[wall] = max(high, wall.gauge.settle(wall.size) + wall.insists_on(need))

    def demands(self, batch: int) -> list[Demand]:
        """What the finished step has asked of each wall. `batch` bytes were there before it."""
        found = []
        for wall, high in self._highs.items():
            levels = [*self._levels, self.size]
            before = batch * (wall.gauge.measure != TensorBytes.measure)
            room = wall.size - (high - self.size - before)
            if self._evicts and not wall.evicts:
                levels = [self._budget.size]  # a real step fills its budget
            found.append(Demand([before + level for level in levels], room))
        return found

    def fits(self, nbytes: int) -> bool:
        return True

    def overshoot(self) -> None:
        """The gauge's mark belongs to the budget."""
