"""From a call's arguments to an executable that fits."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any

import jax

from elbowroom.core.errors import CannotHold
from elbowroom.core.guards import profiling
from elbowroom.core.settings import Settings
from elbowroom.jax import compiles, marker
from elbowroom.jax.ceilings import Ceiling, Room
from elbowroom.jax.fitting import MOST_COMPILES, Fitting, Stages, Trial
from elbowroom.jax.program import Program, Version
from elbowroom.jax.reports import compiler_exceeded, exceeded, report_of
from elbowroom.jax.signatures import Signature
from elbowroom.report.record import Report

_BARRIERS = "cse_barrier_expander"
"""On a CPU this pass removes the barriers so early that every replay is merged away again."""
_LIBRARY_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
"""From JAX 0.12 these take buffers as large as activations, which XLA's analysis leaves out."""


@dataclass(frozen=True)
class Executable:
    stages: Stages
    call: Any
    """Takes the arguments that are not static."""
    report: Report
    room: Room | None

    @cached_property
    def dispatch(self) -> Any:
        """Takes all arguments, and raises `CannotHold` at others. Its guard is on the results."""
        return self.stages.jitted if self.stages.jaxpr.out_avals else None


class Compiler:
    def __init__(
        self, function: Callable[..., Any], settings: Settings, options: dict[str, Any]
    ) -> None:
        self._function, self._settings, self._options = function, settings, options
        self.jitted: Any = jax.jit(_copy(function), **options)
        self.signature = Signature(function, options)

    def compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_first: bool) -> Executable:
        traced = self.jitted.trace(*args, **kwargs)
        program, call = Program(traced.jaxpr), self.signature.call(self._function, args, kwargs)

        def staged(version: Version | None, on_host: bool, limited: bool = False) -> Stages:
            jitted = self._jitted(partial(program.run, version), traced.out_tree, on_host, limited)
            own = jitted.trace(*args, **kwargs)
            return Stages(jitted, own.jaxpr, own.lower())

        def compiled_as(version: Version | None, stages: Stages, is_another: bool) -> Trial:
            cause = "another plan for its budget" if is_another else ""
            # A watch counts a search as one compile.
            with profiling(profiling.value or is_another), compiles.fitting((call, cause)):
                compiled = stages.lowered.compile()
            reading = ceiling.read(compiled.memory_analysis())
            return Trial(version or program.plain, stages, compiled, reading)

        def build(version: Version | None, number: int) -> Trial:
            show(number)
            if version is not None:
                stages = staged(version, ceiling.on_host, ceiling.limits_host)
                return compiled_as(version, stages, number > 1)
            trial = compiled_as(None, plain, number > 1)
            # The plain executable serves as it is, if there is room for all that it leaves out.
            is_close = trial.reading.fits and trial.reading.allowed < 2 * trial.reading.own
            if ceiling.limits_host and is_close:
                return compiled_as(None, staged(None, False, True), True)
            return trial

        with marker.ours(True), _progress(traced.fun_name) as show:
            plain = staged(None, False)
            arguments = self.signature.split(args, kwargs)[0]
            has_own = self._settings.limit is not None or self._settings.extra is not None
            settings = [self._settings] if has_own else program.settings
            ceiling = Ceiling(settings, plain.lowered, arguments, is_first)
            with ceiling.compiling():
                trial = Fitting(program, ceiling, build).run()
        if trial.reading.peak - trial.reading.pardon > trial.reading.budget:
            raise exceeded(trial, ceiling, traced.fun_name)
        room = ceiling.room(trial.compiled.memory_analysis())
        if room and ceiling.compiler_peak > room.budget:
            raise compiler_exceeded(ceiling, room.budget, traced.fun_name)
        report = report_of(trial, ceiling.device, ceiling.devices)
        return Executable(trial.stages, trial.compiled, report, room)

    def _jitted(
        self, run: Callable[..., list[Any]], results: Any, on_host: bool, limited: bool
    ) -> Any:
        """It traces and lowers only while `ours` is set. Later, other arguments raise."""
        split, settings = self.signature.split, self._settings
        pending = [run]  # so that the planner's tables go once it has run

        @wraps(self._function)
        def step(*args: Any, **kwargs: Any) -> Any:
            if not marker.ours:
                raise CannotHold("this plan is for other arguments.")
            arrays = pending.pop()(jax.tree.leaves(split(args, kwargs)[0]))
            return results.unflatten([marker.mark(array, settings) for array in arrays])

        options = dict(self._options.get("compiler_options") or {})
        if on_host:
            passes = options.get("xla_disable_hlo_passes")
            options["xla_disable_hlo_passes"] = f"{passes},{_BARRIERS}" if passes else _BARRIERS
            options.setdefault("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
        if limited:
            options[_LIBRARY_FUSIONS] = ""
        given: dict[str, Any] = self._options | {"compiler_options": options or None}
        return jax.jit(step, **given)


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX caches by function, and a user's own `jit` of this one must not get our executables."""
    return marker.named_as(function, lambda *args, **kwargs: function(*args, **kwargs))


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int], None]]:
    is_terminal = sys.stderr is not None and sys.stderr.isatty()

    def write(text: str) -> None:
        if is_terminal:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda at: write(f"elbowroom: fitting {name}, compile {at} of up to {MOST_COMPILES}")
    finally:
        write("")
