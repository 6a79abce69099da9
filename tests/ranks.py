"""One rank of a job that `test_distributed.py` starts. Argument: the name of a function here."""

import sys
import tempfile
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ACTIVATION, WIDTH, Tower, bits, storm
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import elbowroom as er
from elbowroom.torch.engine import native
from elbowroom.torch.tools.meter import allocator_peak


class Net(nn.Module):
    """Has a layer that is used twice, and a head that is never used."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Dropout(0.1)),
                *(nn.Softsign(), nn.Tanh()),
            )
            for _ in range(8)
        )
        self.shared, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        h = self.shared(x)
        for block in self.blocks:
            h = h + block(h)
        return self.shared(h).float().square().mean()


def collectives(step):
    with profile(activities=[ProfilerActivity.CPU]) as run:
        step()
    return sorted(event.name for event in run.events() if event.name.startswith("gloo:"))


def compare(prepare, shares, metered=True):
    """Two optimizer steps of two micro-batches: plain, and under each rank's own budget."""

    def train(scope):
        torch.manual_seed(0)
        net, calls = Net(), []
        model, no_sync = prepare(net, calls)
        for name, weight in net.named_parameters():
            weight.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
        optimizer = torch.optim.AdamW(net.parameters())
        torch.manual_seed(1 + dist.get_rank())
        batches = torch.randn(2, 1024, WIDTH)

        def step():
            with scope:
                with no_sync():
                    model(batches[0]).backward()
                model(batches[1]).backward()

        def update():
            optimizer.step()
            optimizer.zero_grad()

        seen = collectives(step)
        update()
        peak = allocator_peak(step)
        gradients = [p.grad for p in net.parameters()]
        update()
        tensors = [getattr(t, "to_local", lambda t=t: t)() for t in (*gradients, *net.parameters())]
        assert seen
        return peak, bits([tensors, calls, seen, torch.get_rng_state()])

    plain_peak, plain = train(nullcontext())
    extra = int(plain_peak * shares[dist.get_rank()])
    peak, ours = train(fit := er.budget(extra=extra))
    assert ours == plain
    assert fit.report.evictions > 0
    assert (peak if metered else fit.report.peak_bytes) <= extra, (peak, extra)


def ddp():
    def prepare(net, calls):
        def hook(state, bucket):
            calls.append(f"bucket {bucket.index()}")
            return allreduce_hook(state, bucket)

        model = DistributedDataParallel(net, find_unused_parameters=True, bucket_cap_mb=0.01)
        model.register_comm_hook(None, hook)
        return model, model.no_sync

    compare(prepare, shares=(0.3, 0.6))


def fsdp(**options):
    def prepare(net, calls):
        for module in (*net.blocks, net):
            fully_shard(module, **options)
        return net, nullcontext

    compare(prepare, shares=(0.5, 0.7))


def fsdp_options():
    fsdp(reshard_after_forward=False)
    fsdp(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def compiled():
    """DDP and FSDP2 around compiled blocks, and DDP on either side of a whole compiled model."""

    def replicated(net, calls):
        net.blocks = nn.ModuleList(map(torch.compile, net.blocks))
        model = DistributedDataParallel(net, find_unused_parameters=True)
        return model, model.no_sync

    def around(net, calls):
        model = DistributedDataParallel(torch.compile(net), find_unused_parameters=True)
        return model, model.no_sync

    def inside(net, calls):
        dist._DEFAULT_FIRST_BUCKET_BYTES = 1 << 10
        model = DistributedDataParallel(net, find_unused_parameters=True, bucket_cap_mb=0.01)
        return torch.compile(model), model.no_sync  # Dynamo cuts the graph at each bucket

    def sharded(reshards, net, calls):
        net.blocks = nn.ModuleList(map(torch.compile, net.blocks))
        for block in net.blocks:
            fully_shard(block, reshard_after_forward=reshards)
        return fully_shard(net), nullcontext

    compare(replicated, shares=(0.5, 0.7))
    # One fused kernel of backward needs most of the peak.
    compare(around, shares=(0.9, 0.95))
    compare(inside, shares=(0.9, 0.95))
    compare(partial(sharded, False), shares=(0.5, 0.7))
    # Most kernels read a weight, and their results are kept once that is freed.
    compare(partial(sharded, True), shares=(0.8, 0.9))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def collective_in_forward():
    def prepare(net, calls):
        for block in net.blocks:
            block.register_forward_hook(lambda module, args, out: all_reduce(out).sin())
        return net, nullcontext

    # The meter misses what gloo's threads free.
    compare(prepare, shares=(0.5, 0.7), metered=False)


def managed():
    """Under DDP, with all that can go in the tier at each allocation. FSDP2 is refused."""

    def train(folder):
        torch.manual_seed(0)
        net = nn.Sequential(*[nn.Linear(160, 160).requires_grad_(at % 2 == 0) for at in range(4)])
        optimizer = torch.optim.AdamW(net.parameters())
        fit = er.budget("1TB", offload=folder)
        fit.manage(net, optimizer)
        with storm(fit) if folder else nullcontext():
            model = DistributedDataParallel(net)
            torch.manual_seed(1 + dist.get_rank())
            for _ in range(3):
                model(torch.randn(4, 160)).sum().backward()
                optimizer.step(), optimizer.zero_grad()
            assert not folder or native().is_away(net[1].weight)
        assert not folder or fit.report.offloaded_bytes
        return bits([net.state_dict(), optimizer.state_dict()])

    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        assert train(folder) == train(None)
        sharded = fully_shard(nn.Linear(8, 8))
        for thing in (sharded, torch.optim.AdamW(sharded.parameters())):
            with pytest.raises(ValueError, match="FSDP"):
                er.budget(offload=folder).manage(thing)


def one_rank_exceeds():
    model = DistributedDataParallel(Tower())
    with er.budget(extra=(20, 2)[dist.get_rank()] * ACTIVATION):
        model(model.module.x).backward()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=600))
    for name in sys.argv[1:]:
        globals()[name]()
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
