"""Loading the native engine: connecting it to Python, and testing it against this PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from elbowroom.core.errors import CannotBuild, CannotRecompute
from elbowroom.native import load
from elbowroom.torch import (
    compiled,
    costs,
    cuda,
    intents,
    operators,
    places,
    private,
    rows,
    saving,
    selftest,
)

_lock = threading.RLock()
_engine: Any = None
_failure: str | None = None


def native() -> Any:
    """The extension module, ready for use."""
    if _engine is None:
        _install(load())
    return _engine


def is_absent(tensor: torch.Tensor) -> bool:
    """Whether it has been put off, or waits in a tier. To ask for its storage would bring it."""
    return _engine is not None and (
        _engine.is_deferred(tensor) or _engine.is_stand_in(tensor) or _engine.is_away(tensor)
    )


def is_managed(tensor: torch.Tensor) -> bool:
    return _engine is not None and _engine.is_managed(tensor)


@contextmanager
def in_memory(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those that are managed stay in memory meanwhile, and operators that write them are heard."""
    if _engine is None or not _engine.any_managed():
        yield
        return
    with _engine.Use(tensors) as use, private.heard():
        use.bring()
        yield


@private.never_compiled
def _install(module: Any) -> None:
    global _engine, _failure
    with _lock:
        if _engine is None and _failure is None:
            try:
                module.install(
                    shield=_shield,
                    tensor=torch.Tensor,
                    parameter=torch.nn.Parameter,
                    saving=partial(saving.how_saved, module),
                    addresses=partial(saving.kept_addresses, module),
                    is_capturing=cuda.is_capturing,
                    place=places.Places(module.meet_weight).here,
                    intent=intents.of_caller,
                    main_thread=threading.main_thread().ident,
                    cannot_recompute=CannotRecompute,
                    operators=operators.OPERATORS,
                    rows=rows.ROW_OPERATORS,
                    seconds=costs.SECONDS_PER_ELEMENT,
                )
                selftest.run(module)
            except Exception as error:
                _failure = str(error).partition("\n")[0] or repr(error)
            else:
                _engine = module
                compiled.watch(module)
    if _failure is not None:
        raise CannotBuild(
            f"the engine does not work with torch {torch.__version__}: {_failure}. Upgrade "
            "elbowroom, or set ELBOWROOM_DISABLE=1 to run without budgets."
        )


@private.never_compiled
def _shield(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """The engine calls Python only through this, often from inside a kernel."""
    with private.no_torch_function():
        return function(*args, **kwargs)
