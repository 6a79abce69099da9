"""Compiling, caching and loading the engine, on a stand-in that needs no PyTorch header."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import elbowroom as er
from elbowroom import native
from elbowroom.native import cache, compiler
from elbowroom.native.sources import Sources, Target

STAND_IN = {
    "pool/pool.h": "int answer();\n",
    "pool/a.cpp": "static int forty() { return 40; }\n",
    "pool/b.cpp": "int pool() { return forty(); }\n",  # only if it follows a.cpp in one unit
    "torch/one.cpp": '#include "pool/pool.h"\nint pool();\nint answer() { return pool() + 2; }\n',
    "python/module.cpp": """
        #include <Python.h>
        #include "pool/pool.h"
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_engine", nullptr, -1};
        PyMODINIT_FUNC PyInit__engine() {
          PyObject* module = PyModule_Create(&definition);
          PyModule_AddIntConstant(module, "answer", answer());
          return module;
        }
    """,
}
LINE = "elbowroom: compiling the engine"
LOAD = """
import pickle, sys
from elbowroom import native
print(native.load_from(*pickle.loads(bytes.fromhex(sys.argv[1]))).answer)
"""


def write_stand_in(folder):
    for name, text in STAND_IN.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("ELBOWROOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.fixture
def tree(tmp_path):
    return write_stand_in(tmp_path / "native sources")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """This torch and Python, with empty libraries, so that a process need not import torch."""
    folder = tmp_path_factory.mktemp("torch")
    (folder / "lib").mkdir()
    for name in ("c10", "torch_cpu", "torch_python"):
        (folder / "lib" / f"lib{name}.a").write_text("!<arch>\n")
    return replace(Target.current(), torch_folder=folder)


@pytest.fixture
def start(tree, target):
    """Starts a process that loads the stand-in."""
    started = []

    def run(**env):
        command = [sys.executable, "-c", LOAD, pickle.dumps((tree, target)).hex()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | env, **pipes))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()


def finish(process):
    """How many times it compiled."""
    out, err = process.communicate(timeout=120)
    assert (process.returncode, out) == (0, "42\n"), err
    assert all([line.startswith(LINE) for line in err.splitlines()])
    return err.count(LINE)


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_first_use_compiles_and_later_ones_need_no_compiler(tree, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("LD_RUN_PATH", "/some/run/path")
    target = Target.current()
    assert native.state(tree) == ("not built", None, None)
    assert not (tmp_path / "cache").exists()
    module = native.load_from(tree, target)
    assert module.answer == 42
    assert capfd.readouterr() == ("", f"{LINE} for {target}, once (up to a minute)\n")
    binary = Path(module.__file__)
    assert sorted(path.name for path in binary.parent.iterdir()) == sorted([binary.name, "lock"])
    for path in (tmp_path, target.torch_folder, "/some/run/path"):
        assert os.fsencode(path) not in binary.read_bytes()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert native.state(tree) == ("cached", str(binary), None)
    assert native.load_from(tree, target).answer == 42
    assert capfd.readouterr() == ("", "")


def test_the_key_follows_all_that_shapes_the_binary_and_no_path(tree, target, monkeypatch):
    def key(**changes):
        return Sources.read(tree).key(replace(target, **changes))

    keys = [key()]
    (tree / "pool" / ".#a.cpp").symlink_to("an editor's lock")
    moved = shutil.copytree(tree, tree.with_name("moved"), symlinks=True)
    assert Sources.read(moved).key(target) == key(torch_folder=moved, python_headers=()) == keys[0]
    keys += [key(**{field: "other"}) for field in ("torch", "torch_build", "python_abi")]
    keys.append(key(cxx11_abi=not target.cxx11_abi))
    (tree / "pool" / "pool.h").write_text("long answer();")
    keys.append(key())
    monkeypatch.setattr("elbowroom.native.sources.FLAGS", ("-O3",))
    keys.append(key())
    assert len(set(keys)) == 7


def test_ranks_that_start_together_build_once(start):
    ranks = [start() for _ in range(4)]
    assert sum(finish(rank) for rank in ranks) == 1


def test_threads_and_an_import_hook_share_one_module(tree, python):
    done = python(
        """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        from elbowroom import native
        from elbowroom.core.imports import once_imported

        assert "torch" not in sys.modules
        native.SOURCES = Path(sys.argv[1])
        modules = []
        with once_imported("torch", lambda: modules.append(native.load())):
            with ThreadPoolExecutor(4) as pool:
                modules += pool.map(lambda _: native.load(), range(4))
        assert len(modules) == 5 and len(set(modules)) == 1 and modules[0].answer == 42
        """,
        tree,
    )
    assert done.stderr.count(LINE) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_build_leaves_no_compiler_and_no_lock(how, start, tmp_path):
    pids = tmp_path / "pids"
    pids.touch()
    stuck = f'[ "$2" = -E ] && exit; sleep 100 & echo $! >>"{pids}"; wait'
    builder = start(CXX=script(tmp_path / "stuck", stuck))
    wait_until(lambda: len(pids.read_text().split()) == 3)
    waiter = start()
    builder.send_signal(how)
    assert builder.wait(30) == -how
    wait_until(lambda: not any([is_running(int(pid)) for pid in pids.read_text().split()]))
    assert finish(waiter) == 1
    assert len(list(tmp_path.glob("cache/*/build-*"))) == (how != signal.SIGINT)


def test_what_a_killed_build_left_goes_once_it_is_old(tmp_path):
    for name in ("build-old", "build-new"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / "build-old", (0, 0))
    with cache.scratch(tmp_path):
        pass
    assert [path.name for path in tmp_path.glob("build-*")] == ["build-new"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.chmod(0o757),
        lambda path: path.parent.chmod(0o775),
    ],
    ids=["truncated", "zeroed", "open to all", "in a group's folder"],
)
def test_a_doubtful_binary_is_built_again(damage, start, tmp_path):
    finish(start())
    damage(next(tmp_path.glob("cache/*/*.so")))
    assert [finish(start()), finish(start())] == [1, 0]


def test_where_the_cache_is(target, tmp_path, monkeypatch):
    def root():
        return cache.writable_folder(target, "key").parent.relative_to(tmp_path).as_posix()

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert root() == "cache"
    monkeypatch.setenv("ELBOWROOM_CACHE", "")
    assert root() == "xdg/elbowroom"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert root() == "home/.cache/elbowroom"
    (tmp_path / "home").chmod(0o777)
    assert root() == "tmp"
    (tmp_path / "tmp").chmod(0o1777)
    assert root() == "tmp"
    (tmp_path / "tmp").chmod(0o777)
    with pytest.raises(er.Error, match="Set ELBOWROOM_CACHE to a folder that only you can write"):
        root()


def test_without_a_home_a_private_folder_is_used(start, tmp_path):
    (tmp_path / "file").touch()  # root can write to a read-only folder, but not into a file
    homeless = {"HOME": str(tmp_path / "file"), "ELBOWROOM_CACHE": "", "XDG_CACHE_HOME": ""}
    assert [finish(start(**homeless)), finish(start(**homeless))] == [1, 0]
    [private] = (tmp_path / "tmp").iterdir()
    assert private.stat().st_mode & 0o777 == 0o700
    private.symlink_to(private.rename(tmp_path / "elsewhere"))
    assert [finish(start(**homeless)), finish(start(**homeless))] == [1, 0]


def test_another_users_binary_is_not_loaded(tree, target, monkeypatch):
    binary, key = Path(native.load_from(tree, target).__file__), Sources.read(tree).key(target)
    assert cache.find(target, key) == binary
    if os.geteuid() == 0:
        os.chown(binary, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.find(target, key) is None


def test_a_file_system_without_locks_still_builds(tree, target, monkeypatch):
    def refuse(*_):
        raise OSError("No locks available")

    monkeypatch.setattr("fcntl.lockf", refuse)
    assert native.load_from(tree, target).answer == 42


def test_a_prebuilt_binary_that_does_not_load_is_passed_over(tree, target, tmp_path):
    (tree / native.PREBUILT).mkdir()
    (tmp_path / "foreign").write_text("for another system")
    cache.store(tmp_path / "foreign", tree / native.PREBUILT, Sources.read(tree).key(target))
    assert Path(native.load_from(tree, target).__file__).is_relative_to(tmp_path / "cache")


def test_cxx_is_a_command_line(tree, target, tmp_path, monkeypatch):
    real = compiler.find(target)[0]
    script(tmp_path / "my tools" / "launch", f'echo >>"{tmp_path}/calls"; exec "$@"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", f"'./my tools/launch' {shutil.which('c++') or real}")
    assert native.load_from(tree, target).answer == 42
    assert (tmp_path / "calls").read_text().count("\n") == 5  # a trial, three units and the link
    monkeypatch.setenv("CXX", "'unclosed")
    with pytest.raises(er.Error, match="CXX cannot be read"):
        compiler.find(target)


def test_what_is_missing_is_named_with_the_command_that_installs_it(target, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(er.Error, match=r"there is no compiler.*: apt-get install g\+\+$"):
        compiler.find(target)
    script(tmp_path / "bin" / "dnf", "")
    with pytest.raises(er.Error, match=r": dnf install gcc-c\+\+$"):
        compiler.find(target)
    (tmp_path / "conda-meta").mkdir()
    with pytest.raises(er.Error, match=r": conda install -c conda-forge cxx-compiler$"):
        compiler.find(target)
    script(tmp_path / "bin" / "c++", "exit 1")
    with pytest.raises(er.Error, match=r"c\+\+ cannot compile C\+\+20.*: conda install"):
        compiler.find(target)
    newer = script(tmp_path / "bin" / "clang++", "")
    assert compiler.find(target) == [newer]
    with pytest.raises(er.Error, match=r"Python\.h is not in .*: dnf install python3\.\d+-devel$"):
        compiler.find(replace(target, python_headers=(tmp_path,)))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("".join(f"int x{n} = unknown{n};\n" for n in range(99)), r"torch/one.cpp:1:.*unknown0"),
        ("", "undefined.*answer"),
        (
            '__attribute__((visibility("default"))) int gone();\nint answer() { return gone(); }',
            "does not load.*gone",
        ),
    ],
    ids=["compiling", "linking", "loading"],
)
def test_a_failure_names_the_torch_and_the_first_errors(source, words, tree, target):
    (tree / "torch" / "one.cpp").write_text(source)
    if not source:
        (tree / "pool" / "pool.h").write_text('__attribute__((visibility("hidden"))) int answer();')
    with pytest.raises(er.Error, match=words) as caught:
        native.load_from(tree, target)
    lines = str(caught.value).splitlines()
    assert f"torch {target.torch}" in lines[0]
    assert len(lines) < 25
