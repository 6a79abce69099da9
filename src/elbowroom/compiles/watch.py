"""`watch_compiles`: what compiled, for how long, and why again."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Self

from elbowroom.compiles import listening
from elbowroom.compiles.cache import count_or_none
from elbowroom.compiles.changes import differences
from elbowroom.compiles.listening import Sighting
from elbowroom.core.errors import BadValue, TooManyCompiles
from elbowroom.core.guards import growth_is_expected

_RECALLED = 5
_FIRST = "first in this block"


@dataclass(frozen=True)
class Compile:
    function: str
    seconds: float
    changed: str
    """What differs from the function's last compile in this block. Empty for its first."""
    place: str
    """The file and the line."""
    framework: str
    counted: bool
    """False under `warming_up` or `profiling`."""

    def __str__(self) -> str:
        place = f" ({self.place})" if self.place else ""
        return f"{self.function}{place}, {self.seconds:.2f} s: {self.changed or _FIRST}"


class Watch:
    """A context manager. Make one with `watch_compiles`. Each block starts afresh."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.compiles: list[Compile] = []
        """Those of all threads, in the order in which they ended."""
        self.excess: str | None = None
        """The text of the error, once a function has gone over the limit."""
        self._lock = threading.RLock()
        self._thread: int | None = None
        self._last: dict[object, Sighting] = {}
        self._history: dict[object, list[Compile]] = {}
        self._counts: Counter[object] = Counter()
        self._postponed = False

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise BadValue("this watch is open already. To nest, call watch_compiles() again.")
        self.compiles, self.excess, self._postponed = [], None, False
        listening.add(self._hear)
        self._thread = threading.get_ident()
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        try:
            listening.remove(self._hear)
        finally:
            with self._lock:
                self._thread = None
                self._last, self._history, self._counts = {}, {}, Counter()
        if self._postponed and kind is None:
            raise TooManyCompiles(self.excess)

    def _hear(self, new: Sighting) -> TooManyCompiles | None:
        with self._lock:
            key, counted = new.identity, not growth_is_expected()
            changed = _changed(self._last.get(key), new)
            record = Compile(new.name, new.seconds, changed, new.place, new.framework, counted)
            self._last[key] = new
            self.compiles.append(record)
            self._history.setdefault(key, []).append(record)
            self._counts[key] += counted
            if not counted or self.limit is None or self._counts[key] <= self.limit:
                return None
            self.excess = _excess(self._history[key], self._counts[key], self.limit)
            if new.can_raise and self._thread == threading.get_ident():
                return TooManyCompiles(self.excess)
            self._postponed = True  # or it might never reach the block
            return None

    def __str__(self) -> str:
        return "\n".join(map(str, self.compiles)) or "nothing compiled"

    def __repr__(self) -> str:
        return f"<watch with limit={self.limit} that saw {len(self.compiles)} compiles>"


def _changed(old: Sighting | None, new: Sighting) -> str:
    if old is None:
        return new.cause
    advise = new.framework == "jax"  # Dynamo goes by a function's code
    before, after, found = old.arguments, new.arguments, []
    if old.function and new.function and not old.function.is_same(new.function):
        found.append(f"same code, new function object ({new.place or new.name})")
        before, after = {**old.function.parts, **before}, {**new.function.parts, **after}
    found += differences(before, after, advise) or differences(old.inputs, new.inputs, False)
    if new.cause:
        found.append(new.cause)
    if found:
        return "; ".join(found)
    if new.function is None and new.framework == "jax":
        return f"same code, most likely a new function object ({new.place}) or static argument"
    return "nothing in its arguments, so a setting or a cleared cache"


def _excess(history: list[Compile], count: int, limit: int) -> str:
    last = history[-1]
    place = f" ({last.place})" if last.place else ""
    times = "once" if count == 1 else f"{count} times"
    lines = [f"{last.function}{place} compiled {times}, and the limit is {limit}."]
    for number, one in list(enumerate(history, 1))[-_RECALLED:]:
        note = "" if one.counted else " (not counted)"
        lines.append(f"  {number}. {one.changed or _FIRST}{note}")
    return "\n".join(lines)


def watch_compiles(limit: int | None = None) -> Watch:
    """A context manager that lists the compiles of `jax.jit` and `torch.compile`, on all threads.

    Each of its `compiles` has `function`, `place`, `seconds`, `framework`, `counted` and `changed`:
    what differs from that function's last compile in the block. In JAX, a function or Optax
    transformation that was made anew is named by its path, in closures one level deep. Your own
    `.lower(...).compile()` shows no static arguments.

    Functions are told apart by their code, and what follows a graph break is one of its own. JAX's
    own operations are left out. No argument is kept alive.

    Args:
        limit: More compiles of one function than this raise `TooManyCompiles`: from the call, or at
            the end of the block if that was on another thread or Dynamo suppresses errors. Those
            under `warming_up` or `profiling` do not count.
    """
    return Watch(count_or_none("limit", limit))
