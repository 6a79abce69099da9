"""Compiled blocks among eager code, under a budget, checked with `er.verify`.

    python examples/compiled.py

On a CPU, `torch.compile` needs a C++ compiler.
"""

import torch
from torch import nn

import elbowroom as er


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x))


def main():
    layers = []
    for _ in range(8):
        layers += [torch.compile(Block(64)), nn.Softsign(), nn.GELU(), nn.Dropout(0.1)]
    model, batch = nn.Sequential(*layers), torch.randn(4096, 64)

    def step():
        model(batch).square().mean().backward()

    verdict = er.verify(step, model, er.budget(extra="40MB"))
    print(verdict, verdict.report, sep="\n")


if __name__ == "__main__":
    main()
