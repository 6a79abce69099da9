"""How fast the device really is, to set measured transfers against modelled kernels."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

import torch

_SAMPLES = 64
_LEAST_COST = 2e-4
"""A shorter kernel would time its launch."""


class Pace:
    """Real seconds for each modelled one, from the latest long kernels. No GPU is waited for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ratios: deque[float] = deque(maxlen=_SAMPLES)
        self._running: deque[tuple[Any, Any, float]] = deque(maxlen=_SAMPLES)

    def run(self, kernel: Callable[[], Any], cost: float) -> Any:
        if cost < _LEAST_COST:
            return kernel()
        if self._device.type == "cpu":
            began, result = perf_counter(), kernel()
            self._ratios.append((perf_counter() - began) / cost)
            return result
        self._read_events()
        if len(self._running) == _SAMPLES:
            return kernel()
        stream = torch.cuda.current_stream(self._device)
        start, result = mark(stream), kernel()
        self._running.append((start, mark(stream), cost))
        return result

    def ratio(self) -> float:
        self._read_events()
        return median(ratios) if (ratios := list(self._ratios)) else 1.0

    def _read_events(self) -> None:
        for start, end, cost in finished(self._running):
            self._ratios.append(between(start, end) / cost)


def mark(stream: torch.cuda.Stream) -> Any:
    """An event that happens once the stream has done all that it has been given so far."""
    return stream.record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]


def between(start: Any, end: Any) -> float:
    return float(start.elapsed_time(end)) / 1000


def finished(spans: deque[tuple[Any, Any, Any]]) -> list[tuple[Any, Any, Any]]:
    """Take from the front the pairs of events that have both happened."""
    found = []
    while spans:
        span = spans.popleft()
        if not (span[0].query() and span[1].query()):
            spans.appendleft(span)
            break
        found.append(span)
    return found
