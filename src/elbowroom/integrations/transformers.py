"""`apply_budget`: a Transformers `Trainer` under a budget."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from elbowroom.budgets import Budget
from elbowroom.core.errors import BadType, BadValue, MissingFramework
from elbowroom.core.frameworks import disabled
from elbowroom.core.sizes import Size
from elbowroom.integrations.steps import as_budget, wrap

if TYPE_CHECKING:
    import torch
    from transformers import Trainer

__all__ = ["apply_budget"]


def apply_budget(
    trainer: Trainer,
    limit: Size | Budget | None = None,
    *,
    extra: Size | None = None,
    device: str | int | torch.device | None = None,
    min_size: Size | None = None,
    offload: str | PathLike[str] | None = None,
    offload_limit: Size | None = None,
    detail: bool = False,
    exact: bool = True,
    keep_checkpointing: bool = False,
) -> Budget:
    """Run each `training_step` of `trainer` under a budget, and return the budget.

    A block is the forward and backward of one micro-batch. A `limit` also covers the optimizer's
    step, and `evaluate` and `predict` with their generation, which leave the report alone. Saving
    and resuming are outside it. With `offload`, it manages the trainer's models and optimizer. A
    second call replaces the first one's budget.

    If the model checkpoints its layers, the budget watches one micro-batch, and then takes that job
    over without changing any setting. It logs once whether it did. Checkpointing stays on if:

    - A layer makes a tensor that cannot be recomputed or evicted, as `topk` or a custom kernel
      does.
    - A layer's weights, buffers or attributes change in the step, as with batch norm or FSDP.
    - A tensor that a layer saved is overwritten, or a second run might not repeat the first.
    - The checkpoint is reentrant, selective or offloading, or the layers are compiled or under
      other saved-tensor hooks.

    A layer is watched again when one of its modules is replaced or changes mode.

    Args:
        trainer: A `Trainer`, or an instance of a subclass such as TRL's.
        limit: As for `er.budget`, or a ready budget. Each keyword of `er.budget` is taken too.
        keep_checkpointing: Leave checkpointing to run as it is. Give it if a layer does one of
            those things only in a rare branch, or needs to run twice for Python state that the
            watch cannot see: outside its modules, over three levels deep, or in an array of over 64
            KiB.

    Raises:
        ValueError: The trainer would use `DataParallel`.
    """
    try:
        from transformers import Trainer
    except ImportError as error:
        raise MissingFramework(
            "Transformers is not installed, or cannot be imported. "
            'Install it with: pip install "transformers[torch]"'
        ) from error
    if not isinstance(trainer, Trainer):
        raise BadType(
            f"apply_budget takes a transformers.Trainer first, not {type(trainer).__name__}. "
            "In a loop of your own, put `with er.budget(...):` around the step."
        )
    if not isinstance(keep_checkpointing, bool):
        raise BadType(f"keep_checkpointing is True or False, not {keep_checkpointing!r}.")
    fit = as_budget(
        "apply_budget(trainer, ",
        {"keep_checkpointing": keep_checkpointing},
        limit,
        extra=extra,
        device=device,
        min_size=min_size,
        offload=offload,
        offload_limit=offload_limit,
        detail=detail,
        exact=exact,
    )
    if trainer.args.n_gpu > 1 and not disabled():
        raise BadValue(
            f"this Trainer would use DataParallel on {trainer.args.n_gpu} GPUs, whose threads a "
            "budget does not manage. Start it with torchrun, or show it one GPU with "
            "CUDA_VISIBLE_DEVICES."
        )
    takeover = None
    if not (keep_checkpointing or disabled()):
        from elbowroom.integrations.checkpointing import Takeover

        takeover = Takeover()
    loading = ("_load_optimizer_and_scheduler",) * (fit._settings.offload is not None)
    wrap(trainer, fit, _attributes, ("training_step",), ("evaluate", "predict"), loading, takeover)
    return fit


def _attributes(trainer: Trainer) -> list[object]:
    """TRL's trainers have reference and reward models beside the one that is trained."""
    return (
        [] if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else [*vars(trainer).values()]
    )
