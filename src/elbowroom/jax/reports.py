"""What a compiled step does, or why it does not fit, in the terms of the PyTorch report."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from jax.extend import source_info_util

from elbowroom.core.errors import BudgetExceeded
from elbowroom.core.sizes import format_at_least, showing_gap
from elbowroom.devices.adapters import shaped
from elbowroom.jax.ceilings import COMPILES, XLA_BYTES, Ceiling
from elbowroom.jax.fitting import Trial
from elbowroom.jax.graph import Node, Value
from elbowroom.jax.program import Version
from elbowroom.report.picture import Picture
from elbowroom.report.places import Place
from elbowroom.report.reasons import Reason
from elbowroom.report.record import Report
from elbowroom.report.refusal import Change, Kept, opening, pinned, refusal, totals

_NO_GRADIENT = "it calls no elbowroom.jax.value_and_grad or grad, so nothing in it can be evicted"
_NO_CHART = "XLA gives the peak of a compiled step and not its course, so there is no chart."


def report_of(trial: Trial, device: str, devices: int) -> Report:
    version, reading = trial.version, trial.reading
    repeated = version.recomputed
    notes = [] if version.plans else [_NO_GRADIENT]
    if devices > 1:
        notes.append(f"it runs on {devices} devices, and sizes of arrays are those of the whole")
    kept = list(_kept(version, Reason.ROOM))
    report = Report(
        device=device,
        measure=reading.measure,
        budget_bytes=reading.budget,
        peak_bytes=reading.peak,
        evictions=sum([plan.schedule.evictions for plan in version.plans.values()]),
        recomputed_ops=round(repeated.operators),
        recompute_share=repeated.cost and repeated.cost / (repeated.cost + version.work.cost),
        kept_bytes=totals(kept),
        notes=tuple(notes),
    )
    return report.drawn_by(partial(_picture, [k for k in kept if k.reason is not Reason.ROOM]))


def _picture(kept: list[Kept]) -> Picture:
    return Picture(pinned=pinned(kept), pinned_bytes=totals(kept), notes=(_NO_CHART,))


def exceeded(trial: Trial, ceiling: Ceiling, name: str) -> BudgetExceeded:
    reading, analysis, device = trial.reading, trial.compiled.memory_analysis(), ceiling.device
    least = max(reading.peak, ceiling.compiler_peak * reading.counts_compiles) + reading.doubt
    show = showing_gap([reading.peak], reading.budget)
    problem = (
        f"{name} does not fit in {show(reading.budget)} ({reading.measure}, {device}): its "
        f"smallest plan takes {show(reading.peak)}."
    )
    if not trial.version.plans:
        problem += f" The cause: {_NO_GRADIENT}."
    sizes = {"temporaries": analysis.temp_size_in_bytes, "outputs": analysis.output_size_in_bytes}
    sizes = {kind: nbytes * reading.copies for kind, nbytes in sizes.items()}
    sizes["the rest"] = max(reading.peak - sum(sizes.values()), 0)
    keyword = "extra" if reading.measure == XLA_BYTES else "limit"
    fix = Change(
        f'{keyword}="{format_at_least(least)}"',
        "the least budget that fits" + ", with room to compile it" * bool(reading.doubt),
    )
    lines = opening(problem, sizes, {}, [fix])
    error = BudgetExceeded(
        refusal(device, "\n".join(lines), list(_kept(trial.version, Reason.CUT)))
    )
    error.least_bytes = least
    return error


def compiler_exceeded(ceiling: Ceiling, budget: int, name: str) -> BudgetExceeded:
    least = ceiling.compiler_peak + COMPILES
    show = showing_gap([ceiling.compiler_peak], budget)
    problem = (
        f"Compiling {name} took the resident size to {show(ceiling.compiler_peak)}, over "
        f"the limit of {show(budget)}. The step itself fits, and has not run."
    )
    fixes = [
        Change(f'limit="{format_at_least(least)}"', "leaves room for the compiler"),
        Change("extra=SIZE", "bounds the step alone"),
    ]
    lines = opening(problem, {"the process with XLA's compiler": ceiling.compiler_peak}, {}, fixes)
    error = BudgetExceeded(refusal(ceiling.device, "\n".join(lines), []))
    error.least_bytes = least
    return error


def _kept(version: Version, reason: Reason) -> Iterator[Kept]:
    for plan in version.plans.values():
        schedule = plan.schedule
        for value in schedule.kept:
            if (origin := schedule.flow.origin(value)) and value.nbytes:
                maker, why = origin
                yield Kept(value.nbytes, _described(maker, value), why or reason)


def _described(maker: Node, value: Value) -> str:
    what = shaped(value.aval.dtype, value.aval.shape)
    source = source_info_util.summarize(maker.source) if maker.source else ""
    if parts := re.fullmatch(r"(.+?):(\d+)(.*)", source):
        source = Place(file=parts[1], number=int(parts[2])).line + parts[3]
    return f"{what} from {maker.name}" + (f" at {source}" if source else "")
