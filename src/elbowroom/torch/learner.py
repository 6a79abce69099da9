"""The engine, with a memory of earlier steps: it follows each step, and runs scripts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from elbowroom.planning.accounts import Account
from elbowroom.planning.routines import Routine, Routines
from elbowroom.planning.schedule import Leg
from elbowroom.planning.values import Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import private
from elbowroom.torch.calls import Call
from elbowroom.torch.engine import Engine
from elbowroom.torch.following import Following
from elbowroom.torch.handles import Handle
from elbowroom.torch.scripted.forward import DIFFERS
from elbowroom.torch.scripted.handover import conclude, hand_over
from elbowroom.torch.scripted.step import ScriptedStep

_T = TypeVar("_T")


class Learner(Engine):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.routines: WeakKeyDictionary[Account, Routines] = WeakKeyDictionary()
        self.scripted: ScriptedStep | None = None
        self._ran_bare = False
        self._legs_left: Iterator[Leg] = iter(())
        """After a bare backward was taken over, these bound what it still holds unseen."""
        self._uncounted: list[ref[UntypedStorage]] = []
        """The gradients of a bare backward. They are given cells only if the block goes on."""

    @contextmanager
    def working(self) -> Iterator[None]:
        with super().working():
            self.leave_script()
            yield

    def open(self, account: Account) -> None:
        with self.lock:
            self._count_gradients()
            super().open(account)

    def abandon(self) -> None:
        if self.scripted is not None:
            self.scripted.unflag_all()
            self.scripted = None
        super().abandon()

    def dispatch(self, call: Call) -> Any:
        traits = call.traits
        with self.lock:
            not_recorded = None if self.scripted else self.why_not_record()
            begins = not (self.following or not_recorded or self._in_backward)
            if begins and (traits.returns_new or traits.writes):
                self._follow()
            if (scripted := self.scripted) is not None:
                given = traits.operator, call.args, call.kwargs
                returned = self._try_scripts(scripted, DIFFERS, lambda: scripted.operator(*given))
                if returned is not DIFFERS:
                    return returned
                not_recorded = self.why_not_record()
        return self.execute(call, not_recorded)

    def pack_by_script(self, tensor: Tensor) -> Handle | None:
        """None if the step has no script, or leaves it here."""
        with self.lock:
            if self.following is None and not self._advance():
                self._follow()
            if (scripted := self.scripted) is None:
                return None
            return self._try_scripts(scripted, None, lambda: scripted.pack(tensor))

    def unpack(self, handle: Handle) -> Tensor:
        """For a load that no script expects."""
        with self.lock:
            if (scripted := self.scripted) is not None:
                self.leave_script()
                scripted.on_surprise()
            if self.cells.assumed and (leg := next(self._legs_left, None)) is not None:
                self.cells.assume(min(self.cells.assumed, leg.made))
            return super().unpack(handle)

    def begin_backward(
        self, roots: Any, given: Sequence[Any], how: object, may_run_bare: bool
    ) -> Following | None:
        """`how` is all else that decides what the backward does. Returns the step that it ends.

        If that step is still scripted afterwards, its backward must be run bare.
        """
        with self.lock, private.no_torch_function(), private.backend_only():
            scripted = self.scripted
            if scripted is None:
                self._advance()
            if (step := self.following) is None:
                return None
            step.foreseeable = step.foreseeable and may_run_bare
            handles = len(scripted.handles) if scripted else step.handles
            mark = step.backward_mark(roots, given, (how, handles, self.ambient.read(False)))
            marks = scripted.routine.marks if scripted else []
            if scripted and step.foreseeable and marks[scripted.tick :] == [mark]:
                step.skip(marks[:-1])
                step.begin_backward(mark)
                self._begin_bare(scripted, given)
            else:
                self.leave_script()
                step.begin_backward(mark)
            return step

    def end_backward(self, step: Following, failed: bool) -> None:
        with self.lock, private.no_torch_function(), private.backend_only():
            kept_to_script = self.scripted is not None
            self.leave_script(concluded=not failed and self._graph() is None)
            if self._ran_bare:
                self._ran_bare = False
                self.cells.assume(0)
                self._uncounted = list(map(ref, step.new_gradients()))
            if self.following is step:
                self.following = None
                if not failed:
                    for account in self.accounts:
                        account.planned_steps += step.plan is not None
                        account.scripted_steps += kept_to_script
                    routine = step.end_backward(kept_to_script, self.tier)
                    if not kept_to_script:
                        self._log_step(step, routine)

    def leave_script(self, concluded: bool = False) -> None:
        """Take over from a scripted step, if one is running."""
        with self.lock:
            scripted, self.scripted = self.scripted, None
            if scripted is None:
                return
            if scripted.handles:
                self.scribe.begin_step(scripted.tick, scripted.leg and scripted.routine.log)
            if concluded:
                self.scribe.end_step()
            try:
                with private.no_torch_function(), private.backend_only():
                    (conclude if concluded else hand_over)(scripted)
            except BaseException:  # an interrupt
                scripted.unflag_all()
                raise
            if scripted.leg is not None and not concluded:
                self._legs_left = iter(scripted.schedule.backward[scripted.loads + 1 :])
            scripted.report()
            self.cells.assume(0 if concluded else scripted.most_made)

    def forget_step(self) -> None:
        with self.working():
            self.following = None

    def _advance(self) -> bool:
        if self._uncounted:
            self._count_gradients()
        return super()._advance()

    def _follow(self) -> None:
        """A step begins. It belongs to the block that was opened last."""
        if not self.accounts:
            return
        account = self.accounts[-1]
        routines = self.routines[account]
        step = Following(routines, account, self.cells, self._is_released, self.scribe.detail)
        followed = self._graph() or routines.expects_trace() or step.detail
        if not followed and (scripts := self._scripts()):
            self._cut_history()
            step.tracer, self.scripted = None, ScriptedStep(self, step, scripts[0])
        elif step.tracer is not None:
            ceilings = [ceiling for one in self.accounts for ceiling in one.ceilings]
            step.start_trace(ceilings, self.min_size, self.ambient)
        self.following = step

    def _log_step(self, step: Following, routine: Routine) -> None:
        if not step.account.log.step.skipped:
            routine.log = step.account.log.step
        if step.tracer is None or not step.detail:
            return
        self.cells.sweep()
        trace, traced = step.tracer.finish(), step.account.tensors.level
        for account in self.accounts:
            log, ceiling = account.log, account.ceilings[0]
            log.entangled = log.entangled or not step.from_start
            if log.detail:
                gauge, log.step.trace = ceiling.gauge, trace
                log.step.overhead = max(gauge.settle(ceiling.size) - traced, 0) + gauge.margin
                log.step.untraced = account.tensors.level - traced

    def _scripts(self) -> list[Routine]:
        """The routines whose scripts could be run now, the likeliest first."""
        account, *others = self.accounts
        if others or not account.enforced or self.on_side_stream():
            return []
        routines = self.routines[account]
        return [
            one
            for one in routines.known
            if one.script and one.plan and not routines.wants_trace(one) and one.plan.suits(account)
        ]

    def _try_scripts(self, scripted: ScriptedStep, differs: _T, attempt: Callable[[], _T]) -> _T:
        """Try each script that agrees with the step so far. If none goes on to, take over."""
        while not scripted.is_stuck:
            if (result := attempt()) is not differs:
                return result
            scripted.switch(self._scripts())
        self.leave_script()
        return differs

    def _begin_bare(self, scripted: ScriptedStep, given: Sequence[Tensor]) -> None:
        self._in_backward = self.backward_ran = True
        self._ran_bare = scripted.begin_backward(given)
        if not self._ran_bare:
            self.leave_script()
        self._count_kept(scripted.account, scripted.schedule.kept_bytes if self._ran_bare else {})

    def _count_gradients(self) -> None:
        uncounted, self._uncounted = self._uncounted, []
        for storage in [storage for known in uncounted if (storage := known()) is not None]:
            if storage.device == self.device and self.cells.find(storage) is None:
                self.cells.add(storage, Reason.GRADIENT, "a gradient")

    def _is_released(self, value: Value) -> bool:
        with private.backend_only():
            return self.isolate(value)
