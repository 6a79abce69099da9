"""A pool that answers to the blocks that are open."""

from __future__ import annotations

from abc import abstractmethod

from elbowroom.core.errors import BudgetExceeded
from elbowroom.planning.accounts import Account, Breach, Ceiling, Threshold
from elbowroom.planning.pool import Pool
from elbowroom.planning.trace import Need, Packing
from elbowroom.planning.values import Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Kept, refusal

_HOPELESS_RATIO = 20
_HOPELESS_SECONDS = 10.0
_SOFT_RATIO = 2


class BudgetedPool(Pool):
    """Nested blocks share one pool, and every ceiling of each of them holds."""

    exceeded: type[BudgetExceeded] = BudgetExceeded

    def __init__(self) -> None:
        super().__init__()
        self.accounts: list[Account] = []
        self._ceilings: list[tuple[Account, Ceiling]] = []
        self._cost = self._recompute_cost = self._soft_allowance = 0.0
        self._spare = 0
        """Room that is left free where possible, so that a value can be packed."""

    @abstractmethod
    def census(self, account: Account, pinned: bool) -> list[Kept]:
        """The storages in memory that count against `account`. `pinned`: nothing more can go."""

    def update_accounts(self) -> None:
        """Call after a change to `accounts`, or to the settings of one."""
        enforced = [account for account in self.accounts if account.enforced]
        self._ceilings = [
            (account, ceiling) for account in enforced for ceiling in account.ceilings
        ]
        self.min_size = max((account.min_size for account in self.accounts), default=0)

    def new_step(self) -> None:
        self._cost = self._recompute_cost = self._soft_allowance = 0.0
        self._spare = 0
        for _, ceiling in self._ceilings:
            ceiling.new_step()

    def allow_packing(self, value: Value, packing: Packing) -> None:
        value.packing = packing
        self._spare = max(self._spare, packing.nbytes + packing.scratch)

    def fits(self, nbytes: int) -> bool:
        """Whether this much can be allocated with no eviction."""
        return all([ceiling.fits(nbytes) for _, ceiling in self._ceilings])

    def offers(self, need: Need) -> bool:
        """As `make_room`, but False where that would evict or raise."""
        return all([ceiling.offers(need) for _, ceiling in self._ceilings])

    def make_room(self, need: Need, last_try: bool = True) -> bool:
        if self._spare:
            need = Need(need.certain, need.cautious + self._spare, need.unpaged)
        for account, ceiling in self._ceilings:
            breach = ceiling.admit(need, self.evict)
            if breach is not None and not last_try:
                return False
            overshoot = ceiling.overshoot()
            if breach := breach or overshoot:
                raise self.refuse(account, breach)
        return True

    def allocation_failed(self, nbytes: int) -> bool:
        """The allocator is out of memory: free `nbytes`, or what there is. False if nothing is."""
        for _, ceiling in self._ceilings:
            ceiling.gauge.allocation_failed(ceiling.size)
        return self.evict(nbytes) > 0

    def surprised(self, nbytes: int) -> None:
        """This much was allocated between two operators: leave room for it to happen again."""
        for _, ceiling in self._ceilings:
            ceiling.gauge.surprise = max(ceiling.gauge.surprise, 2 * nbytes)

    def remedy(self, breach: Breach) -> str:
        """What a refusal has to say about parking."""
        return ""

    def refuse(self, account: Account, breach: Breach) -> BudgetExceeded:
        breach = breach._replace(problem=f"{breach.problem}\n{self.remedy(breach)}".strip())
        census = self.census(account, pinned=breach.exhausted)
        kept = [one for one in census if one.reason is not Reason.ROOM]
        for one in {account, *self.accounts}:
            one.log.refuse(breach.problem, breach.least if one is account else None, kept)
        error = self.exceeded(refusal(account.device, breach.problem, breach.least, kept))
        error.least_bytes = breach.least
        return error

    def count_eviction(self, value: Value) -> None:
        claim = value.claim()
        packed = bool(claim and claim.debt and isinstance(claim.debt.recipe.call, Packing))
        for account in self.accounts:
            account.evictions += 1
            account.packed_bytes += packed * value.nbytes

    def count_operator(self, cost: float) -> None:
        self._cost += cost
        for account in self.accounts:
            account.cost += cost

    def count_replay(self, recipe: Recipe) -> None:
        """Also stops a step that fits only by recomputing nearly everything at every operator."""
        self._recompute_cost += recipe.cost
        for account in self.accounts:
            account.recomputed_ops += 1
            account.recompute_cost += recipe.cost
        if self._recompute_cost > self._soft_allowance + _SOFT_RATIO * self._cost:
            self._soft_allowance += self._cost
            for _, ceiling in self._ceilings:
                if isinstance(ceiling, Threshold) and ceiling.size:
                    ceiling.give_way(0, recipe.need)
        if self.accounts and self._recompute_cost > max(
            _HOPELESS_RATIO * self._cost, _HOPELESS_SECONDS
        ):
            account = self.accounts[-1]
            problem = (
                f"So little of {account.ceilings[0]} is left for activations that recomputation "
                f"has cost over {_HOPELESS_RATIO} times the step itself."
            )
            raise self.refuse(account, Breach(problem, None, hopeless=True))
