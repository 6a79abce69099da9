"""What the pytest plugin's limit on compiles does."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from elbowroom.compiles.watch import Watch, watch_compiles
from elbowroom.core.errors import BadValue, TooManyCompiles
from elbowroom.integrations.pytest_markers import COMPILES
from elbowroom.integrations.pytest_repeats import has_outcome


# Outside the other checks, which repeat `item.runtest`: only its first run is watched.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    mark = item.get_closest_marker(COMPILES)
    if mark is None:
        return (yield)
    watches, plain = [_watch(mark)], item.runtest

    def run() -> None:
        if not watches:
            return plain()
        watch = watches.pop()
        try:
            with watch:
                plain()
        except TooManyCompiles:
            if watch.excess is None:  # it comes from a watch of the test's own
                raise
        # Also if the test caught the error. A `unittest` case has reported it by itself.
        if watch.excess is not None and not has_outcome(item):
            pytest.fail(watch.excess, pytrace=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(item), "runtest", run)
        return (yield)


def _watch(mark: pytest.Mark) -> Watch:
    given = [*mark.args, *mark.kwargs.values()]
    problem = "give the most compiles that one function may have, as in elbowroom_compiles(1)"
    try:
        if len(given) == 1 and mark.kwargs.keys() <= {"limit"}:
            return watch_compiles(given[0])
    except (TypeError, BadValue) as error:
        problem = str(error)
    pytest.fail(f"{COMPILES}: {problem}", pytrace=False)
