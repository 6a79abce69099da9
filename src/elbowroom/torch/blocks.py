"""Entering and leaving a budget. The engine does the work in between."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import torch

from elbowroom.core.errors import BadValue, BudgetExceeded
from elbowroom.core.settings import Settings
from elbowroom.core.tracebacks import hide_our_frames
from elbowroom.planning.planner import make_plan
from elbowroom.report.record import Report
from elbowroom.torch import ceilings, costs, cuda, offload, private, refusals, targets, wrappers
from elbowroom.torch.ceilings import Ceiling
from elbowroom.torch.engine import native
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.private import never_compiled
from elbowroom.torch.refusals.swallowed import LastRefusal
from elbowroom.torch.reports import Refused, report_of

MakeCeilings = Callable[[Any, Settings, torch.device], list[Ceiling]]
"""Given the engine's block, which is not open yet."""


@dataclass
class _Learnt:
    """What a budget keeps for one device. It would mean nothing to a copy in another process."""

    plans: Any
    tier: MeasuredTier | None = None
    store: Any = None


class Ended(NamedTuple):
    """A block whose limit also covers the optimizer that takes its gradients."""

    opened: int
    number: int
    """These two order its start and its end among those of all blocks."""
    settings: Settings
    remains: Any
    """Holds its gradients, weakly."""
    stepped: set[int]
    """The ids of the optimizers that have taken them."""
    working: int

    @property
    def device(self) -> str:
        return str(self.settings.device)

    def encloses(self, other: Ended) -> bool:
        """Whether that block ran inside this one, or is this one."""
        return self.opened <= other.opened and other.number <= self.number


class Block:
    """One entry into a budget. `owner` is what `leave` finds it by."""

    def __init__(
        self,
        settings: Settings,
        owner: int = 0,
        on_close: Callable[[Report], None] | None = None,
        make_ceilings: MakeCeilings = ceilings.of_settings,
    ) -> None:
        self.settings, self.owner, self.thread = settings, owner, _thread()
        self._on_close, self._make_ceilings = on_close, make_ceilings
        self.refused: Refused | None = None
        self._last_refusal: LastRefusal | None = None
        self.native: Any = None
        self.number = next(_numbers)

    @property
    def is_open(self) -> bool:
        """False in a forked child, too."""
        return bool(self.native and self.native.is_open)

    @never_compiled
    def open(self) -> Block:
        # Work on the CPU may only be preparing a batch for a GPU.
        certain = self.settings.device is not None or not torch.cuda.device_count()
        try:
            self._prepare(targets.resolve(self.settings.device), certain)
            self.thread.session.open(self.owner, self.native)
            _open.append(self)
            sync()
        except BaseException:
            self.close(failed=True)
            raise
        return self

    @never_compiled
    def close(self, failed: bool) -> None:
        """Unless the block has `failed` already, raises if it is found to have been over budget."""
        if self.is_open:
            self.thread.session.close(self.native, failed)

    def __enter__(self) -> Block:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failed=kind is not None)

    def reconfigure(self) -> None:
        """Take up a change to the threshold or the minimum size in `settings`."""
        if self.settings.threshold is not None:
            self.ceilings[0].native.move(self.settings.threshold)
        self.native.min_size = self.settings.min_size
        self.native.reconfigure()

    def report(self) -> Report:
        waited = self.tier.waited - self._waited if self.tier else 0.0
        return report_of(self.native, self.device, self.ceilings, self.refused, self.tier, waited)

    def _prepare(self, device: torch.device, certain: bool) -> None:
        engine, settings = native(), self.settings
        cards = device.type == "cuda" or not certain
        if cards:
            cuda.prepare(engine, device)
        learnt = _learnt(settings, device, certain)
        cards = cards and torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        block = self.thread.session.make_block(str(device), costs.SPEEDS[device.type], cards)
        self.device, self.tier = device, learnt.tier
        self.ceilings = self._make_ceilings(block, settings, device)
        self._waited = self.tier.waited if self.tier else 0.0
        block.ceilings = [ceiling.native for ceiling in self.ceilings]
        block.plans, block.store, block.enforced = learnt.plans, learnt.store, certain
        block.min_size, block.detail = settings.min_size, settings.detail
        block.surprise, block.exact = settings.surprise, settings.exact
        block.wants_remains = bool(self.owner) and settings.extra is None
        may_move = settings.device is None and device == targets.CPU
        block.connect(self._refuse, self._move if may_move else None, self._closed)
        self.native = block

    def _move(self, name: str) -> None:
        """A block that named no device goes to the first accelerator that it uses."""
        device, before = torch.device(name), dict(vars(self))
        if device.type != "cuda":
            raise BadValue(f"this block computes on {device}; a budget needs cpu or cuda.")
        try:
            self._prepare(device, certain=True)
            self.thread.session.replace(before["native"], self.native)
        except BaseException:
            vars(self).update(before)
            raise
        finally:
            if self not in _open:
                _open.append(self)
            sync()

    def _refuse(self, *found: Any) -> BudgetExceeded:
        where = self.native, self.settings, self.device, self.ceilings, self.tier
        error, refused = refusals.refuse(*where, self.thread.ident, found)
        caller = sys._getframe(1).f_back  # the engine's shield is in between
        for block in _blocks_of(self.thread):
            if block.device == self.device:
                block._last_refusal = LastRefusal(error, caller, block.native.cost)
                block.refused = refused._replace(least=None)
        self.refused = refused
        return error

    def _closed(self) -> BudgetExceeded | None:
        """Returns an error to raise in place of the one that is leaving the block."""
        sync()
        refused, self._last_refusal = self._last_refusal, None
        swallowed = refused.behind(sys.exception(), self.native.cost) if refused else None
        hide_our_frames(swallowed or sys.exception())
        if self.native.failed and self.native.ran_backward:
            _drop_abandoned_nodes()
        if self.native.training:
            self.settings.surprise = self.ceilings[0].native.gauge.surprise
        if (remains := self.native.remains) is not None:
            settings = Settings(
                self.settings.limit, device=str(self.device), call=self.settings.call
            )
            working = self.native.working_bytes
            last = Ended(self.number, next(_numbers), settings, remains, set(), working)
            with _lock:
                older = [
                    one
                    for one in ended
                    if last.encloses(one) or not one.remains.is_outdated_by(remains)
                ]
                ended[:] = [*older[-_MOST_ENDED:], last]
        if self._on_close is not None and not sys.is_finalizing():
            self._on_close(self.report())
        return swallowed


