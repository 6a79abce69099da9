"""Parking: evicting a value by moving its bytes to a tier.

A value is *sent* while it is still in memory, so that the copy overlaps the step. Evicting it later
waits for what is left of that copy. In backward, parked values are *fetched* into room that is
spare, in the order in which they will be wanted, and *collected* when they are. A storage counts
against the ceiling for as long as a copy reads or writes it.

Invariant: a claim gives up its data only after its parcel has arrived, and has a parcel only while
nothing but the pool can reach its data. So a tier that fails loses nothing.

Time is that of the cost model, so the simulator makes the choices that the engine would.
"""

from __future__ import annotations

from abc import abstractmethod
from bisect import insort
from collections.abc import Callable, Iterator
from itertools import count
from math import inf
from typing import Any
from weakref import WeakKeyDictionary, ref

from elbowroom.planning.budgeted import BudgetedPool
from elbowroom.planning.policy import Victims
from elbowroom.planning.tiers import Parked, Tier
from elbowroom.planning.trace import Need, Speed
from elbowroom.planning.values import Claim, Value, nothing

_CLEARLY = 2
"""How many times its tolls a value must be worth, to be sent before it has to go."""
_SHARED = 8
"""With no plan, a run of replays must be this many times dearer than a transfer that cuts it."""
_WINDOW = 8
"""Without a plan, one part in this many of the tensor bytes may have been sent ahead."""
_NODE = 64
"""Positions: one backward node loads what was saved within this many, in any order."""
_serials = count()

_Turn = tuple[int, int, "ref[Claim]"]
"""The position at which backward is expected to want a claim, a serial number, and the claim."""


