"""`elbowroom run` and `elbowroom demo`, each in a process of its own."""

import json
import re
import signal
import subprocess
import sys

import pytest

import elbowroom as er
from elbowroom.cli.main import main
from elbowroom.devices import malloc

RUN = ("-m", "elbowroom", "run")
ECHO = "import json, sys; print(json.dumps([__name__, sys.argv[1:], sys.path[0]]))"
WORDS = ["--budget", "x y", "-m", "--", "-h", "", "$HOME;é"]
TRAINING = """
    import hashlib, resource, sys, torch
    torch.manual_seed(0)
    layers = [m for _ in range(60) for m in (torch.nn.Linear(64, 64), torch.nn.Softsign())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.randn(16384, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(hashlib.sha256(b"".join(p.detach().numpy() for p in model.parameters())).hexdigest())
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def elbowroom(*words, **options):
    command = [sys.executable, "-m", "elbowroom", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def test_a_script_gets_its_arguments_and_its_folder(python, tmp_path):
    done = python(ECHO, *WORDS, command=(*RUN, "--budget=1GB"))
    assert json.loads(done.stdout) == ["__main__", WORDS, str(tmp_path)]
    assert "never imported torch" in done.stderr


def test_another_thread_cannot_import_torch_first_and_leave_the_budget_unstarted(tmp_path):
    source = "import concurrent.futures as f\nf.ThreadPoolExecutor().submit(__import__, 'torch')"
    (tmp_path / "train.py").write_text(source + ".result()")
    done = elbowroom("run", "--budget", "1GB", tmp_path / "train.py")
    assert done.returncode == 1
    assert "is the first to import torch" in done.stderr


def test_a_folder_runs_and_its_main_module_outlasts_its_body(tmp_path):
    (tmp_path / "app").mkdir()
    source = "import atexit, pickle, sys\nclass Mine: pass\natexit.register(pickle.dumps, Mine())\n"
    (tmp_path / "app" / "__main__.py").write_text(source + "print(sys.argv[0])\n1 / 0")
    for target in ("app", "app/__main__.py"):
        done = elbowroom("run", target, cwd=tmp_path)
        assert (done.stdout, done.returncode) == (f"{target}\n", 1)
        assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
        assert "run.py" not in done.stderr


def test_a_module_gets_its_arguments_and_the_working_folder(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__main__.py").write_text(ECHO)
    done = elbowroom("run", "--budget", "90%", "-m", "package", *WORDS, cwd=tmp_path)
    assert json.loads(done.stdout) == ["__main__", WORDS, str(tmp_path)]


def test_a_script_saved_on_windows_reads_standard_input(tmp_path):
    script = tmp_path / "my script.py"
    script.write_bytes("\ufeffprint('é',\r\n input())\r\n".encode())
    assert elbowroom("run", script, input="typed").stdout == "é typed\n"


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("sys.exit(7)", 7),
        ("1 / 0", 1),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    ],
)
def test_the_exit_code_passes_through_after_the_summary(python, ending, code):
    done = python(f"import signal, sys, torch\n{ending}", command=RUN, code=code)
    assert "elbowroom: peak" in done.stderr


@pytest.mark.parametrize(("handler", "code"), [("lambda *_: sys.exit(3)", 3), ("0", -15)])
def test_signals_reach_the_script(tmp_path, handler, code):
    script = tmp_path / "wait.py"
    script.write_text(
        "import signal, sys, time\n"
        f"signal.signal(signal.SIGTERM, {handler} or signal.SIG_DFL)\n"
        "print('ready', flush=True)\n"
        "time.sleep(60)"
    )
    command = [sys.executable, "-W", "ignore", *RUN, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == code


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_an_unchanged_script_stays_under_the_budget_with_the_same_weights(python):
    weights, plain_kib = python(TRAINING, CUDA_VISIBLE_DEVICES="").stdout.split()
    limit = int(plain_kib) * 1024 * 6 // 10
    done = python(TRAINING, command=(*RUN, "--budget", str(limit)), CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split()[0] == weights
    assert int(done.stdout.split()[1]) * 1024 <= limit
    assert re.search(r"[1-9][\d,]* evictions", done.stderr)


@pytest.mark.long
def test_offload_holds_the_resident_size_where_nothing_can_be_recomputed(python, folder):
    source = """
        import torch
        from support import raw_tower
        torch.manual_seed(0)
        model = raw_tower(depth=60, rows=1 << 15)
        model().backward()
        print(model.layers[0].weight.grad.numpy().tobytes().hex())
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    plain, peak = python(source).stdout.split()
    limit = int(peak) - 140 * 1024
    done = python(source, command=(*RUN, "--budget", f"{limit}KB", "--offload", folder))
    ours, peak = done.stdout.split()
    assert ours == plain
    assert int(peak) <= limit
    assert f"offloaded to the folder '{folder}'" in done.stderr
    assert "other threads" not in done.stderr


