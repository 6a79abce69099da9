"""Finding a C++ compiler, and running it."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from elbowroom.core.errors import CannotBuild
from elbowroom.native.sources import UNITS, Sources, Target

_COMPILERS = ("c++", "g++", "clang++")
_NEEDS_CXX20 = "#include <span>\n#if __cpp_concepts < 201907L\n#error no C++20\n#endif\n"
_CONDA = "conda install -c conda-forge cxx-compiler"
_INSTALLERS = {  # the command that installs a compiler, and the one for Python's headers
    "apt-get": ("apt-get install g++", "apt-get install python{}-dev"),
    "dnf": ("dnf install gcc-c++", "dnf install python{}-devel"),
    "yum": ("yum install gcc-c++", "yum install python{}-devel"),
    "zypper": ("zypper install gcc-c++", "zypper install 'pkgconfig(python-{})'"),
    "pacman": ("pacman -S gcc", "pacman -S python"),
    "xcode-select": ("xcode-select --install", "brew install python@{}"),
}
_ERROR_LINES = 20


def find(target: Target) -> list[str]:
    """The command of a compiler that can build the engine. The error says what to install."""
    found = (commands for tool, commands in _INSTALLERS.items() if shutil.which(tool))
    get_compiler, get_headers = next(found, _INSTALLERS["apt-get"])
    if Path(sys.prefix, "conda-meta").is_dir():
        get_compiler = _CONDA
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise CannotBuild(f"CXX cannot be read ({error}). Correct it, or unset it.") from None
    present = [
        [os.path.abspath(path), *arguments]  # the compiler runs in another folder
        for name, *arguments in ([chosen] if chosen else [[name] for name in _COMPILERS])
        if (path := shutil.which(name))
    ]
    need = f"the engine has to be compiled for {target}"
    if not present:
        lack = f"CXX names {chosen[0]!r}, which is not there" if chosen else "there is no compiler"
        raise CannotBuild(f"{need}, and {lack}. Install a C++ compiler with: {get_compiler}")
    command = next(filter(_knows_cxx20, present), None)
    if command is None:
        raise CannotBuild(
            f"{need}, and {shlex.join(present[0])} cannot compile C++20. "
            f"Set CXX to a newer compiler, or install one with: {_CONDA}"
        )
    if not any((folder / "Python.h").is_file() for folder in target.python_headers):
        raise CannotBuild(
            f"{need}, and Python.h is not in {target.python_headers[0]}. "
            f"Install it with: {get_headers.format(target.python)}"
        )
    return command


def _knows_cxx20(command: list[str]) -> bool:
    preprocess = [*command, "-std=c++20", "-E", "-x", "c++", "-"]
    with suppress(OSError):
        done = subprocess.run(preprocess, input=_NEEDS_CXX20.encode(), capture_output=True)
        return done.returncode == 0
    return False


def build(command: list[str], sources: Sources, target: Target, scratch: Path) -> Path:
    """Compile and link in the empty folder `scratch`, by relative paths, which ccache can reuse."""
    sources.write(scratch)
    start = [*command, *target.compile_flags(Path())]
    units = [[*start, UNITS[name], "-c", f"{name}.cpp", "-o", f"{name}.o"] for name in UNITS]
    link = [*command, *(f"{name}.o" for name in UNITS), *target.link_flags(), "-o", "engine.so"]
    for commands in (units, [link]):
        if errors := _run_together(commands, scratch):
            raise CannotBuild(
                f"the engine did not compile for {target} with {shlex.join(command)}:\n{errors}"
            )
    return scratch / "engine.so"


def _run_together(commands: list[list[str]], scratch: Path) -> str | None:
    """Stops at the first command that fails, and returns its errors."""
    env = os.environ | {"TMPDIR": str(scratch), "LC_ALL": "C"}
    env.pop("LD_RUN_PATH", None)  # it would become an rpath
    running: dict[subprocess.Popen[bytes], Path] = {}
    with ExitStack() as reaper, _process_group() as group:
        for n, command in enumerate(commands):
            log = scratch / f"{n}.log"
            with log.open("wb") as output:
                process = subprocess.Popen(
                    command,
                    cwd=scratch,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=group,
                )
            running[reaper.enter_context(process)] = log
        while running:
            time.sleep(0.02)
            for process in [one for one in running if one.poll() is not None]:
                log = running.pop(process)
                if process.returncode:
                    return _first_errors(log) or f"it ended with code {process.returncode}."
    return None


@contextmanager
def _process_group() -> Iterator[int]:
    """A process group that is killed when the block ends, or when this process dies.

    Its leader is a shell that waits for its input to close, which even SIGKILL brings about.
    """
    watch = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            with suppress(ProcessLookupError):  # a forked child may keep the pipe open
                os.killpg(leader.pid, signal.SIGKILL)


def _first_errors(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    first = next((n for n, line in enumerate(lines) if "error:" in line), 0)
    # The lines just before it name the place in our code, or the linker's complaint.
    return "\n".join(line[:300] for line in lines[max(first - 3, 0) :][:_ERROR_LINES])
