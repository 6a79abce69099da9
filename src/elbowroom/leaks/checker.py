"""`MemoryChecker`: checkpoints that fail when memory has grown."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Collection
from weakref import ref

from elbowroom.core.errors import BadValue, MemoryGrew
from elbowroom.core.guards import growth_is_expected
from elbowroom.core.sizes import Size, format_size, parse_size
from elbowroom.devices.adapters import Buffer
from elbowroom.leaks import frameworks, readings
from elbowroom.leaks.census import census
from elbowroom.leaks.paths import CYCLE
from elbowroom.leaks.survey import Item, surveying
from elbowroom.report.leaks import Kind, listing
from elbowroom.report.readings import Snapshot, compare

_LISTED = 8
_Known = dict[Buffer, "ref[object]"]


class MemoryChecker:
    """Compares each checkpoint with the one before: `allocated` and `peak_reserved` must not rise.

    `history` has the readings. Under `warming_up` or `profiling`, it only moves its baseline.

    Args:
        device: As for `snapshot`.
        tolerance: The growth from one checkpoint to the next that is allowed. Allow one batch if a
            loader fetches ahead, as the Transformers `Trainer`'s does.
        verbose: Print each reading.
        device_wide: Also fail when the use of the whole device grows, by whichever process.
    """

    def __init__(
        self,
        device: object = None,
        tolerance: Size = 0,
        verbose: bool = False,
        device_wide: bool = False,
    ) -> None:
        self._device = readings.device_name(device)
        self._tolerance = parse_size(tolerance)
        self._verbose = verbose
        self._watched = ("allocated", "peak_reserved", "used")[: 3 if device_wide else 2]
        self._last: Snapshot | None = None
        self._known: _Known = {}
        self.history: list[Snapshot] = []
        """Every reading, those that failed included."""

    @frameworks.uncompiled
    def checkpoint(self, title: object = None) -> Snapshot:
        """Take a reading, and raise `MemoryGrew` if it is above the last. It is the next baseline.

        A collector that is on runs first, so that the verdict does not depend on when it last did.
        """
        title = f"checkpoint {len(self.history) + 1}" if title is None else str(title)
        last, known = self._last, self._known
        now, self._known = self._read(title)
        self._last = now
        self.history.append(now)
        if last is None or last.device != now.device:
            if self._verbose:
                print(now)
            return now
        rises = {name: _rise(last, now, name) for name in self._watched}
        grown = [f"{n} by {format_size(by)}" for n, by in rises.items() if by > self._tolerance]
        if grown and not growth_is_expected():
            allowed = f", with {format_size(self._tolerance)} allowed" * bool(self._tolerance)
            lines = [f"memory on {now.device} grew: {', '.join(grown)}{allowed}"]
            lines += [*compare(last, now), *_new_since(last, known, self._known)]
            raise MemoryGrew("\n".join(lines))
        if self._verbose:
            print(f"elbowroom: memory on {now.device}", *compare(last, now), sep="\n")
        return now

    def _read(self, title: str) -> tuple[Snapshot, _Known]:
        adapters = frameworks.loaded()
        device = readings.resolve(self._device, adapters)
        for adapter in adapters:
            adapter.wait()
        if gc.isenabled():
            gc.collect()
        counts = readings.counters(device, adapters)
        holding = [one for one in adapters if one.name not in counts or counts[one.name].allocated]
        known = {one: ref(owner) for one, owner in census(holding).items() if one.device == device}
        now = readings.read(device, adapters, known, title)
        if now.allocated is None and now.used is None:
            raise BadValue(
                f"nothing can be read on {device}, so no checkpoint could fail. Is the device "
                "there, and its framework imported?"
            )
        return now, known

    def __getstate__(self) -> dict[str, object]:
        """A copy starts with no baseline, since it may be in another process."""
        return vars(self) | {"_last": None, "_known": {}}


def _rise(before: Snapshot, after: Snapshot, name: str) -> int:
    old, new = getattr(before, name), getattr(after, name)
    return 0 if old is None or new is None else new - old


def _new_since(last: Snapshot, known: _Known, present: Collection[Buffer]) -> list[str]:
    # A tensor that only took the place of another of its size, as gradients do, is no news.
    more = Counter([one.nbytes for one in present]) - Counter([one.nbytes for one in known])

    def is_new(item: Item) -> bool:
        buffer = item.buffer
        fresh = buffer not in known or known[buffer]() is None
        return buffer in present and buffer.nbytes in more and fresh

    with surveying() as survey:
        new = list(filter(is_new, survey.items))
        gradients = {item.key for item in new if survey.places.labels[item.place] == ".grad"}
        unexplained = more - Counter([one.buffer.nbytes for one in new if one.key not in gradients])
        new = [one for one in new if one.key not in gradients or one.buffer.nbytes in unexplained]
        groups = survey.group(new, split=True)
        things = [survey.held(group, every_path=False) for group in groups[:_LISTED]]
    in_cycles = any([held.path.startswith(CYCLE) for held in things])
    if not groups:
        return ["no new tensor is in sight: a step peaked higher, or native code holds the memory"]
    lines = [f"new since {last.title!r}:", *listing(things)]
    if len(groups) > _LISTED:
        lines.append(f"  and tensors in {len(groups) - _LISTED:,} more places")
    if in_cycles and not gc.isenabled():
        lines.append(f"what a cycle holds is {Kind.COLLECTOR}, which is off")
    return [*lines, "er.find_leaks(step) tells a leak from what is made only once"]
