"""What the pytest plugin's markers do."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from elbowroom.core.errors import BadValue
from elbowroom.core.sizes import Size, format_size, parse_size
from elbowroom.integrations.pytest_markers import NO_LEAKS, PEAK
from elbowroom.integrations.pytest_repeats import Repeats, Stopped, has_outcome
from elbowroom.leaks.finder import check_counts, search
from elbowroom.leaks.peaks import DRIFT, Peak, peak
from elbowroom.leaks.readings import device_name
from elbowroom.report.leaks import Kind

_Run = Callable[[], None]
_repeating: dict[str, Repeats] = {}


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and report.nodeid in _repeating:
        _repeating[report.nodeid].failed = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    leaks, limit = item.get_closest_marker(NO_LEAKS), item.get_closest_marker(PEAK)
    if leaks is None and item.config.getoption("elbowroom_no_leaks"):
        leaks = getattr(pytest.mark, NO_LEAKS).mark
    if leaks is None and limit is None:
        return (yield)
    plain = run = item.runtest
    unmeasured: list[str] = []
    if limit is not None:
        run = _apply(limit, partial(_under_peak, item, unmeasured, plain))
    if leaks is not None:
        run = _apply(leaks, partial(_without_leaks, item, run, plain))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(item), "runtest", run)
        yield
    if unmeasured:  # only now, so that the leak check has had its say
        pytest.skip(unmeasured[0])
    return None


def _apply(mark: pytest.Mark, check: Callable[..., _Run]) -> _Run:
    try:
        inspect.signature(check).bind(*mark.args, **mark.kwargs)
        return check(*mark.args, **mark.kwargs)
    except (TypeError, BadValue) as error:
        problem = f"{mark.name}: {error}"
    pytest.fail(problem, pytrace=False)


def _under_peak(
    item: pytest.Item,
    unmeasured: list[str],
    plain: _Run,
    size: Size,
    device: object = None,
    resident: bool = False,
) -> _Run:
    limit, name = parse_size(size), device_name(device)

    def run() -> None:
        with peak(name, resident) as found:
            plain()
        if not has_outcome(item):
            _judge(item, found, limit)
            unmeasured.extend([_hidden(*pair) for pair in found.unsure.items() if pair[1] > limit])

    return run


def _judge(item: pytest.Item, found: Peak, limit: int) -> None:
    if found.nbytes > limit:
        pytest.fail(
            f"peak {format_size(found.nbytes)} is over {format_size(limit)} by "
            f"{format_size(found.nbytes - limit)} ({found.measure})",
            pytrace=False,
        )
    text = (
        f"the process grew by {format_size(found.whole)}, which is over {format_size(limit)}, "
        f"though only {format_size(found.nbytes)} of tensors was counted. No counter on a CPU sees "
        "NumPy, JAX or the PyTorch tensors of other threads"
    )
    if found.whole > max(limit, found.nbytes + found.overhead):
        pytest.fail(text, pytrace=False)
    if found.whole > limit + DRIFT:
        advice = "The rest may also be malloc's overhead. To limit it all, give resident=True"
        item.warn(pytest.PytestWarning(f"{PEAK}: {text}. {advice}"))


def _hidden(device: str, most: float) -> str:
    why = "it has no peak counter"
    if math.isfinite(most):
        why = (
            "its counter cannot be reset, and an earlier record shows only that the test added at "
            f"most {format_size(int(most))}. Run the test in a process of its own"
        )
    return f"{PEAK} could not measure the peak on {device}: {why}"


def _without_leaks(
    item: pytest.Item,
    first: _Run,
    plain: _Run,
    warmup: Any = None,
    repeats: Any = None,
    tolerance: Size = 0,
) -> _Run:
    """`first` runs once before the rest, since measuring a peak takes memory of its own."""
    warmup = item.config.getoption("elbowroom_warmup") if warmup is None else warmup
    repeats = item.config.getoption("elbowroom_repeats") if repeats is None else repeats
    check_counts(warmup, repeats)
    allowed = parse_size(tolerance)

    def check(test: Repeats) -> None:
        if first is not plain:
            test.run(first)
        step = partial(test.run, plain)
        found = search(step, warmup, repeats, allowed, getattr(item, "funcargs", {}))
        # What malloc keeps depends on the tests that ran before.
        if any([leak.kind is not Kind.ALLOCATOR for leak in found.leaks]):
            pytest.fail(str(found), pytrace=False)

    def run() -> None:
        _repeating[item.nodeid] = Repeats(item)
        try:
            with suppress(Stopped):
                check(_repeating[item.nodeid])
        finally:
            del _repeating[item.nodeid]

    return run
