"""The build hook of `make wheel`: adds the engine, compiled for the torch that is installed."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BinaryWheel(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, str(Path(self.root, "src")))
        from elbowroom import native
        from elbowroom.native import cache, compiler
        from elbowroom.native.sources import Sources, Target

        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        sources, target = Sources.read(native.SOURCES), Target.current()
        # Never from the cache, whose binary may come from a CXX with debugging flags.
        built = compiler.build(compiler.find(target), sources, target, scratch)
        binary = cache.store(built, scratch, sources.key(target))
        place = f"elbowroom/native/{native.PREBUILT}/{binary.name}"
        build_data["force_include"][str(binary)] = place
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
