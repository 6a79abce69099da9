"""Saving, restoring and hashing all the state that a training step can change."""

from __future__ import annotations

import ctypes
import dataclasses
import gc
import hashlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elbowroom.core.errors import BadValue
from elbowroom.torch import private


class Snapshot:
    """A model, what trains it, and the global generators."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._optimizers: list[Optimizer] = []
        self._saved: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        for get, put in generators().values():
            self._undo.append(partial(put, get()))
        for name, weight in [*model.named_parameters(), *model.named_buffers()]:
            if is_lazy(weight):
                raise BadValue(f"{name} is not initialized yet: run the model once before verify.")
        for module in model.modules():
            self._undo.append(partial(setattr, module, "training", module.training))
            self._save(private.buffers(module))
        self._save(list(model.parameters()))
        self._find_trainers()

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        with ExitStack() as finish:
            finish.callback(self._restore)
            hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self._meet(optimizer))
            finish.callback(hook.remove)
            yield

    def digests(self, returned: object) -> dict[str, object]:
        """The state now, by name. Digests, so that comparing runs takes no room from the budget."""
        parts: dict[str, object] = {"the result": returned}
        names: dict[Tensor, str] = {weight: name for name, weight in self._model.named_parameters()}
        for number, optimizer in enumerate(self._optimizers, 1):
            parts[f"the state of optimizer {number}"] = list(optimizer.state.values())
            for index, weight in enumerate(_weights(optimizer)):
                names.setdefault(weight, f"weight {index} of optimizer {number}")
        for weight, name in names.items():
            parts |= {f"{name}.grad": weight.grad, name: weight}
        parts |= dict(self._model.named_buffers())
        parts |= {name: get() for name, (get, _) in generators().items()}
        return {name: _digest(part) for name, part in parts.items()}

    def _find_trainers(self) -> None:
        """Nothing leads from a model to its optimizers, schedulers and scalers."""
        kinds = (Optimizer, LRScheduler, torch.amp.GradScaler)
        found = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
        weights = set(self._model.parameters())
        for thing in found:
            if isinstance(thing, Optimizer) and not weights.isdisjoint(_weights(thing)):
                self._meet(thing)
        for thing in found:
            trains_ours = vars(thing).get("optimizer") in self._optimizers
            if trains_ours or isinstance(thing, torch.amp.GradScaler):
                self._save(vars(thing))

    def _meet(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            self._save([optimizer.state, optimizer.param_groups])

    def _save(self, thing: object) -> None:
        """Tensors, and the dicts and lists that lead to them, are put back in place."""
        if id(thing) in self._saved or not isinstance(thing, Tensor | dict | list):
            return
        self._saved[id(thing)] = thing
        if isinstance(thing, Tensor):
            if not thing.is_meta:
                self._undo.append(partial(_put_back, thing, _local(thing).to("cpu", copy=True)))
            if thing.is_leaf and thing.requires_grad:
                self._undo.append(partial(setattr, thing, "grad", thing.grad))
                self._save(thing.grad)
            return
        self._undo.append(partial(_refill, thing, thing.copy()))
        for item in thing.values() if isinstance(thing, dict) else thing:
            self._save(item)

    def _restore(self) -> None:
        with torch.no_grad(), ExitStack() as each:  # one that fails does not stop the others
            for undo in self._undo:
                each.callback(undo)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())  # its constructor may have raised
    return [weight for group in groups for weight in group["params"]]


def _put_back(tensor: Tensor, copy: Tensor) -> None:
    if _local(tensor).shape != copy.shape:
        tensor.data = copy.to(tensor.device, copy=True)
    elif _digest(tensor) != _digest(copy):  # a needless write would bump its version
        _local(tensor).copy_(copy)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    found: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "torch's generator": (torch.get_rng_state, torch.set_rng_state),
        "Python's generator": (random.getstate, random.setstate),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        found["the CUDA generators"] = torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all
    if numpy := sys.modules.get("numpy"):
        found["NumPy's generator"] = numpy.random.get_state, numpy.random.set_state
    return found


def _local(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor, or else the tensor."""
    local: Tensor = getattr(tensor, "to_local", lambda: tensor)()
    return local.detach()


def _digest(value: Any) -> object:
    if isinstance(value, Tensor):
        if value.is_meta:
            return value.dtype, value.shape
        dense = _local(value).to_dense().cpu().resolve_conj().resolve_neg().contiguous()
        raw = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b""
        return dense.dtype, dense.shape, hashlib.sha256(raw).digest()
    if isinstance(value, Mapping):
        return {key: _digest(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_digest(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [_digest(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if hasattr(value, "tobytes"):
        return value.tobytes()
    if isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    # The text of any other object may hold its address, and its attributes may lead anywhere.
    attributes = getattr(value, "__dict__", {}).values()
    return type(value), [_digest(item) for item in attributes if isinstance(item, Tensor | float)]
