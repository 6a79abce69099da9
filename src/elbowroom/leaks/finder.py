"""`find_leaks`: run a step a few times, and name what piles up."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from weakref import ref

from elbowroom.core.errors import BadType, BadValue
from elbowroom.core.guards import warming_up
from elbowroom.core.sizes import Size, format_size, parse_size
from elbowroom.devices.adapters import Buffer
from elbowroom.leaks import fixes, frameworks
from elbowroom.leaks.growth import Growth, Ledger
from elbowroom.leaks.names import CACHE
from elbowroom.leaks.paths import GRAD_CYCLE
from elbowroom.leaks.places import TOP
from elbowroom.leaks.process import Process
from elbowroom.leaks.scans import collector_paused
from elbowroom.leaks.survey import GRAD_GRAPH, surveying
from elbowroom.report.leaks import Findings, Full, Kind, Leak

_NODE_BYTES = 2048
"""More than an autograd node or a tensor's header takes on the host."""
_FEW_NODES = 10_000
"""So many take a few MiB, as in a window of losses whose backward has run."""
_NOTED = 3
_NOT_A_STEP = (
    "find_leaks takes a function that runs one step when it is called with no arguments, "
    "such as `lambda: train(batch)`."
)


def find_leaks(
    step: Callable[[], object], warmup: int = 2, repeats: int = 3, *, tolerance: Size = 0
) -> Findings:
    """Call `step()` `warmup + repeats` times, and report what grew steadily over the repeats.

    A place leaks if it never shrank, grew in at least two repeats, and has not stopped. So a leak
    at every tenth step needs `repeats=30`, and a cache that is still filling needs a longer
    warm-up. NumPy arrays and byte strings count from 1 KiB. Growth with no path is reported from 1
    MiB a step in workers or outside tensors, and from 16 MiB in the allocator.

    A `deque`, queue or list of fixed length that is still filling leaks if its tensors carry
    graphs, unless backward has run and they will come to at most 10,000 nodes. Otherwise it is
    among the `notes`.

    Args:
        step: One step, with no arguments. Its result is dropped.
        warmup: Calls under `warming_up`, in which anything may grow.
        repeats: Calls that are measured.
        tolerance: Leaks of no more than this a step are left out, unless a graph grows.
    """
    if not callable(step):
        raise BadType(_NOT_A_STEP)
    check_counts(warmup, repeats)
    allowed = parse_size(tolerance)
    with warming_up(True):
        for _ in range(warmup):
            _run(step)
    return search(step, 0, repeats, allowed, {"step": step})


def _run(step: Callable[[], object]) -> None:
    result = step()
    if isinstance(result, GeneratorType | CoroutineType):
        result.close()
    elif not isinstance(result, AsyncGeneratorType):
        return
    raise BadType(f"{_NOT_A_STEP} This one returned a {type(result).__name__}, which has not run.")


def check_counts(warmup: int, repeats: int) -> None:
    for name, count, least in (("warmup", warmup, 0), ("repeats", repeats, 1)):
        if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < least:
            raise BadValue(f"{name} must be a whole number of {least} or more, not {count!r}.")


def search(
    step: Callable[[], object],
    warmup: int,
    repeats: int,
    allowed: int,
    names: Mapping[str, object],
) -> Findings:
    """`names` are roots for what the step uses, where no variable of the caller leads to it."""
    for _ in range(warmup):
        _run(step)
    ledger, process = Ledger(), Process()
    for done in range(repeats + 1):
        if done:
            _run(step)
        with collector_paused():
            if done:
                process.after_step()
            process.add(_read(ledger, names, final=done == repeats))
    leaks, notes = _judge(ledger, process)
    leaks = [leak for leak in leaks if leak.bytes_per_step > allowed or leak.nodes_per_step]
    return Findings(sorted(leaks, key=lambda leak: -leak.bytes_per_step), notes, int(repeats))


def _read(ledger: Ledger, names: Mapping[str, object], final: bool) -> list[Buffer]:
    """Charge all that is there, then collect. Returns the buffers that are left."""
    for adapter in frameworks.loaded():
        adapter.wait()
    owners = _charge(ledger, names, final)
    gc.collect()
    ledger.collected()
    return [buffer for buffer, owner in owners if owner is None or owner() is not None]


