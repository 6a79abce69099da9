"""What was computed from what, and what must stay available.

The history is a graph of `Value` and `Recipe` objects, and holds no memory. Memory is held by
`Claim` objects:

    handle -> Slot -> Claim -> data                      a resident value
    handle -> Slot -> Claim -> Debt -> Claims on inputs  an evicted one
    handle -> Slot -> Claim -> Parked -> OffloadedCopy          a parked one

Every arrow is a strong reference and every way back is weak. So when autograd drops a handle,
reference counting alone frees exactly what was kept for it. Nothing of the pool's runs at that
moment, on whichever thread it is, and the collector is not needed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from elbowroom.planning.tiers import Parked
from elbowroom.planning.trace import Need, Packing
from elbowroom.report.places import NOWHERE
from elbowroom.report.reasons import Reason


def nothing() -> None:
    """Stands for a weak reference whose target is gone."""


class Value:
    """One version of one storage. A write makes a new value."""

    __slots__ = (
        "__weakref__", "claim", "home", "last_use", "nbytes", "number", "packing", "place",
        "recipe", "slot", "waiters", "why",
    )  # fmt: skip

    def __init__(self, nbytes: int, why: Reason, home: Callable[[], Any] = nothing) -> None:
        self.nbytes = nbytes
        self.recipe: Recipe | None = None
        self.why = why
        """Why there is no recipe, if there is none."""
        self.home = home
        """The live storage that holds these bytes, if any."""
        self.last_use = 0
        self.number = -1
        """Tells it from the other values of the latest step that met it."""
        self.packing: Packing | None = None
        self.place = NOWHERE
        self.claim: Callable[[], Claim | None] = nothing
        self.slot: Callable[[], Slot | None] = nothing
        self.waiters: set[ref[Debt]] | None = None

    def forget(self, why: Reason) -> None:
        """From now on this value cannot be recomputed."""
        if self.recipe is not None:
            self.recipe, self.why = None, why

    def debts(self) -> list[Debt]:
        """The replays that are waiting for this value."""
        return [debt for waiter in tuple(self.waiters or ()) if (debt := waiter()) is not None]


class Recipe:
    """One operator call that can be run again."""

    __slots__ = ("call", "cost", "debt", "inputs", "need", "outputs", "overwrites", "position")

    def __init__(
        self,
        call: Any,
        position: int,
        inputs: tuple[Value, ...],
        outputs: list[Value],
        need: Need,
        cost: float,
        overwrites: tuple[int, ...] = (),
    ) -> None:
        self.call = call
        """The framework's own record of the call."""
        self.position = position
        """Its place in the program: later than that of any recipe it depends on."""
        self.inputs = inputs
        self.outputs = [ref(value) for value in outputs]
        self.need = need
        self.cost = cost
        """Modelled seconds."""
        self.overwrites = overwrites
        """Indices of the inputs that the call writes to."""
        self.debt: Callable[[], Debt | None] = nothing
        for value in inputs:
            value.last_use = position
        for value in outputs:
            value.recipe, value.last_use = self, position


class Claim:
    """A promise that a value can be had: through its data, from a tier, or by paying a debt.

    It has none of these if its storage was overwritten behind our back.
    """

    __slots__ = ("__weakref__", "data", "debt", "parked", "ticket", "value")

    def __init__(self, value: Value, data: Any = None) -> None:
        self.value = value
        self.data = data
        self.debt: Debt | None = None
        self.parked: Parked | None = None
        self.ticket = 0
        """Tells the policy's current entry for this claim from older ones."""
        value.claim = ref(self)


class Debt:
    """A recipe that will have to be replayed, with a claim on each of its inputs."""

    __slots__ = ("__weakref__", "claims", "recipe", "region")

    def __init__(self, recipe: Recipe, claims: list[Claim]) -> None:
        self.recipe = recipe
        self.claims = claims
        self.region = Region(recipe.cost)
        recipe.debt = ref(self)
        for claim in claims:
            value = claim.value
            if value.waiters is None:
                value.waiters = set()
            value.waiters.add(ref(self, value.waiters.discard))
            if claim.debt is not None:
                self.region.join(claim.debt.region)


class Slot:
    """A saved storage as autograd sees it: it follows writes, as the real storage would."""

    __slots__ = ("__weakref__", "claim", "handles")

    def __init__(self, claim: Claim) -> None:
        self.handles: list[Any] = []
        self.point_at(claim)

    def point_at(self, claim: Claim) -> None:
        self.claim = claim
        claim.value.slot = ref(self)


class Region:
    """Debts that touch each other, and their total cost: a union-find that never splits."""

    __slots__ = ("cost", "parent")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.parent: Region | None = None

    def root(self) -> Region:
        node = self
        while (parent := node.parent) is not None:
            node.parent = parent.parent or parent
            node = node.parent
        return node

    def join(self, other: Region) -> None:
        small, large = self.root(), other.root()
        if small is not large:
            if small.cost > large.cost:
                small, large = large, small
            small.parent = large
            large.cost += small.cost
