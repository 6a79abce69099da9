"""Saving and restoring all the state that a training step can change.

Nothing leads from a step to what it trains, so that is looked for in the whole process.
"""

from __future__ import annotations

import random
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elbowroom.core.objects import instances, thawed, untracked
from elbowroom.devices.adapters import family
from elbowroom.torch import private
from elbowroom.torch.tools.stash import Stash, Stashed
from elbowroom.torch.tools.threads import training_alone

_HOLDERS = nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler
_SAVED = Tensor, dict, list, tuple, deque, set
_WRAPPERS = "torch.nn.parallel", "torch.distributed.fsdp.fully_sharded_data_parallel"
"""Their attributes describe state in C++ and on other ranks, which cannot be put back."""


def everything(*classes: type) -> list[Any]:
    """The live instances of these classes and their subclasses."""
    return instances(family(classes))


class Snapshot:
    """Modules, trained tensors, optimizers, schedulers, scalers, averages and generators."""

    def __init__(self, stash: Stash, optimizer: Optimizer | None = None) -> None:
        """Of one optimizer and its weights, or else of all in the process."""
        self._stash = stash
        self._saved: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        numpy = sys.modules.get("numpy.random")
        sources = (random.Random, numpy.RandomState, numpy.Generator) if numpy else (random.Random,)
        accesses: list[Access] = []
        todo: list[object] = []
        things: list[Any] = [optimizer]
        self._packages = set() if optimizer is None else _packages_of(optimizer)
        if optimizer is None:
            accesses += generators().values()
            with thawed():
                todo += _copies_of_weights()
                things = everything(Tensor, *_HOLDERS, *sources) + _other_holders()
                accesses += [(one.get_state, one.set_state) for one in untracked(torch.Generator)]
        self.optimizers = [one for one in things if isinstance(one, Optimizer)]
        with private.no_torch_function():
            self.weights = [one for one in things if isinstance(one, Tensor) and _is_weight(one)]
            todo += self.weights
            for thing in things:
                if isinstance(thing, sources):
                    accesses += _access(thing)
                elif not (
                    isinstance(thing, Tensor) or type(thing).__module__.startswith(_WRAPPERS)
                ):
                    self._undo.append(partial(_put_class, thing, type(thing)))
                    todo.append(vars(thing))
            self._undo += [partial(put, get()) for get, put in accesses]
            while todo:
                todo += self._save(todo.pop())
        self._saved.clear()

    def restore(self) -> None:
        try:
            self._undo_all()
        except KeyboardInterrupt:  # which may have left a tensor half written
            self._undo_all()
            raise

    def _undo_all(self) -> None:
        """One that fails does not stop the others."""
        with torch.no_grad(), private.no_torch_function(), ExitStack() as each:
            for undo in self._undo:
                each.callback(undo)

    def _save(self, thing: Any) -> Iterable[object]:
        """Tensors, and the containers that lead to them, go back in place. Returns its parts."""
        if type(thing) is torch.Generator and self._packages:
            self._undo.append(partial(thing.set_state, thing.get_state()))
        is_helper = _package(type(thing)) in self._packages and not issubclass(type(thing), _SAVED)
        if (is_helper or issubclass(type(thing), Optimizer)) and type(thing).__dictoffset__:
            return [vars(thing)]
        is_array = type(thing) is getattr(sys.modules.get("numpy"), "ndarray", None)
        if id(thing) in self._saved or not (is_array or issubclass(type(thing), _SAVED)):
            return ()
        self._saved[id(thing)] = thing
        if is_array:
            with suppress(TypeError, ValueError):  # no tensor has its dtype or its strides
                return [torch.from_numpy(thing)] if thing.flags.writeable else ()
            return ()
        if isinstance(thing, Tensor):
            return self._save_tensor(thing)
        if isinstance(thing, tuple):
            return thing
        contents = _contents(thing)
        for at in range(1, len(contents), 2) if isinstance(thing, dict) else ():
            if Stashed.suits(contents[at]):
                contents[at] = Stashed(self._stash, contents[at])
        self._undo.append(partial(_refill, thing, contents))
        return contents

    def _save_tensor(self, tensor: Tensor) -> list[object]:
        parts: list[object] = []
        if tensor.is_leaf and tensor.requires_grad:
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
            parts.append(tensor.grad)
        if is_lazy(tensor):
            self._undo.append(partial(_put_class, tensor, type(tensor)))
            self._undo.append(partial(_put_layout, tensor, tensor.data))
        elif private.is_strided(tensor) and not (tensor.is_nested or tensor.is_quantized):
            self._undo.append(self._stash.keep(tensor))
            self._undo.append(partial(_put_layout, tensor, tensor.data))
        elif tensor.is_sparse:  # as is the momentum of a sparse gradient
            self._undo.append(partial(tensor.copy_, tensor.detach().clone()))
        return parts + private.inner_tensors(tensor)


