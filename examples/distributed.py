"""DDP or FSDP2 on the CPUs of a Linux machine. Nothing in this script knows about elbowroom.

    torchrun --nproc-per-node 2 examples/distributed.py fsdp
    torchrun --nproc-per-node 2 -m elbowroom run --budget 650MB examples/distributed.py fsdp

Each rank prints the same checksum both times.
"""

import argparse
import hashlib
import resource

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def block(width):
    layers = nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Softsign(), nn.Tanh()
    return nn.Sequential(*layers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("strategy", choices=["ddp", "fsdp"])
    sharded = parser.parse_args().strategy == "fsdp"
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(*(block(64) for _ in range(24)))
    if sharded:
        for module in (*model, model):
            fully_shard(module)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())

    torch.manual_seed(1 + dist.get_rank())
    for _ in range(2):
        model(torch.randn(16384, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    checksum = hashlib.sha256()
    for weight in model.parameters():
        checksum.update((weight.to_local() if sharded else weight).detach().numpy())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"rank {dist.get_rank()}: peak {peak} MiB, weights {checksum.hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
