"""What a budget adds to a step whose kernels cost next to nothing. Run: python bookkeeping.py"""

import time
from statistics import median

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import elbowroom as er
from elbowroom.torch.tools.meter import allocator_peak

LAYERS, ROUNDS = 200, 31
OPERATORS = 6 * LAYERS
"""Views aside: addmm and tanh forward; tanh_backward, two mm and a sum backward."""


class Forwarding(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(8, 8), nn.Tanh())))
    x = torch.randn(64, 8)

    def plain():
        model(x).sum().backward()
        model.zero_grad()

    def forwarding():
        with Forwarding():
            plain()

    half = allocator_peak(plain) // 2
    steps = {
        "plain": plain,
        "a dispatch mode that does nothing": forwarding,
        "loose, planned": er.budget(extra="1GB")(plain),
        "half, planned": er.budget(extra=half)(plain),
        "loose, first step": lambda: er.budget(extra="1GB")(plain)(),
        "half, first step": lambda: er.budget(extra=half)(plain)(),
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
            f"{name}: {median(seconds) / base:.2f}x plain, {added * 1e6:.1f} us more per operator"
        )
