"""Runs the compiler's warnings and clang-tidy on the engine's units, or on those that are named."""

import subprocess
import sys
import tempfile
from pathlib import Path

from elbowroom.native import SOURCES, compiler
from elbowroom.native.sources import UNITS, Sources, Target

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
TIDY = [
    str(Path(sys.executable).with_name("clang-tidy")),
    "--quiet",
    f"--config-file={Path(__file__).parents[1] / '.clang-tidy'}",
]


def main(names: list[str]) -> int:
    sources, target = Sources.read(SOURCES), Target.current()
    command, flags = compiler.find(target), [*target.compile_flags(SOURCES), *WARNINGS]
    codes = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or UNITS:
            # Clang's analyzer looks into included .cpp files only under a name like this one.
            unit = Path(scratch, f"UnifiedSource-{name}.cpp")
            unit.write_text(sources.unit(name))
            with subprocess.Popen([*command, *flags, "-fsyntax-only", unit]) as warnings:
                codes += [subprocess.call([*TIDY, unit, "--", *flags]), warnings.wait()]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
