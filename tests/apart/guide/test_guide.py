"""The guide's code runs, and prints what its pages show. Other suites have the pages of stacks."""

import re
from pathlib import Path

import elbowroom as er

DOCS = Path(__file__).parents[3] / "docs"


def evictions(printed):
    return int(re.search(r"(\d+) evictions", printed)[1])


def test_a_loop(guide, folder):
    assert evictions(guide("loop")) > 0
    assert "(GELU)" in (folder / "step.html").read_text()


def test_compile(guide):
    assert evictions(guide("compile")) > 0


def test_jax(guide):
    assert evictions(guide("jax")) > 0


def test_refusals(guide):
    assert "is enough" in guide("refusals")


def test_leaks(guide):
    assert guide("leaks").startswith("elbowroom: 2 leaks")


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: elbowroom\.(\S+)", (DOCS / "reference.md").read_text(), re.M)
    assert {*er.__all__, *[f"jax.{name}" for name in er.jax.__all__]} <= set(listed)