@pytest.mark.long
def test_the_script_sets_up_its_environment_before_torch_loads_and_can_spawn(python):
    source = """
        import multiprocessing, os, sys
        assert "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch

        def state():
            recorder = torch._C._parse_dispatch_key("CustomRNGKeyId")
            return torch.get_num_threads(), torch._C._dispatch_tls_local_include_set().has(recorder)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(state(), pool.apply(state))
    """
    assert python(source, command=RUN).stdout == "(1, True) (1, False)\n"


@pytest.mark.skipif(not malloc.better_allocator(), reason="needs jemalloc or tcmalloc")
@pytest.mark.parametrize("disable", ["0", "1"])
def test_a_better_malloc_is_preloaded_for_this_process_only(python, disable):
    source = """
        import os
        from elbowroom.devices import malloc
        print(malloc.could_be_better(), [name for name in os.environ if "PRELOAD" in name])
    """
    done = python(source, command=RUN, ELBOWROOM_DISABLE=disable)
    assert done.stdout == f"{disable == '1'} []\n"


def test_the_report_is_written_when_the_script_is_refused(python, tmp_path):
    source = """
        import os, torch
        os.chdir("/")
        kept = [torch.ones(1 << 20, requires_grad=True).exp()]
        torch.ones(1 << 40)
    """
    done = python(source, command=(*RUN, "--report", "my step.json"), code=1)
    assert done.stderr.endswith(f"the report is in {tmp_path / 'my step.json'}\n")
    report = er.Report.load(tmp_path / "my step.json")
    assert report.refusal.startswith("4.0 TiB more does not fit")
    assert {one.line.rpartition("/")[2] for one in report.picture.pinned} == {"program.py:4"}


def test_a_jax_program_is_told_at_once_that_nothing_is_managed(python):
    source = """
        import sys, jax
        print("after the import", file=sys.stderr)
    """
    first, second, *_ = python(source, command=RUN).stderr.split("\n")
    assert "manages nothing in JAX" in first
    assert second == "after the import"


def test_an_impossible_budget_is_one_message(python):
    source = "import torch\nprint(torch.ones(2, requires_grad=True).exp())"
    done = python(source, command=(*RUN, "--budget", "1MB"), code=1, CUDA_VISIBLE_DEVICES="")
    assert done.stderr.startswith("elbowroom: CPU out of memory.")
    assert "\nTry: elbowroom run --budget=" in done.stderr
    assert ("Traceback" in done.stderr, done.stdout) == (False, "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent.py"], "cannot find the script 'absent.py'."),
        (["run", "-m", "absent"], "cannot find the module 'absent'."),
        (["run", "-m", "json.absent.more"], "cannot find the module 'json.absent.more'."),
        (["run", "--budget", "lots", "absent.py"], "cannot read 'lots' as a size."),
        (["run", "--budget", "-2GB", "absent.py"], "cannot read '-2GB' as a size."),
        (["run", "--budget", "8", "GB", "absent.py"], "write the size as one word: --budget 8GB"),
        (["run", "--offload", "absent", __file__], "offload is a folder on a disk, or"),
        (["run", "python", "absent.py"], "leave out 'python'"),
        (["run", "--report", "absent/a.html", __file__], "cannot write the report to"),
        (["run", "--report", __file__, __file__], "a report is saved as .html or .json"),
    ],
)
def test_bad_input_gets_one_line(words, message):
    done = elbowroom(*words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith(f"elbowroom: {message}")


@pytest.mark.parametrize("words", [["demo"], ["run", __file__]])
def test_missing_torch_gets_one_line(words, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(words) == 2
    assert re.fullmatch(r"elbowroom: PyTorch is not installed\. .*\n", capsys.readouterr().err)


@pytest.mark.long
def test_the_demo_needs_only_torch(python):
    source = """
        import sys
        sys.modules["numpy"] = None
        from elbowroom.cli.main import main
        sys.exit(main(["demo"]))
    """
    done = python(source)
    assert len(re.findall(r" [1-9]\d*  identical", done.stdout)) == 2
    assert done.stderr == ""