class _Thread:
    def __init__(self) -> None:
        self.session, self.ident = native().Session(), threading.get_ident()


class _Sentinel:
    """Dies with its thread."""


_local = threading.local()
_lock = threading.RLock()
_open: list[Block] = []
_MOST_ENDED = 64
"""Of those whose gradients live. A hook that keeps a part of each would make them endless."""
_numbers = count(1)
ended: list[Ended] = []
_known: WeakKeyDictionary[Settings, dict[tuple[torch.device, int], _Learnt]] = WeakKeyDictionary()


def open_blocks() -> list[Block]:
    """This thread's, the outermost first."""
    return _blocks_of(getattr(_local, "thread", None))


def any_open() -> bool:
    return bool(_open)


def _blocks_of(thread: _Thread | None) -> list[Block]:
    return [block for block in tuple(_open) if block.thread is thread and block.is_open]


def _thread() -> _Thread:
    if not hasattr(_local, "thread"):
        _local.thread, _local.sentinel = _Thread(), _Sentinel()
        finalize(_local.sentinel, _thread_ended, _local.thread, os.getpid()).atexit = False
    thread: _Thread = _local.thread
    return thread


def _thread_ended(thread: _Thread, process: int) -> None:
    if process == os.getpid() and _blocks_of(thread):
        thread.session.abandon()
        sync()


def sync() -> None:
    """Make what is process-wide suit the open blocks. The next call mends an interrupted one."""
    with _lock:
        for block in [block for block in _open if not block.is_open]:
            _open.remove(block)
        wrappers.switch(native(), on=bool(_open))
        cuda.cap([one.cap for block in _open for one in block.ceilings if one.cap])


def _learnt(settings: Settings, device: torch.device, certain: bool) -> _Learnt:
    """Plans are not shared among threads, whose engines take no common lock."""
    known, key = _known.setdefault(settings, {}), (device, threading.get_ident())
    if key not in known:
        known[key] = _Learnt(native().Plans(make_plan))
    learnt = known[key]
    if settings.offload is not None and not (learnt.tier and learnt.tier.is_ours):
        try:
            learnt.tier = offload.tier_for(settings, device)
            learnt.store = native().Store(learnt.tier, learnt.tier.pace)
        except BadValue:
            if certain:  # otherwise it does not suit the CPU, and the block may yet move to a GPU
                raise
    return learnt


def _drop_abandoned_nodes() -> None:
    """A backward that raised leaves nodes queued, with all that they saved, until the next one."""
    if private.backward_id() == -1:
        private.empty_backward()


def _after_fork() -> None:
    """A forked child, such as a DataLoader worker, runs unmanaged, and must not touch CUDA."""
    global _lock
    _lock = threading.RLock()
    if open_blocks():
        _local.thread.session.abandon()
    if _open:
        _open.clear()
        wrappers.switch(native(), on=False)
    cuda.forget_caps()
    ended.clear()


os.register_at_fork(after_in_child=_after_fork)