class ParkingPool(BudgetedPool):
    def __init__(self) -> None:
        super().__init__()
        self.tier: Tier | None = None
        self.speed = Speed(0.0, 0.0, 0.0)
        self.headroom = 0
        """Bytes that fetching ahead leaves free. It grows each time that it proves too little."""
        self._sent: WeakKeyDictionary[Claim, int] = WeakKeyDictionary()
        """Still in memory, with their bytes, in the order of sending."""
        self._away: WeakKeyDictionary[Claim, _Turn] = WeakKeyDictionary()
        self._fetched: WeakKeyDictionary[Claim, _Turn] = WeakKeyDictionary()
        self._turns: list[_Turn] | None = None
        """Of those that are away, the next last. None until backward begins."""
        self._chose: Callable[[], Claim | None] = nothing
        """The latest victim that no plan had named."""
        self._free_at = 0.0
        """When the tier will have done all that it has been given."""
        self._start_clock()

    @abstractmethod
    def may_park(self, value: Value) -> bool:
        """Whether a resident value is of a kind whose bytes can be moved."""

    @abstractmethod
    def send_data(self, tier: Tier, value: Value, data: Any) -> Parked | None:
        """Start to copy data that only the pool can reach."""

    @abstractmethod
    def fetch_data(self, value: Value, parked: Parked, ahead: bool) -> Any:
        """Allocate a storage and start to fill it. `ahead`: give None rather than evict for it."""

    @property
    def now(self) -> float:
        return self._cost + self._recompute_cost + self.tolls + self.waits

    def update_accounts(self) -> None:
        super().update_accounts()
        tier = next((one.tier for one in reversed(self.accounts) if one.tier is not None), None)
        if tier is not self.tier:
            for claim in [*self._sent, *self._fetched]:
                self._recall(claim)
            self.use_tier(tier)

    def use_tier(self, tier: Tier | None) -> None:
        self.tier, self._is_full = tier, False
        self.victims.twin = None if tier is None else Victims()
        if tier is not None:
            self.speed = tier.speed()

    def new_step(self) -> None:
        super().new_step()
        self._start_clock()
        self.headroom, self._turns = 0, None

    def price(self, claim: Claim) -> float:
        cost = super().price(claim)
        if self.tier is None or (self._is_full and cost < inf):
            return cost
        return self._moving(claim) if self._parks(claim, cost) else cost

    def next_victim(self) -> Claim | None:
        if self.tier is None:
            return super().next_victim()
        if not self._short:
            self.speed = self.tier.speed()
        claim = self._choose()
        self._chose = nothing if claim is None else ref(claim)
        return claim

    def _choose(self) -> Claim | None:
        first = next(iter(self._sent), None) if self._sent else None
        if first is not None and self.is_due(first):
            return self._take_sent(first)
        claim = super().next_victim()
        if first is not None and (claim is None or self._parks(claim)):
            if claim is not None:
                self.victims.offer(claim)
            return self._take_sent(first)  # any other copy would have to queue behind its own
        return claim

    def evict(self, nbytes: int) -> int:
        """What was fetched ahead goes first: it was only to use room that is spare."""
        freed = 0
        if self._fetched:
            fetched = self._fetched
            for claim in sorted(fetched, key=lambda one: -abs(fetched[one][0] - self.position)):
                if freed < nbytes:
                    self._recall(claim)
                    freed += claim.value.nbytes
            self.headroom += freed
        if freed < nbytes:
            freed += super().evict(nbytes - freed)
        return freed or (self.tier.drain() if self.tier else 0)

    def count_eviction(self, value: Value) -> None:
        super().count_eviction(value)
        if (claim := value.claim()) is not None and claim.parked is not None:
            self.adopt(claim)
            for account in self.accounts:
                account.offloaded_bytes += value.nbytes

    def supersede(self, old: Value, new: Value) -> None:
        if (claim := old.claim()) is not None:
            self.drop_parcel(claim)
        super().supersede(old, new)

    def is_due(self, claim: Claim) -> bool:
        """Whether evicting the claim would wait for no copy that is under way."""
        return claim.parked is None or min(claim.parked.due, self._free_at) <= self.now

    def send(self, claim: Claim) -> bool:
        """Give a resident claim a parcel, if it can have one now."""
        value = claim.value
        if claim.parked is not None:
            return True
        if self.tier is None or not (self.may_park(value) and self._is_evictable(claim)):
            return False
        self.check(value)
        if claim.data is None or claim.data is not value.home():
            return False
        claim.parked = self.send_data(self.tier, value, claim.data)
        if claim.parked is None:
            self._is_full = self._is_full or self.may_park(value)
            return False
        self._sent[claim] = value.nbytes
        self._queue(claim.parked, value.nbytes, self.speed.writing(value.nbytes))
        return True

    def send_ahead(self, need: Need, cost: float) -> None:
        """Before a forward operator, keep the tier busy, if no plan has foreseen the evictions.

        A value that is sent saves evicting as many bytes of others, at what those have cost.
        """
        rate, senders = self._judged_cost / (self._judged or 1), self.victims.twin
        if senders is None or self._is_full or rate <= 2 * _CLEARLY * self.speed.busy:
            return
        window = self.window(need)
        while window > 0 and (claim := senders.take(self.position, self._price_of_sending)):
            value = claim.value
            if rate * value.nbytes <= 2 * _CLEARLY * self.speed.toll(value.nbytes):
                continue
            if value.recipe is not None and self._free_at > self.now + cost:
                senders.put_back(claim)
                return
            if self.send(claim):
                window -= value.nbytes
            else:
                senders.put_off(claim)

    def window(self, need: Need) -> int:
        """How many more bytes to send ahead. Those that are here as forward ends were a waste."""
        most = max(self.accounts[-1].tensors.level // _WINDOW, 2 * need.certain)
        return min(most, 2 * self._short) - sum(self._sent.values())

    def fetch_ahead(self) -> None:
        """After a load in backward."""
        if not (self._away and self._ceilings):
            return
        if self._turns is None:
            for away, position in _when_wanted(list(self._away)).items():
                self._away[away] = (position, *self._away[away][1:])
            self._turns = sorted(self._away.values())
        while self._turns:
            claim = (turn := self._turns[-1])[2]()
            if claim and self._away.get(claim) is turn and turn[0] <= self.position + _NODE:
                nbytes = claim.value.nbytes
                need = Need(nbytes, 2 * nbytes + self.headroom + self._spare)
                if not all([ceiling.spares(need) for _, ceiling in self._ceilings]):
                    return
                if not self._fetch(claim, ahead=True):
                    return
            self._turns.pop()

    def adopt(self, claim: Claim, turn: _Turn | None = None) -> None:
        """The claim has a parcel and no data."""
        self._away[claim] = turn = turn or (claim.value.last_use, next(_serials), ref(claim))
        if self._turns is not None:
            insort(self._turns, turn)

    def drop_parcel(self, claim: Claim) -> None:
        if claim.parked is not None:
            claim.parked.stop()
            claim.parked = None
            self._sent.pop(claim, None)

    def unpark(self, claim: Claim, last_try: bool) -> bool:
        parked, nbytes = claim.parked, claim.value.nbytes
        assert parked is not None
        if parked.incoming is None:
            if not self.make_room(Need(nbytes, nbytes), last_try):
                return False
            self._fetch(claim, ahead=False)
        self._wait(parked)
        try:
            parked.parcel.collect()
        except BaseException:
            self._recall(claim)
            raise
        self.house(claim.value, parked.incoming)
        claim.data, parked.incoming = parked.incoming, None
        self._fetched.pop(claim, None)
        self.victims.offer(claim)
        self._is_full = False
        return True

    def _set_aside(self, claim: Claim) -> int | None:
        if self.tier is None and claim.parked is None:
            return super()._set_aside(claim)
        value, recipe, was_sent = claim.value, claim.value.recipe, claim.parked is not None
        cost = self._moving(claim)
        if self._parks(claim) and self._park(claim):
            left: int | None = 0
        elif (left := super()._set_aside(claim)) is not None:
            cost = claim.debt.recipe.cost if claim.debt else 0.0
        elif recipe is not None:  # it has just lost that, so its price is another
            self.victims.offer(claim)
        elif claim.data is not None and self.may_park(value):
            self.victims.put_off(claim)
        if left is not None and self._chose() is claim:
            self._short += value.nbytes
            self._judged += value.nbytes * (not was_sent)
            self._judged_cost += cost * (not was_sent)
        return left

    def _park(self, claim: Claim) -> bool:
        if not self.send(claim) or (parked := claim.parked) is None:
            return False
        self._sent.pop(claim, None)
        if not parked.arrived:
            self._wait(parked)
            parked.arrived = parked.parcel.arrive()
        if not parked.arrived:
            claim.parked, self._is_full = None, True
            return False
        claim.debt = None
        return True

    def _parks(self, claim: Claim, price: float | None = None) -> bool:
        """`price` is that of rebuilding. Most of it is replays that are owed already."""
        value = claim.value
        if claim.parked is not None:
            return True
        price = super().price(claim) if price is None else price
        own = min(price, value.recipe.cost) if value.recipe else inf
        return self._moving(claim) < max(own, price / _SHARED) and self.may_park(value)

    def _moving(self, claim: Claim) -> float:
        """The cost of parking if none of it is hidden."""
        latency, write, read, launch, busy = self.speed
        if claim.parked is not None:
            return latency + launch + claim.value.nbytes * (read + busy)
        return 2 * (latency + launch) + claim.value.nbytes * (write + read + 2 * busy)

    def _price_of_sending(self, claim: Claim) -> float:
        """The dearer a byte is to evict, the lower."""
        if claim.parked is not None or not self.may_park(claim.value):
            return inf
        return claim.value.nbytes**2 / self.price(claim)

    def _is_evictable(self, claim: Claim) -> bool:
        value = claim.value
        return value.nbytes > self.min_size and not self._locked.get(value) and self.isolate(value)

    def _take_sent(self, claim: Claim) -> Claim:
        del self._sent[claim]
        return claim

    def _fetch(self, claim: Claim, ahead: bool) -> bool:
        parked, nbytes = claim.parked, claim.value.nbytes
        assert parked is not None
        parked.incoming = self.fetch_data(claim.value, parked, ahead)
        if parked.incoming is not None:
            self._fetched[claim] = self._away.pop(claim)
            self._queue(parked, nbytes, self.speed.reading(nbytes))
        return parked.incoming is not None

    def _recall(self, claim: Claim) -> None:
        """Give up a transfer that was started ahead."""
        if claim.data is not None:
            self.drop_parcel(claim)
        elif claim.parked is not None and claim.parked.incoming is not None:
            self.adopt(claim, self._fetched.pop(claim))
            claim.parked.stop()

    def _queue(self, parked: Parked, nbytes: int, seconds: float) -> None:
        self.tolls += self.speed.toll(nbytes)
        parked.due = self._free_at = max(self._free_at, self.now) + seconds

    def _wait(self, parked: Parked) -> None:
        self.waits += max(min(parked.due, self._free_at) - self.now, 0.0)

    def _start_clock(self) -> None:
        self.tolls = self.waits = 0.0
        """The modelled seconds that parking has added to this step."""
        self._free_at = self._judged_cost = 0.0
        self._short = self._judged = 0
        """Bytes that no plan had named, and of those the ones that had not been sent ahead."""
        self._is_full = False


def _when_wanted(claims: list[Claim]) -> dict[Claim, int]:
    """Backward wants a value at its last use, or sooner for a replay of what was made from it."""
    found: dict[Claim, int] = {}
    todo = list(claims)
    while todo:
        later = list(_waiting_for(todo[-1])) if todo[-1] not in found else []
        if unknown := [claim for claim in later if claim not in found]:
            todo += unknown
        else:
            claim = todo.pop()
            found.setdefault(claim, max([claim.value.last_use, *map(found.__getitem__, later)]))
    return {claim: found[claim] for claim in claims}


def _waiting_for(claim: Claim) -> Iterator[Claim]:
    for debt in claim.value.debts():
        for output in debt.recipe.outputs:
            if (value := output()) and (made := value.claim()) and made.debt is debt:
                yield made
