import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from test_build import write_stand_in

from elbowroom import native
from elbowroom.native.sources import UNITS, Sources

ROOT = Path(__file__).parents[1]
WITH_BINARY = {"HATCH_BUILD_HOOK_ENABLE_CUSTOM": "1"}
NO_COMPILER = {"CXX": "no-such-compiler"}


def unpack_wheel(project, folder, **env):
    """Builds one, puts it where the `python` fixture imports from, and returns its name."""
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    done = subprocess.run(command, cwd=project, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    [path] = folder.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder)
    return path.name


@pytest.fixture
def empty_cache(tmp_path):
    return {"ELBOWROOM_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}


def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path, python):
    assert unpack_wheel(ROOT, tmp_path, **NO_COMPILER).endswith("-py3-none-any.whl")
    assert (tmp_path / "elbowroom" / "py.typed").exists()
    assert (tmp_path / "elbowroom" / "report" / "template.html").exists()
    assert Sources.read(tmp_path / "elbowroom" / "native") == Sources.read(native.SOURCES)
    assert not list(tmp_path.rglob("*.so"))
    python(
        """
        from importlib.metadata import distribution
        import elbowroom as er
        from support import Tower, train

        assert er.__file__.startswith(__file__.removesuffix("program.py"))
        package = distribution("elbowroom")
        assert [need for need in package.requires if "torch" in need and "extra" not in need] == []
        assert package.entry_points.select(group="console_scripts")["elbowroom"].load()([]) == 2
        train(Tower(), fit := er.budget(extra="2MB"))
        assert fit.report.evictions > 0
        """
    )


@pytest.mark.long
def test_a_platform_wheel_compiles_only_for_another_torch(tmp_path, python, empty_cache):
    project = tmp_path / "project"
    for name in ("src", "tools"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    sources = project / "src" / "elbowroom" / "native"
    for name in UNITS:
        shutil.rmtree(sources / name, ignore_errors=True)
    write_stand_in(sources)
    tag = f"cp3{sys.version_info.minor}"
    assert f"-{tag}-{tag}-" in unpack_wheel(project, tmp_path, **WITH_BINARY)
    python(
        """
        import os
        import torch
        from elbowroom import native

        os.environ["CXX"], before = "no-such-compiler", os.environ.get("CXX", "")
        assert native.state() == ("prebuilt", native.load().__file__, None)
        assert native.load().answer == 42
        torch.__version__ = "2.99.0"
        assert native.state().state == "no compiler"
        os.environ["CXX"] = before
        assert native.load_from(native.SOURCES, native.Target.current()).answer == 42
        assert native.state().state == "cached"
        """,
        **empty_cache,
    )


def test_the_build_command_prints_where_the_binary_is(python):
    done = python("from elbowroom.cli.main import main; raise SystemExit(main(['build']))")
    assert done.stdout == f"{native.state().path}\n"


@pytest.mark.long
def test_the_platform_wheel_trains_without_a_compiler(tmp_path, python, empty_cache):
    unpack_wheel(ROOT, tmp_path, **WITH_BINARY)
    done = python(
        """
        import elbowroom as er
        from elbowroom.cli.main import main
        from support import Tower, train

        assert main(["build"]) == 0
        train(Tower(), fit := er.budget(extra="2MB"))
        assert fit.report.evictions > 0
        """,
        **empty_cache,
        **NO_COMPILER,
    )
    assert Path(done.stdout.strip()).parent == tmp_path / "elbowroom" / "native" / native.PREBUILT
