"""The record of one call, and running it again."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from elbowroom.core.errors import CannotRecompute
from elbowroom.planning.trace import Need
from elbowroom.torch.ambient import State
from elbowroom.torch.calls import Form, results
from elbowroom.torch.layouts import Layout
from elbowroom.torch.operators import Traits
from elbowroom.torch.randomness import Draw

SCRATCH = -1
"""In place of a tensor that the call writes and no result depends on."""
BLANK = -2
"""In place of a tensor whose data the call does not read."""

Source = int | UntypedStorage
"""An index into the recipe's inputs, `SCRATCH`, `BLANK`, or a private copy."""


class Record(NamedTuple):
    traits: Traits
    form: Form
    operands: list[tuple[Source, Layout]]
    ambient: State
    draw: Draw | None
    trifles: list[UntypedStorage]
    """Inputs so small that keeping them is better than losing the recipe with them."""
    made: list[tuple[int, int, tuple[int, ...]]]
    """For each new storage: its place among the returned tensors, its bytes, and its strides."""
    need: Need

    def arguments(
        self, inputs: list[UntypedStorage], device: torch.device
    ) -> tuple[Any, Any, list[Tensor]]:
        """The positional and the named arguments, and the tensors among them."""
        tensors = []
        for source, layout in self.operands:
            if not isinstance(source, int):
                tensor = layout.over(source, layout.requires_grad)
            elif source >= 0:
                tensor = layout.over(inputs[source], layout.requires_grad)
            elif source == SCRATCH:
                tensor = torch.zeros(layout.shape, dtype=layout.dtype, device=device)
            else:
                tensor = torch.empty_strided(*layout[1:3], dtype=layout.dtype, device=device)
            tensors.append(tensor)
        return *self.form.fill(tensors), tensors

    def run(self, args: Any, kwargs: Any) -> Any:
        if self.draw is None:
            return self.traits.call(*args, **kwargs)
        return self.draw.again(lambda args, kwargs: self.traits.call(*args, **kwargs), args, kwargs)

    def new_tensors(self, returned: Any) -> list[Tensor]:
        tensors = [returned] if type(returned) is Tensor else results(returned)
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
