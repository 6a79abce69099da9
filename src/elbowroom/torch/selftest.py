"""A tiny step that proves, at load, all that the engine assumes of PyTorch's insides."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from elbowroom.torch import costs, private

_SIZE = 1024
_NBYTES = 4 * _SIZE


class _Refused(Exception):
    pass


def run(engine: Any) -> None:
    """Raises `RuntimeError` with what is wrong. A new thread has none of the caller's modes."""
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            _check_step(engine)
            check_allocator(engine, torch.device("cpu"))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, name="elbowroom-self-test")
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def check_allocator(engine: Any, device: torch.device) -> None:
    try:
        with _block(engine, device, 0):
            torch.empty(_NBYTES, dtype=torch.uint8, device=device)
    except _Refused:
        return
    raise RuntimeError(f"an allocation on {device} went round the engine")


def _check_step(engine: Any) -> None:
    """It runs no backward, since that would start autograd's threads, and hinder a later fork."""
    cpu = torch.device("cpu")
    x = torch.linspace(0, 1, _SIZE, dtype=torch.float32, device=cpu).requires_grad_()
    plain = (x * 3).tanh()
    with _block(engine, cpu, 5 * _NBYTES) as block:
        first = h = (x * 3).tanh()
        _require(engine.is_flagged(h), "an operator was not recorded")
        node, first = first.grad_fn, h.cos()
        for _ in range(6):
            h = h.tanh()
        _require(block.evictions > 0, "a saved tensor was not evicted")
        del h
        _require(torch.equal(private.saved_result(node), plain), "a replay gave another result")
        _require(block.recomputed_ops > 0, "nothing was replayed")
        first.data_ptr()
        _require(not engine.is_flagged(first), "a raw pointer left no trace")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


@contextmanager
def _block(engine: Any, device: torch.device, extra: int) -> Iterator[Any]:
    session = engine.Session()
    block = session.make_block(str(device), costs.SPEEDS[device.type], device.type == "cuda")
    block.ceilings, block.plans = [engine.Ceiling(block.tensors, extra)], engine.Plans(tuple)
    block.connect(lambda *_: _Refused("a step that fits was refused"), None, lambda: None)
    session.open(0, block)
    try:
        yield block
    finally:
        session.close(block, True)
