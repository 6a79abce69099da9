"""The folder tier on a real disk: its privacy, its limits, and what happens when it fails."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from random import Random

import pytest
import torch
from support import ACTIVATION, RAW_ROOM, Tower, assert_identical, check, observe, raw_tower, train

import elbowroom as er
from elbowroom.devices import disks
from elbowroom.devices.disks import BLOCK, ScratchFile
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.offload.disk import Disk
from elbowroom.torch.offload.space import Space

MIB = 1 << 20


def open_files(folder, process="self"):
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            found += [link] * os.readlink(link).startswith(f"{folder}/")
    return found


@contextmanager
def files_up_to(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def trouble(kind, folder, monkeypatch):
    """Gives the settings of a tier that has room for four activations, and then fails."""
    settings = {"offload": folder}
    train(Tower(depth=1), er.budget(**settings))  # the speed of this folder is known from here on
    with monkeypatch.context() as patch:
        if kind == "disk is full":
            usage = shutil.disk_usage(folder)._replace(total=20 * MIB)

            def disk_usage(file):
                return usage._replace(free=MIB + 4 * ACTIVATION - os.fstat(file).st_size)

            patch.setattr(shutil, "disk_usage", disk_usage)
        elif kind == "limit of 512.0 KiB is spent":
            settings["offload_limit"] = "512KB"
        with files_up_to(4 * ACTIVATION) if "write failed" in kind else nullcontext():
            yield settings


TROUBLES = ["disk is full", "write failed .File too large", "limit of 512.0 KiB is spent"]


@pytest.mark.parametrize("kind", TROUBLES)
def test_when_the_tier_fails_tensors_are_recomputed(kind, folder, instant_tier, monkeypatch):
    with trouble(kind, folder, monkeypatch) as settings:
        report = check(lambda: Tower(depth=8), share=0.4, **settings)
    assert report.recomputed_ops > 0


@pytest.mark.parametrize("kind", TROUBLES)
def test_and_then_the_refusal_names_the_tier(kind, folder, monkeypatch):
    with trouble(kind, folder, monkeypatch) as settings:
        fit = er.budget(extra=RAW_ROOM, **settings)
        with pytest.raises(
            er.BudgetExceeded, match=f"offloaded to the folder '{folder}': .*{kind}"
        ):
            train(raw_tower(), fit)
        assert 0 < fit.report.offloaded_bytes <= 4 * ACTIVATION
        assert fit.report.peak_bytes <= RAW_ROOM
        # With a little more room, what the tier cannot take is kept.
        ours = observe(raw_tower, train, er.budget(extra=22 * ACTIVATION, **settings))[1]
    assert_identical(ours, observe(raw_tower, train, nullcontext())[1])
    if "offload_limit" not in settings:
        assert_identical(observe(raw_tower, train, fit)[1], ours)


def test_a_disk_that_fails_from_the_start_is_tried_again(folder):
    fit = er.budget(extra=RAW_ROOM, offload=folder)
    with files_up_to(0), pytest.raises(er.BudgetExceeded, match="a write failed"):
        train(raw_tower(), fit)
    train(raw_tower(), fit)
    assert fit.report.offloaded_bytes > 0


def cut_short(file):
    os.truncate(file, 3 * ACTIVATION + 100)


def flip_a_bit(file):
    with file.open("r+b") as opened:
        opened.seek(ACTIVATION + 5)
        byte = opened.read(1)[0]
        opened.seek(ACTIVATION + 5)
        opened.write(bytes([byte ^ 1]))


def swap_two_tensors(file):
    with file.open("r+b") as opened:
        first, second = opened.read(ACTIVATION), opened.read(ACTIVATION)
        opened.seek(0)
        opened.write(second + first)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, swap_two_tensors])
def test_a_damaged_file_is_an_error(folder, instant_tier, damage, planned):
    model = Tower(depth=8) if planned else raw_tower()
    fit = er.budget(extra=RAW_ROOM, offload=folder)
    for _ in range(3 * planned):
        train(model, fit)
        model.zero_grad()
    assert fit.report.planned_steps == planned
    with fit:
        loss = model()
        tier = open_blocks()[0].tier
        tier.send(torch.ones(1).untyped_storage()).arrive()  # all before it has been written
        damage(*open_files(folder))
        with pytest.raises(er.CannotRecompute, match=f"read back from the folder '{folder}'"):
            loss.backward()
    assert model.layers[0].weight.grad is None


def test_the_file_is_private_and_nameless_and_goes_with_the_budget(folder):
    others = set(threading.enumerate())
    train(raw_tower(), fit := er.budget(extra=RAW_ROOM, offload=folder))
    (file,), (thread,) = open_files(folder), set(threading.enumerate()) - others
    assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_nlink) == (0o600, 0)
    assert list(folder.iterdir()) == []
    size = file.stat().st_size
    for _ in range(3):
        train(raw_tower(), fit)
    assert file.stat().st_size == size
    del fit
    thread.join(30)
    assert open_files(folder) == []


RANK = """
import os, sys, torch, elbowroom as er
from support import RAW_ROOM, raw_tower, train
torch.manual_seed(os.getpid())
model, fit = raw_tower(), er.budget(extra=RAW_ROOM, offload=sys.argv[1])
plain = torch.autograd.grad(model(), model.layers[0].weight)[0]
for _ in range(2):
    with fit:
        loss = model()
        if not (child := os.fork()):
            held = [os.path.realpath(f"/proc/self/fd/{n}") for n in range(99)]
            os._exit(any(name.startswith(sys.argv[1]) for name in held))
        print("offloaded", os.waitpid(child, 0)[1], flush=True)
        input()
        assert torch.equal(torch.autograd.grad(loss, model.layers[0].weight)[0], plain)
