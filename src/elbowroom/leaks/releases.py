"""`release`: give memory back, and say what still holds the rest."""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import add
from typing import TYPE_CHECKING, ParamSpec, Self, TypeVar
from weakref import ref

from elbowroom.core import registry
from elbowroom.core.errors import BadType
from elbowroom.core.scopes import decorate
from elbowroom.devices import host, malloc
from elbowroom.devices.adapters import CPU, Adapter, unwrapped
from elbowroom.leaks import fixes, frameworks, readings
from elbowroom.leaks.paths import CYCLE, GRAD_CYCLE
from elbowroom.leaks.scans import collector_paused
from elbowroom.leaks.survey import largest, surveying
from elbowroom.report.leaks import Held, Kind, Released

_P = ParamSpec("_P")
_R = TypeVar("_R")
_log = logging.getLogger("elbowroom")
_LISTED = 5
_TRIFLE = 1000
"""A thing of fewer bytes, or this many times smaller than the largest, is not listed."""
_MOST_COLLECTIONS = 3  # a finalizer can drop the last reference to another cycle


class Levels:
    """The resident size, and the bytes reserved on accelerators, after each step."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self._devices = readings.accelerators(adapters)
        self._reserved: dict[tuple[str, str], int] = {}
        self._levels: dict[str, tuple[int, int]] = {}
        self.mark("")

    def mark(self, step: str, ours: int = 0) -> None:
        """`ours` is what our own scans have added to the resident size."""
        for device in self._devices:
            for name, share in readings.counters(device, self._adapters).items():
                # A device that can no longer be read is taken to have given nothing back.
                if (held := share.reserved or share.allocated) is not None:
                    self._reserved[device, name] = held
        self._levels[step] = host.resident() - ours, sum(self._reserved.values())

    def tensor_bytes(self) -> int:
        devices = CPU, *self._devices
        return sum([readings.read(one, frameworks.loaded()).allocated or 0 for one in devices])

    def shares(self) -> dict[str, int]:
        """A drop counts only as far as it lasted, so the shares add up to the whole."""
        drops = []
        for start, *later in zip(*self._levels.values(), strict=True):
            lasting = [min(level, start) for level in accumulate(reversed(later), max)][::-1]
            drops.append([old - new for old, new in pairwise([start, *lasting])])
        return dict(zip([*self._levels][1:], map(add, *drops), strict=True))


@frameworks.uncompiled
def release(*functions: object, backends: bool = False) -> Released:
    """Clear compile caches, collect, empty the allocators' caches and trim the heap.

    The caches are those of `jax.jit`, `torch.compile`, `paddle.jit.to_static` and `clear_caches`.
    JAX keeps its device pool. Live arrays and compiled functions keep working, and no variable of
    yours is touched.

    Args:
        functions: Clear only the compile caches of these, and of the functions that they wrap. For
            a module, that includes others of its class.
        backends: Also drop JAX's clients. Arrays committed to a device before and after that cannot
            be mixed.

    Returns:
        `freed_bytes`, the measured drop in the resident size and in reserved bytes; `steps`, which
            divides it; `tensor_bytes`, the tensors that died; and `held`, the largest variables
            left.
    """
    _check(functions)
    return give_back(functions, backends)


@collector_paused()  # or it would free cycles before they are counted and named
def give_back(
    functions: Sequence[object] = (),
    backends: bool = False,
    naming: bool = True,
    first: tuple[str, Callable[[], object]] | None = None,
) -> Released:
    """`first` is a further step, with its name."""
    adapters = frameworks.loaded()
    for adapter in adapters:
        adapter.wait()
    levels = Levels(adapters)
    ours = 0

    def scan(look: Callable[[], _R]) -> _R:
        nonlocal ours
        before, found = host.resident(), look()
        ours += host.resident() - before
        return found

    tensors = scan(levels.tensor_bytes)
    if first is not None:
        first[1]()
        levels.mark(first[0], ours)
    notes = _clear_compiled(adapters, functions)
    for adapter in adapters if backends else ():
        adapter.clear_backends()
    levels.mark("compile caches", ours)
    things = scan(_largest_things) if naming else []  # before the collector takes its cycles away
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
    levels.mark(Kind.COLLECTOR.value, ours)
    tensors -= scan(levels.tensor_bytes)
    left = [thing.path for thing, is_there in things if is_there()]
    if any([path.startswith(CYCLE) and path != GRAD_CYCLE for path in left]):
        # A cycle that has been freed may have hidden one that cannot be.
        things = [one for one in things if not one[1]()] + scan(_largest_things)
    least = max([thing.nbytes // _TRIFLE for thing, _ in things] + [_TRIFLE])
    for adapter in adapters:
        adapter.empty_cache()
    levels.mark(f"{Kind.ALLOCATOR} (device caches)", ours)
    # The interpreter's cache of attribute names is small, but scattered over pages that could go.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    malloc.trim()
    levels.mark(f"{Kind.ALLOCATOR} (heap)")
    shares = levels.shares()
    held: list[Held] = []
    collected: list[Held] = []
    for thing, is_there in things:
        if thing.nbytes >= least:
            (held if is_there() else collected).append(thing)
    if any([thing.path == GRAD_CYCLE for thing in held]):
        notes += (fixes.GRAD_STUCK,)
    return Released(
        sum(shares.values()), shares, max(tensors, 0), (*held[:_LISTED],), (*collected,), notes
    )


def _clear_compiled(adapters: Sequence[Adapter], functions: Sequence[object]) -> tuple[str, ...]:
    if not functions:
        registry.clear_all()
        for adapter in adapters:
            adapter.clear_compiled(None)
    notes = []
    for function in functions:
        layers = list(unwrapped(function))
        compiled = [adapter.clear_compiled(layers) for adapter in adapters]
        cached = [registry.forget(layer) for layer in layers]
        if not any(compiled) and not any(cached):
            name = getattr(function, "__qualname__", type(function).__name__)
            notes.append(f"no compiled code was found for {name}")
    return tuple(notes)


def _largest_things() -> list[tuple[Held, Callable[[], object]]]:
    """Each with a call that tells whether it is still there."""
    found: list[tuple[Held, Callable[[], object]]] = []
    with surveying() as survey:
        groups = survey.group(survey.items)
        for in_cycles in (False, True):
            chosen = [one for one in groups if survey.places.in_cycle(one[0].place) == in_cycles]
            for group in chosen[:_LISTED]:
                owner = largest(group).owner
                if in_cycles and owner is not None:
                    alive: Callable[[], object] = partial(_is_alive, ref(owner))
                else:
                    alive = partial(bool, not in_cycles)
                found.append((survey.held(group, every_path=True), alive))
    return sorted(found, key=lambda thing: -thing[0].nbytes)


def _is_alive(owner: ref[object]) -> bool:
    return owner() is not None


def _check(functions: Sequence[object]) -> None:
    for function in functions:
        if not callable(function):
            raise BadType(
                f"release takes compiled functions, and this is a {type(function).__name__}. "
                "To free a tensor or a model, delete the variables that hold it, then call "
                "release()."
            )


class Releasing:
    """A reusable context manager and decorator. Make one with `releasing`."""

    def __init__(self, functions: Sequence[object], backends: bool) -> None:
        self._functions, self._backends = functions, backends
        self.result: Released | None = None
        """Of the last block. To be quick it names no holders."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.result = give_back(self._functions, self._backends, naming=False)
        _log.info("%s", self.result.summary())

    if TYPE_CHECKING:

        def __call__(self, function: Callable[_P, _R], /) -> Callable[_P, _R]: ...

    else:

        def __call__(self, /, *args, **kwargs):
            # With no parentheses, this stands in for the function and gets its arguments.
            if kwargs or len(args) != 1 or not callable(args[0]):
                raise BadType("releasing decorates with its parentheses: write @releasing().")
            return decorate(args[0], self, "releasing")


def releasing(*functions: object, backends: bool = False) -> Releasing:
    """`release` on the way out of a block or a call, after an exception too.

    Its `.result` names no holders, to be quick.
    """
    _check(functions)
    return Releasing(functions, backends)
