"""CUDA events, by which transfers are ordered and timed with no wait for the card."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch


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
