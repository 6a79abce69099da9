"""`elbowroom build`: compile the engine ahead of its first use."""

from __future__ import annotations

from elbowroom.core.frameworks import require_torch


def main() -> int:
    require_torch()
    from elbowroom.torch.engine import native

    print(native().__file__)
    return 0
