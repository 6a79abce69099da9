"""Repeating a test must not make pytest's own records look like its leaks, nor hide real ones."""

import re

import pytest

SUITE = '''
import logging, os, types, unittest, warnings
from unittest import mock
import numpy as np
import pytest
import elbowroom as er

KEPT, CALLS = [], []
settings = types.SimpleNamespace(weights=None, old=1, late=0)
log = logging.getLogger("mine")

def big():
    return np.ones(1024)

class Knot:
    def __init__(self):
        self.me, self.data = self, big()

def refuse(x):
    raise ValueError(len(x))

def in_docs():
    """
    >>> x = big()
    >>> len(x)
    1024
    """

def leaks_in_docs():
    """
    >>> KEPT.append(big())
    """

@pytest.fixture
def sink(monkeypatch):
    monkeypatch.setenv("FROM_FIXTURE", "1")
    sink = mock.MagicMock()
    sink.open()
    return sink

@pytest.fixture
def late(monkeypatch):
    monkeypatch.setattr(settings, "late", 1)

def test_patches(monkeypatch, sink):
    monkeypatch.setattr(settings, "weights", big())
    monkeypatch.setitem(vars(settings), "more", big())
    monkeypatch.delattr(settings, "old")
    assert os.environ["FROM_FIXTURE"]

def test_patches_were_undone():
    assert vars(settings) == {"weights": None, "old": 1, "late": 0}

def test_a_late_fixture(request, monkeypatch):
    request.getfixturevalue("late")
    assert settings.late

def test_a_mock_from_a_fixture(sink):
    sink.write(big())
    sink.write.assert_called_once()
    sink.open.assert_called_once()

def test_logs(caplog, record_property):
    log.warning("%s", big())
    record_property("size", 1)
    assert len(caplog.records) == 1

def test_recwarn(recwarn):
    warnings.warn(UserWarning(big()))
    assert len(recwarn) == 1

@pytest.mark.filterwarnings("always")
def test_warns():
    warnings.warn(UserWarning("shown once", big()))

def test_raises():
    x = big()
    with pytest.raises(ValueError) as caught:
        refuse(x)
    assert caught.value.args == (1024,)

def test_mocks():
    model, checked = mock.MagicMock(), mock.create_autospec(refuse)
    model.layer.return_value, model.__len__ = big(), lambda self, x=big(): 1
    checked(model.layer(big()))

def test_checkers_work_in_every_run():
    assert not er.warming_up.value

def test_leaks_a_cycle_beside_the_machinery():
    knot, model = Knot(), mock.MagicMock()
    with pytest.raises(ValueError) as caught:
        refuse(big())
    model(knot, caught)

def test_leaks_what_it_logs_and_mocks(sink):
    KEPT.append(big())
    log.warning("%s", KEPT[-1])
    sink(KEPT[-1])

def test_leaks_a_traceback():
    with pytest.raises(ValueError) as caught:
        refuse(big())
    KEPT.append(caught)

class TestOld(unittest.TestCase):
    def test_fails(self):
        CALLS.append(None)
        self.assertEqual(1, 2)

    def test_fails_in_part(self):
        CALLS.append(None)
        with self.subTest():
            self.assertEqual(1, 2)

    def test_skips(self):
        CALLS.append(None)
        self.skipTest("no")

class TestAsync(unittest.IsolatedAsyncioTestCase):
    async def test_awaits(self):
        self.x = big()

def test_those_ran_once():
    assert len(CALLS) == 3
'''


@pytest.mark.long
def test_only_the_tests_own_leaks_fail(pytester):
    pytester.makepyfile(test_it=SUITE)
    result = pytester.runpytest_subprocess("-rfE", "--elbowroom-no-leaks", "--doctest-modules")
    text = result.stdout.str()
    assert sorted(re.findall(r"^(?:\w*FAILED|ERROR).* \S*::(\S+)", text, re.MULTILINE)) == [
        *("test_fails", "test_fails_in_part", "test_it.leaks_in_docs"),
        *("test_leaks_a_cycle_beside_the_machinery", "test_leaks_a_traceback"),
        "test_leaks_what_it_logs_and_mocks",
    ]
    assert result.parseoutcomes()["warnings"] == 1
    assert "<cycle Knot.me>: waiting for the collector, 8.0 KiB a step" in text
    assert text.count("\ntest_it.KEPT: held by a path, 8.0 KiB a step") == 3
