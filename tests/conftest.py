import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

os.environ.pop("ELBOWROOM_DISABLE", None)
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def nothing_stays_on():
    yield
    if "support" in sys.modules:
        sys.modules["support"].assert_nothing_is_on()


@pytest.fixture
def pytester(pytester, monkeypatch):
    """The inner run prints the same everywhere: on a CI server pytest repeats each failure."""
    for name in ("CI", "BUILD_NUMBER", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    return pytester


@pytest.fixture
def folder(tmp_path):
    """An empty folder on a disk. On some systems the usual place for those is in memory."""
    from elbowroom.devices.disks import is_in_memory

    beside = Path(__file__).parent if is_in_memory(tmp_path) else tmp_path
    with tempfile.TemporaryDirectory(dir=beside) as name:
        yield Path(name)


@pytest.fixture
def instant_tier(monkeypatch):
    """Tiers seem so fast that offloading beats every other way to evict. The transfers are real."""
    from elbowroom.planning.trace import Speed

    speed = Speed(1e-9, 1e-15, 1e-15, 1e-9)
    monkeypatch.setattr("elbowroom.torch.offload.base.MeasuredTier.speed", lambda _: speed)


@pytest.fixture
def examples():
    """Gives the code of a page under docs/, and the output that the page shows."""

    def read(name):
        page = (Path(__file__).parents[1] / "docs" / name).read_text()
        blocks = re.findall(r"```(python|text)\n(.*?)```", page, re.DOTALL)
        return ["".join(text for kind, text in blocks if kind == one) for one in ("python", "text")]

    return read


@pytest.fixture
def python(tmp_path):
    """Runs a program in a fresh process, with the tests' helpers importable."""

    def run(source, *args, command=(), code=0, **env):
        script = tmp_path / "program.py"
        script.write_text(textwrap.dedent(source))
        paths = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
        done = subprocess.run(
            [sys.executable, *command, script, *map(str, args)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | env,
            capture_output=True,
            text=True,
            timeout=240,
            cwd=tmp_path,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run
