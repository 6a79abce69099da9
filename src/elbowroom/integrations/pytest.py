"""The pytest plugin is installed with the package, and does nothing until a test asks.

| Marker or option | Fails a test if |
|---|---|
| `elbowroom_no_leaks(warmup=2, repeats=3, tolerance=0)` | Its body leaks, the allocator apart |
| `elbowroom_peak(size, device=None, resident=False)` | Its body adds more than `size` at once |
| `elbowroom_compiles(limit)` | Its body compiles one function more often |
| `--elbowroom-no-leaks` | It leaks, marked or not |
| `--elbowroom-warmup N`, `--elbowroom-repeats N` | (The counts for markers that give none) |
| `--elbowroom-off` | (Ignores the markers) |

A leak test runs its body repeatedly with the same fixtures. What it added to `monkeypatch`,
`caplog`, `recwarn` and mocks' call lists is taken back between runs.

A peak is in tensor bytes, on the accelerator that the test used or else the CPU, where PyTorch
counts the test's thread alone. If nothing counts them, or with `resident`, it is the rise in the
resident size, and a clear rise past the limit always fails. The marker resets peak counters. JAX's
on a GPU cannot be reset, so a test is skipped if an earlier peak hides its own.
"""

from __future__ import annotations

import pytest

from elbowroom.integrations.pytest_markers import COMPILES, NO_LEAKS, PEAK


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("elbowroom", "memory checks")
    group.addoption(
        "--elbowroom-no-leaks", action="store_true", help=f"treat every test as marked {NO_LEAKS}"
    )
    for name, default in (("warmup", 2), ("repeats", 3)):
        group.addoption(
            f"--elbowroom-{name}",
            type=int,
            default=default,
            metavar="N",
            help=f"{name} for leak checks whose marker gives none (default: {default})",
        )
    group.addoption("--elbowroom-off", action="store_true", help="run marked tests with no checks")


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        f"{NO_LEAKS}(warmup=2, repeats=3, tolerance=0): run the test repeatedly, "
        "and fail if memory piles up",
        f"{PEAK}(size, device=None, resident=False): fail if the test adds more than size at once",
        f"{COMPILES}(limit): fail if JAX or PyTorch compiles one function more than limit times",
    ):
        config.addinivalue_line("markers", line)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("elbowroom_off"):
        return
    marks = {mark.name for item in items for mark in item.iter_markers()}
    if COMPILES in marks:
        from elbowroom.integrations import pytest_compiles

        if not config.pluginmanager.is_registered(pytest_compiles):
            config.pluginmanager.register(pytest_compiles, "elbowroom-compiles")
    if config.getoption("elbowroom_no_leaks") or marks & {NO_LEAKS, PEAK}:
        from elbowroom.integrations import pytest_checks

        if not config.pluginmanager.is_registered(pytest_checks):
            config.pluginmanager.register(pytest_checks, "elbowroom-checks")
