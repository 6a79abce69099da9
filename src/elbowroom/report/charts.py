"""The two charts, as SVG. No text of the user's passes through here."""

from __future__ import annotations

import io
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from elbowroom.core.sizes import format_at_least
from elbowroom.report.data import ReportData
from elbowroom.report.picture import Phase, Sample

LEFT, RIGHT = 0.07, 0.99
"""The edges of the plot, as shares of the picture's width."""
COLOURS = {
    "weights": "#52667a",
    "state": "#009e73",
    "gradients": "#e69f00",
    "activations": "#56b4e9",
    "rest": "#c9ced4",
}
LABELS = {"state": "optimizer state", "rest": "the rest"}
"""For the layers that do not go by their names."""
_BUDGET, _INK = "#c0392b", "#1f2933"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "elbowroom",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
}
_PHASES = ("forward", "backward", "no graph", "later passes")
_NARROWEST, _WIDEST_WITHOUT_GRAPH = 0.1, 0.2
_HEADROOM = 3
"""A budget over this many times all that is drawn is left off the chart."""


class Span(NamedTuple):
    """A sample, and the part of the width that it stands for."""

    start: float
    end: float
    phase: Phase
    sample: Sample


def spans(phases: tuple[Phase, ...]) -> list[Span]:
    """An optimizer or an evaluation may run more operators than the step. It is drawn narrower."""
    phases = tuple([phase for phase in phases if phase.samples])
    counts = [max(phase.operators + phase.replays, 1) for phase in phases]
    idle = [phase.name == "no graph" for phase in phases]
    whole = sum([count for count, out in zip(counts, idle, strict=True) if not out]) or sum(counts)
    widths = [
        max(min(count / whole, _WIDEST_WITHOUT_GRAPH if out else 1), _NARROWEST)
        for count, out in zip(counts, idle, strict=True)
    ]
    found, start = [], 0.0
    for phase, width in zip(phases, widths, strict=True):
        step = width / sum(widths) / len(phase.samples)
        for sample in phase.samples:
            found.append(Span(start, start := start + step, phase, sample))
    return found


def memory(report: ReportData) -> str:
    return _svg(3.9, lambda axes: _draw_memory(axes, report))


def tier(report: ReportData) -> str:
    return _svg(2.3, lambda axes: _draw_tier(axes, report))


def frontier(report: ReportData) -> str:
    return _svg(2.9, lambda axes: _draw_frontier(axes, report))


def _draw_memory(axes: Axes, report: ReportData) -> None:
    picture = report.picture
    parts = spans(picture.phases)
    top = max([report.least_bytes or 1, *(max(p.sample.total, p.sample.plain) for p in parts)])
    unit, name = _unit(top)
    edges = [part.start for part in parts] + [1.0]
    samples = [part.sample for part in (*parts, parts[-1])]
    layers = _stack(axes, edges, [one.device_bytes for one in samples], unit)
    older = {"weights": picture.older_weights, "gradients": picture.older_gradients}
    depths = [0, *accumulate(older.values())]
    for layer, upper, lower in zip(older, depths, depths[1:], strict=False):
        if lower > upper:
            label = None if layer in layers else layer
            axes.axhspan(-lower / unit, -upper / unit, color=COLOURS[layer], lw=0, label=label)
    plain = [one.plain / unit for one in samples]
    axes.step(edges, plain, where="post", color=_INK, lw=1, label="without a budget")
    if report.budget_bytes <= _HEADROOM * top:
        top = max(top, report.budget_bytes)
        axes.axhline(report.budget_bytes / unit, color=_BUDGET, lw=1.5, ls="--", label="budget")
    if report.least_bytes is not None:
        needed = report.least_bytes / unit
        axes.plot(1, needed, "X", ms=9, color=_BUDGET, clip_on=False, label="needed")
    axes.set(xlim=(0, 1), ylim=(-depths[-1] / unit, 1.04 * top / unit), ylabel=name)
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1.04 * top / unit])
    _name_phases(axes, parts)


def _draw_tier(axes: Axes, report: ReportData) -> None:
    parts = spans(report.picture.phases)
    top = max([part.sample.tier_total for part in parts])
    unit, name = _unit(top)
    edges = [part.start for part in parts] + [1.0]
    _stack(axes, edges, [part.sample.tier_bytes for part in (*parts, parts[-1])], unit)
    axes.set(xlim=(0, 1), ylim=(0, 1.04 * top / unit), ylabel=name)
    _name_phases(axes, parts)


def _stack(axes: Axes, edges: list[float], sizes: list[dict[str, int]], unit: int) -> list[str]:
    """Returns the layers that were not empty."""
    layers = [layer for layer in COLOURS if any([one.get(layer) for one in sizes])]
    if layers:
        axes.stackplot(
            edges,
            [[one[layer] / unit for one in sizes] for layer in layers],
            labels=[LABELS.get(layer, layer) for layer in layers],
            colors=[COLOURS[layer] for layer in layers],
            step="post",
            linewidth=0,
        )
    return layers


def _name_phases(axes: Axes, parts: list[Span]) -> None:
    starts = [part for part in parts if part.sample is part.phase.samples[0]]
    ends = [part.start for part in starts[1:]] + [1.0]
    labels = []
    for part in starts:
        phase = part.phase
        counts = f"{phase.operators:,} ops" + f" + {phase.replays:,} again" * bool(phase.replays)
        labels.append(f"{phase.name if phase.name in _PHASES else ''}\n{counts}")
        if part.start:
            axes.axvline(part.start, color=_INK, lw=0.5, alpha=0.5)
    middles = [(part.start + end) / 2 for part, end in zip(starts, ends, strict=True)]
    axes.set_xticks(middles, labels)
    axes.tick_params(axis="x", length=0)


def _draw_frontier(axes: Axes, report: ReportData) -> None:
    points = report.picture.frontier
    least, most = points[0].budget_bytes, points[-1].budget_bytes
    unit, name = _unit(most)
    budgets = [point.budget_bytes / unit for point in points]
    first, planned = [point.first for point in points], [point.planned for point in points]
    axes.plot(budgets, first, ".-", color="#8a97a3", label="first steps")
    axes.plot(budgets, planned, "o-", ms=4, color="#0072b2", label="once planned")
    axes.axvline(least / unit, color=_INK, lw=1, ls=":", label=f"least: {format_at_least(least)}")
    if report.budget_bytes <= _HEADROOM * most:
        axes.axvline(report.budget_bytes / unit, color=_BUDGET, lw=1.5, ls="--", label="budget")
    axes.set(xlabel=f"budget, {name}", ylabel="time against plain")
    axes.set_ylim(0.99, max(1.1, 1.03 * max(*first, *planned)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%.2f"))
    axes.grid(alpha=0.25)


def _unit(nbytes: int) -> tuple[int, str]:
    names = ("bytes", "KiB", "MiB", "GiB", "TiB")
    power = min(max(nbytes.bit_length() - 2, 0) // 10, len(names) - 1)
    return 1 << 10 * power, names[power]


def _svg(height: float, draw: Callable[[Axes], None]) -> str:
    """The user's own style and back end are neither used nor changed."""
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(10, height))
        figure.subplots_adjust(LEFT, 0.5 / height, RIGHT, 1 - 0.4 / height)
        draw(axes := figure.subplots())
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=8, columnspacing=1)
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
