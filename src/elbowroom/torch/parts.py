"""The tensors of modules and optimizers, found without running any code of the user's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from elbowroom.torch import private

_SHARDING = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed.tensor": "FSDP2 or tensor parallelism (DTensor)",
    "deepspeed": "DeepSpeed",
}
"""By the packages of their classes. They move and free weights and state themselves."""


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


def innermost(thing: nn.Module | Optimizer) -> list[Any]:
    """Accelerate, Lightning and `ZeroRedundancyOptimizer` wrap the optimizer that has the state."""
    if not isinstance(thing, Optimizer) or sharder_among([thing]):
        return [thing]
    inner = [one for one in vars(thing).values() if isinstance(one, Optimizer) and one is not thing]
    return [found for one in inner for found in innermost(one)] or [thing]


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


def sharder_of(thing: object) -> str | None:
    parts = [thing]
    if isinstance(thing, nn.Module):
        parts += [*modules_in(thing), *parameters_in(thing)]
    elif isinstance(thing, Optimizer):
        parts += weights_of(thing)
    return sharder_among(parts)


def sharder_among(parts: list[Any]) -> str | None:
    if any([isinstance(one, Tensor) and "ds_id" in vars(one) for one in parts]):
        return _SHARDING["deepspeed"]
    homes = {base.__module__ for kind in set(map(type, parts)) for base in kind.__mro__}
    found = [name for top, name in _SHARDING.items() for home in homes if home.startswith(top)]
    return found[0] if found else None
