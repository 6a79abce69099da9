"""The engine's side of parking: which storages may move, and moving them."""

from __future__ import annotations

import mmap
from functools import partial
from weakref import WeakSet

import torch
from torch import UntypedStorage

from elbowroom.core.sizes import format_size
from elbowroom.planning.accounts import Breach
from elbowroom.planning.tiers import Parked, Tier
from elbowroom.planning.trace import Need
from elbowroom.planning.values import Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import private
from elbowroom.torch.cells import Cell
from elbowroom.torch.handles import Handle
from elbowroom.torch.layouts import bytes_of
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.replayer import Replayer


class Shipper(Replayer):
    tier: MeasuredTier | None

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._unlisted: WeakSet[Handle] = WeakSet()
        """Saved with no recipe while there was no tier. They hold their tensors, and no claim."""

    def new_step(self) -> None:
        super().new_step()
        if self.tier is not None:
            self.tier.renew()

    def prepare_for(self, need: Need, cost: float) -> None:
        """Make room for an operator of the program, and start the copies that can run beside it."""
        if self.tier is None:
            self.make_room(need)
            return
        if (step := self.following) is not None and step.plan is not None:
            step.send_planned(self.send)
            self.headroom = max(self.headroom, step.plan.moves.headroom)
        self.make_room(need)
        if private.backward_id() == -1:
            self.send_ahead(need, cost)

    def may_park(self, value: Value) -> bool:
        cell = self.cells.home_of(value)
        return cell is not None and cell.value is value and cell.can_move

    def enlist(self, handle: Handle, cell: Cell) -> None:
        """Autograd has saved a value that has no recipe."""
        if self.tier is None:
            self._unlisted.add(handle)
        else:
            handle.join(self.save(cell.value))

    def enlist_earlier(self) -> None:
        handles, self._unlisted = self._unlisted, WeakSet()
        for handle in sorted(handles, key=lambda handle: handle.position):
            if handle.slot is None and (cell := self.cells.find(handle.tensor.untyped_storage())):
                last_use = max(cell.value.last_use, handle.position)
                handle.join(self.save(cell.value))
                cell.value.last_use = last_use

    def send_data(self, tier: Tier, value: Value, data: UntypedStorage) -> Parked | None:
        cell = self.cells.find(data)
        assert cell is not None
        with private.backend_only(), self._own_stream():
            if not self._guard_for_parking(cell, data):
                return None
            return Parked(parcel, cell.label) if (parcel := tier.send(data)) else None

    def fetch_data(self, value: Value, parked: Parked, ahead: bool) -> UntypedStorage | None:
        fetch = partial(self.start_fetch, parked, value.nbytes)
        try:
            storage = fetch() if ahead else self.launch(fetch, Need(value.nbytes, 0), True)
        except torch.OutOfMemoryError:
            if ahead:
                return None
            raise
        self.tally(value, self.cells.add(storage, Reason.ROOM, parked.label))
        return storage

    def start_fetch(self, parked: Parked, nbytes: int) -> UntypedStorage:
        with private.backend_only(), self._own_stream():
            data = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            if data.is_cpu:  # the resident size has to show the pages before the next operator
                data[:: mmap.PAGESIZE].zero_()
            parked.parcel.fetch(storage := data.untyped_storage())
        return storage

    def remedy(self, breach: Breach) -> str:
        if (tier := self.tier) is not None:
            text = f"No more could be offloaded to {tier.name}: {tier.problem}."
            return text if tier.problem else ""
        if not breach.exhausted:
            return ""
        place = '"host" or a folder' if self.device.type == "cuda" else "a folder on a disk"
        how = f"Give {place} as offload (--offload for elbowroom run)."
        if breach.hopeless:
            return f"Offloading would help, since an offloaded tensor needs no replay. {how}"
        if (nbytes := self._parkable_bytes()) < max(breach.missing, 1):
            return ""
        return (
            f"Offloading would help: {format_size(nbytes)} of saved tensors cannot be recomputed, "
            f"and could be moved out. {how}"
        )

    def _parkable_bytes(self) -> int:
        with private.no_torch_function(), private.backend_only():
            self.enlist_earlier()
            found = [
                (cell, storage)
                for cell, storage in self.cells.live()
                if cell.can_move and cell.value.recipe is None and cell.nbytes > self.min_size
                if cell.value.claim() and self.isolate(cell.value)
            ]
            return sum([cell.nbytes for cell, storage in found if _is_owned(storage)])

    def _guard_for_parking(self, cell: Cell, storage: UntypedStorage) -> bool:
        """A flag shows any write between sending and evicting. What takes none is not PyTorch's."""
        cell.flagged = cell.flagged or private.flag(bytes_of(storage))
        cell.stays = not cell.flagged
        return cell.flagged


def _is_owned(storage: UntypedStorage) -> bool:
    if private.is_flagged(data := bytes_of(storage)):
        return True
    owned = private.flag(data)
    private.unflag(storage)
    return owned