@contextmanager
def snapshot() -> Iterator[Snapshot]:
    """It is restored at the end, however that comes."""
    with ExitStack() as finish:
        finish.enter_context(training_alone())
        finish.callback((stash := Stash()).close)
        finish.callback((start := Snapshot(stash)).restore)
        yield start


def _packages_of(optimizer: Optimizer) -> set[str]:
    """Objects from these are its helpers, such as projectors and preconditioners."""
    states = [one for one in optimizer.state.values() if isinstance(one, dict)]
    classes = {type(optimizer), *[type(part) for state in states for part in state.values()]}
    return set(map(_package, classes)) - {"builtins", "torch"} | {"types"}


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _other_holders() -> list[Any]:
    """What a checkpoint would load, such as an average of the weights.

    Data loaders are left out, since their workers cannot go back.
    """
    loading = [cls for cls in family([object]) if "load_state_dict" in vars(cls)]
    classes = [cls for cls in family(loading) if not issubclass(cls, (*_HOLDERS, Iterable))]
    return [one for one in instances(classes) if hasattr(one, "__dict__")]


def _copies_of_weights() -> list[object]:
    """The lists and dictionaries of tensors that have one for each weight of some optimizer."""
    containers, found = instances([list, dict, OrderedDict]), list[object]()
    with private.no_torch_function():
        wanted = [shapes for one in everything(Optimizer) if (shapes := _shapes(_trained(one)))]
        for container in containers if wanted else ():
            values = container if type(container) is list else container.values()
            with suppress(RuntimeError):  # another thread is changing it
                if values and all(map(_is_dense, values)):
                    shapes = _shapes(values)
                    found += [container] * any([one <= shapes for one in wanted])
    return found


def _trained(optimizer: Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups", ())  # its constructor may have raised
    return [weight for group in groups for weight in group["params"] if weight.requires_grad]


def _shapes(tensors: Iterable[Tensor]) -> Counter[torch.Size]:
    return Counter([one.shape for one in tensors if _is_dense(one)])


def _is_dense(thing: Any) -> bool:
    if type(thing) in (Tensor, nn.Parameter):
        return not thing.is_nested and private.is_strided(thing)
    inner = private.inner_tensors(thing) if issubclass(type(thing), Tensor) else ()
    return any(map(_is_dense, inner)) and not thing.is_nested


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _put_class(thing: object, cls: type) -> None:
    """A lazy module or weight changes its class when it is first used."""
    if type(thing) is not cls:
        thing.__class__ = cls


def _put_layout(tensor: Tensor, before: Tensor) -> None:
    if not (tensor.dtype == before.dtype and tensor.is_set_to(before)):
        tensor.data = before


def _refill(container: Any, contents: list[Any]) -> None:
    """One that has not changed is left alone: it may be frozen, or in use on another thread."""
    contents = [one.restored() if type(one) is Stashed else one for one in contents]
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    if isinstance(container, list):
        container[:] = contents
        return
    if isinstance(container, deque | set):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
        return
    items = dict(zip(contents[::2], contents[1::2], strict=True))
    for key, value in items.items():
        container[key] = value
    for key in [key for key in container if key not in items]:
        del container[key]


def _contents(container: Any) -> list[Any]:
    return list(chain(*container.items()) if isinstance(container, dict) else container)


Access = tuple[Callable[[], Any], Callable[[Any], object]]
"""What gets a generator's state, and what sets it."""


def generators() -> dict[str, Access]:
    """The global ones."""
    found: dict[str, Access] = {
        "torch's generator": (torch.get_rng_state, torch.set_rng_state),
        "Python's generator": (random.getstate, random.setstate),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        found["the CUDA generators"] = torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all
    if numpy := sys.modules.get("numpy"):
        found["NumPy's generator"] = numpy.random.get_state, numpy.random.set_state
    return found


def _access(source: Any) -> list[Access]:
    if isinstance(source, random.Random):  # a subclass may have no state, as SystemRandom
        return [(source.getstate, source.setstate)] * (type(source) is random.Random)
    if bits := getattr(source, "bit_generator", None):
        return [(partial(getattr, bits, "state"), partial(setattr, bits, "state"))]
    return [(source.get_state, source.set_state)]
