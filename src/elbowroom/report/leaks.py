"""The results of `find_leaks` and `release`. They hold only text and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from textwrap import wrap

from elbowroom.core.sizes import format_size
from elbowroom.report.tables import table

_SHOWN = 10


class Kind(StrEnum):
    PATH = "held by a path"
    GRAPH = "growing graph"
    COLLECTOR = "waiting for the collector"
    ALLOCATOR = "held by the allocator"
    WORKERS = "growing in worker processes"
    UNNAMED = "held outside visible tensors"


@dataclass(frozen=True)
class Full:
    """What a bounded container will hold in the end, at the size that its items have now."""

    items: int
    nbytes: int
    nodes: int


@dataclass(frozen=True)
class Leak:
    kind: Kind
    path: str
    """Where memory piles up: the container, variable or cycle."""
    bytes_per_step: int
    """For a growing graph, the tensors that it holds. That can be 0."""
    fix: str
    nodes_per_step: int = 0
    """Autograd nodes."""
    example: str = ""
    """One of the tensors, with its whole path."""
    when_full: Full | None = None
    """None if no bound is known."""

    def __str__(self) -> str:
        rate = _amounts(self.bytes_per_step, self.nodes_per_step)
        lines = [f"{self.path}: {self.kind}, {rate} a step"]
        if full := self.when_full:
            amounts = _amounts(full.nbytes, full.nodes)
            lines.append(f"  when full, at {full.items:,} items, it will hold about {amounts}")
        if self.example:
            lines.append(f"  such as {self.example}")
        return "\n".join([*lines, *_paragraph(f"fix: {self.fix}")])


@dataclass(frozen=True)
class Findings:
    """What `find_leaks` saw. Print it."""

    leaks: list[Leak]
    """Largest first. Empty for a clean step."""
    notes: list[str]
    """What takes memory and is no leak."""
    steps: int

    def __bool__(self) -> bool:
        return bool(self.leaks)

    def __str__(self) -> str:
        count = {0: "no leak", 1: "1 leak"}.get(len(self.leaks), f"{len(self.leaks):,} leaks")
        lines = [f"elbowroom: {count} in {self.steps:,} step{'s' * (self.steps != 1)}"]
        lines += map(str, self.leaks[:_SHOWN])
        if len(self.leaks) > _SHOWN:
            rest = sum(leak.bytes_per_step for leak in self.leaks[_SHOWN:])
            lines.append(f"and {len(self.leaks) - _SHOWN:,} more, {format_size(rest)} a step")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


@dataclass(frozen=True)
class Held:
    """Tensors, NumPy arrays and byte strings under one variable."""

    path: str
    nbytes: int
    what: str
    """Their count, or the type and shape of a single one."""
    holders: tuple[str, ...] = ()
    """Every path to the largest of them."""


@dataclass(frozen=True)
class Released:
    """What `release` measured."""

    freed_bytes: int
    """The drop in the resident size, plus that in the bytes reserved on accelerators."""
    steps: dict[str, int]
    """The share of each step. They add up to `freed_bytes`."""
    tensor_bytes: int = 0
    """The tensors that died, on any device."""
    held: tuple[Held, ...] = ()
    """The largest things still held."""
    collected: tuple[Held, ...] = ()
    """The largest cycles that were waiting for the collector."""
    notes: tuple[str, ...] = ()

    def summary(self) -> str:
        freed = f"gave back {format_size(self.freed_bytes)}"
        return f"elbowroom: {freed if self.freed_bytes else 'nothing was freed'}"

    def __str__(self) -> str:
        lines = [self.summary()]
        lines += table([(format_size(n), step) for step, n in self.steps.items() if n], "><")
        if self.collected:
            lines += ["were waiting for the collector:", *listing(self.collected)]
        if self.held or self.tensor_bytes:
            gone = format_size(self.tensor_bytes) if self.tensor_bytes else "nothing"
            lines.append(f"of the live tensors, {gone} was freed")
        if self.held:
            lines += ["Still held:", *listing(self.held)]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def listing(things: Sequence[Held]) -> list[str]:
    rows = []
    for held in things:
        rows.append((format_size(held.nbytes), f"{held.path}: {held.what}"))
        others = [path for path in held.holders if path != held.path]
        for number, path in enumerate(others[:_SHOWN]):
            by = "also by" if number or held.path in held.holders else "the largest held by"
            rows.append(("", f"  {by} {path}"))
        if len(others) > _SHOWN:
            rows.append(("", f"  and by {len(others) - _SHOWN:,} more"))
    return table(rows, "><")


def _amounts(nbytes: int, nodes: int) -> str:
    parts = [format_size(nbytes)] * bool(nbytes) + [f"{nodes:,} graph nodes"] * bool(nodes)
    return " and ".join(parts)


def _paragraph(text: str) -> list[str]:
    return wrap(text, 96, initial_indent="  ", subsequent_indent="  ", break_long_words=False)
