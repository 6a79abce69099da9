"""`BudgetCallback`: a Lightning `Trainer` under a budget.

The callback wraps the two loops that run a batch, and does not open a block in
`on_train_batch_start`. Lightning calls no `on_train_batch_end` after a batch that is skipped with
-1 or ended by `StopIteration`, no `on_exception` once an earlier callback's has raised, and no
hook at all in the Tuner's trials.
"""

from __future__ import annotations

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from elbowroom.budgets import Budget
from elbowroom.core.errors import BadValue, MissingFramework
from elbowroom.core.sizes import Size
from elbowroom.integrations.steps import as_budget, unwrap, wrap
from elbowroom.report.record import Report

__all__ = ["BudgetCallback"]


def _callback_classes() -> list[type]:
    """Lightning comes as two packages, and each has a `Callback` of its own."""
    classes, errors = [], []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(import_module(package).Callback)
        except ImportError as error:
            errors.append(error)
    if not classes:
        raise MissingFramework(
            "Lightning is not installed, or cannot be imported. "
            "Install it with: pip install lightning"
        ) from errors[0]
    return list(dict.fromkeys(classes))


if TYPE_CHECKING:
    import torch
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = type("Callback", tuple(_callback_classes()), {})


class BudgetCallback(Callback):
    """Runs each training batch under a budget: `training_step`, backward and the optimizer step.

    A `limit` also covers each batch of validation, testing and prediction, which leave the report
    alone. With `offload`, it manages the module and its optimizers. It serves both
    `lightning.pytorch` and `pytorch_lightning`, and adds nothing to checkpoints. A trainer takes
    one. Under `ddp_spawn`, the report is in the process that trained. The `Tuner`'s trials run
    under it, but `scale_batch_size` recognizes a refusal only on CUDA.

    Args:
        limit: As for `er.budget`, or a ready budget. Each keyword of `er.budget` is taken too.
    """

    def __init__(
        self,
        limit: Size | Budget | None = None,
        *,
        extra: Size | None = None,
        device: str | int | torch.device | None = None,
        min_size: Size | None = None,
        offload: str | PathLike[str] | None = None,
        offload_limit: Size | None = None,
        detail: bool = False,
        exact: bool = True,
    ) -> None:
        self.budget = as_budget(
            "BudgetCallback(",
            {},
            limit,
            extra=extra,
            device=device,
            min_size=min_size,
            offload=offload,
            offload_limit=offload_limit,
            detail=detail,
            exact=exact,
        )

    @property
    def report(self) -> Report:
        """What the last batch in this process did."""
        return self.budget.report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any([isinstance(other, BudgetCallback) and other is not self for other in callbacks]):
            raise BadValue("this Trainer has more than one BudgetCallback: keep one.")
        self.budget._expect_update()
        for loop in _batch_loops(trainer):
            wrap(loop, self.budget, _things, training=("run",))
        # Checkpoints are saved inside these loops' `run`, so each batch is a block.
        *evaluating, predicting = _inference_loops(trainer)
        for loop in evaluating:
            wrap(loop, self.budget, _things, inference=("_evaluation_step",))
        wrap(predicting, self.budget, _things, inference=("_predict_step",))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _restore(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        _restore(trainer)  # no teardown follows

    def __getstate__(self) -> dict[str, Any]:
        # Lightning lends callbacks these methods of the module, which would bring the model along.
        return {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}


def _things(loop: Any) -> list[object]:
    return [loop.trainer.strategy.model, *loop.trainer.optimizers]


def _batch_loops(trainer: Trainer) -> tuple[object, object]:
    epoch = trainer.fit_loop.epoch_loop
    return epoch.automatic_optimization, epoch.manual_optimization


def _inference_loops(trainer: Trainer) -> tuple[object, ...]:
    during_fit = trainer.fit_loop.epoch_loop.val_loop
    return during_fit, trainer.validate_loop, trainer.test_loop, trainer.predict_loop


def _restore(trainer: Trainer) -> None:
    for loop in (*_batch_loops(trainer), *_inference_loops(trainer)):
        unwrap(loop)
