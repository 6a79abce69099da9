"""The plugin, through real runs of pytest."""

import re

import pytest

SUITE = """
import unittest
import pytest
import torch

KEPT, CALLS = [], []

@pytest.fixture
def model():
    model = torch.nn.Linear(2, 2)
    model.seen = []
    return model

@pytest.mark.elbowroom_no_leaks(repeats=2)
def test_leaks_into_a_fixture(model):
    model.seen.append(torch.ones(256))

@pytest.mark.elbowroom_no_leaks(warmup=1, repeats=2, tolerance="1KB")
@pytest.mark.elbowroom_peak("1MB")
def test_clean(model):
    CALLS.append(None)
    assert len(CALLS) <= 4
    KEPT.append(torch.ones(256))
    model(torch.ones(2)).sum().backward()

@pytest.mark.elbowroom_no_leaks
def test_own_failure():
    assert 1 == 2

class TestCase(unittest.TestCase):
    @pytest.mark.elbowroom_no_leaks(repeats=1)
    def test_leaks_into_a_global(self):
        KEPT.append(torch.ones(512))

@pytest.mark.elbowroom_peak("1MB")
@pytest.mark.parametrize("over", [0, 1])
def test_peak(over):
    torch.empty((1 << 20) + over, dtype=torch.uint8)

@pytest.mark.elbowroom_peak("32MB")
@pytest.mark.parametrize("mib", [8, 64])
def test_no_tensors(mib):
    b"x" * (mib << 20)

@pytest.mark.elbowroom_peak("1,5GB")
def test_bad_size():
    pass

@pytest.mark.elbowroom_no_leaks(repeat=2)
def test_bad_keyword():
    pass
"""


@pytest.fixture
def run(pytester):
    return lambda *args: pytester.runpytest_subprocess("-rfE", "--strict-markers", *args)


@pytest.mark.long
def test_the_markers_under_xdist(pytester, run):
    pytester.makepyfile(test_it=SUITE)
    result = run("-n", "2")
    text = result.stdout.str()
    assert set(re.findall(r"^FAILED \S*::(\S+)", text, re.MULTILINE)) == {
        *("test_leaks_into_a_fixture", "test_leaks_into_a_global", "test_own_failure"),
        *("test_peak[1]", "test_no_tensors[64]", "test_bad_size", "test_bad_keyword"),
    }
    result.assert_outcomes(passed=3, failed=7)
    for words in (
        "model.seen: held by a path, 1.0 KiB a step",
        "test_it.KEPT: held by a path, 2.0 KiB a step",
        "assert 1 == 2",
        "is over 1.0 MiB by 1 Byte (tensor bytes added on cpu)",
        "(rise in the resident size)",
        "elbowroom_peak: cannot read '1,5GB'",
        "elbowroom_no_leaks: got an unexpected keyword argument 'repeat'",
    ):
        assert words in text


def test_the_options(pytester, run):
    pytester.makepyfile(
        """
        import pytest
        KEPT = []

        @pytest.mark.elbowroom_peak(0)
        def test_marked():
            bytearray(b"x" * (8 << 20))

        def test_unmarked():
            KEPT.append(bytes(4096))
            print("calls:", len(KEPT))
        """
    )
    run("--elbowroom-off").assert_outcomes(passed=2)
    result = run("--elbowroom-no-leaks", "--elbowroom-warmup=4", "--elbowroom-repeats=2")
    result.assert_outcomes(failed=2)
    assert re.findall(r"calls: (\d+)", result.stdout.str())[-1] == "6"


def test_unused_it_loads_nothing_and_adds_no_hook_to_a_test(pytester, run):
    pytester.makepyfile(
        """
        import sys

        def test_plain(pytestconfig):
            ours = {name for name in sys.modules if name.startswith(("elbowroom", "torch"))}
            plugin = {"elbowroom.integrations.pytest", "elbowroom.integrations.pytest_markers"}
            assert ours == {"elbowroom", "elbowroom.integrations", *plugin}
            hooks = pytestconfig.hook.pytest_runtest_call.get_hookimpls()
            assert not [hook for hook in hooks if "elbowroom" in hook.plugin_name]
        """
    )
    run("-p", "no:xdist", "-p", "no:jaxtyping", "-p", "no:hypothesispytest").assert_outcomes(
        passed=1
    )
