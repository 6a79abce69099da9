"""The pytest plugin. It adds its hook, and loads the rest, only if a test asks for it."""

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
