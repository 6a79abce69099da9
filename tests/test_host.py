"""Cgroup limits, on made-up trees, and the resident size, in real processes."""

import sys

import pytest

from elbowroom.devices import cgroups, host

GB = 1 << 30


@pytest.fixture
def tree(tmp_path):
    def write(own, mounts, files):
        (tmp_path / "cgroup").write_text(own)
        lines = [f"1 2 0:3 {root} {tmp_path / at} rw - {kind}\n" for root, at, kind in mounts]
        (tmp_path / "mountinfo").write_text("".join(lines))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cgroups.allowances(tmp_path)

    return write


def test_v2_limits_up_the_tree_with_inactive_cache_as_free(tree):
    files = {
        "fs/job/step/memory.max": "max",
        "fs/job/memory.max": 90 * GB,
        "fs/job/memory.current": 30 * GB,
        "fs/job/memory.stat": f"anon 5\ninactive_file {10 * GB}",
    }
    found = tree("0::/job/step\n", [("/", "fs", "cgroup2 cgroup2 rw")], files)
    assert found == [(90 * GB, 70 * GB)]


def test_v1_in_a_container_that_is_told_the_hosts_path(tree):
    files = {
        "memory/memory.limit_in_bytes": 4 * GB,
        "memory/memory.usage_in_bytes": 3 * GB,
        "memory/memory.stat": f"total_inactive_file {GB}",
    }
    mounts = [
        ("/docker/abc", "cpu", "cgroup cgroup rw,cpu"),
        ("/docker/abc", "memory", "cgroup cgroup rw,memory"),
    ]
    assert tree("5:cpu:/other\n4:memory:/docker/abc\n0::/\n", mounts, files) == [(4 * GB, 2 * GB)]


def test_no_limit(tree, tmp_path):
    files = {"memory/memory.limit_in_bytes": 9223372036854771712}
    assert tree("4:memory:/\n", [("/", "memory", "cgroup cgroup rw,memory")], files) == []
    assert cgroups.allowances(tmp_path / "no proc") == []


def test_the_tightest_group_decides_total_and_capacity(monkeypatch):
    groups = [cgroups.Allowance(GB, GB // 2), cgroups.Allowance(2 * GB, GB // 4)]
    monkeypatch.setattr(cgroups, "allowances", lambda: groups)
    assert host.total() == GB
    assert GB // 4 < host.capacity() < GB // 4 + host.resident_peak()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "middle", ["h", pytest.param("h + float(np.ones(4 << 20).mean())", marks=pytest.mark.long)]
)
def test_limit_holds_the_resident_size_on_the_system_malloc(python, middle):
    python(
        f"""
        import numpy as np, psutil, elbowroom as er
        from support import Tower, train

        def mark():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

        train(Tower(), er.budget(device="cpu"))
        model = Tower(lambda h: {middle}, depth=40, rows=1 << 14)
        limit = psutil.Process().memory_info().rss + (130 << 20)
        fit = er.budget(limit, device="cpu")
        for _ in range(2):
            train(model, fit)
            assert fit.report.evictions > 0
        assert limit - (80 << 20) < mark() <= limit, (limit, mark())
        """
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_peak_between_operators_is_reported_and_the_kernels_mark_is_left_alone(python):
    python(
        """
        import numpy as np, psutil, pytest, elbowroom as er
        from elbowroom.devices.host import resident_peak

        with er.budget(device="cpu"):
            pass
        limit = psutil.Process().memory_info().rss + (50 << 20)
        with pytest.raises(er.BudgetExceeded, match="not allocated through PyTorch"):
            with er.budget(limit, device="cpu"):
                np.ones(200 << 20, np.uint8)
        with er.budget(limit, device="cpu"):
            pass
        assert resident_peak() > limit + (100 << 20)
        """
    )
