"""What a budget adds to a step whose kernels cost next to nothing. Run: python bookkeeping.py"""

import time
from statistics import median

import torch
from torch import nn

import elbowroom as er
from elbowroom.torch.meter import allocator_peak

LAYERS, ROUNDS = 200, 21
OPERATORS = 6 * LAYERS
"""Views aside: addmm and tanh forward; tanh_backward, two mm and a sum backward."""

if __name__ == "__main__":
    torch.set_num_threads(1)
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(8, 8), nn.Tanh())))
    x = torch.randn(64, 8)

    def plain():
        model(x).sum().backward()
        model.zero_grad()

    steps = {
        "plain": plain,
        "loose": er.budget(extra="1GB")(plain),
        "half": er.budget(extra=allocator_peak(plain) // 2)(plain),
    }
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    base = median(times.pop("plain"))
    for name, seconds in times.items():
        added = (median(seconds) - base) / OPERATORS
        print(
            f"{name}: {median(seconds) / base:.1f}x plain, {added * 1e6:.0f} us more per operator"
        )
