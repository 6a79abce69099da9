"""The record of one call, and running it again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from elbowroom.core.errors import CannotRecompute
from elbowroom.torch.ambient import State
from elbowroom.torch.calls import Form, results
from elbowroom.torch.layouts import Layout
from elbowroom.torch.operators import Traits
from elbowroom.torch.randomness import Draw

SCRATCH = -1
"""In place of a tensor that the call writes and no result depends on."""

Source = int | UntypedStorage
"""An index into the recipe's inputs, `SCRATCH`, or a private copy."""


@dataclass(slots=True)
class Record:
    traits: Traits
    form: Form
    operands: list[tuple[Source, Layout]]
    ambient: State
    draw: Draw | None
    trifles: list[UntypedStorage]
    """Inputs so small that keeping them is better than losing the recipe with them."""
    made: list[tuple[int, int, tuple[int, ...]]]
    """For each new storage: its place among the returned tensors, its bytes, and its strides."""

    def arguments(self, inputs: list[UntypedStorage], device: torch.device) -> tuple[Any, Any]:
        tensors = []
        for source, layout in self.operands:
            if source == SCRATCH:
                tensors.append(torch.zeros(layout.shape, dtype=layout.dtype, device=device))
            else:
                storage = inputs[source] if isinstance(source, int) else source
                tensors.append(layout.over(storage, layout.requires_grad))
        return self.form.fill(tensors)

    def kernel(self) -> Callable[[Any, Any], Any]:
        operator, draw = self.traits.operator, self.draw

        def plain(args: Any, kwargs: Any) -> Any:
            return operator(*args, **kwargs)

        return plain if draw is None else lambda args, kwargs: draw.again(plain, args, kwargs)

    def new_tensors(self, returned: Any) -> list[Tensor]:
        tensors = results(returned)
        for place, nbytes, strides in self.made:
            found = tensors[place] if place < len(tensors) else None
            if found is None or (found.untyped_storage().nbytes(), found.stride()) != (
                nbytes,
                strides,
            ):
                raise CannotRecompute(
                    f"{self.traits.operator} laid out its result differently when it was run "
                    "again, so the result cannot be trusted. Please report this."
                )
        return [tensors[place] for place, _, _ in self.made]
