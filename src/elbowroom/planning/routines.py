"""Recognising a step that has run before.

Each operator leaves a mark: a hash of its signature and of the values that it reads. A routine is
the marks of one step. The second time that it runs it is traced, and from then on it has a plan.
A step follows the plan for as long as its marks agree.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any
from weakref import ref

from elbowroom.planning.accounts import LEEWAY
from elbowroom.planning.cues import Cues
from elbowroom.planning.logbook import StepLog
from elbowroom.planning.planner import Plan, make_plan
from elbowroom.planning.schedule import Schedule
from elbowroom.planning.trace import Trace
from elbowroom.planning.tracer import Tracer
from elbowroom.planning.values import Claim, Value

_MOST_ROUTINES = 32
_MOST_MARKS = 200_000
_MOST_WASTED = 8
_MOST_MISSES = 2
_NEVER = 1 << 60
_CAUTION = 1.25
"""A plan takes its tier to be this much slower than measured, and more each time it is let down."""
_firsts = count(0, 1 << 32)


@dataclass(eq=False)
class Routine:
    marks: list[int]
    runs: int = 0
    last_run: int = 0
    next_run: int = 0
    """Steps of its budget: when it ran last, and when it will again if it keeps its period."""
    pressed: bool = False
    """Room had to be made in its last run."""
    plan: Plan | None = None
    script: Any = None
    """The framework's own record of its calls, if the plan has a schedule."""
    trace_after: int = 1
    """How many runs come before the one that is traced."""
    misses: int = 0
    """How many of its latest runs in a row did not go as planned."""
    patience: int = 1
    caution: float = _CAUTION
    log: StepLog | None = None
    """Of its latest run without a script."""

    @property
    def schedule(self) -> Schedule:
        schedule = self.plan.schedule if self.plan else None
        assert schedule is not None
        return schedule

    def trace_again(self) -> None:
        """The plan no longer serves. If the next does no better, the wait for a third is longer."""
        if self.trace_after == _NEVER:
            self.trace_after = self.runs + self.patience - 1
            self.patience *= 4


class Routines:
    """What one budget has learnt. It holds no tensor."""

    def __init__(self) -> None:
        self.known: tuple[Routine, ...] = ()
        """The latest first."""
        self.steps = 0
        self.wasted = 0
        """Plans made, less steps that followed one. Shapes that seldom recur must not all pay."""
        self.on_trace: Callable[[Trace], None] | None = None

    def remember(self, routine: Routine) -> None:
        period = self.steps - routine.last_run if routine.runs else 1
        routine.runs, routine.last_run = routine.runs + 1, self.steps
        routine.next_run = self.steps + period
        self.steps += 1
        kept, marks = [routine], len(routine.marks)
        for other in self.known:
            if other is not routine and (marks := marks + len(other.marks)) <= _MOST_MARKS:
                kept.append(other)
        self.known = tuple(kept[:_MOST_ROUTINES])

    def expects_trace(self) -> bool:
        """Whether the coming step is likely to be one that should be traced."""
        return any([one.next_run == self.steps and self.wants_trace(one) for one in self.known])

    def wants_trace(self, routine: Routine) -> bool:
        return routine.runs >= routine.trace_after + self.wasted


class Follower:
    """Compares one running step with the known routines."""

    def __init__(
        self, routines: Routines, is_released: Callable[[Value], bool], detail: bool = False
    ) -> None:
        """`detail`: trace the step whether or not it is to be planned."""
        self.detail = detail
        self.first = next(_firsts)
        """Values and handles of this step are numbered from here."""
        self.values: list[ref[Value]] = []
        self.marks: list[int] = []
        self.tick = 0
        self.pressed = False
        self.recompute_cost = 0.0
        self.waited = 0.0
        """For its tier, as measured, in modelled seconds."""
        self.plan: Plan | None = None
        self.left: Routine | None = None
        """The routine whose script the step had to leave."""
        self.tracer: Tracer | None = None
        self._routines, self._candidates = routines, routines.known
        self._cues: Cues | None = None
        self._sends: Cues | None = None
        wanted = [one for one in self._candidates if routines.wants_trace(one)]
        self.plans = bool(wanted)
        """Its trace is to give a plan."""
        if wanted or detail:
            asks = detail or any([one.pressed for one in wanted])
            self.tracer = Tracer(self.first, is_released if asks else None)
        self._choose()

    def number(self, value: Value) -> None:
        value.number = self.first + len(self.values)
        self.values.append(ref(value))

    def mark(self, mark: int) -> None:
        index, candidates = len(self.marks), self._candidates
        self.marks.append(mark)
        if candidates and (len(candidates) > 1 or candidates[0].marks[index] != mark):
            self._candidates = tuple([one for one in candidates if one.marks[index] == mark])
            if len(self._candidates) < len(candidates):
                self._choose()

    def skip(self, marks: list[int]) -> None:
        """The step has come this far by a script."""
        self.marks = marks
        self._candidates = tuple([r for r in self._candidates if r.marks[: len(marks)] == marks])
        self.tracer, self.plans = None, False
        self._choose()

    def next_victim(self) -> Claim | None:
        self.pressed = True
        return self._cues.take(self.tick, self.values) if self._cues else None

    def send_planned(self, send: Callable[[Claim], bool]) -> None:
        while self._sends and self._sends.take(self.tick, self.values, send):
            pass

    def finish(self, kept_to_script: bool, script: Any = None) -> Routine:
        """The step's backward has ended. A traced step gives its script, if it can have one."""
        routines = self._routines
        routine = self._candidates[0] if self._candidates else Routine(self.marks)
        routines.remember(routine)
        routine.pressed = self.pressed
        if self.tracer is not None and self.plans:
            if self.tracer.sees_releases or not self.pressed:
                trace = self.tracer.finish()
                if routines.on_trace is not None:
                    routines.on_trace(trace)
                tier = trace.tier and trace.tier.slowed(routine.caution)
                plan = make_plan(replace(trace, tier=tier), scripted=script is not None)
                routine.plan, routine.trace_after, routine.misses = plan, _NEVER, 0
                routine.script = plan.schedule and script
                routines.wasted = min(routines.wasted + 1, _MOST_WASTED)
        elif routine.plan is not None:
            routines.wasted = max(routines.wasted - 1, 0)
            drift = abs(self.recompute_cost - routine.plan.recompute_cost)
            could_script = routine.script is not None and not self.detail
            missed = could_script or drift > LEEWAY * routine.plan.step_cost
            let_down = self.waited > routine.plan.may_wait
            missed = let_down or (missed and not kept_to_script)
            routine.misses = routine.misses + 1 if missed else 0
            if routine.misses >= _MOST_MISSES:
                routine.caution *= _CAUTION**2 if let_down else 1
                routine.trace_again()
                if routine is self.left:
                    routine.script = None
        return routine

    def _choose(self) -> None:
        if not any(map(self._routines.wants_trace, self._candidates)):
            self.tracer, self.plans = self.tracer if self.detail else None, False
        plan = next((one.plan for one in self._candidates if one.plan is not None), None)
        if plan is not self.plan:
            self.plan, self._cues = plan, Cues(plan.cues) if plan else None
            self._sends = Cues(plan.moves.sends) if plan and plan.moves.sends else None
