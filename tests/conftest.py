import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pytest

os.environ.pop("ELBOWROOM_DISABLE", None)
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
pytest.register_assert_rewrite("support")

DEVICE = os.environ.get("DEVICE") or "cpu"
MARKERS = {
    "on_device": "its tensors are made on the device that DEVICE names",
    "cpu_only": "stays on the CPU, though its file is on_device",
    "needs_cuda": "is run only with DEVICE=cuda",
}


def pytest_configure(config):
    if DEVICE not in ("cpu", "cuda"):
        raise pytest.UsageError(f"DEVICE must be cpu or cuda, and is {DEVICE!r}")
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(config, items):
    if DEVICE == "cpu":
        config.hook.pytest_deselected(items=list(filter(needs_cuda, items)))
        items[:] = [item for item in items if not needs_cuda(item)]
    elif "torch" in sys.modules and not sys.modules["torch"].cuda.is_available():
        raise pytest.UsageError("DEVICE is cuda, and PyTorch finds no card")


def needs_cuda(item):
    return item.get_closest_marker("needs_cuda")


@pytest.fixture(autouse=True)
def placement(request):
    """Puts a test's tensors on the card, or hides the card from a test of the CPU."""
    torch, marker = sys.modules.get("torch"), request.node.get_closest_marker
    by_default = DEVICE == "cuda" and marker("on_device") and not marker("cpu_only")
    with ExitStack() as stack:
        if by_default or needs_cuda(request.node):
            request.getfixturevalue("warm_card")
            stack.enter_context(torch.device(DEVICE) if by_default else nullcontext())
        elif torch and torch.cuda.device_count():
            # Beside a card, a budget that names no device waits to see where the step trains.
            stack.enter_context(mock.patch("torch.cuda.device_count", return_value=0))
        yield


@pytest.fixture(scope="session")
def warm_card():
    """cuBLAS keeps a workspace for each thread that uses it, larger than most budgets here."""
    import torch

    torch.backends.cudnn.deterministic = True
    for dtype in (torch.float32, torch.bfloat16):
        layer = torch.nn.Linear(32, 32, device=DEVICE, dtype=dtype)
        layer(layer(layer.weight)).sum().backward()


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
def guide(python, folder):
    """Runs a page of the guide, in a process of its own unless it is given the names that it uses.

    It has to print what the page shows, but for figures: those differ among versions.
    """

    def run(name, **names):
        page = (Path(__file__).parents[1] / "docs" / "guide" / f"{name}.md").read_text()
        blocks = re.findall(r"```(python|text)\n(.*?)```", page, re.DOTALL)
        code, shown = ["".join([b[1] for b in blocks if b[0] == one]) for one in ("python", "text")]
        if names:
            exec(code, names)
            return names
        printed = python(
            f"import os; os.chdir({str(folder)!r})\n{code}", CUDA_VISIBLE_DEVICES=""
        ).stdout
        figures = re.compile(r" *[\d.,]*\d")
        assert figures.sub("#", printed) == figures.sub("#", shown)
        return printed

    return run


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


@pytest.fixture
def one_thread():
    """Kernels' workspaces grow with their threads, and so would differ between machines."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
