"""The one dispatch mode and pair of saved-tensor hooks that all blocks on a thread share."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from elbowroom.core.errors import BadValue
from elbowroom.core.settings import Settings
from elbowroom.planning.accounts import Account, Threshold
from elbowroom.planning.drawing import report_of
from elbowroom.planning.routines import Routines
from elbowroom.planning.trace import Need
from elbowroom.report.record import Report
from elbowroom.torch import forecast, offload, private, randomness, targets, wrappers
from elbowroom.torch.calls import Call
from elbowroom.torch.formulas import Detours, nodes_below
from elbowroom.torch.handles import Handle
from elbowroom.torch.learner import Learner
from elbowroom.torch.offload.base import MeasuredTier
from elbowroom.torch.operators import KNOWN, traits_of
from elbowroom.torch.pointers import Pointers
from elbowroom.torch.private import never_compiled
from elbowroom.torch.recorder import kernel
from elbowroom.torch.scripted.forward import DIFFERS
from elbowroom.torch.scripted.tripwire import Tripwire
from elbowroom.torch.targets import CPU


@dataclass(eq=False)
class Block:
    """One entry into a budget."""

    session: Session
    settings: Settings
    engine: Learner
    account: Account

    def report(self) -> Report:
        return report_of(self.account)

    def reconfigure(self) -> None:
        """Take up a change to the threshold or the minimum size in `settings`."""
        ceiling, threshold = self.account.ceilings[0], self.settings.threshold
        if isinstance(ceiling, Threshold) and threshold is not None and threshold != ceiling.size:
            ceiling.move(threshold)
        self.account.min_size = self.settings.min_size
        self.engine.reconfigure()

    @property
    def is_open(self) -> bool:
        """False in a forked child, too."""
        return self in self.session.blocks

    @never_compiled
    def close(self, failed: bool) -> None:
        """Unless the block has `failed` already, raises if it is found to have been over budget."""
        if self.is_open:
            self.session.close(self, failed)


class Session(private.Mode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.blocks: list[Block] = []
        self._engines: WeakValueDictionary[torch.device, Learner] = WeakValueDictionary()
        """Kept alive by their blocks and handles."""
        self._active: dict[torch.device, Learner] = {}
        self._only: Learner | None = None
        """The engine of the one block that is open. Only then can a step run by a script."""
        self._last_node = -1
        self._hooks_suspended = False
        self._detours = Detours()
        self.pointers = Pointers()
        self._traces_backward = False

    @never_compiled
    def open(self, settings: Settings) -> Block:
        _warm_up()
        device = targets.resolve(settings.device)
        # Work on the CPU may only be preparing a batch for a GPU.
        certain = settings.device is not None or not torch.cuda.device_count()
        block = Block(self, settings, *self._attach(settings, device, certain))
        self.blocks.append(block)
        try:
            if len(self.blocks) == 1:
                wrappers.acquire(current)
                private.install_mode(self)
                private.install_hooks((self._pack, _unpack))
            if private.top_hooks() != (self._pack, _unpack):
                self.note("tensors saved under other saved-tensor hooks were left to those")
            self._refresh()
            block.engine.open(block.account)
        except BaseException:
            self.close(block, failed=True)
            raise
        return block

    def close(self, block: Block, failed: bool) -> None:
        try:
            self.blocks.remove(block)
            self._refresh()
        finally:
            if not self.blocks:
                self.uninstall()
                wrappers.release()
        if failed and block.engine.backward_ran:
            _drop_abandoned_nodes()
        if failed and len(block.engine.accounts) == 1:
            # An interrupt may have come in the middle of its bookkeeping.
            self._engines.pop(block.engine.device, None)
        if block.account.training:
            block.settings.surprise = block.account.ceilings[0].gauge.surprise
        block.engine.close(block.account, failed)

    def uninstall(self) -> None:
        private.remove_mode()
        private.remove_hooks((self._pack, _unpack))

    def note(self, text: str) -> None:
        for block in self.blocks:
            block.account.notes.add(text)

    @contextmanager
    def resizing(self, storage: UntypedStorage, nbytes: int) -> Iterator[None]:
        engine = self._active.get(storage.device)
        if engine:
            engine.before_resize(storage, nbytes)
        yield
        if engine:
            engine.after_resize(storage)

    @contextmanager
    def during_backward(self, roots: Any, args: Any, kwargs: Any) -> Iterator[None]:
        """`args` and `kwargs` are what else the autograd engine is given."""
        engine = self.blocks[-1].engine if self.blocks and private.backward_id() == -1 else None
        given, keeps_graph, builds_graph, inputs = args[:4]
        ordinary = not (builds_graph or inputs) and kwargs.get("accumulate_grad")
        alone = len(self._active) == private.modes_below() == 1 and private.can_lay_wires()
        how = keeps_graph, bool(ordinary), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
        step = (
            engine.begin_backward(roots, given, how, bool(ordinary and alone)) if engine else None
        )
        scope = self._detours.during_backward(roots)
        if step is not None and engine is not None and engine.scripted is not None:
            wire = Tripwire(self, self._detours, roots, engine.leave_script)
            engine.scripted.on_surprise, scope = wire.trip, wire.laid()
        elif step is not None and step.tracer is not None:
            self._traces_backward = True
            if any(map(private.is_custom, nodes_below(roots))):
                step.foreseeable = False
        failed = True
        try:
            with scope:
                yield
            failed = False
        finally:
            if engine is not None and step is not None:
                self._traces_backward = False
                engine.end_backward(step, failed)
            if engine is not None:
                engine.scribe.end_backward(keeps_graph)

    def expect_hook(self) -> None:
        for engine in self._active.values():
            if engine.following is not None:
                engine.following.foreseeable = False

    def forget_step(self) -> None:
        for engine in self._active.values():
            engine.forget_step()

    def suspend_hooks(self) -> None:
        if private.remove_hooks((self._pack, _unpack)):
            self._hooks_suspended = True
            self.note("what torch.func saved for backward was unmanaged")

    def resume_hooks(self) -> None:
        if self._hooks_suspended and self.blocks:
            private.install_hooks((self._pack, _unpack))
        self._hooks_suspended = False

    def allocating(self, device_name: str, need: Need) -> None:
        device = targets.resolve(device_name)
        if engine := self._engine_for(device):
            engine.before_allocation(need)

    def allocated(self, tensor: Tensor) -> None:
        if engine := self._active.get(tensor.device):
            engine.after_allocation(tensor)

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self._last_node = private.next_node_number()
        traits = KNOWN.get(id(func)) or traits_of(func)
        kwargs = kwargs or {}
        with private.no_torch_function():
            # What lies below this mode is PyTorch's own tracing, on tensors with no data.
            if traits.view or private.modes_below():
                return traits.call(*args, **kwargs)
            if (engine := self._only) is not None and engine.scripted is not None:
                with engine.lock:
                    if (step := engine.scripted) is not None:
                        returned = step.operator(func, args, kwargs)
                        if returned is not DIFFERS:
                            return returned
            if types and any([kind is not Tensor for kind in types]) and traits.arguments:
                return NotImplemented  # the subclass will call operators on what it wraps
            call = Call(traits, args, kwargs)
            if traits.composite and call.dense:
                with private.pushed(self), private.as_without_mode(False, ()):
                    return private.decompose(func, args, kwargs)
            if self._traces_backward:
                self._notice_caller(sys._getframe().f_back)
            if traits.on_detour:
                return self._detours.run(call, sys._getframe().f_back, self._run)
            return self._run(call)

    def _notice_caller(self, caller: FrameType | None) -> None:
        """What Python does during one backward says nothing about the next."""
        if caller is not None and caller.f_code is not private.RUN_BACKWARD:
            self.expect_hook()

    def _run(self, call: Call) -> Any:
        device = call.device() or CPU
        engine = self._engine_for(device)
        return engine.dispatch(call) if engine else kernel(call, call.args, call.kwargs)

    @never_compiled
    def _pack(self, tensor: Tensor) -> Handle:
        with private.no_torch_function():
            if (engine := self._only) is not None and engine.scripted is not None:
                with engine.lock:
                    if (step := engine.scripted) and (handle := step.pack(tensor)):
                        return handle
            dense = private.kind(tensor).dense
            engine = self._engine_for(tensor.device) if dense else None
            if engine and not all([account.enforced for account in engine.accounts]):
                engine.enforce()
            if engine and (handle := engine.pack_by_script(tensor)):
                return handle
            frame = sys._getframe().f_back
            caller = frame.f_code if frame else None
            by_function = caller is private.FUNCTION_APPLY
            original = private.saves_checkpoint_inputs(caller) or not self._is_result(
                tensor, by_function
            )
            if not original:
                # The node that made it is the one saving it: holding the tensor would be a cycle.
                with private.no_modes() if dense else nullcontext():
                    tensor = tensor.detach()
            handle = Handle(tensor, original)
            if not dense:
                self.note("sparse, nested and subclass tensors were saved, and were kept")
            elif engine:
                engine.pack(handle, evictable=not (by_function and self._is_special(tensor)))
            return handle

    def _is_special(self, tensor: Tensor) -> bool:
        """A Python backward can tell a rebuilt tensor by its type, attributes or address."""
        pointed_at = self.pointers.point_into(tensor)
        return pointed_at or type(tensor) is not Tensor or private.is_marked(tensor)

    def _is_result(self, tensor: Tensor, by_function: bool) -> bool:
        """A node is made, then saves its inputs, then runs its operator, then saves its results.

        A custom function saves both kinds at the end.
        """
        made, now = private.node_number(tensor), private.next_node_number()
        return made >= 0 and (
            made >= now - 1
            or (now == self._last_node and not by_function)
            or private.made_by_saver(tensor)
        )

    def _attach(
        self, settings: Settings, device: torch.device, certain: bool
    ) -> tuple[Learner, Account]:
        engine = self._engines.get(device)
        if engine is None or engine.spent:
            engine = self._engines[device] = Learner(device)
        account = targets.open_account(settings, device, _tier_of(settings, device, certain))
        account.enforced = certain
        engine.routines[account] = _routines.setdefault(settings, {}).setdefault(device, Routines())
        return engine, account

    def _engine_for(self, device: torch.device) -> Learner | None:
        return self._active.get(device) or self._discover(device)

    def _discover(self, device: torch.device) -> Learner | None:
        """Move the blocks that named no device to the first accelerator that is used."""
        if device.type in ("cpu", "meta"):
            return None
        for block in self.blocks:
            if block.settings.device is None and block.engine.device == CPU:
                if device.type != "cuda":
                    raise BadValue(f"this block computes on {device}; a budget needs cpu or cuda.")
                left = block.engine, block.account
                block.engine, block.account = self._attach(block.settings, device, certain=True)
                self._refresh()
                left[0].close(left[1], failed=True)
                block.engine.open(block.account)
        return self._active.get(device)

    def _refresh(self) -> None:
        self._active = {block.engine.device: block.engine for block in self.blocks}
        only = self.blocks[0].engine if len(self.blocks) == 1 else None
        if self._only is not None and self._only is not only:
            self._only.leave_script()
        self._only = only


@never_compiled
def _unpack(handle: Handle) -> Tensor:
    with private.no_torch_function():
        if private.version(handle.tensor) != handle.version:
            raise handle.modified()
        if handle.graph is None:
            return handle.tensor
        engine: Learner = handle.graph.engine
        with engine.lock:
            if (step := engine.scripted) is not None and (tensor := step.load(handle)) is not None:
                return tensor
            return engine.unpack(handle)


_warm_up = cache(forecast.warm_up)
_local = threading.local()
_sessions: WeakSet[Session] = WeakSet()
_routines: WeakKeyDictionary[Settings, dict[torch.device, Routines]] = WeakKeyDictionary()
_tiers: WeakKeyDictionary[Settings, dict[torch.device, MeasuredTier]] = WeakKeyDictionary()
"""These two are apart from the settings, since they mean nothing to a copy in another process."""


def _tier_of(settings: Settings, device: torch.device, certain: bool) -> MeasuredTier | None:
    if settings.offload is None:
        return None
    try:
        tier = _tiers.setdefault(settings, {})[device] = offload.tier_for(settings, device)
    except BadValue:
        if certain:
            raise
        return None  # it does not suit the CPU, and the block may yet move to a GPU
    with private.no_torch_function(), private.backend_only():
        tier.renew()
    return tier


def current() -> Session:
    """This thread's session."""
    if not hasattr(_local, "session"):
        _local.session = Session()
        _sessions.add(_local.session)
    session: Session = _local.session
    return session


def _drop_abandoned_nodes() -> None:
    """A backward that raised leaves nodes queued, with all that they saved, until the next one."""
    if private.backward_id() == -1:
        with private.no_modes(), torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device=CPU, requires_grad=True)
            torch.autograd.backward(leaf)


def _after_fork() -> None:
    """A forked child, such as a DataLoader worker, runs unmanaged."""
    randomness.reset_after_fork()
    wrappers.reset_after_fork()
    for session in list(_sessions):
        session.uninstall()
        for engine in list(session._engines.values()):
            engine.lock = threading.RLock()
            engine.abandon()
        session.blocks.clear()
        session._refresh()


os.register_at_fork(after_in_child=_after_fork)
