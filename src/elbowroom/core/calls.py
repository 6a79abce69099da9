"""How the user made a budget, so that advice can show the same call with a change."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass

BUDGET, COMMAND = "er.budget(", "elbowroom run "
_FLAGS = {"limit": "--budget", "offload": "--offload", "offload_limit": "--offload-limit"}


@dataclass(frozen=True)
class Call:
    arguments: dict[str, str | int | bool]
    """Those that are not at their defaults."""
    prefix: str = BUDGET

    @property
    def manages(self) -> bool:
        """Whether `offload` alone has it manage the model and the optimizer."""
        return self.prefix != BUDGET

    def by(self, prefix: str, more: dict[str, bool]) -> Call:
        return Call(self.arguments | {name: one for name, one in more.items() if one}, prefix)

    def code(self, **changes: str | int | bool) -> str:
        arguments = dict(sorted((self.arguments | changes).items(), key=lambda a: a[0] != "limit"))
        if self.prefix == COMMAND:
            words = [f"{_FLAGS[name]}={one}" for name, one in arguments.items() if name in _FLAGS]
            words += ["--inexact"] * (arguments.get("exact") is False)
            return f"{self.prefix}{shlex.join(words)} ..."
        parts = [
            f"{name}=" * (name != "limit")
            + (json.dumps(one, ensure_ascii=False) if isinstance(one, str) else repr(one))
            for name, one in arguments.items()
        ]
        return f"{self.prefix}{', '.join(parts)})"
