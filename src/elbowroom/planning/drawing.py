"""From the event log of a step to its picture. This is done only when the picture is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from struct import iter_unpack, unpack
from typing import Any, NamedTuple

from elbowroom.planning.frontier import frontier
from elbowroom.planning.simulator import decode
from elbowroom.report.picture import Phase, Picture, Point, Sample, Site
from elbowroom.report.places import NOWHERE, Place
from elbowroom.report.reasons import REASONS, Reason
from elbowroom.report.refusal import Kept, pinned, totals
from elbowroom.report.rows import merged, stacks

_MOST_SITES = 5_000
_PHASES = ("forward", "backward", "no graph", "later passes")
_READING, _PLACEMENT = "6q", "5q"
"""These three are as in native/pool/event_log.h."""
_NO_TRACE = (
    "Other budgets were not simulated. That needs one forward of at most 25,000 operators, and "
    "one backward of its own, to finish in the block, and on a CPU room for their trace."
)
_MANAGED = (
    "Other budgets were not simulated, since the simulator does not move managed weights or state. "
    "Those count among the evictions, and are not in the tables by module and line."
)


class StepLog(NamedTuple):
    """A block's heaviest step, or the one that was refused, as the engine gives it."""

    phases: list[tuple[int, int, int, bytes, bytes]]
    """The name, how many operators and replays in all, how many replays, the readings, and their
    placements unless all are zero."""
    weights: Sequence[int]
    gradients: Sequence[int]
    """These two were there from its start: the bytes that the ceiling counts, and the others."""
    evicts: bool
    kept: list[tuple[int, str, int, int, int, bool]]
    tallies: list[tuple[int, int, int, int, int, float]]
    trace: Any
    """None unless it is of the whole step."""
    overhead: int
    """What the ceiling counts beside the tensors of the trace."""
    floor: int
    """The most of those while there was no graph, which no eviction can lower."""
    steps: int
    manages: bool
    """Whether the ceiling counted managed weights or state. `weights` leaves those out."""
    fullest: tuple[bytes, bytes] | None
    """The reading and placement with the most tensor bytes, on the device and in the tier."""


def decode_kept(
    rows: list[tuple[int, str, int, int, int, bool]], places: Sequence[Place]
) -> list[Kept]:
    return [
        Kept(nbytes, what, REASONS[why], _at(places, at), address, is_passing)
        for nbytes, what, why, at, address, is_passing in rows
    ]


def draw(
    log: StepLog, places: Sequence[Place], detailed: bool, refused: bool, worked: Point | None
) -> Picture:
    """`worked` is the block's own budget, if it was kept to."""
    notes = []
    if log.steps > 1 and not refused:
        notes.append(
            f"This is the heaviest of the block's {log.steps:,} steps. The counts at the top are "
            "of them all."
        )
    if detailed and (log.manages or log.trace is None):
        notes.append(_MANAGED if log.manages else _NO_TRACE)
    kept = [one for one in decode_kept(log.kept, places) if one.reason is not Reason.ROOM]
    return Picture(
        detailed=detailed,
        phases=tuple(
            Phase(_PHASES[name], count - replays, replays, _samples(log, places, readings, placed))
            for name, count, replays, readings, placed in log.phases
        ),
        older_weights=log.weights[1],
        older_gradients=log.gradients[1],
        sites=_sites(log, places),
        pinned=pinned(kept),
        pinned_bytes=totals(kept),
        frontier=_frontier(log, None if refused else worked) if detailed else (),
        notes=tuple(notes),
    )


def fullest(log: StepLog) -> Sample | None:
    """This is cheap, and needs no picture."""
    if log.fullest is None:
        return None
    reading, placement = log.fullest
    return _sample(log, (), unpack(_READING, reading), unpack(_PLACEMENT, placement))


def _at(places: Sequence[Place], number: int) -> Place:
    return places[number] if number < len(places) else NOWHERE


def _frontier(log: StepLog, worked: Point | None) -> tuple[Point, ...]:
    """The simulator leaves a margin, so a real step may have worked in less than its least."""
    if log.manages or log.trace is None:
        return ()
    points = frontier(decode(log.trace), log.overhead, log.floor)
    less = points and worked and worked.budget_bytes < points[0].budget_bytes
    return (worked, *points) if less and worked else points


def _sites(log: StepLog, places: Sequence[Place]) -> tuple[Site, ...]:
    """If there are too many, like layers share a row, and then all modules do."""
    found = [(_at(places, row[0]), row[1:]) for row in log.tallies]
    sites = [Site(place.module, place.line, place.code, *counts) for place, counts in found]
    if len(sites) > _MOST_SITES:
        names = stacks([site.module for site in sites])
        sites = merged(sites, lambda site: (names[site.module], site.line, site.code))
    if len(sites) > _MOST_SITES:
        sites = merged(sites, lambda site: ("*", site.line, site.code))
    return tuple(sites)


def _samples(
    log: StepLog, places: Sequence[Place], readings: bytes, placements: bytes
) -> tuple[Sample, ...]:
    placed = iter_unpack(_PLACEMENT, placements) if placements else repeat((0, 0, 0, 0, 0))
    rows = zip(iter_unpack(_READING, readings), placed, strict=False)
    return tuple(_sample(log, places, *row) for row in rows)


def _sample(
    log: StepLog, places: Sequence[Place], reading: Sequence[int], placement: Sequence[int]
) -> Sample:
    """The layers add up to the level, though a tensor may have no pages yet, or a reading lag."""
    level, plain, gradients, activations, place, at = reading
    weights, state, *in_tier = placement
    left, layers = max(level, 0), []
    for nbytes in (log.weights[0] + weights, state, log.gradients[0] + gradients, activations):
        layers.append(min(max(nbytes, 0), left))
        left -= layers[-1]
    weights, state, gradients, activations = layers
    plain, module = max(plain if log.evicts else level, 0), _at(places, place).module
    return Sample(at, weights, gradients, activations, left, plain, module, state, *in_tier)
