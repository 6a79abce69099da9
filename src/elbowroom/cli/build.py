"""`elbowroom build`: compile the engine ahead of its first use."""

from __future__ import annotations

from elbowroom import native


def main() -> int:
    engine = native.load()
    print(engine.__file__)
    return 0
