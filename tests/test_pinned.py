"""Offloading from a GPU: on made-up streams everywhere, and on a card where there is one."""

import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support import (
    ACTIVATION,
    RAW_ROOM,
    Tower,
    assert_identical,
    check,
    needs_cuda,
    observe,
    raw_tower,
    train,
)
from torch import nn

import elbowroom as er
from elbowroom.torch import offload, streams
from elbowroom.torch.offload import pinned
from elbowroom.torch.offload.disk import Disk

CPU = torch.device("cpu")


class Event:
    """It happens only when the host waits for its stream."""

    def __init__(self, enable_timing):
        self.stream = None

    def query(self):
        return self.index < self.stream.done

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return 2.0 * (end.time - self.time)


class Stream:
    def __init__(self, card):
        self.card, self.device, self.given, self.done = card, CPU, 0, 0

    def record_event(self, event):
        self.card.time += 1
        event.stream, event.index, event.time = self, self.given, self.card.time
        self.given += 1
        self.card.log.append(("record", self, event))
        return event

    def wait_stream(self, other):
        self.card.log.append(("wait", self, other))

    def wait_event(self, event):
        self.card.log.append(("wait", self, event))

    def synchronize(self):
        self.done = self.given


class Card:
    """Streams that only take notes. The tensors are on the CPU, and copies happen at once."""

    def __init__(self):
        self.log, self.time, self.pinnable = [], 0, 1 << 40
        self.current = self.compute = Stream(self)

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def pin(self, nbytes):
        if nbytes > self.pinnable:
            raise RuntimeError("CUDA error: out of memory\nand some advice")
        self.pinnable -= nbytes
        return torch.frombuffer(bytearray(nbytes), dtype=torch.uint8).untyped_storage()


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(card))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "set_device", card.log.append)
    monkeypatch.setattr(torch.cuda, "stream", card.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: card.current)
    monkeypatch.setattr(pinned, "_pin", card.pin)
    monkeypatch.setattr(pinned, "_SLAB", 1 << 18)
    monkeypatch.setattr(pinned, "_PROBE", 1 << 12)
    monkeypatch.setattr(
        offload, "tier_for", lambda settings, _: pinned.Pinned(CPU, settings.offload_limit)
    )
    return card


def test_a_copy_out_waits_for_the_streams_that_the_program_has_entered(card, instant_tier):
    streams.note(side := Stream(card))
    train(raw_tower(), er.budget(extra=RAW_ROOM, offload="host"))
    assert any([entry[0] == "wait" and entry[2] is side for entry in card.log])
    streams._entered.clear()


@pytest.mark.parametrize("build", [raw_tower, Tower])
def test_a_step_is_exact_though_tensors_span_slabs(card, instant_tier, build):
    report = check(lambda: build(rows=1500), share=0.4, offload="host")
    assert report.offloaded_bytes > 0
    assert report.tier.startswith("pinned host memory, at ")


@pytest.mark.parametrize("ending", ["arrive", "stop", "drop"])
def test_a_copy_waits_for_its_producer_and_holds_its_storage_until_it_is_waited_for(card, ending):
    tier = pinned.Pinned(CPU, None)
    tier.renew()
    card.log.clear()
    storage = torch.ones(1000).untyped_storage()
    alive, copy = weakref.ref(storage), tier.send(storage)
    del storage
    (wait, copier, producer), _, (_, _, end) = card.log
    assert (wait, producer, end.stream) == ("wait", card.compute, copier)
    assert alive() is not None
    card.current = Stream(card)  # whichever is current, the storage belongs to the first
    if ending == "drop":
        copy.abandon()
        del copy
    else:
        getattr(copy, ending)()
    assert card.log[-1] == ("wait", card.compute, end)
    assert alive() is None
    assert not end.query()


def test_speeds_and_waits_are_read_from_events_once_they_have_happened(card):
    tier = pinned.Pinned(CPU, None)
    tier.renew()
    probed = tier.speed().write
    tier.send(torch.ones(1 << 20).untyped_storage()).arrive()
    assert tier.speed().write == probed
    tier._stream.synchronize()
    card.compute.synchronize()
    assert tier.speed().write < probed / 100


@pytest.mark.parametrize(
    "why", ["limit of 512.0 KiB is spent", "pinned .CUDA error: out of memory."]
)
def test_spent_pinned_memory_means_recompute_and_then_a_refusal(card, instant_tier, why):
    settings = {"offload": "host", "offload_limit": "512KB" if "limit" in why else None}
    for build in (Tower, raw_tower):
        card.pinnable = 1 << 40 if "limit" in why else 5 * ACTIVATION
        fit = er.budget(extra=RAW_ROOM, **settings)
        if build is Tower:
            assert_identical(observe(build, train, fit)[1], observe(build, train, nullcontext())[1])
            assert fit.report.recomputed_ops > 0
        else:
            with pytest.raises(
                er.BudgetExceeded, match=f"offloaded to pinned host memory: .*{why}"
            ):
                train(build(), fit)
        assert fit.report.offloaded_bytes > 0


def test_ranks_share_half_of_the_free_host_memory(card, monkeypatch):
    monkeypatch.setattr(pinned.host, "free", lambda: 64 << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert pinned.Pinned(CPU, None).capacity() == 4 << 30


def test_a_folder_takes_a_gpus_tensors_through_its_own_stream(card, folder):
    disk = Disk(folder, torch.device("cuda", 0), None)
    disk.renew()
    sent, back = torch.randn((5 << 18) + 1), torch.empty((5 << 18) + 1)
    copy = disk.send(sent.untyped_storage())
    assert copy.arrive()
    copy.fetch(back.untyped_storage())
    copy.collect()
    assert torch.equal(back, sent)


@needs_cuda
@pytest.mark.parametrize("place", ["host", "folder"])
def test_on_a_card(place, folder, instant_tier):
    def build():
        return Tower(nn.Dropout(0.1), rows=1 << 18)

    report = check(build, share=0.3, device="cuda", offload="host" if place == "host" else folder)
    assert report.offloaded_bytes > 0


@needs_cuda
def test_inductors_buffers_are_offloaded_on_a_card():
    def build():
        block = torch.compile(lambda h: (h @ h[:32]).sin() + h, fullgraph=True)
        return Tower(block, depth=24, rows=1 << 18)

    observe(build, train, nullcontext(), "cuda")
    assert check(build, share=0.2, device="cuda", offload="host").offloaded_bytes > 0