"""


@pytest.mark.long
def test_ranks_share_a_folder_and_a_killed_one_leaves_nothing(folder):
    command = [sys.executable, "-W", "ignore", "-c", RANK, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, cwd=Path(__file__).parent, **pipes) as one,
        subprocess.Popen(command, cwd=Path(__file__).parent, **pipes) as other,
    ):
        for rank in (one, other):
            assert rank.stdout.readline() == "offloaded 0\n"
        assert len({open_files(folder, rank.pid)[0].stat().st_ino for rank in (one, other)}) == 2
        for rank in (one, other):
            print(file=rank.stdin, flush=True)
            assert rank.stdout.readline() == "offloaded 0\n"
        one.kill()
        other.communicate("\n")
    assert (one.returncode, other.returncode) == (-signal.SIGKILL, 0)
    assert list(folder.iterdir()) == []


def cached_bytes(file):
    """By mincore, on a mapping that is never touched."""
    import ctypes
    import mmap

    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        pages = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


@pytest.mark.parametrize("direct", [True, False])
def test_offloaded_bytes_stay_out_of_the_page_cache(folder, monkeypatch, direct):
    if not direct:
        monkeypatch.delattr(os, "O_DIRECT")
    with (fit := er.budget(extra=RAW_ROOM, offload=folder)):
        loss = raw_tower()()
    assert fit.report.offloaded_bytes > MIB
    assert cached_bytes(*open_files(folder)) <= ACTIVATION
    loss.backward()
    assert cached_bytes(*open_files(folder)) == 0


def test_storages_of_any_size_come_back_whole(folder):
    disk = Disk(folder, torch.device("cpu"), None)
    disk.renew()
    sizes = [1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * MIB, 9 * MIB + 3]
    sent = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    copies = [disk.send(tensor.untyped_storage()) for tensor in sent]
    assert all(copy.arrive() for copy in copies)
    for tensor, copy in zip(sent, copies, strict=True):
        copy.fetch((back := torch.empty_like(tensor)).untyped_storage())
        copy.collect()
        assert torch.equal(back, tensor)


def test_the_speed_follows_what_transfers_really_take(folder, monkeypatch):
    clock, plain = [0.0], ScratchFile.write
    monkeypatch.setattr("elbowroom.torch.offload.disk.perf_counter", lambda: clock[0])
    per_byte = 1e-9

    def write(file, data, offset):
        clock[0] += 1e-3 + len(data) * per_byte
        plain(file, data, offset)

    monkeypatch.setattr(ScratchFile, "write", write)
    disk = Disk(folder, torch.device("cpu"), None)
    disk.renew()
    assert disk.speed()[:2] == pytest.approx((1e-3, 1e-9), rel=0.01)
    per_byte, data = 5e-9, torch.ones(MIB).untyped_storage()
    for _ in range(4):
        assert disk.send(data).arrive()
    assert 4e-9 < disk.speed().write < 5e-9


def test_stretches_never_overlap_and_join_up_again():
    random, space, held = Random(0), Space(), []
    for _ in range(2000):
        if held and random.random() < 0.48:
            held.pop(random.randrange(len(held)))
        else:
            held.append(space.take(random.randint(1, 9 * BLOCK)))
        spans = sorted((one.start, one.start + one.nbytes) for one in held)
        assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    held.clear()
    assert space.take(1 << 50).start == 0


def test_a_folder_as_people_type_it(folder, monkeypatch):
    (named := folder / "my scratch é").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    typed = [named, f"{named}/", f" {named}\r\n", "~/my scratch é", "my scratch é"]
    assert {er.budget(offload=one)._settings.offload for one in typed} == {named}
    assert {er.budget(offload=one)._settings.offload for one in ("host", " Host ")} == {"host"}
    (folder / "file").touch()
    for wrong in ("file", "missing", "a\0b"):
        with pytest.raises(ValueError, match="there is no folder"):
            er.budget(offload=wrong)
    with pytest.raises(TypeError, match='or "host"'):
        er.budget(offload=True)
    with pytest.raises(er.Error, match="cannot offload tensors to '/proc'"):
        er.budget(offload="/proc")
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    train(Tower(depth=1), er.budget(offload="missing"))


def test_a_place_that_would_free_nothing_on_a_cpu_is_refused():
    with pytest.raises(ValueError, match="is for a GPU"), er.budget(offload="host", device="cpu"):
        pass
    if not disks.is_in_memory(Path("/dev/shm")):
        pytest.skip("there is no folder in memory")
    with pytest.raises(ValueError, match="in memory"), er.budget(offload="/dev/shm", device="cpu"):
        pass
