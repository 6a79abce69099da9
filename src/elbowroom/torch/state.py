"""All that a training step can change: saving it, putting it back, and digesting it."""

from __future__ import annotations

import ctypes
import hashlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Snapshot:
    """A model, the global generators, and each optimizer as it was before its first step here."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._optimizers: list[Optimizer] = []
        self._undo: list[Callable[[], object]] = []
        for get, put in _generators().values():
            self._undo.append(partial(put, get()))
        for module in model.modules():
            self._undo.append(partial(setattr, module, "training", module.training))
            for name, buffer in module.named_buffers(recurse=False):
                self._undo.append(partial(setattr, module, name, buffer))
                self._save(buffer)
        for weight in model.parameters():
            self._save_weight(weight)

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        hook = register_optimizer_step_pre_hook(self._meet)
        try:
            yield
        finally:
            hook.remove()
            with torch.no_grad():
                for undo in self._undo:
                    undo()

    def digests(self, returned: object) -> dict[str, object]:
        """The state now, by name. Digests, so that comparing runs takes no room from the budget."""
        parts: dict[str, object] = {"the result": returned}
        for name, weight in self._model.named_parameters():
            parts |= {f"{name}.grad": weight.grad, name: weight}
        parts |= dict(self._model.named_buffers())
        parts |= {name: get() for name, (get, _) in _generators().items()}
        for number, optimizer in enumerate(self._optimizers, 1):
            parts[f"the state of optimizer {number}"] = list(optimizer.state.values())
        return {name: _digest(part) for name, part in parts.items()}

    def _meet(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in self._optimizers:
            return
        self._optimizers.append(optimizer)
        for table in (optimizer.state, *optimizer.state.values(), *optimizer.param_groups):
            self._undo += [table.clear, partial(table.update, dict(table))]
            for value in table.values():
                if isinstance(value, Tensor):
                    self._save(value)
        known = set(self._model.parameters())
        for group in optimizer.param_groups:
            for weight in set(group["params"]) - known:
                self._save(weight)

    def _save_weight(self, weight: Tensor) -> None:
        self._save(weight)
        self._undo.append(partial(setattr, weight, "grad", weight.grad))
        if weight.grad is not None:
            self._save(weight.grad)

    def _save(self, tensor: Tensor) -> None:
        copy = _local(tensor).to("cpu", copy=True)

        def put_back() -> None:
            if _digest(tensor) != _digest(copy):  # a needless write would bump its version
                _local(tensor).copy_(copy)

        self._undo.append(put_back)


def _generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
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
        dense = _local(value).to_dense().cpu().resolve_conj().resolve_neg().contiguous()
        raw = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b""
        return dense.dtype, dense.shape, hashlib.sha256(raw).digest()
    if isinstance(value, Mapping):
        return {key: _digest(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_digest(item) for item in value]
    if hasattr(value, "tobytes"):
        return value.tobytes()
    # Any other object is known by its type alone, since its text may hold its address.
    return repr(value) if isinstance(value, int | float | complex | str | bytes) else type(value)
