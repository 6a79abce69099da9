"""Runs clang-tidy and the compiler's warnings on the engine's units, or on those that are named."""

import subprocess
import sys
import tempfile
from pathlib import Path

from elbowroom.native import SOURCES
from elbowroom.native.sources import UNITS, Sources, Target

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
TIDY = [
    str(Path(sys.executable).with_name("clang-tidy")),
    "--quiet",
    f"--config-file={Path(__file__).parents[1] / '.clang-tidy'}",
]


def main(names: list[str]) -> int:
    sources, target = Sources.read(SOURCES), Target.current()
    flags = [*target.compile_flags(SOURCES), *WARNINGS]
    codes = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or UNITS:
            # Clang's analyzer looks into included .cpp files only under a name like this one.
            unit = Path(scratch, f"UnifiedSource-{name}.cpp")
            unit.write_text(sources.unit(name))
            codes.append(subprocess.call([*TIDY, unit, "--", *flags]))
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
