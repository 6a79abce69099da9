"""`elbowroom run`: the program runs in this very process, so signals and exit codes are its own."""

from __future__ import annotations

import os
import re
import runpy
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from elbowroom.budgets import Budget, budget
from elbowroom.core.calls import COMMAND
from elbowroom.core.errors import BadValue, BudgetExceeded, Error, MissingFramework
from elbowroom.core.frameworks import disabled, require_torch
from elbowroom.core.imports import once_imported
from elbowroom.core.tracebacks import hide_our_frames
from elbowroom.devices import malloc
from elbowroom.report import files

_PRELOAD_BEFORE = "_ELBOWROOM_PRELOAD_BEFORE"
_ONLY_TORCH = (
    "elbowroom run manages nothing in JAX: put er.jax.value_and_grad(loss, limit=SIZE) in place of "
    "jax.value_and_grad."
)


@dataclass
class Program:
    fit: Budget
    script: Path | None
    module: str | None
    report: Path | None
    _started: bool = False

    def run(self) -> int:
        process = os.getpid()
        try:
            # Scripts set CUDA_VISIBLE_DEVICES and thread counts before they import torch.
            with (
                once_imported("torch", self._start),
                once_imported("jax", _say_jax_is_unmanaged),
                _torch_on_main_thread(),
            ):
                if self.module is not None and not _exists(self.module):
                    _say(f"elbowroom: cannot find the module {self.module!r}.")
                    return 2
                self._execute()
        except BaseException as error:
            if isinstance(error, Exception):
                _show_without_our_frames(error)
            if os.getpid() == process:  # and not in a forked child
                self._finish(None if isinstance(error, SystemExit) and not error.code else error)
            if not isinstance(error, Exception):
                raise
            return 1
        if os.getpid() == process:
            self._finish(None)
        return 0

    def _execute(self) -> None:
        """In a `__main__` that lasts, since threads and exit handlers pickle its classes."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        if self.script is not None and self.script.is_file():
            main.__file__ = str(self.script)
            code = compile(self.script.read_bytes(), self.script, "exec", dont_inherit=True)
            exec(code, vars(main))
        else:  # the very call that `python -m` and `python folder` make
            runpy._run_module_as_main(self.module or "__main__", self.module is not None)  # type: ignore[attr-defined]

    def _start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            try:
                self.fit.__enter__()
                self.fit._manage_all()
            except Error as error:
                raise SystemExit(f"elbowroom: {error}") from None
            self._started = True

    def _finish(self, error: BaseException | None) -> None:
        if disabled():
            self._save()
            return
        if not self._started:
            if error is None:
                _say("elbowroom: the main thread never imported torch, so nothing was managed")
            self._save()
            return
        try:
            self.fit.__exit__(type(error) if error else None, error, None)
        except BudgetExceeded as exceeded:
            raise SystemExit(f"elbowroom: {exceeded}") from None
        finally:
            report = self.fit.report
            _say(report.summary())
            if sum(not thread.daemon for thread in threading.enumerate()) > 1:
                _say("  note: other threads are still running, and only the main one was managed")
            if report.evictions and report.device == "cpu" and malloc.could_be_better():
                _say("  note: with jemalloc installed (libjemalloc2), this would run faster")
            self._save()

    def _save(self) -> None:
        """A report that cannot be written does not change how the program ended."""
        if self.report is None:
            return
        try:
            self.fit.report.save(self.report)
        except Exception as error:
            _say(f"elbowroom: no report was written: {error}")
        else:
            _say(f"elbowroom: the report is in {self.report}")


def _say_jax_is_unmanaged() -> None:
    if not disabled():
        _say(f"elbowroom: this program imports JAX. {_ONLY_TORCH}")


class _MainThreadFirst:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        thread = threading.current_thread()
        is_first = name == "torch" and name not in sys.modules
        if is_first and thread is not threading.main_thread() and not disabled():
            raise BadValue(
                f"the thread {thread.name!r} is the first to import torch, so the budget would "
                "never start. elbowroom run manages the main thread: import torch there first. "
                "To train on another thread, enter er.budget(...) on it, and use plain python."
            )


@contextmanager
def _torch_on_main_thread() -> Iterator[None]:
    sys.meta_path.insert(0, finder := _MainThreadFirst())
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


def prepare(options: Namespace, args: list[str]) -> Program:
    """Check the request, and set the process up as `python` would. May replace the process."""
    size, report, script, module = options.budget, options.report, options.script, options.module
    place, most = options.offload, options.offload_limit
    detail, exact = report is not None, not options.inexact
    fit = budget(size, offload=place, offload_limit=most, detail=detail, exact=exact)
    fit._made_by(COMMAND)
    path = None if script is None else Path(script).absolute()
    if path and not (path.is_file() or (path / "__main__.py").is_file()):
        if (size or most) and re.fullmatch("[kmgt]i?b?", path.name, re.IGNORECASE):
            flag = f"--offload-limit {most}" if most and most[-1].isdigit() else f"--budget {size}"
            raise BadValue(f"write the size as one word: {flag}{script}")
        if re.fullmatch(r"python[\d.]*", path.name):
            raise BadValue(f"leave out {script!r}: elbowroom run --budget SIZE train.py")
        raise BadValue(f"cannot find the script {script!r}.")
    target = None if report is None else _report_path(report)
    if not disabled():
        if "torch" not in sys.modules and not find_spec("torch") and find_spec("jax"):
            raise MissingFramework(f"PyTorch is not installed. {_ONLY_TORCH}")
        require_torch(load=False)
        _preload_allocator()
    if path and path.is_dir():
        sys.path[: not sys.flags.safe_path] = [str(path)]
    elif not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent) if path else os.getcwd()
    sys.argv = [script or "-m", *args]
    return Program(fit, path, module, target)


def _report_path(name: str) -> Path:
    """Each process of a distributed run writes its own."""
    path, rank = files.check(name), os.environ.get("RANK", "")
    if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1":
        return files.check(path.with_stem(f"{path.stem}.rank{rank}"))
    return path


def _show_without_our_frames(error: Exception) -> None:
    hide_our_frames(error)
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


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
