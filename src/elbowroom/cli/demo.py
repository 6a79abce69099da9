"""`elbowroom demo`: the same training steps, plain and under budgets."""

from __future__ import annotations

import sys
import warnings
from contextlib import nullcontext

from elbowroom.budgets import budget
from elbowroom.core.frameworks import disabled, require_torch
from elbowroom.core.sizes import format_size

_SHARES = (0.5, 0.25)
_ROW = "{:<18}{:>11}{:>12}{:>11}  {}"


def main(device: str | None) -> int:
    _progress("loading torch")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        try:
            require_torch()
        finally:
            _progress("")
        from elbowroom.torch.tools import demo_model

    trial = demo_model.Trial(device)
    _show(f"{trial.description}\n")
    if disabled():
        _show("ELBOWROOM_DISABLE is set, so the budgets will do nothing.\n")
    _show(_ROW.format("budget", "peak", "per step", "evictions", "gradients"))
    plain = trial.train(nullcontext(), lambda text: _progress(f"plain: {text}"))
    _show(_ROW.format("none", format_size(plain.peak), f"{plain.seconds:.2f} s", "-", "-"))
    all_same = True
    for share in _SHARES:
        extra = int(plain.peak * share)
        name = f"{format_size(extra)} ({share:.0%})"
        fit = budget(extra=extra, device=trial.device)
        ours = trial.train(fit, lambda text, name=name: _progress(f"{name}: {text}"))  # type: ignore[misc]
        same = ours.same_gradients(plain)
        all_same &= same
        cells = format_size(ours.peak), f"{ours.seconds:.2f} s", fit.report.evictions
        _show(_ROW.format(name, *cells, "identical" if same else "DIFFERENT"))
    _show("\nA peak is the most that a step added, as PyTorch's allocator counted it.")
    return 0 if all_same else 1


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _show(line: str) -> None:
    _progress("")
    print(line, flush=True)
