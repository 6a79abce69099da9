"""The small transformer that the demo trains, and its training loop."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from elbowroom.torch.targets import device_name
from elbowroom.torch.tools.meter import allocator_peak

_LAYERS, _WIDTH, _HEADS, _VOCABULARY, _LENGTH = 12, 128, 4, 256, 128
_BATCH = {"cpu": 16, "cuda": 256}
_STEPS = 4


@dataclass
class Outcome:
    peak: int
    seconds: float
    gradients: list[Tensor]

    def same_gradients(self, other: Outcome) -> bool:
        return all(map(torch.equal, self.gradients, other.gradients))


class Trial:
    def __init__(self, device: str | None) -> None:
        self.device = device_name(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._batch = _BATCH[self.device.partition(":")[0]]
        self.description = (
            f"Training a {_LAYERS}-layer transformer with dropout for {_STEPS} steps of "
            f"{self._batch} x {_LENGTH} tokens, on {self.device}."
        )
        if self.device != "cpu":  # or plain would differ from itself
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    def train(
        self, scope: AbstractContextManager[object], progress: Callable[[str], None]
    ) -> Outcome:
        """The first step is measured for memory, and the others for time."""
        torch.manual_seed(0)
        model = _model().to(self.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(tokens: Tensor) -> None:
            with scope:
                logits = model(tokens[:, :-1]).flatten(0, 1)
                torch.autograd.backward(
                    nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
                )

        outcome, times = Outcome(0, 0.0, []), []
        for number in range(_STEPS):
            progress(f"step {number + 1} of {_STEPS}")
            tokens = torch.randint(_VOCABULARY, (self._batch, _LENGTH + 1), device=self.device)
            start = time.perf_counter()
            if number:
                step(tokens)
            else:
                outcome.peak = allocator_peak(partial(step, tokens), self.device)
            outcome.gradients += [p.grad.cpu() for p in model.parameters() if p.grad is not None]
            times.append(time.perf_counter() - start)
            optimizer.step()
            optimizer.zero_grad()
        outcome.seconds = min(times[1:])
        return outcome


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.mix = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


def _model() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(_VOCABULARY, _WIDTH),
        *(_Block() for _ in range(_LAYERS)),
        nn.LayerNorm(_WIDTH),
        nn.Linear(_WIDTH, _VOCABULARY),
    )
