import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elbowroom as er
from elbowroom.core.sizes import format_at_least, parse_limit

GIB = 1 << 30


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        *((text, 2 * GIB) for text in ("2GB", "2 gb", "2GiB", "2G", "2Gi", " 2\u00a0GB\n", "2.GB")),
        ("1.5GB", 3 * GIB // 2),
        (".5GB", GIB // 2),
        ("1TB", 1 << 40),
        ("1024", 1024),
        ("7 bytes", 7),
        (0, 0),
        (2e9, 2_000_000_000),
        (2**60 + 1, 2**60 + 1),
        (np.int64(5), 5),
        (np.float32(8), 8),
    ],
)
def test_accepted_forms(size, nbytes):
    assert er.parse_size(size) == nbytes
    assert type(er.parse_size(size)) is int


@pytest.mark.parametrize(
    "size",
    [
        *("1,5GB", "-2GB", "2 Gbit", "2GB 512MB", "2 gorillas", "", "GB", "1.5", "50%", "9" * 9999),
        *(True, np.True_, -1, 0.5, float("nan"), float("inf"), None, [1], b"2GB", 10**400),
    ],
    ids=lambda size: str(size)[:12],
)
def test_anything_else_is_refused_with_the_accepted_forms(size):
    with pytest.raises(ValueError, match=r'"1\.5GB"') as caught:
        er.parse_size(size)
    assert isinstance(caught.value, er.Error)
    assert len(str(caught.value)) < 250


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 1 << 90))
def test_formatted_sizes_read_back(nbytes):
    assert er.parse_size(er.format_size(nbytes)) == pytest.approx(nbytes, rel=0.05)
    assert nbytes <= er.parse_size(format_at_least(nbytes)) <= nbytes * 1.04 + 1024


def test_format_keeps_the_sign():
    assert [er.format_size(n) for n in (-3 * GIB // 2, -5)] == ["-1.5 GiB", "-5 Bytes"]


def test_percentages():
    assert parse_limit("90%").of(1000) == 900
    assert parse_limit(" 12.5 % ").of(1000) == 125
    for text in ("0%", "101%", "-5%", "%", "90%%", "9,5%"):
        with pytest.raises(ValueError, match='"90%"'):
            parse_limit(text)
