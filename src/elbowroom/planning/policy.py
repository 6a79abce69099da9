"""Which value to evict next.

The victim has the least `cost / (bytes x distance)`, after Kirisame et al., "Dynamic Tensor
Rematerialization" (ICLR 2021). Cost includes the evicted neighbours on both sides, so that runs of
evicted values stay short. Where the paper has staleness, distance is how far backward still has
to travel to reach the value, since it visits the program in reverse.

Candidates sit on shelves of about equal cost per byte, each ordered by last use. Only the front
of each shelf can win, so a choice looks at a few dozen entries however many tensors there are.
An entry is priced again when it comes up, and moved if its neighbours have changed.
"""

from __future__ import annotations

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf, log2
from weakref import ref

from elbowroom.planning.values import Claim, Recipe, Region, Value

_SHELVES_PER_DOUBLING = 2
_LONGEST_WALK = 64
_FIRST_TIDY = 4096
_PATIENCE = 8
_tickets = count(1)

_Entry = tuple[int, int, "ref[Claim]"]
"""Last use, ticket, claim."""
Price = Callable[[Claim], float]
"""The seconds that evicting a claim costs. Infinite if it cannot go."""


def packs_cheaper(value: Value) -> bool:
    packing, recipe = value.packing, value.recipe
    if packing is None or recipe is None:
        return False
    return packing.pack_cost + packing.unpack_cost < _run_cost(recipe, set())


def rebuilding_cost(claim: Claim) -> float:
    value = claim.value
    return inf if value.recipe is None else eviction_cost(value, value.recipe)


def eviction_cost(value: Value, recipe: Recipe) -> float:
    """The cost of the whole run of absent values that `value` would be part of."""
    if value.packing is not None and packs_cheaper(value):
        return value.packing.pack_cost + value.packing.unpack_cost
    return _run_cost(recipe, {debt.region.root() for debt in value.debts()})


def _run_cost(recipe: Recipe, regions: set[Region]) -> float:
    cost, todo, seen = 0.0, [recipe], {recipe}
    while todo:
        recipe = todo.pop()
        if (debt := recipe.debt()) is not None:
            regions.add(debt.region.root())
            continue
        cost += recipe.cost
        if len(seen) > _LONGEST_WALK:
            cost *= 2
            break
        for source in recipe.inputs:
            if source.recipe is None or source.recipe in seen or source.home() is not None:
                continue
            if (claim := source.claim()) is not None and claim.debt is not None:
                regions.add(claim.debt.region.root())
            elif claim is None or claim.parked is None:
                seen.add(source.recipe)
                todo.append(source.recipe)
    return cost + sum([max(region.cost, 0.0) for region in regions])


class Victims:
    """The claims that might be evicted. It holds them weakly, and prices none until asked."""

    def __init__(self) -> None:
        self._unpriced: list[_Entry] = []
        self._shelves: dict[float, list[_Entry]] = {}
        self._put_off: list[_Entry] = []
        self._patience = _PATIENCE
        self._tidy_at = 0
        self.twin: Victims | None = None
        """While there is a tier: the same claims, to be ranked for sending."""

    def offer(self, claim: Claim) -> None:
        """Add a claim, or say that its cost may have fallen."""
        if (claim.value.recipe is not None or self.twin) and claim.value.nbytes:
            claim.ticket = next(_tickets)
            self.put_back(claim)
            if self.twin:
                self.twin.put_back(claim)

    def put_back(self, claim: Claim) -> None:
        self._unpriced.append((0, claim.ticket, ref(claim)))
        if claim.ticket > self._tidy_at:
            self._tidy(claim.ticket)

    def take(self, position: int, price_of: Price) -> Claim | None:
        """Remove and return the best victim when the program is at `position`."""
        shelves = self._shelves
        self._patience -= 1
        if self._patience < 0:
            self.reconsider()
        while self._unpriced:
            if found := _priced(self._unpriced.pop(), price_of):
                self._shelve(*found)
        while shelves:
            best = min(
                shelves, key=lambda price: price / (abs(position - shelves[price][0][0]) + 1)
            )
            entry = heappop(shelves[best])
            if not shelves[best]:
                del shelves[best]
            if found := _priced(entry, price_of):
                claim, price = found
                if price <= best and claim.value.last_use <= entry[0]:
                    return claim
                self._shelve(claim, price)
        return None

    def put_off(self, claim: Claim) -> None:
        """A victim could not go yet. It comes up again later, or after `reconsider`."""
        self._put_off.append((0, claim.ticket, ref(claim)))

    def reconsider(self) -> bool:
        """Bring back the claims that were put off. False if there are none."""
        entries, self._put_off = self._put_off, []
        self._unpriced += entries
        self._patience = _PATIENCE + 2 * len(entries)
        return bool(entries)

    def _shelve(self, claim: Claim, price: float) -> None:
        entry = (claim.value.last_use, claim.ticket, ref(claim))
        heappush(self._shelves.setdefault(price, []), entry)

    def _tidy(self, ticket: int) -> None:
        """Drop dead entries, seldom enough that the cost per offer is constant."""
        for entries in (self._unpriced, self._put_off, *self._shelves.values()):
            entries[:] = [entry for entry in entries if _claim(entry)]
            heapify(entries)
        self._shelves = {price: shelf for price, shelf in self._shelves.items() if shelf}
        left = len(self._unpriced) + len(self._put_off) + sum(map(len, self._shelves.values()))
        self._tidy_at = ticket + max(left, _FIRST_TIDY)


def _claim(entry: _Entry) -> Claim | None:
    claim = entry[2]()
    return claim if claim and claim.ticket == entry[1] and claim.data is not None else None


def _priced(entry: _Entry, price_of: Price) -> tuple[Claim, float] | None:
    claim = _claim(entry)
    if claim is None or (cost := price_of(claim)) == inf:
        return None
    shelf = round(log2(cost / claim.value.nbytes) * _SHELVES_PER_DOUBLING)
    return claim, 2 ** (shelf / _SHELVES_PER_DOUBLING)
