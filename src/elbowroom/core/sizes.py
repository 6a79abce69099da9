"""Byte counts, to and from text. Units are powers of 1024."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from numbers import Real
from reprlib import repr as brief
from typing import SupportsFloat

import humanize

from elbowroom.core.errors import BadValue

Size = str | SupportsFloat

_ABSURD = 1 << 120
_PREFIXES = "kmgtpezyrq"
_NUMBER = r"([0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([{_PREFIXES}])(?:i?b|i)?|b|bytes?)?")
_PERCENT = re.compile(rf"{_NUMBER}\s*%")


@dataclass(frozen=True)
class Share:
    """A part of a device's memory."""

    fraction: Fraction

    def of(self, total: int) -> int:
        return int(total * self.fraction)


def parse_size(size: Size) -> int:
    """The bytes in `size`: a whole number, or text such as "2GB", "1.5 GiB" or "512M".

    Units are powers of 1024, as in `nvidia-smi`. Anything else is a `ValueError`.
    """
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix = Fraction(match[1]), match[2]
            if prefix:
                return int(number * 1024 ** (_PREFIXES.index(prefix) + 1))
            if number.denominator == 1:
                return int(number)
    elif is_number(size) and 0 <= size < _ABSURD and size % 1 == 0:  # type: ignore[operator]
        return int(size)  # type: ignore[call-overload,no-any-return]
    raise BadValue(
        f"cannot read {brief(size)} as a size. Give a whole number of bytes, or text such as "
        '"2GB", "2GiB", "2G", "1.5GB", "512MB" or "1024". Units are powers of 1024.'
    )


def parse_limit(limit: Size) -> int | Share:
    """A size, or a share of the device such as "90%"."""
    if not (isinstance(limit, str) and "%" in limit):
        return parse_size(limit)
    match = _PERCENT.fullmatch(limit.strip())
    if not match or not 0 < Fraction(match[1]) <= 100:
        raise BadValue(
            f"cannot read {brief(limit)} as a share of the device. "
            'Give a percentage above 0 and up to 100, such as "90%".'
        )
    return Share(Fraction(match[1]) / 100)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def format_size(nbytes: int) -> str:
    """`nbytes` as text such as "1.5 GiB", with its sign."""
    return humanize.naturalsize(nbytes, binary=True)


def showing_gap(parts: list[int], ceiling: int) -> Callable[[int], str]:
    """As `format_size`, with the digits to show by how much the sum of `parts` passes `ceiling`."""
    gap = sum(parts) - ceiling
    for digits in range(1, 16):
        show = partial(humanize.naturalsize, binary=True, format=f"%.{digits}f")
        shown = sum([parse_size(show(max(one, 0))) for one in parts]) - parse_size(show(ceiling))
        if 2 * abs(shown - gap) <= abs(gap):
            break
    return show


def format_change(nbytes: int) -> str:
    return "+" * (nbytes > 0) + format_size(nbytes)


def format_at_least(nbytes: int) -> str:
    """Text that `parse_size` reads as `nbytes` or slightly more: safe to copy into a budget."""
    unit, name = (1 << 20, "MiB") if nbytes >= 32 << 20 else (1 << 10, "KiB")
    return f"{-(-nbytes // unit)} {name}"
