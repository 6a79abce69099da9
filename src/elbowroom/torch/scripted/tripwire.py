"""Running a backward with no dispatch mode, and putting the mode back if Python turns up.

A bare backward is taken to run PyTorch's own kernels, which write nothing that was saved. Any call
to PyTorch from Python, as from a hook that was not there when the step was traced, ends that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from elbowroom.torch import private
from elbowroom.torch.formulas import Detours, nodes_below
from elbowroom.torch.operators import MODE_SENSITIVE_NODES


class Tripwire(private.Tripwire):
    def __init__(
        self, mode: private.Mode, detours: Detours, roots: Any, stop: Callable[[], None]
    ) -> None:
        self._mode, self._detours, self._roots, self._stop = mode, detours, roots, stop
        self._undo = ExitStack()
        self._awake = False

    @contextmanager
    def laid(self) -> Iterator[None]:
        with self._undo, self:
            self._undo.callback(private.reinstall_mode, self._mode)
            private.remove_mode()
            yield

    def _wake(self) -> None:
        """Autograd resets the stack of modes for each node, so each has to put ours back."""
        if not self._awake:
            self._awake = True
            self._stop()
            for node in nodes_below(self._roots):
                self._undo.callback(node.register_prehook(self._resume).remove)
            self._undo.enter_context(self._detours.during_backward(self._roots))

    @private.never_compiled
    def trip(self) -> None:
        with private.no_torch_function():
            self._wake()
        if type(private.running_node()).__name__ not in MODE_SENSITIVE_NODES:
            self._resume(None)

    @private.never_compiled
    def _resume(self, gradients: object) -> None:
        private.reinstall_mode(self._mode)
