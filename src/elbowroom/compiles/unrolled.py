"""`spell` with its loop unrolled for one tree structure, which halves the time for a large tree.

The function that is written here checks the type of every node and the length of every container.
If all are as in the sample it returns just what `spell` would, and otherwise None. Nothing of the
sample goes into its source but lengths, and it holds nothing of the sample but types.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from elbowroom.compiles.keys import BARE, Key
from elbowroom.compiles.kinds import Role, kind_of
from elbowroom.compiles.sharing import sharing

Unrolled = Callable[[list[Any]], Key | None]


class _Unusual(Exception):
    """The tree has something that only `spell` handles."""


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, object] = {}
        self._variables = 0

    def constant(self, value: object) -> str:
        self.constants[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def unpack(self, source: str, values: Collection[object]) -> list[tuple[str, Any]]:
        """A variable for each value. Another length raises ValueError."""
        names = [f"v{self._variables + index}" for index in range(len(values))]
        self._variables += len(names)
        self.lines.append(f"[{', '.join(names)}] = {source}")
        return list(zip(names, values, strict=True))

    def key(self, queue: list[tuple[str, Any]], exact: bool) -> str:
        parts: list[str] = []
        statics: list[tuple[str, Any]] = []
        for name, value in queue:
            cls = self.constant(type(value))
            self.lines.append(f"if type({name}) is not {cls}: return None")
            if type(value) in BARE:
                parts.append(name)
            else:
                parts += cls, self._part(name, value, queue, statics, exact)
        if statics:
            parts.append(self.key(statics, exact=True))
        arrays = [name for name, value in queue if kind_of(value).is_real and not exact]
        if len(arrays) > 1:
            parts.append(f"{self.constant(sharing)}([{', '.join(arrays)}])")
        return f"({''.join([f'{part}, ' for part in parts])})"

    def _part(
        self,
        name: str,
        value: Any,
        queue: list[tuple[str, Any]],
        statics: list[tuple[str, Any]],
        exact: bool,
    ) -> str:
        """The expression for what follows the type in the key."""
        cls = type(value)
        if cls is bool:
            return name
        if cls is float:
            return f"{name} if {name} and {name} == {name} else repr({name})"
        if cls in (tuple, list, dict):
            (statics if cls is dict else queue).extend(self.unpack(name, value))
            queue += self.unpack(f"{name}.values()", value.values()) if cls is dict else []
            return str(len(value))
        kind = kind_of(value)
        read = f"{self.constant(kind.read)}({name})"
        if cls is frozenset or kind.role in (Role.METHOD, Role.MODULE):
            raise _Unusual
        if kind.role is Role.NODE:
            (label, children), static = self.unpack(read, kind.read(value))
            queue += self.unpack(label, children)
            statics.append(static)
            return str(len(children))
        by_identity = kind.role is Role.OBJECT or (kind.role is Role.ARRAY and exact)
        return f"id({name})" if by_identity else read


def unroll(sample: list[Any]) -> Unrolled | None:
    writer = _Writer()
    try:
        key = writer.key(writer.unpack("queue", sample), exact=False)
    except _Unusual:
        return None
    body = "".join([f"  {line}\n" for line in (*writer.lines, f"return {key}")])
    source = f"def unrolled(queue):\n try:\n{body} except ValueError:\n  return None"
    scope: dict[str, Any] = writer.constants
    exec(compile(source, "<elbowroom key>", "exec"), scope)
    unrolled: Unrolled = scope.pop("unrolled")
    return unrolled