def _charge(
    ledger: Ledger, names: Mapping[str, object], final: bool
) -> list[tuple[Buffer, ref[object] | None]]:
    with surveying(ledger.places, names) as survey:
        ledger.add(survey, final)
        in_cycle = ledger.places.in_cycle
        return [
            (
                item.buffer,
                ref(item.owner) if in_cycle(item.place) and item.owner is not None else None,
            )
            for item in survey.items
        ]


def _judge(ledger: Ledger, process: Process) -> tuple[list[Leak], list[str]]:
    places = ledger.places
    growing, unsteady = ledger.growing()
    leaks, notes = [], []
    for growth in growing:
        path = places.text(growth.place)
        rising = f"{path} grows by {format_size(growth.nbytes)} a step"
        collectable = places.in_cycle(growth.place)
        # A cache has a bound by default, so its user may not mean to keep that much.
        cached = places.labels[growth.place].startswith(CACHE)
        if growth.bound and not _hoards_graphs(growth) and not cached:
            advice = f". {fixes.WINDOW}" * bool(growth.nodes)
            notes.append(f"{rising}, and will stop at {growth.bound.items:,} items{advice}")
        elif len(set(ledger.totals)) == 1 and not growth.nodes and not collectable:
            notes.append(f"{rising}, all of it memory that was there before")
        else:
            leaks.append(_leak(ledger, growth))
    for device, nbytes in process.unseen().items():
        graphs = [n for n, leak in enumerate(leaks) if leak.nodes_per_step]
        if len(graphs) == 1:  # saved in a way that the framework does not show
            leak = leaks[graphs[0]]
            leaks[graphs[0]] = replace(leak, bytes_per_step=leak.bytes_per_step + nbytes)
        elif graphs or not any([growth.nodes for growth in growing]):
            fix = fixes.IN_GRAPHS if graphs else fixes.UNSEEN
            leaks.append(Leak(Kind.UNNAMED, f"<{device} allocator>", nbytes, fix))
    leaks += process.leaks(_NODE_BYTES * sum([one.nodes + one.tensors for one in growing]))

    reported = {growth.place for growth in growing}
    for place, nbytes in ledger.first_cycles.most_common(_NOTED):
        if place not in reported:
            notes.append(f"{format_size(nbytes)} in {places.text(place)} was {Kind.COLLECTOR}")
    for place, nbytes in unsteady.most_common(_NOTED):
        if 10 * nbytes > ledger.totals[-1] - ledger.totals[0] > 0:
            notes.append(
                f"{places.text(place)} gained {format_size(nbytes)}, but not steadily. More "
                "repeats would show a leak that skips steps"
            )
    return leaks, notes + process.notes


def _hoards_graphs(growth: Growth) -> bool:
    """Whether a bounded container is still filling with graphs that will take memory."""
    bound = growth.bound
    if bound is None or bound.steps is None or bound.reached or not growth.nodes:
        return False
    # A slot may be added to in its turn, as a sum for each class is.
    return bound.slots or growth.saved > 0 or growth.nodes * bound.steps > _FEW_NODES


def _leak(ledger: Ledger, growth: Growth) -> Leak:
    place = growth.place
    path = "<new variables>" if place == TOP else ledger.places.text(place)
    nodes = growth.nodes
    if path == GRAD_CYCLE:
        kind, fix = Kind.PATH, fixes.GRAD_STUCK
    elif path.endswith(GRAD_GRAPH):
        kind, fix = Kind.GRAPH, fixes.GRAD_GROWS
    elif ledger.places.in_cycle(place):
        stuck = place in ledger.stuck
        kind, fix = (Kind.PATH, fixes.STUCK) if stuck else (Kind.COLLECTOR, fixes.CYCLE)
        fix, nodes = fixes.CONTEXT if "Backward." in path else fix, 0
    elif growth.one_graph:
        kind, fix = Kind.GRAPH, fixes.GRAPH
    else:
        kind, fix = Kind.PATH, fixes.for_path(path, growth)
    full = None
    if (bound := growth.bound) and bound.steps:
        full = Full(bound.items, round(growth.nbytes * bound.steps), round(nodes * bound.steps))
    return Leak(kind, path, growth.nbytes, fix, nodes, growth.example, full)
