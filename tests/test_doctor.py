"""`elbowroom doctor`: its advice on made-up machines, and the command on this one."""

import json
import resource
import sys
from dataclasses import replace

import fake_driver
import pytest

import elbowroom as er
from elbowroom import native
from elbowroom.cli import doctor, probes
from elbowroom.cli.main import main
from elbowroom.devices import cgroups, machine
from elbowroom.devices.advice import findings
from elbowroom.devices.machine import Device, Framework, Limits, Machine

GiB = 1 << 30
LIMITS = Limits(64 * GiB, 60 * GiB, shared_memory=32 * GiB, malloc="jemalloc")
TORCH, JAX = Framework("torch", "2.11.0"), Framework("jax", "0.11.0")
CARD = Device("cuda:0", er.DeviceInfo("cuda", "A100", 80 * GiB, (8, 0)), 80 * GiB, ["torch", "jax"])
TUNED = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
HEALTHY = Machine(LIMITS, [CARD], [TORCH, JAX], 1, TUNED)


def advice(**changes):
    return {one.id: f"{one.problem} {one.fix}" for one in findings(replace(HEALTHY, **changes))}


def test_a_healthy_machine_has_no_findings():
    assert advice() == {}
    assert advice(devices=[], nvidia_cards=0, environment={}) == {}
    assert advice(limits=replace(LIMITS, cgroup_limit=64 * GiB)) == {}
    assert doctor.as_text(HEALTHY).endswith("Findings\n  None.")


@pytest.mark.parametrize(
    ("changes", "name", "words"),
    [
        ({"cgroup_limit": 8 * GiB}, "cgroup-limit", "8.0 GiB of the host's 64.0 GiB"),
        ({"address_space": 8 * GiB}, "address-space", "ulimit -v unlimited"),
        ({"shared_memory": 64 << 20}, "small-shm", "--shm-size"),
        ({"malloc": "glibc"}, "glibc-malloc", "libjemalloc2"),
        ({"malloc": "glibc", "better_malloc": "libj.so"}, "glibc-malloc", "LD_PRELOAD=libj.so"),
    ],
)
def test_limits(changes, name, words):
    found = advice(limits=replace(LIMITS, **changes))
    assert list(found) == [name]
    assert words in found[name]


