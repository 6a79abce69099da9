"""All that decides what the binary is: the C++ files, the flags, and the torch and Python."""

from __future__ import annotations

import hashlib
import sys
import sysconfig
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from elbowroom.core.frameworks import require_torch

UNITS = {"pool": "-O2", "torch": "-O2", "python": "-O1"}
"""Each folder is one translation unit, so that PyTorch's headers are parsed once for it."""

FLAGS = ("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-DNDEBUG")
LINK_FLAGS = ("-shared", "-lc10", "-ltorch_cpu", "-ltorch_python")
"""There is no rpath: torch is imported first, so its libraries are already in the process."""


@dataclass(frozen=True)
class Target:
    """The torch and Python that one binary serves."""

    torch: str
    torch_build: str
    cxx11_abi: bool
    python: str
    python_abi: str
    torch_folder: Path
    python_headers: tuple[Path, ...]

    @classmethod
    def current(cls) -> Target:
        require_torch()
        torch = import_module("torch")
        version, paths = torch.version, sysconfig.get_paths()
        return cls(
            torch=str(torch.__version__),
            torch_build=f"{version.git_version} {version.cuda} {version.hip} {version.debug}",
            cxx11_abi=torch.compiled_with_cxx11_abi(),
            python=sysconfig.get_python_version(),
            python_abi=f"{sysconfig.get_config_var('SOABI')} {sysconfig.get_platform()}",
            torch_folder=Path(torch.__path__[0]),
            python_headers=(Path(paths["include"]), Path(paths["platinclude"])),
        )

    def __str__(self) -> str:
        return f"torch {self.torch} and Python {self.python}"

    def compile_flags(self, sources: Path) -> list[str]:
        # With -I, our torch/ would hide PyTorch's own <torch/...> headers of the same name.
        flags = [*FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={self.cxx11_abi:d}", "-iquote", str(sources)]
        include = self.torch_folder / "include"
        for folder in (include, include / "torch/csrc/api/include", *self.python_headers):
            flags += ["-isystem", str(folder)]
        return flags

    def link_flags(self) -> list[str]:
        python_symbols = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        return [f"-L{self.torch_folder / 'lib'}", *LINK_FLAGS, *python_symbols]


@dataclass(frozen=True)
class Sources:
    """The C++ files, read once, so that what is compiled is what was hashed."""

    files: dict[str, bytes]

    @classmethod
    def read(cls, folder: Path) -> Sources:
        paths = (path for unit in UNITS for path in (folder / unit).rglob("[!.]*"))
        code = sorted(path for path in paths if path.suffix in (".h", ".cpp"))
        return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in code})

    def key(self, target: Target) -> str:
        """Names the binary. No path is part of it, so that it holds wherever a wheel is put."""
        serves = target.torch, target.torch_build, target.cxx11_abi, target.python_abi
        facts = serves, UNITS, FLAGS, LINK_FLAGS, self.files
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def unit(self, name: str) -> str:
        """The text of one folder's translation unit."""
        own = (path for path in self.files if path.startswith(f"{name}/") and path.endswith(".cpp"))
        return "".join(f'#include "{path}"\n' for path in own)

    def write(self, folder: Path) -> None:
        """Copy the files into `folder`, beside a `<unit>.cpp` for each unit."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        for name in UNITS:
            (folder / f"{name}.cpp").write_text(self.unit(name))
