"""What autograd keeps in place of a saved tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor, UntypedStorage

from elbowroom.planning.values import Slot, nothing
from elbowroom.torch import private
from elbowroom.torch.layouts import Layout, layout_of
from elbowroom.torch.private import version


class Handle:
    """Holds the very tensor that plain autograd would, until its storage is to be evicted.

    From then on it holds a layout, and an empty tensor that shares the version counter.
    """

    __slots__ = (
        "__weakref__",
        "graph",
        "layout",
        "number",
        "original",
        "position",
        "slot",
        "tensor",
        "version",
    )

    def __init__(self, tensor: Tensor, original: bool, graph: Any = None, number: int = -1) -> None:
        self.tensor = tensor
        self.version = version(tensor)
        self.original = original
        """Plain autograd would hand back this very object. It does for inputs, not for results."""
        self.graph, self.number, self.position = graph, number, 0
        self.slot: Slot | None = None
        self.layout: Layout | None = None
        """Set while `tensor` is only the stand-in."""

    def join(self, slot: Slot) -> None:
        self.slot = slot
        slot.handles.append(ref(self))

    def follow(self, unpacked: Handle) -> None:
        """If this tensor is autograd's copy of what `unpacked` holds, hold the original instead.

        A backward that builds a graph saves its inputs again, and plain PyTorch makes no such copy.
        """
        ours, theirs = self.tensor, unpacked.tensor
        if (
            self.original
            and unpacked.original
            and ours.grad_fn is theirs.grad_fn
            and ours.untyped_storage() is theirs.untyped_storage()
            and layout_of(ours) == layout_of(theirs)
            and self.version == unpacked.version
        ):
            self.tensor = theirs

    def let_go(self, storage: UntypedStorage) -> Callable[[], Tensor | None]:
        """Stop holding the storage. Returns a weak reference to the tensor, for `take_back`."""
        tensor = self.tensor
        if self.layout is not None:
            return nothing
        if tensor.untyped_storage() is not storage:  # the program has assigned to its `.data`
            self.slot = None
            return nothing
        self.layout = layout_of(tensor)
        if not self.original:  # nobody else has this alias
            private.hollow(tensor)
            return nothing
        self.tensor = private.with_version_of(
            tensor, private.shared_empty(tensor.dtype, tensor.device)
        )
        return ref(tensor)

    def take_back(self, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.layout, self.tensor = None, tensor

    def over(self, storage: UntypedStorage, layout: Layout) -> Tensor:
        return private.with_version_of(self.tensor, layout.over(storage))

    def modified(self) -> RuntimeError:
        """The error of autograd's version check, which it skips for a tensor from hooks."""
        what = self.layout or f"{self.tensor.dtype}{list(self.tensor.size())}"
        return RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: [{str(what).removeprefix('torch.')}] is at version "
            f"{version(self.tensor)}; expected version {self.version} instead. Hint: enable "
            "anomaly detection to find the operation that failed to compute its gradient, with "
            "torch.autograd.set_detect_anomaly(True)."
        )


def release(handles: list[Handle], storage: UntypedStorage) -> bool:
    """Have the handles let go of a storage, unless some other tensor holds it too."""
    tensors = [handle.let_go(storage) for handle in handles]
    if not private.holders(storage):
        return True
    for handle, tensor in zip(handles, tensors, strict=True):
        handle.take_back(tensor())
    return False