@pytest.mark.parametrize(
    ("setting", "name", "words"),
    [
        ("XLA_PYTHON_CLIENT_PREALLOCATE=", "jax-preallocation", "takes 75% of a GPU"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE=FALSE", "jax-preallocation", "'FALSE' as true"),
        ("PYTORCH_ALLOC_CONF=", "allocator-fragments", "CONF=expandable_segments:True"),
        ("PYTORCH_ALLOC_CONF=backend:native", "allocator-fragments", "native,expandable_segments"),
        ("PYTORCH_ALLOC_CONF=expandable_segments:true", "allocator-unreadable", "capital"),
        ("PYTORCH_ALLOC_CONF=expandable_segments=True", "allocator-unreadable", "option:value"),
        ("PYTORCH_ALLOC_CONF=max_split_size_mb: 64", "allocator-splitting", "Remove it"),
        ("PYTORCH_ALLOC_CONF=roundup_power2_divisions:[256:1,>:4]", "allocator-rounding", "twice"),
        ("PYTORCH_CUDA_ALLOC_CONF=", "allocator-shadowed", "ignores PYTORCH_ALLOC_CONF"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING=1", "no-caching", "counters"),
        ("PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0", "mps-unlimited", "Unset it"),
    ],
)
def test_settings(setting, name, words):
    assert words in advice(environment=TUNED | dict([setting.split("=", 1)]))[name]


def test_jax_preallocates_only_on_a_gpu_and_matters_beside_torch():
    env = {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert advice(environment=env, frameworks=[JAX, Framework("torch")]) == {}
    assert advice(environment=env | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}) == {}
    env["XLA_CLIENT_MEM_FRACTION"] = ".9"
    assert "FRACTION=.9 of a GPU" in advice(environment=env)["jax-preallocation"]
    assert "jax-two-fractions" in advice(environment=env | {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"})


def test_cards_that_go_unused():
    hidden = advice(devices=[], environment={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA_VISIBLE_DEVICES='' hides" in hidden["hidden-cards"]
    blind = replace(TORCH, no_accelerator="PyTorch was built without GPU support")
    assert "install a CUDA build of torch" in advice(frameworks=[blind])["unused-cards"]
    unknown = Device("cuda:0", er.DeviceInfo("cuda", "unknown", None))
    assert "PCI_BUS_ID" in advice(devices=[unknown])["unknown-cards"]
    assert list(advice(disabled=True)) == ["disabled"]


def test_the_limits_are_read(monkeypatch, tmp_path):
    allowances = [cgroups.Allowance(2 << 20, 9), cgroups.Allowance(1 << 20, 7)]
    monkeypatch.setattr(cgroups, "allowances", lambda: allowances)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (GiB, resource.RLIM_INFINITY))
    found = machine.limits(tmp_path / "none")
    assert (found.cgroup_limit, found.available) == (1 << 20, 7)
    assert (found.address_space, found.shared_memory) == (GiB, None)


def test_a_framework_names_the_cards_and_like_ones_share_a_table():
    seen = probes.Probe(TORCH, {1: CARD.info, 0: CARD.info})
    text = doctor.as_text(doctor.examine(lambda: [seen, probes.Probe(Framework("jax"), {})]))
    assert "Precision on cuda:0, cuda:1\n" in text
    assert "torch  2.11.0         cuda:0, cuda:1, cpu\n  jax    not installed\n" in text


@pytest.mark.parametrize(
    ("engine", "line"),
    [
        (native.State("prebuilt", "/a/b.so"), "prebuilt: /a/b.so"),
        (native.State("cached", "/a/b.so"), "cached: /a/b.so"),
        (native.State("not built"), "not built: the first budget compiles it, or elbowroom build"),
    ],
)
def test_the_engine_is_shown(engine, line):
    assert f"Engine\n  {line}\n" in doctor.as_text(HEALTHY, engine)
    assert doctor.as_data(HEALTHY, engine)["findings"] == []
    assert doctor.as_data(HEALTHY)["engine"] is None


def test_no_compiler_is_a_finding(capsys, monkeypatch, tmp_path):
    monkeypatch.delitem(probes.LISTINGS, "jax")
    monkeypatch.setenv("CXX", "no-such-compiler")
    for name in ("ELBOWROOM_CACHE", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    assert main(["doctor", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    finding = data["findings"][0]
    assert (data["engine"]["state"], finding["id"]) == ("no compiler", "no-compiler")
    assert finding["problem"].endswith("CXX names 'no-such-compiler', which is not there.")
    assert finding["fix"].startswith("Install a C++ compiler with: ")


def test_the_json_of_this_machine(capsys, monkeypatch):
    import torch

    monkeypatch.delitem(probes.LISTINGS, "jax")
    monkeypatch.setenv("HF_TOKEN", "private")
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0")
    assert main(["doctor", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["format"] == 2
    assert list(data["engine"]) == ["state", "path", "problem"]
    assert "HF_TOKEN" not in data["environment"]
    assert "mps-unlimited" in [one["id"] for one in data["findings"]]
    first, cpu = data["frameworks"][0], data["devices"][-1]
    assert torch.__version__.startswith(first["version"])
    assert first["error"] is None
    assert (cpu["id"], cpu["name"], cpu["frameworks"]) == (
        "cpu",
        er.describe("cpu").name,
        ["torch"],
    )
    assert cpu["precision"]["vae"]["value"] == "float32"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('{'); raise OSError('libcudnn.so.9:\\n no')", "OSError: libcudnn.so.9: no"),
        ("import os; print('bye', flush=True); os.kill(os.getpid(), 9)", "(Killed"),
        ("__version__ = '2.4.1'", "2.11 or later, and this is 2.4.1"),
        ("import time; time.sleep(60)", "did not start within 0.2 s"),
    ],
)
def test_a_broken_framework_is_a_finding(source, words, tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(probes.LISTINGS, "jax")
    if "sleep" in source:
        monkeypatch.setattr(probes, "PATIENCE", 0.2)
    assert main(["doctor"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "torch cannot be used: " in printed
    assert words in printed


@pytest.mark.skipif(sys.platform != "linux", reason="the driver is Linux's")
def test_cards_without_any_framework(python):
    printed = python(
        """
        import sys
        from elbowroom.cli.main import main
        from fake_driver import GiB, add_card

        add_card(16 * GiB, used=6 * GiB, model=b"Tesla T4", major=7, minor=5)
        add_card(4 * GiB, model=b"NVIDIA T400", major=7, minor=5)
        import pynvml
        sys.path[:] = [path for path in sys.path if "-packages" not in path]
        assert main(["doctor"]) == 0
        assert not {"torch", "jax", "numpy"} & set(sys.modules)
        """,
        **fake_driver.environment(),
    ).stdout
    printed = " ".join(printed.split())
    assert "cuda:0 Tesla T4 16.0 GiB 10.0 GiB no capability 7.5" in printed
    assert "Precision on cuda:1 unet float32 float16 gives NaN on the T400" in printed
    assert "Other processes hold 6.0 GiB of cuda:0's 16.0 GiB" in printed
    assert "torch not installed jax not installed" in printed
    assert "Neither PyTorch nor JAX is installed" in printed
