"""`largest_batch`: the most samples that one step can take."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral

from elbowroom.batches.search import search
from elbowroom.budgets import Budget
from elbowroom.core.errors import BadType, BadValue
from elbowroom.core.frameworks import disabled, require_torch
from elbowroom.core.guards import profiling
from elbowroom.core.settings import Settings
from elbowroom.core.tracebacks import our_frames_hidden


def largest_batch(
    make_step: Callable[[int], Callable[[], object]],
    fit: Budget | None = None,
    *,
    at_most: int | None = None,
) -> int:
    """The largest `n` for which `make_step(n)()` was seen to fit, in at most eight runs.

    Make the longest samples that training will meet, put the optimizer's update in the step, and
    call `zero_grad()` first. Call it outside any budget, and in one process: a refusal on one rank
    would leave the others waiting. At the largest batch nearly everything is recomputed, so a
    smaller one usually trains faster.

    Modules, weights, gradients, optimizers, schedulers, scalers, moving averages and generators are
    restored afterwards, also if the step raises. Their copy waits in a file under `TMPDIR`. Other
    effects of your code, such as advancing a loader, happen once a run. An optimizer's step on
    another thread is refused meanwhile.

    The result is exact for `extra` on a CPU, and otherwise within 2%. Under a `limit`, 2% of the
    room and at least 8 MiB is left for what differs between steps. On a CPU a tenth of the free
    memory is left alone, and on Linux `RLIMIT_DATA` stops NumPy short of the rest; that covers
    neither shared memory nor workers.

    Args:
        make_step: Makes a batch of `n`, and returns a function that runs one PyTorch step on it.
        fit: The budget that the real steps will run under. The runs use a copy of it. Default:
            none, so the plain step has to fit in what the device can give. With
            `ELBOWROOM_DISABLE`, the plain step has to fit under its ceiling.
        at_most: No larger batch is tried.

    Raises:
        BudgetExceeded: Not even a batch of 1 fits.
        ValueError: Memory does not grow with `n` and there is no `at_most`, or the step runs no
            PyTorch operator. In JAX, `.lower(...)` tells whether a batch fits.
    """
    if not callable(make_step) or isinstance(make_step, Budget):
        raise BadType(
            "make_step must be a function that takes a batch size and returns a step, and is "
            f"{type(make_step).__name__}."
        )
    if not isinstance(fit, Budget | None):
        raise BadType(f'fit must be a budget, such as er.budget("20GB"), or None, and is {fit!r}.')
    if at_most is not None:
        if not isinstance(at_most, Integral) or isinstance(at_most, bool):
            raise BadType(f"at_most must be a whole number of samples, and is {at_most!r}.")
        if at_most < 1:
            raise BadValue(f"at_most must be at least 1, and is {at_most}.")
        at_most = int(at_most)
    require_torch()
    from elbowroom.torch.blocks import open_blocks
    from elbowroom.torch.tools.rewinding import Start
    from elbowroom.torch.tools.trials import Trials

    if open_blocks():
        raise BadValue(
            "largest_batch enters the budget itself: call it outside any budget, and with dtr off."
        )
    start = Start()
    settings = Settings() if fit is None else fit._settings
    trials = Trials(make_step, settings, fit is not None and not disabled(), start)
    try:
        with profiling(True), start.restored_after():
            found = search(trials.run, at_most)
    finally:
        trials.clean()
    if not found:
        with our_frames_hidden:
            raise trials.refusal()
    return found
