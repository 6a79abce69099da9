"""Chains of 1,000 and 10,000 layers, each in a tenth of its plain peak. Run: python depth.py"""

import time
from statistics import median

import torch
from torch import nn

import elbowroom as er
from elbowroom.torch.meter import allocator_peak

ROUNDS = 3


def chain(depth):
    model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(16, 16), nn.Tanh())))
    for linear in model[::2]:
        nn.init.orthogonal_(linear.weight)
    x = torch.randn(1024, 16)

    def step():
        model(x).square().mean().backward()
        gradients = [p.grad for p in model.parameters()]
        model.zero_grad()
        return gradients

    plain_peak = allocator_peak(step)
    fit = er.budget(extra=plain_peak // 10)
    peak = allocator_peak(fit(step))
    same = all(map(torch.equal, step(), fit(step)()))
    print(
        f"{depth:>6} layers: peak {peak / plain_peak:.1%} of plain, "
        f"{fit.report.recomputed_ops / (2 * depth):.2f} replays per operator, "
        f"gradients {'identical' if same else 'DIFFERENT'}",
        flush=True,
    )
    return fit(step)


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    short, long = chain(1000), chain(10_000)
    rounds = [(seconds(short) / 1000, seconds(long) / 10_000) for _ in range(ROUNDS)]
    times = [f"{median(column) * 1e6:.0f} us" for column in zip(*rounds, strict=True)]
    print(f"time per layer: {' and '.join(times)}, ratio {median(b / a for a, b in rounds):.2f}")
