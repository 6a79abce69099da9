"""Which of a call's arrays are one object, or overlap in memory.

A trace of `f(x, x)` reads one input twice, and so is wrong for `f(x, y)`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from elbowroom.compiles.kinds import Extent, kind_of


def sharing(arrays: Sequence[object]) -> tuple[object, ...] | None:
    """For each array that overlaps another: its index, the first that it is, and where it lies."""
    extents = [kind_of(array).extent(array) for array in arrays]
    if len({extent[0] for extent in extents}) == len(extents):
        return None
    firsts: dict[int, int] = {}
    same = [firsts.setdefault(id(array), index) for index, array in enumerate(arrays)]
    found = [
        (index, same[index], min(run), extents[index][1] - extents[run[0]][1])
        for run in _overlapping(extents)
        for index in run
    ]
    return tuple(sorted(found)) or None


def overlap(these: Sequence[object], those: Sequence[object]) -> bool:
    extents = [kind_of(array).extent(array) for array in (*these, *those)]
    return any([min(run) < len(these) <= max(run) for run in _overlapping(extents)])


def _overlapping(extents: list[Extent]) -> Iterable[list[int]]:
    """Runs of two or more indices, each from the lowest address up."""
    runs: list[list[int]] = []
    reach = -1, 0
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        space, start, end = extents[index]
        if (space, start) >= reach:
            runs.append([])
        runs[-1].append(index)
        reach = max(reach, (space, max(end, start + 1)))
    return [run for run in runs if len(run) > 1]
