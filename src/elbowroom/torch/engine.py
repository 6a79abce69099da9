"""The engine of one thread on one device: its blocks, and the tensors that autograd saves.

It lives while a block is open or a handle is alive, so a graph can outlast its block.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from elbowroom.core.errors import CannotRecompute
from elbowroom.planning.accounts import Account
from elbowroom.planning.logbook import WEIGHTS
from elbowroom.planning.trace import Need
from elbowroom.planning.values import nothing
from elbowroom.report.reasons import Reason
from elbowroom.report.refusal import Kept
from elbowroom.torch import private
from elbowroom.torch.cells import Cell
from elbowroom.torch.forecast import Label
from elbowroom.torch.handles import Handle
from elbowroom.torch.layouts import bytes_of
from elbowroom.torch.recorder import Recorder
from elbowroom.torch.watch import is_parameter
from elbowroom.torch.workspaces import slack

_LONGEST_HISTORY = 25_000
_LONGEST_STEP = 2 * _LONGEST_HISTORY
_MOST_SAVED_BY_A_NODE = 8
_SELF_EVIDENT = (Reason.GRADIENT, Reason.COPY, Reason.EXISTING, Reason.UNANNOUNCED)


class Graph:
    """Held by every handle: while it lives, something may yet be unpacked."""

    __slots__ = ("__weakref__", "engine")

    def __init__(self, engine: Engine) -> None:
        self.engine = engine


class Engine(Recorder):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._graph: Callable[[], Graph | None] = nothing
        self._in_backward = self.backward_ran = False
        self._cut_at = _LONGEST_HISTORY
        self._unpacked: deque[ref[Handle]] = deque(maxlen=_MOST_SAVED_BY_A_NODE)
        self.spent = False
        """Its last block has ended, and left no graph."""
        self._counted_at: dict[Account, int] = {}

    @contextmanager
    def working(self) -> Iterator[None]:
        """For our own tensor operations, outside the mode's handler."""
        with self.lock, private.no_torch_function(), private.backend_only():
            self.cells.sweep()
            yield

    def open(self, account: Account) -> None:
        with self.working():
            self.following = None
            if not self.accounts:
                self.backward_ran, self.first_node = False, private.next_node_number()
                self.new_step()
                self.scribe.end_step()
            self.cells.introduce(account)
            self.accounts.append(account)
            self.update_accounts()
            if account.tier is not None:
                self.enlist_earlier()
                self._offer_all()
            self.make_room(Need(0, 0))

    def close(self, account: Account, failed: bool) -> None:
        with self.working():
            self.following = None
            try:
                if self.accounts == [account]:
                    self._end(failed)
                if not account.kept_bytes:
                    self._count_kept(account)
            finally:
                self.accounts[:] = [other for other in self.accounts if other is not account]
                self._counted_at.pop(account, None)
                self.update_accounts()
                breach = account.close()
            if breach and not failed:
                raise self.refuse(account, breach)

    def enforce(self) -> None:
        """This is the device that the blocks train on. What came before was only preparation."""
        with self.working():
            for account in self.accounts:
                if not account.enforced:
                    account.enforced = True
                    for ceiling in account.ceilings:
                        ceiling.gauge.settle(ceiling.size)
                        ceiling.gauge.high = 0
            self.update_accounts()

    def reconfigure(self) -> None:
        """A setting of an open block has changed."""
        with self.working():
            self.update_accounts()
            self._offer_all()

    def graph(self) -> Graph:
        return self._graph() or self._new_graph()

    def pack(self, handle: Handle, evictable: bool) -> None:
        with self.lock:
            if self._advance():
                for unpacked in filter(None, [recent() for recent in self._unpacked]):
                    handle.follow(unpacked)
            handle.graph = self.graph()
            tensor = handle.tensor
            cell = self.cell_of(tensor, fresh=False)
            assert cell is not None
            if self.tier is not None and cell.can_move:
                self._notice_raw_write(cell, tensor)
                self.clock += cell.value.recipe is None
            handle.position = self.position = self.clock
            self.scribe.saved(cell, tensor)
            cell.saved, cell.untouched, cell.sealed = True, False, False
            had_recipe = cell.value.recipe is not None
            if cell.value.recipe is not None:
                if self.on_side_stream():
                    with self.working():
                        self.expose(cell, tensor.untyped_storage())
                elif not evictable or (tensor.requires_grad and is_parameter(tensor)):
                    cell.value.forget(Reason.IN_USE)
                else:
                    handle.join(self.save(cell.value))
            elif cell.can_move and evictable and not is_parameter(tensor):
                cell.stays = self.on_side_stream()
                self.enlist(handle, cell)
            if self.following is not None and not self.following.in_backward:
                self.following.saved(handle, cell, not had_recipe or handle.slot is not None)

    def _notice_raw_write(self, cell: Cell, tensor: Tensor) -> None:
        """A kernel may have filled the tensor. If so, it has to be parked and not recomputed."""
        if cell.flagged and not private.is_flagged(tensor):
            before, step = cell.value, self.following
            with private.backend_only():
                self.look(cell, tensor)
            if cell.value is not before and step is not None and step.tracer is not None:
                step.tracer.overwritten(before)

    def unpack(self, handle: Handle) -> Tensor:
        with self.lock:
            self._advance()
            self.position = handle.position
            if self.following is not None:
                self.following.loaded(handle)
            tensor = self._tensor_of(handle)
            if self.tier is not None and self._in_backward:
                self.fetch_ahead()
            return tensor

    def _tensor_of(self, handle: Handle) -> Tensor:
        if handle.layout is None:
            if torch.is_grad_enabled():
                self._unpacked.append(ref(handle))
            return handle.tensor
        if (slot := handle.slot) is None:
            raise CannotRecompute("this graph's step was interrupted. Run the step again.")
        with private.backend_only():
            storage = self.restore(slot.claim)
            self.drop_parcel(slot.claim)
            self.unseal(slot.claim.value)
            if self.on_side_stream():
                self._lend(storage)
            return handle.over(storage, handle.layout)

    def before_resize(self, storage: UntypedStorage, nbytes: int) -> None:
        with self.working():
            cell = self.cell_of(tensor := bytes_of(storage), fresh=False)
            if cell is not None:
                self.before_write(cell, tensor, Reason.EXPOSED)
                self.make_room(Need(nbytes, nbytes))

    def after_resize(self, storage: UntypedStorage) -> None:
        with self.lock:
            if (cell := self.cells.find(storage)) is not None:
                self.cells.resized(cell, storage.nbytes())

    def before_allocation(self, need: Need) -> None:
        with self.working():
            self._advance()
            need = Need(need.certain, need.cautious + slack(self.device), self.unpaged())
            step = self.following
            if step is not None and step.tracer is not None:
                step.before_operator(need)
            self.prepare_for(need, 0.0)
            if step is not None:
                step.allocation(need.certain)

    def after_allocation(self, tensor: Tensor) -> None:
        """No operator made this tensor, so it has no recipe."""
        with self.working():
            if self.following is not None:
                self.following.foreseeable = False
            if not private.kind(tensor).dense or self.cells.find(tensor.untyped_storage()):
                return
            why = Reason.GRADIENT if private.backward_id() != -1 else Reason.UNANNOUNCED
            label = Label(("", tensor.dtype, tensor.shape))
            self.note_empty(cell := self.cells.add(tensor.untyped_storage(), why, label))
            cell.stays = self.on_side_stream()

    def abandon(self) -> None:
        """In a forked child, where no kernel may be run: stop managing, and take the flags off."""
        self.following = None
        self.accounts.clear()
        self.update_accounts()
        self._unflag_all()

    def census(self, account: Account, pinned: bool) -> list[Kept]:
        everything = account.ceilings[0].gauge.measure != account.tensors.measure
        return [
            Kept(cell.nbytes, str(cell.label), self._reason(cell, pinned), cell.value.place)
            for cell, _ in self.cells.live()
            if cell.nbytes and (cell.number >= account.first_storage or (everything and pinned))
        ]

    def _offer_all(self) -> None:
        for cell, _ in self.cells.live():
            if (claim := cell.value.claim()) is not None:
                self.victims.offer(claim)

    def _reason(self, cell: Cell, pinned: bool) -> Reason:
        value = cell.value
        if cell.role == WEIGHTS:
            return Reason.WEIGHT
        parks = self.tier is not None and cell.can_move and value.claim() is not None
        if value.recipe is None and (not parks or (pinned and cell.sealed)):
            wanted = cell.saved or value.waiters or value.why in _SELF_EVIDENT
            if not wanted and value.why is Reason.NO_GRAD and self.backward_ran:
                return Reason.STATE
            return value.why if wanted else Reason.IN_USE
        if value.claim() is None:
            return Reason.IN_USE
        if cell.nbytes <= self.min_size:
            return Reason.SMALL
        return Reason.IN_USE if pinned else Reason.ROOM

    def why_not_record(self) -> Reason | None:
        in_backward = self._advance()
        if torch.is_grad_enabled():
            return None
        return Reason.GRADIENT if in_backward else None if self._graph() else Reason.NO_GRAD

    def _advance(self) -> bool:
        """Book what has died, and notice where backward begins and ends. True in backward."""
        self.cells.sweep()
        if private.backward_id() != -1:
            if not self._in_backward:
                self._in_backward = self.backward_ran = True
                for account in self.accounts:
                    if account.detail and not account.log.step.kept:
                        account.log.step.kept = self.census(account, pinned=False)
                    # Counting is linear, so a graph with many backwards is counted as it grows.
                    if account.tensors.level > self._counted_at.get(account, -1):
                        self._counted_at[account] = account.tensors.level * 9 // 8
                        self._count_kept(account)
            return True
        if self._in_backward or (self._graph is not nothing and self._graph() is None):
            self._in_backward = False
            if self._graph() is None:
                self._graph, self.copied = nothing, 0
                self.scribe.end_step()
            self._cut_history()
            self.new_step()
        elif self.clock > self._cut_at or (self.following and self.following.tick > _LONGEST_STEP):
            self._cut_history()
        return False

    def _cut_history(self) -> None:
        """Drop the recipes of what only the program holds, or a running total would keep all."""
        recorded, self.cells.recorded, self.following = self.cells.recorded, {}, None
        for cell in recorded.values():
            if cell.value.claim() is None:
                cell.value.forget(Reason.EARLIER)
        self._cut_at = self.clock + _LONGEST_HISTORY

    def _new_graph(self) -> Graph:
        if self.on_side_stream():  # the stream that trains is the main one, not a prefetcher's
            self.stream = torch.cuda.current_stream(self.device)
            self._cut_history()
        graph = Graph(self)
        self._graph = ref(graph)
        for account in self.accounts:
            account.begin_training()
        return graph

    def _count_kept(self, account: Account, others: dict[Reason, int] | None = None) -> None:
        """`others` have no cells."""
        kept: Counter[Reason] = Counter(others)
        for cell, _ in self.cells.live():
            if cell.number >= account.first_storage and cell.nbytes:
                kept[self._reason(cell, pinned=False)] += cell.nbytes
        account.kept_bytes = {str(reason): nbytes for reason, nbytes in kept.items()}

    def _end(self, failed: bool) -> None:
        if self._graph() is None:
            self._unflag_all()
            self.spent = True
            return
        try:
            self.leave(self.backward_ran or failed, copy_inputs=not failed)
        except BaseException:
            self._unflag_all()
            raise

    def _unflag_all(self) -> None:
        """The cells go on saying `flagged`, so any later look finds each storage exposed."""
        for cell, storage in self.cells.live():
            if cell.flagged:
                private.unflag(storage)

    def _lend(self, storage: UntypedStorage) -> None:
        """A node on a side stream is about to read what the engine's own stream made."""
        assert self.stream is not None
        current = torch.cuda.current_stream(self.device)
        current.wait_stream(self.stream)
        if (cell := self.cells.find(storage)) is not None:
            self.expose(cell, storage)
        bytes_of(storage).record_stream(current)
