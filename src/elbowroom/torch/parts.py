"""The tensors of modules and optimizers, found without running any code of the user's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from elbowroom.torch import private


def modules_in(root: nn.Module) -> Iterator[nn.Module]:
    seen, todo = {id(root)}, [root]
    while todo:
        yield (module := todo.pop())
        children = [one for one in private.children_of(module).values() if one is not None]
        todo += [one for one in children if id(one) not in seen][::-1]
        seen.update(map(id, children))


def parameters_in(root: nn.Module) -> list[Tensor]:
    every = [one for module in modules_in(root) for one in private.parameters_of(module).values()]
    return [one for one in every if one is not None]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in vars(optimizer).get("param_groups", ()) for one in group["params"]]


def state_of(optimizer: Optimizer, weights: Iterable[Tensor]) -> list[Tensor]:
    """The dense tensors in the state of these weights."""
    todo: list[Any] = [optimizer.state.get(weight) for weight in weights]
    found = []
    for thing in todo:
        if isinstance(thing, Tensor):
            found += private.dense_parts(thing)
        elif isinstance(thing, dict | list | tuple):
            todo += thing.values() if isinstance(thing, dict) else thing
    return found
