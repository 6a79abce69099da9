"""Writes the trace of a step while it runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median_low
from weakref import ref

from elbowroom.planning.trace import Drop, Load, Need, Op, Release, Save, Stretch, Trace
from elbowroom.planning.values import Value


class Tracer:
    """Nothing announces that the program has let go of a saved value, so the tracer asks.

    It asks after every use, and then at growing intervals.
    """

    def __init__(self, first: int, is_released: Callable[[Value], bool] | None) -> None:
        """`first` is the number of the first value. Without `is_released`, nobody is asked."""
        self.trace = Trace()
        self._first, self._is_released = first, is_released
        self._clock = 0
        self._churn = 0
        """All that this leg has allocated: malloc may put each piece on new pages."""
        self._held: dict[int, tuple[ref[Value], int]] = {}
        """What the program may still hold, and when it last used it."""
        self._due: defaultdict[int, list[int]] = defaultdict(list)
        self._handles: list[ref[object]] = []
        self._lasting: set[int] = set()
        self.rooms: list[int] = []

    @property
    def sees_releases(self) -> bool:
        return self._is_released is not None

    def meet(self, value: Value, nbytes: int, lasts: bool) -> None:
        """`lasts`: the program keeps it through the step, as it does a weight."""
        self.trace.sizes.setdefault(value.number - self._first, nbytes)
        if lasts:
            self._lasting.add(value.number - self._first)

    def before_operator(self) -> None:
        self._clock += 1
        for number in self._due.pop(self._clock, ()):
            if number in self._held and not self._ask(number):
                self._due[self._clock + 1 + (self._clock - self._held[number][1]) // 4].append(
                    number
                )

    def operator(
        self,
        op: Op,
        inputs: Sequence[Value],
        made: Sequence[Value],
        written: Sequence[tuple[Value, Value]],
    ) -> None:
        """Fills in `op`. Values that were never met are left out."""
        first, after = self._first, [new for _, new in written]
        self.trace.events.append(
            op._replace(
                inputs=self._use(inputs),
                made=self._use(made),
                written=tuple([(old.number - first, new.number - first) for old, new in written]),
            )
        )
        self._use(after)
        for old, _ in written:
            self._held.pop(old.number - first, None)
        for value in (*made, *after):
            if value.packing is not None:
                self.trace.packings[value.number - first] = value.packing

    def save(self, handle: object, number: int, value: Value) -> None:
        events, dropped = self.trace.events, Drop(number)
        for known in self._use([value]):
            events.append(Save(number, known))
            self._handles.append(ref(handle, lambda _: events.append(dropped)))

    def overwritten(self, value: Value) -> None:
        """No operator did it, so the storage's next value is met as a new one."""
        if value.number - self._first in self._held:
            self._ask(value.number - self._first)

    def begin_backward(self) -> None:
        for number in list(self._held):
            self._ask(number)
        self.trace.turn = len(self.trace.events)
        self.trace.legs.append(Stretch(-1, 0, None, 0.0))

    def load(self, handle: int, other: int, made: int) -> None:
        self._churn = 0
        self.trace.events.append(Load(handle, other))
        self.trace.legs.append(Stretch(handle, made, None, 0.0))

    def backward_operator(self, op: Op, made: int) -> None:
        self.trace.events.append(op)
        leg = self.trace.legs[-1]
        before, need = leg.need or Need(0, 0), op.need.plus(made - leg.made)
        certain, cautious = max(before.certain, need.certain), max(before.cautious, need.cautious)
        self._churn += op.need.certain
        most = Need(certain, cautious, max(self._churn - certain, 0))
        self.trace.legs[-1] = Stretch(leg.handle, leg.made, most, leg.cost + op.cost)

    def finish(self) -> Trace:
        self._handles.clear()
        self.trace.room = median_low(self.rooms) if self.rooms else None
        return self.trace

    def _use(self, values: Sequence[Value]) -> tuple[int, ...]:
        numbers = []
        for value in values:
            if (number := value.number - self._first) in self.trace.sizes:
                numbers.append(number)
                if self._is_released is not None and number not in self._lasting:
                    self._held[number] = ref(value), self._clock
                    self._due[self._clock + 1].append(number)
        return tuple(numbers)

    def _ask(self, number: int) -> bool:
        assert self._is_released is not None
        value = self._held[number][0]()
        if value is not None and value.home() is not None and not self._is_released(value):
            return False
        del self._held[number]
        self.trace.events.append(Release(number))
        return True
