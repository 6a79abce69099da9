"""Running one method of somebody else's object under a budget.

A wrapper leaves its block however the step ends. A pair of start and end hooks does not: the end
hook is missed after an exception, an interrupt or a skipped batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import ref

from elbowroom.budgets import Budget, budget
from elbowroom.core.errors import BadValue
from elbowroom.core.sizes import Size
from elbowroom.core.tracebacks import our_frames_hidden

Names = tuple[str, ...]
Scope = Callable[[Any], AbstractContextManager[object]]
"""Given the owner of a method, and entered inside the method's block."""

Things = Callable[[Any], Iterable[object]]
"""Given that owner: the modules and optimizers that it has by now, among anything else."""
Manage = Callable[[Any], None]

_LATEST = "_elbowroom_steps"
"""The attribute by which an object's wrappers are found, even beneath other people's."""


def as_budget(
    prefix: str, more: dict[str, bool], limit: Size | Budget | None, **others: Any
) -> Budget:
    """`prefix` is how the user's call begins. `others` are for `budget`, and `more` are not."""
    if not isinstance(limit, Budget):
        return budget(limit, **others)._made_by(prefix, **more)
    defaults = budget.__kwdefaults__ or {}
    if given := [name for name, value in others.items() if value is not defaults[name]]:
        raise BadValue(
            f"a ready budget has its own settings: give {' and '.join(given)} to er.budget instead."
        )
    return limit


class BudgetedStep:
    """Stands in for a method, as an attribute of the method's owner.

    The owner is held weakly: in a cycle, it would keep its model until the collector next ran.
    """

    def __init__(
        self, owner: object, name: str, fit: Budget | None, scope: Scope | None, manage: Manage
    ) -> None:
        self.owner, self.name, self.scope = ref(owner), name, scope
        self.manage: Manage | None = manage
        self.shadowed: Callable[..., Any] | None = vars(owner).get(name)
        """The owner's own attribute of that name, if it had one."""
        self.fit = fit
        """With neither this nor `manage`, it is retired, and calls pass straight through."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.shadowed is not None:
            return self.shadowed
        owner = self.owner()
        if owner is None:
            raise ReferenceError(f"the object that this {self.name} belongs to no longer exists.")
        method: Callable[..., Any] = getattr(type(owner), self.name).__get__(owner)
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        if self.manage is not None:
            self.manage(self.owner())
        if self.fit is None:
            return method(*args, **kwargs)
        with our_frames_hidden, self.fit, self.scope(self.owner()) if self.scope else nullcontext():
            return method(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"owner": self.owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, owner=ref(state["owner"]))


def wrap(
    owner: object,
    fit: Budget,
    things: Things,
    training: Names = (),
    inference: Names = (),
    loading: Names = (),
    scope: Scope | None = None,
) -> None:
    """Run these methods under `fit`, instead of any budget that an earlier call gave the owner.

    Inference is under its limit, if it has one, and leaves its report alone. It gets no `scope`.
    Loading is in no block. Before each of them, the budget manages the owner's `things`.
    """
    unwrap(owner)
    manage = partial(_manage, fit, things)
    steps = {name: BudgetedStep(owner, name, fit, scope, manage) for name in training}
    if limit := fit._for_inference():
        steps |= {name: BudgetedStep(owner, name, limit, None, manage) for name in inference}
        steps |= {name: BudgetedStep(owner, name, None, None, manage) for name in loading}
    vars(owner).update(steps | {_LATEST: list(steps.values())})


def _manage(fit: Budget, things: Things, owner: object) -> None:
    fit._manage_found(things(owner))


def unwrap(owner: object) -> None:
    attributes = vars(owner)
    steps: list[BudgetedStep] = attributes.pop(_LATEST, [])
    for step in steps:
        step.fit = step.manage = None  # if it has been wrapped in turn, it cannot be taken out
        if attributes.get(step.name) is not step:
            continue
        del attributes[step.name]
        if step.shadowed is not None:
            attributes[step.name] = step.shadowed
