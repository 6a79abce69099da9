"""Drawing the same random numbers twice, without disturbing the generator."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from elbowroom.core.errors import CannotRecompute
from elbowroom.torch.operators import Traits

Kernel = Callable[[Any, Any], Any]

_shared_generators = threading.RLock()


class Draw:
    """One operator's use of a generator.

    States are kept as generators, which take no tensor memory. Where the operator accepts one, it
    draws from a private copy, so that no other thread can come between the copy and the draw.
    """

    def __init__(self, traits: Traits, device: torch.device, args: Any, kwargs: Any) -> None:
        self._index = traits.arguments.get("generator")
        self._source: torch.Generator = traits.argument("generator", args, kwargs) or (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        self._before = self._after = self._source
        # A CPU thread that loads data draws from the default generator as a matter of course.
        self.repeats = (
            self._index is not None or device.type == "cuda" or threading.active_count() == 1
        )

    def first(self, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        with _shared_generators:
            self._before = self._source.clone_state()
            if self._index is None or threading.active_count() == 1:
                result = kernel(args, kwargs)
                self._after = self._source.clone_state()
            else:
                self._after = self._before.clone_state()
                result = kernel(*self._with(self._after, args, kwargs))
                self._source.set_state(self._after.get_state())
            return result

    def undo(self) -> None:
        """The operator failed, and will be tried again."""
        self._source.set_state(self._before.get_state())

    def again(self, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        if self._index is not None:
            return kernel(*self._with(self._before.clone_state(), args, kwargs))
        with _shared_generators:
            now = self._source.clone_state()
            try:
                self.undo()
                result = kernel(args, kwargs)
                if not torch.equal(self._source.get_state(), self._after.get_state()):
                    raise CannotRecompute(
                        "a random tensor cannot be recomputed: another thread drew from the "
                        "same generator meanwhile. Give that thread a generator of its own."
                    )
            finally:
                self._source.set_state(now.get_state())
            return result

    def _with(self, generator: torch.Generator, args: Any, kwargs: Any) -> tuple[Any, Any]:
        assert self._index is not None
        if self._index < len(args):
            return (*args[: self._index], generator, *args[self._index + 1 :]), kwargs
        return args, {**kwargs, "generator": generator}


def reset_after_fork() -> None:
    global _shared_generators
    _shared_generators = threading.RLock()
