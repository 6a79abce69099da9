"""What a scripted step has in its tier."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elbowroom.planning.schedule import Move, Stage
from elbowroom.planning.tiers import Parked
from elbowroom.planning.trace import Need

if TYPE_CHECKING:
    from elbowroom.torch.scripted.store import Store


class Parcels:
    def __init__(self) -> None:
        self.parked: dict[int, Parked] = {}

    def perform(self, store: Store, move: Move) -> bool:
        number, stage = move
        if stage is Stage.SEND:
            return self._send(store, number)
        parked = self.parked[number]
        if stage is Stage.ARRIVE:
            parked.arrived = parked.parcel.arrive() and store.unchanged(number) is not None
            return parked.arrived
        if stage is Stage.FETCH:
            nbytes = store.script.sizes[number]
            if not store.has_room(Need(nbytes, nbytes)):
                return False
            parked.incoming = store.engine.start_fetch(parked, nbytes)
            store.watch(parked.incoming)
        elif stage is Stage.COLLECT:
            parked.parcel.collect()
            store.keep(number, parked.incoming, store.watched[id(parked.incoming)])
            parked.incoming = None
        else:
            parked.stop()
            if stage is Stage.DISCARD:
                del self.parked[number]
        return True

    def stop(self) -> dict[int, Parked]:
        """End every transfer, and give up the parcels. Returns those that had arrived."""
        parked, self.parked = self.parked, {}
        for one in parked.values():
            one.stop()
        return {number: one for number, one in parked.items() if one.arrived}

    def _send(self, store: Store, number: int) -> bool:
        tier = store.engine.tier
        if tier is None or (storage := store.unchanged(number)) is None:
            return False
        if (parcel := tier.send(storage)) is not None:
            self.parked[number] = Parked(parcel, store.script.labels.get(number, "a tensor"))
        return parcel is not None
