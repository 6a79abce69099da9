"""`elbowroom run`: the program runs in this very process, so signals and exit codes are its own."""

from __future__ import annotations

import os
import re
import runpy
import sys
import threading
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from elbowroom.budgets import Budget, budget
from elbowroom.cli.imports import after_import
from elbowroom.core.errors import BadValue, BudgetExceeded, Error
from elbowroom.core.frameworks import disabled, require_torch
from elbowroom.devices import malloc

_PRELOAD_BEFORE = "_ELBOWROOM_PRELOAD_BEFORE"


@dataclass
class Program:
    fit: Budget
    script: str | None
    module: str | None
    _started: bool = False

    def run(self) -> int:
        process = os.getpid()
        try:
            # Scripts set CUDA_VISIBLE_DEVICES and thread counts before they import torch.
            with after_import("torch", self._start):
                code = self._execute()
        except BaseException as error:
            clean = isinstance(error, SystemExit) and not error.code
            if os.getpid() == process:
                self._finish(None if clean else error)
            raise
        if os.getpid() == process and not code:
            self._finish(None)
        return code

    def _execute(self) -> int:
        if self.script is not None:
            runpy.run_path(self.script, run_name="__main__")
        elif self.module is not None and _exists(self.module):
            runpy.run_module(self.module, run_name="__main__", alter_sys=True)
        else:
            print(f"elbowroom: cannot find the module {self.module!r}.", file=sys.stderr)
            return 2
        return 0

    def _start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            try:
                self.fit.__enter__()
            except Error as error:
                raise SystemExit(f"elbowroom: {error}") from None
            self._started = True

    def _finish(self, error: BaseException | None) -> None:
        if disabled():
            return
        if not self._started:
            if error is None:
                _say("elbowroom: the main thread never imported torch, so nothing was managed")
            return
        try:
            self.fit.__exit__(type(error) if error else None, error, None)
        except BudgetExceeded as exceeded:
            raise SystemExit(f"elbowroom: {exceeded}") from None
        finally:
            report = self.fit.report
            _say(report.summary())
            if report.evictions and report.device == "cpu" and malloc.could_be_better():
                _say("  note: with jemalloc installed (libjemalloc2), this would run faster")


def prepare(size: str | None, script: str | None, module: str | None, args: list[str]) -> Program:
    """Check the request, and set the process up as `python` would. May replace the process."""
    fit = budget(size)
    if script is not None:
        path = Path(script).absolute()
        if not (path.is_file() or (path / "__main__.py").is_file()):
            if re.fullmatch("[kmgt]i?b?", script, re.IGNORECASE) and size:
                raise BadValue(f"write the size as one word: --budget {size}{script}")
            raise BadValue(f"cannot find the script {script!r}.")
        script = str(path)
    if not disabled():
        require_torch(load=False)
        _preload_allocator()
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent) if script else os.getcwd()
    sys.argv = [script or "-m", *args]
    return Program(fit, script, module)


def _preload_allocator() -> None:
    """Start again under a malloc that gives memory back. The program's children do not get it."""
    before = os.environ.pop(_PRELOAD_BEFORE, None)
    if before:
        os.environ["LD_PRELOAD"] = before
    elif before is not None:
        del os.environ["LD_PRELOAD"]
    elif malloc.could_be_better() and (library := malloc.better_allocator()):
        before = os.environ.get("LD_PRELOAD", "")
        preload = {"LD_PRELOAD": f"{before} {library}".strip(), _PRELOAD_BEFORE: before}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | preload)


def _exists(module: str) -> bool:
    """Parents first, since looking for a submodule imports them, and their errors are their own."""
    parent = module.rpartition(".")[0]
    if not all(module.split(".")) or (parent and not _exists(parent)):
        return False
    if parent and not getattr(find_spec(parent), "submodule_search_locations", None):
        return False
    return find_spec(module) is not None


def _say(text: str) -> None:
    sys.stdout.flush()
    print(text, file=sys.stderr)
