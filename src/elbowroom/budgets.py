"""`budget`: a block of PyTorch code under a ceiling."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, ParamSpec, Self, TypeVar

from elbowroom.core.calls import Call
from elbowroom.core.errors import BadType, BadValue, BudgetExceeded, MissingFramework
from elbowroom.core.frameworks import disabled, require_torch
from elbowroom.core.scopes import decorate
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Size, parse_limit, parse_size
from elbowroom.core.tracebacks import hide_our_frames
from elbowroom.report.record import Report

if TYPE_CHECKING:
    import torch

    from elbowroom.torch.blocks import Block

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Exit:
    """`__exit__`, as a function of the engine's. Ctrl-C can stop a Python one before it begins."""

    def __get__(self, fit: Budget | None, owner: type | None = None) -> Callable[..., None]:
        if fit is None:
            return _leave
        if sys.modules.get("torch") is not None and not disabled():
            with suppress(MissingFramework):
                require_torch()
                from elbowroom.torch.engine import native

                return partial(native().leave, id(fit))
        return partial(_leave, fit)


class Budget:
    """A reusable context manager and decorator. Make one with `budget`.

    Each entry is a *block*, which may hold one step or a whole loop. A block manages the thread
    that entered it, and inside another block both ceilings hold. A graph may outlive its block: its
    backward is then exact, but has no ceiling.

    A `limit` also covers the step of an optimizer whose gradients the block made, inside the block
    or after it; `extra` covers only one inside. Gradients that were scaled or copied count as the
    block's until a backward runs outside any block. That step either updates every weight, or
    raises `BudgetExceeded` and changes nothing. To try it again with more room, put a block with
    that limit around it.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.report = Report()
        """What the last block did."""

    @property
    def detail(self) -> bool:
        """As the argument of `budget`. A change applies from the next block."""
        return self._settings.detail

    @detail.setter
    def detail(self, detail: bool) -> None:
        if not isinstance(detail, bool):
            raise BadType(f"detail is True or False, not {detail!r}.")
        self._settings.detail = detail

    def __enter__(self) -> Self:
        try:  # Ctrl-C could stop any call after this one, and leave the block open
            open_block(self._settings, id(self), partial(setattr, self, "report"))
        except BudgetExceeded as error:
            hide_our_frames(error)
            raise
        return self

    if TYPE_CHECKING:

        def __exit__(self, kind: type[BaseException] | None, *_: object) -> None: ...

    else:
        __exit__ = _Exit()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        return decorate(function, self, "a budget")

    def manage(self, *things: torch.nn.Module | torch.optim.Optimizer) -> None:
        """Let the frozen weights of modules, and the state of optimizers, wait in the tier.

        This needs `offload`, and does nothing under `extra`, which does not count them. They move
        only when room is short, and come back for any use, also outside a block or after the budget
        is gone. Tied weights stay tied. `torch.save`, safetensors and `save_pretrained` fetch one
        tensor at a time, so saving stays under the limit. Trained weights, gradients, buffers,
        shared memory and tensors of up to 64 KiB or `min_size` never move.

        | After | A managed tensor stays in memory |
        |---|---|
        | `.numpy()`, `pickle`, `deepcopy` | While the array lives, or the copy is being made |
        | A view or `state_dict` taken before `manage` | While that lives |
        | `untyped_storage()` or an alias's address, between steps | Until the next step |
        | `data_ptr()`, `tolist()`, a raw kernel, a CUDA graph's capture | For good |

        The tier has the only copy, so each write to a disk is read back and compared. A read that
        fails three times raises `CannotRecompute`; a checkpoint can be loaded over it. A signal's
        handler waits for a transfer or an optimizer's step to end, unless Ctrl-C comes twice.

        Raises:
            ValueError: FSDP, DeepSpeed or `DTensor` shards the tensors, and moves them itself.
        """
        if not disabled():
            _watch_optimizers()
            from elbowroom.torch import managed

            managed.manage(self._settings, things)

    def _manage_found(self, things: Iterable[object]) -> None:
        """As `manage`, but what cannot be managed is passed over."""
        if self._settings.offload is not None and not disabled():
            _watch_optimizers()
            from elbowroom.torch import managed

            managed.manage(self._settings, list(things), strict=False)

    def _manage_all(self) -> None:
        """Every module that is built from now on, and every optimizer that steps."""
        if self._settings.offload is not None and not disabled():
            from elbowroom.torch import managed

            managed.manage_all(self._settings)

    def _made_by(self, prefix: str, **more: bool) -> Self:
        """Advice shows its changes as calls that begin like this, and have these arguments too."""
        self._settings.call = self._settings.call and self._settings.call.by(prefix, more)
        return self

    def _expect_update(self) -> None:
        """The optimizer steps inside its blocks, so refusals count it under `extra` too."""
        self._settings.has_update = True

    def _for_inference(self) -> Budget | None:
        """The same limit with a report of its own. `extra` is for a training step alone."""
        settings = replace(self._settings, detail=False, trains=False)
        return Budget(settings) if settings.extra is None else None

    def __repr__(self) -> str:
        return f"Budget({self._settings})"


def budget(
    limit: Size | None = None,
    *,
    extra: Size | None = None,
    device: str | int | torch.device | None = None,
    min_size: Size | None = None,
    offload: str | os.PathLike[str] | None = None,
    offload_limit: Size | None = None,
    detail: bool = False,
    exact: bool = True,
) -> Budget:
    """Run PyTorch code within a ceiling, by evicting saved activations and recomputing them.

    Unless `extra` is given, what the device can give is a ceiling too. On a CPU that is the
    available memory, within any cgroup limit. While a block with a `limit` is open on CUDA, the
    process's memory fraction is lowered to it.

    Args:
        limit: Ceiling on all that this process holds on the device: reserved bytes on a GPU, the
            resident size on a CPU. A size such as "20GB", or a share of the device such as "90%".
        extra: Instead of `limit`, a ceiling on the tensor bytes that the block adds, gradients and
            workspaces included. On a CPU it is counted for each thread, and freeing an older tensor
            adds no room.
        device: "cpu", "cuda", "cuda:1", an index or a `torch.device`. Tensors elsewhere are left
            alone. Default: the first GPU that the block computes on. Beside a GPU, work on the CPU
            is limited only from the first tensor that is saved for backward.
        min_size: Tensors at or under this size are never evicted. Default: 0.
        offload: Where tensors may wait, if that is cheaper than recomputing them or they cannot be
            recomputed: "host" for a GPU's pinned host memory, or a folder that exists. On a CPU the
            folder has to be on a disk, not tmpfs. The file there has no name, is private, stays out
            of the page cache, and keeps its largest size while the budget lives. Ranks can share
            the folder.
        offload_limit: The most bytes to offload. Default: what the disk has free, less 1 GiB or a
            twentieth of it; or half of the host's free memory, over `LOCAL_WORLD_SIZE`.
        detail: Also record modules, source lines and a trace for the report. This slows the
            step. The trace is dropped if its memory would crowd the step out.
        exact: False allows sums in another order where there is no room otherwise, so that the
            logits of a large vocabulary need never be whole. The head's gradients then differ by
            about 1e-6 in float32, and by one rounding in bfloat16. Nested budgets all have to allow
            it.
    """
    if callable(limit):
        raise BadType("a budget decorates with its parentheses: write @budget() or @budget(size).")
    if limit is not None and extra is not None:
        raise BadValue(
            "give either limit or extra, not both: limit counts all that the process holds, "
            "and extra only what the block adds."
        )
    if isinstance(extra, str) and "%" in extra:
        raise BadValue(f"cannot read {extra!r} as a size. Only limit takes a percentage.")
    if not isinstance(exact, bool):
        raise BadType(f"exact is True or False, not {exact!r}.")
    if offload is None and offload_limit is not None:
        raise BadValue(
            'offload_limit needs a place to offload to: give offload a folder, or "host".'
        )
    settings = Settings(
        limit=None if limit is None else parse_limit(limit),
        extra=None if extra is None else parse_size(extra),
        min_size=0 if min_size is None else parse_size(min_size),
        offload=None if offload is None else _place(offload),
        offload_limit=None if offload_limit is None else parse_size(offload_limit),
        exact=exact,
    )
    if device is not None and not disabled():
        require_torch()
        from elbowroom.torch.targets import device_name

        settings.device = device_name(device)
    if sys.modules.get("torch") is not None and not disabled():
        with suppress(MissingFramework):
            _watch_optimizers()  # the first block may be in the closure of a step
    sizes = {"limit": limit, "extra": extra, "min_size": min_size, "offload_limit": offload_limit}
    fit = Budget(settings)
    fit.detail = detail
    settings.call = _call(settings, sizes)
    return fit


def _call(settings: Settings, sizes: dict[str, Size | None]) -> Call:
    """Sizes stay as the user wrote them."""
    shown: dict[str, str | int | bool] = {}
    for name, size in sizes.items():
        if size is not None:
            shown[name] = size if isinstance(size, str) else parse_size(size)
    for name, place in {"device": settings.device, "offload": settings.offload}.items():
        if place is not None:
            shown[name] = str(place)
    shown |= {"detail": True} if settings.detail else {}
    return Call(shown if settings.exact else shown | {"exact": False})


def _place(offload: object) -> Literal["host"] | Path:
    forms = 'offload is a folder on a disk, or "host" for pinned host memory'
    if not isinstance(offload, str | os.PathLike):
        raise BadType(f"{forms}, not {offload!r}.")
    name = os.fsdecode(offload)
    if isinstance(offload, str) and name.strip().lower() == "host":
        return "host"
    folder = os.path.abspath(os.path.expanduser(name if os.path.isdir(name) else name.strip()))
    if not disabled():
        if not (name.strip() and os.path.isdir(folder)):
            raise BadValue(f"{forms}, and there is no folder {folder if name.strip() else name!r}.")
        from elbowroom.devices.disks import check_folder

        check_folder(Path(folder))
    return Path(folder)


def open_block(
    settings: Settings, owner: int = 0, on_close: Callable[[Report], None] | None = None
) -> Block | None:
    """Start to manage this thread. None if budgets are switched off."""
    if disabled() and not _is_open(owner):  # its exit would be taken for the outer block's
        return None
    _watch_optimizers()
    from elbowroom.torch import managed
    from elbowroom.torch.blocks import Block

    managed.refresh()
    return Block(settings, owner, on_close).open()


def _watch_optimizers() -> None:
    require_torch()
    from elbowroom.torch import optimizers

    optimizers.watch()


def _is_open(owner: int) -> bool:
    blocks = sys.modules.get("elbowroom.torch.blocks")
    return bool(owner and blocks and any([one.owner == owner for one in blocks.open_blocks()]))


def _leave(fit: Budget, kind: type[BaseException] | None, *_: object) -> None:
    if _is_open(id(fit)):
        from elbowroom.torch.engine import native

        native().leave(id(fit), kind)
