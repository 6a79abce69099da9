"""Launching kernels on a device: an operator again, or the packing of a mask."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from elbowroom.core.errors import BudgetExceeded
from elbowroom.planning.accounts import Account, Breach
from elbowroom.planning.trace import Need, Packing
from elbowroom.planning.values import Claim, Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import packing, private
from elbowroom.torch.ambient import Ambient
from elbowroom.torch.cells import TRACED, Cell
from elbowroom.torch.following import Following
from elbowroom.torch.forecast import Label
from elbowroom.torch.randomness import Draw
from elbowroom.torch.replay import Record
from elbowroom.torch.scribe import Scribe
from elbowroom.torch.watch import WatchedPool, lift_flags, set_flag_again

_FIRST_RETRY_BYTES = 32 << 20
_NO_GUARD = nullcontext()


class OutOfBudget(BudgetExceeded, torch.OutOfMemoryError):
    """`BudgetExceeded`, as code that handles PyTorch's own error expects it."""


class Replayer(WatchedPool):
    exceeded = OutOfBudget

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.lock = threading.RLock()
        """Backward may run on another thread. It is never held while a custom kernel runs."""
        self.ambient = Ambient(device.type)
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.following: Following | None = None
        """The step that is running, if it is being compared with earlier ones."""
        self.scribe = Scribe(device, self.accounts, self.cells)

    def update_accounts(self) -> None:
        super().update_accounts()
        self.scribe.update()

    def count_eviction(self, value: Value) -> None:
        super().count_eviction(value)
        self.scribe.evicted(value)

    def refuse(self, account: Account, breach: Breach) -> BudgetExceeded:
        self.scribe.end_step()  # though a traceback may keep its graph
        return super().refuse(account, breach)

    def next_victim(self) -> Claim | None:
        return (self.following and self.following.next_victim()) or super().next_victim()

    def on_side_stream(self) -> bool:
        stream = self.stream
        return stream is not None and private.raw_stream(self.device) != stream.cuda_stream

    def launch(
        self, kernel: Callable[[], Any], need: Need, repeatable: bool, draw: Draw | None = None
    ) -> Any:
        """Run a kernel. If the allocator refuses it, evict and try again where that is safe."""
        nbytes = max(need.cautious, _FIRST_RETRY_BYTES)
        while True:
            try:
                return kernel()
            except torch.OutOfMemoryError as error:
                if isinstance(error, BudgetExceeded):
                    raise
                with self.lock:
                    if not (repeatable and self.allocation_failed(nbytes)):
                        if not self.accounts:
                            raise
                        account = self.accounts[-1]
                        problem = f"The allocator found no room within {account.ceilings[0]}."
                        breach = Breach(problem, None, missing=need.cautious)
                        raise self.refuse(account, breach) from error
            if draw is not None:
                draw.undo()
            nbytes *= 2

    def run(self, recipe: Recipe, inputs: list[Any]) -> list[Any]:
        self.count_replay(recipe)
        if self.following is not None:
            self.following.recompute_cost += recipe.cost
        with private.backend_only(), self._own_stream():
            if isinstance(recipe.call, Packing):
                kernel = partial(packing.unpack, recipe.call, inputs[0])
                name, made = "unpacking", [self.launch(kernel, recipe.need, True)]
            else:
                name, made = recipe.call.traits.name, self._run_again(recipe, inputs)
        outputs = []
        for tensor in made:
            outputs.append(tensor.untyped_storage())
            self.cells.add(outputs[-1], Reason.ROOM, Label((name, tensor.dtype, tensor.shape)))
        self.scribe.replayed(recipe, sum([storage.nbytes() for storage in outputs]))
        return outputs + [inputs[index] for index in recipe.overwrites]

    def pack_data(self, value: Value, data: UntypedStorage) -> UntypedStorage | None:
        if (how := value.packing) is None or not self.fits(how.nbytes + how.scratch):
            return None
        try:
            with private.backend_only(), self._own_stream():
                packed = packing.pack(how, data)
        except torch.OutOfMemoryError:
            return None
        self.cells.add(packed, Reason.PACKED, "a mask")
        if self.following is not None:
            self.following.recompute_cost += how.pack_cost
        return packed

    def house(self, value: Value, data: UntypedStorage) -> None:
        super().house(value, data)
        if self.following and (cell := self.cells.find(data)) is not None:
            self.tally(value, cell)

    def tally(self, value: Value, cell: Cell) -> None:
        """The storage is for a value that was absent."""
        step = self.following
        if step and step.tracer and (value.number >= step.first or value.why is Reason.PACKED):
            self.cells.tally(cell, TRACED)

    def _run_again(self, recipe: Recipe, inputs: list[Any]) -> list[Tensor]:
        record: Record = recipe.call
        cells = [self.cells.find(data) for data in inputs]
        args, kwargs, operands = record.arguments(inputs, self.device)
        kernel = partial(record.run, args, kwargs)
        try:
            if self.stream is None and not record.traits.safe_on_flagged:
                lift_flags(cells)
            launch = partial(self.launch, kernel, recipe.need, len(recipe.overwrites) <= 1)
            returned = self.ambient.run(record.ambient, launch)
        finally:
            for (source, _), tensor in zip(record.operands, operands, strict=True):
                if isinstance(source, int) and source >= 0:
                    set_flag_again(cells[source], tensor)
        return record.new_tensors(returned)

    def _own_stream(self) -> Any:
        return torch.cuda.stream(self.stream) if self.on_side_stream() else _NO_GUARD
