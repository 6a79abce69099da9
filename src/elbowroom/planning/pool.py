"""Eviction and replay, for any framework.

Invariant: every live claim has its data, or a parcel, or a debt whose claims keep the same promise.
So whatever autograd has saved can always be rebuilt, and nothing else is kept: a value that no
claim reaches dies when the program drops it, exactly as without a budget.

To evict is to trade a claim's data for a debt. To restore is to pay debts, oldest first. A replay
in program order needs no more room than that stretch of the program did, and no recursion.

A packed value has a debt like any other, whose one input is its packed form. A parked value has
none, so a replay stops there: see `parking`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakSet

from elbowroom.core.errors import CannotRecompute
from elbowroom.planning.policy import Victims, packs_cheaper, rebuilding_cost
from elbowroom.planning.trace import Need, Packing
from elbowroom.planning.values import Claim, Debt, Recipe, Slot, Value, nothing
from elbowroom.report.reasons import Reason


class Pool(ABC):
    """The values of one device. A framework fills in the abstract methods."""

    def __init__(self) -> None:
        self.position = 0
        """Where the program is: it rises through forward and falls through backward."""
        self.min_size = 0
        self.victims = Victims()
        self._locked: dict[Value, int] = {}
        """How many of the replays under way read each value."""
        self._packed: WeakSet[Claim] = WeakSet()

    @abstractmethod
    def check(self, value: Value) -> None:
        """Call `supersede` if the storage of a resident value may no longer hold it."""

    @abstractmethod
    def vouch(self, value: Value) -> None:
        """As `check`, when a debt is about to rely on the value until it is paid."""

    @abstractmethod
    def isolate(self, value: Value) -> bool:
        """Leave the claim as the only holder of the data. False if the program still has it."""

    @abstractmethod
    def duplicate(self, data: Any) -> Any:
        """A copy of the data."""

    @abstractmethod
    def run(self, recipe: Recipe, inputs: list[Any]) -> list[Any]:
        """Replay a recipe on the data of its inputs, and return that of its outputs."""

    @abstractmethod
    def pack_data(self, value: Value, data: Any) -> Any:
        """The packed form of the data; None if there is no room to make it.

        A recipe whose call is `value.packing` turns it back.
        """

    @abstractmethod
    def house(self, value: Value, data: Any) -> None:
        """Note that `data`, which only the pool holds, now is `value`."""

    @abstractmethod
    def make_room(self, need: Need, last_try: bool = True) -> bool:
        """Evict until `need` fits. If it cannot: raise on the last try, else return False."""

    @abstractmethod
    def count_eviction(self, value: Value) -> None: ...

    def unpark(self, claim: Claim, last_try: bool) -> bool:
        """Give a parked claim its data. If there is no room, do as `make_room` does."""
        raise NotImplementedError("only a pool that has a tier parks")

    def drop_parcel(self, claim: Claim) -> None:  # noqa: B027
        """The claim's data is about to be lent or overwritten."""

    def price(self, claim: Claim) -> float:
        return rebuilding_cost(claim)

    def next_victim(self) -> Claim | None:
        return self.victims.take(self.position, self.price)

    def save(self, value: Value) -> Slot:
        """Keep a resident value available for as long as the returned slot lives."""
        value.last_use = self.position
        return value.slot() or Slot(self._claim(value))

    def supersede(self, old: Value, new: Value) -> None:
        """The storage that held `old` holds `new` from now on."""
        new.home, old.home = old.home, nothing
        claim, slot = old.claim(), old.slot()
        if slot is not None:
            slot.point_at(self._claim(new))
            old.slot = nothing
        if claim is None:
            return
        if claim.data is new.home():
            claim.data = None
            if old.waiters:
                self.owe(claim)  # now, while its own inputs are still there
        elif (copy := claim.data) is not None:
            old.home = lambda: copy  # paid for, so it serves for as long as a recipe may want it

    def evict(self, nbytes: int) -> int:
        """Free at least `nbytes` if possible, and return how many were freed."""
        freed, reconsidered = 0, False
        while freed < nbytes:
            if claim := self.next_victim():
                freed += self._try_evict(claim)
            elif reconsidered or not self.victims.reconsider():
                return freed + self._drop_packed(nbytes - freed)
            else:
                reconsidered = True
        return freed

    def restore(self, claim: Claim) -> Any:
        """The data of a claim, recomputed if need be."""
        if claim.data is None and not self._pay(claim, last_try=False):
            # Its own resident inputs crowd the replay out: let them go, and start further back.
            self.evict(1 << 62)
            self._pay(claim, last_try=True)
        return claim.data

    def owe(self, claim: Claim) -> bool:
        """Give a claim a debt, so that it can do without its data. False if it has no recipe."""
        if claim.debt is not None or (claim.parked is not None and claim.data is None):
            return True
        wanted_by: dict[Claim, Claim] = {}  # also keeps new claims alive until debts hold them
        owing = self._trace(claim, wanted_by)
        for recipe, debtor in sorted(owing, key=lambda pair: pair[0].position):
            debtor.debt = debt = recipe.debt() or Debt(recipe, [*map(self._claim, recipe.inputs)])
            for waiter in debtor.value.debts():
                waiter.region.join(debt.region)
        return bool(owing)

    def owe_unpacking(self, claim: Claim, data: Any) -> int:
        """Give a claim the debt of unpacking `data`, and return how many bytes those are."""
        value, packing, made_by = claim.value, claim.value.packing, claim.value.recipe
        assert packing is not None
        assert made_by is not None
        packed, last_use = Value(packing.nbytes, Reason.PACKED), value.last_use
        self.house(packed, data)
        need = Need(value.nbytes, value.nbytes).plus(packing.scratch)
        recipe = Recipe(packing, made_by.position, (packed,), [value], need, packing.unpack_cost)
        value.recipe, value.last_use = made_by, last_use
        claim.debt = Debt(recipe, [Claim(packed, data)])
        self._packed.add(claim)
        return packing.nbytes

    def preserve(self, value: Value, copied: int = 0) -> int:
        """Before a resident value is overwritten, see that no debt needs its storage.

        A value with a recipe can be rebuilt. For one without, either it is copied, or what depends
        on it comes back for good, if that is no larger than this copy and the `copied` bytes before
        it. Returns the bytes copied now.
        """
        claim = value.claim()
        if claim is None or not value.waiters or self.owe(claim):
            return 0
        for dependent in _saved_dependents(value, value.nbytes + copied):
            self.restore(dependent)
            dependent.value.forget(Reason.INPUT_GONE)
        if not value.waiters:
            return 0
        self.make_room(Need(value.nbytes, value.nbytes))
        claim.data = self.duplicate(claim.data)
        return value.nbytes

    def _claim(self, value: Value) -> Claim:
        claim = value.claim()
        if claim is None:
            claim = Claim(value, value.home())
            if claim.data is not None:
                self.victims.offer(claim)
        return claim

    def _trace(self, target: Claim, wanted_by: dict[Claim, Claim]) -> list[tuple[Recipe, Claim]]:
        """The claims that need a debt if `target` is to have one; none if an input is lost."""
        owing, todo = [], [target]
        while todo:
            claim = todo.pop()
            recipe = claim.value.recipe
            if recipe is None:
                while claim is not target:
                    claim = wanted_by[claim]
                    claim.value.forget(Reason.INPUT_GONE)
                return []
            owing.append((recipe, claim))
            for value in recipe.inputs:
                if not value.waiters and value.home() is not None:
                    self.vouch(value)
                source = self._claim(value)
                if source not in wanted_by:
                    wanted_by[source] = claim
                    if source.data is None and source.debt is None and source.parked is None:
                        todo.append(source)
        return owing

    def _try_evict(self, claim: Claim) -> int:
        value = claim.value
        if value.nbytes <= self.min_size:
            return 0
        if self._locked.get(value) or not self.isolate(value):
            self.victims.put_off(claim)
            return 0
        self.check(value)
        if claim.data is None or (left := self._set_aside(claim)) is None:
            return 0
        claim.data = None
        if (data := value.home()) is not None:
            claim.data, claim.debt = data, None
            self.victims.put_off(claim)
            return 0
        self.count_eviction(value)
        return value.nbytes - left

    def _set_aside(self, claim: Claim) -> int | None:
        """Let a claim do without its data. Returns the bytes left behind; None if it cannot."""
        left = self._pack(claim) if packs_cheaper(claim.value) else 0
        return left if self.owe(claim) else None

    def _pack(self, claim: Claim) -> int:
        """Returns the bytes of the packed form, or 0 if none was made."""
        if claim.debt is not None or (data := self.pack_data(claim.value, claim.data)) is None:
            return 0
        return self.owe_unpacking(claim, data)

    def _drop_packed(self, nbytes: int) -> int:
        """The last resort: let packed values go too, to be recomputed from the start."""
        freed = 0
        for claim in sorted(self._packed, key=lambda claim: claim.value.last_use):
            debt = claim.debt
            if debt is None or not isinstance(debt.recipe.call, Packing):
                self._packed.discard(claim)
            elif freed < nbytes and not self._locked:  # a replay under way counts on its debts
                claim.debt = None
                if self.owe(claim):
                    freed += debt.recipe.call.nbytes
                else:
                    claim.debt = debt
        return freed

    def _pay(self, target: Claim, last_try: bool) -> bool:
        debts = self._debts_behind(target)
        self._locked = locked = {target.value: 1}
        for value in [value for debt in debts for value in debt.recipe.inputs]:
            locked[value] = locked.get(value, 0) + 1
        try:
            while debts:
                if not self._replay(debts[-1], last_try):
                    return False
                for value in debts.pop().recipe.inputs:
                    locked[value] -= 1
            return target.data is not None or self.unpark(target, last_try)
        finally:
            self._locked = {}

    def _debts_behind(self, target: Claim) -> list[Debt]:
        """What must be replayed to restore `target`, latest first."""
        debts: set[Debt] = set()
        todo, seen = [target], {target}
        while todo:
            claim = todo.pop()
            if claim.data is not None:
                self.check(claim.value)
            if claim.data is not None or claim.parked is not None:
                continue
            if not self.owe(claim) or claim.debt is None:
                raise CannotRecompute(_OVERWRITTEN)
            debts.add(claim.debt)
            fresh = [source for source in claim.debt.claims if source not in seen]
            seen.update(fresh)
            todo += fresh
        return sorted(debts, key=lambda debt: -debt.recipe.position)

    def _replay(self, debt: Debt, last_try: bool) -> bool:
        recipe, claims = debt.recipe, debt.claims
        for source in claims:
            if source.data is None and source.parked and not self.unpark(source, last_try):
                return False
        copied = [index for index in recipe.overwrites if not _expendable(claims[index].value)]
        need = recipe.need.plus(sum([claims[index].value.nbytes for index in copied]))
        if not self.make_room(need, last_try):
            return False
        inputs = [claim.data for claim in claims]
        for index in recipe.overwrites:
            value = claims[index].value
            if _expendable(value):
                self.drop_parcel(claims[index])
                claims[index].data, value.home = None, nothing
            else:
                if index not in copied:  # making room has just made something depend on it
                    self.make_room(need.plus(value.nbytes))
                inputs[index] = self.duplicate(inputs[index])
        for output, data in zip(recipe.outputs, self.run(recipe, inputs), strict=True):
            made = output()
            if made is not None and (claim := made.claim()) is not None and claim.debt is debt:
                self.house(made, data)
                claim.data, claim.debt = data, None
                self.victims.offer(claim)
        recipe.debt = nothing
        debt.region.root().cost -= recipe.cost
        for source in claims:
            self.victims.offer(source)
        return True


def _expendable(value: Value) -> bool:
    """Whether the one replay that waits for this value may overwrite it."""
    return len(value.waiters or ()) == 1 and value.slot() is None and value.recipe is not None


def _saved_dependents(value: Value, most_bytes: int) -> list[Claim]:
    """The saved, evicted values that wait for `value`; none if they exceed `most_bytes`."""
    found: list[Claim] = []
    todo, seen = [value], {value}
    while todo:
        for debt in todo.pop().debts():
            for output in debt.recipe.outputs:
                made = output()
                claim = made and made.claim()
                if not claim or claim.debt is not debt or claim.value in seen:
                    continue
                seen.add(claim.value)
                if claim.value.slot() is None:
                    todo.append(claim.value)
                    continue
                found.append(claim)
                most_bytes -= claim.value.nbytes
                if most_bytes < 0:
                    return []
    return found


_OVERWRITTEN = (
    "an evicted tensor cannot be recomputed: a tensor that it was made from has been modified by "
    "an inplace operation that the budget could not see (after the block ended, through NumPy or "
    "by a raw kernel). Run backward before that write, or give the step a clone of that tensor."
)
