"""Trial runs for the batch search, under a copy of the budget and below the machine's memory."""

from __future__ import annotations

import errno
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from elbowroom.core.errors import BadType, BadValue, BudgetExceeded
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Share, format_size
from elbowroom.core.trials import Demand, Trial
from elbowroom.devices import host, malloc, rlimits
from elbowroom.planning.accounts import Account, Ceiling
from elbowroom.planning.gauges import TensorBytes
from elbowroom.planning.probes import Ratchet, Wall
from elbowroom.torch import cuda, session, targets
from elbowroom.torch.replayer import OutOfBudget
from elbowroom.torch.tools.rewinding import Start, optimizers_kept_whole, weight_bytes

MakeStep = Callable[[int], Callable[[], object]]

_MIB = 1 << 20
_HOST_RESERVE = 0.1
"""The share of the host's free memory that is left to the kernel and to other processes."""
_HOST_CAP = 1 - _HOST_RESERVE / 2
"""Past this share of it, allocations fail: those that no operator announces, such as NumPy's."""
_FOR_CODE = 16 * _MIB
"""An admitted operator can always map this much more. The cap counts pages that are not resident
too, and once oneDNN has failed to map a kernel's code, it compiles no other in that thread."""
_NOISE = _MIB
"""The resident size moves by this much for no reason of the batch's."""
_MARGIN = 0.02
"""The share of a limit's room that is left for what differs from one step to the next."""
_LEAST_MARGIN = 8 * _MIB
_GRAIN = 0.02
_ONE_SAMPLE = "Expected more than 1 value per channel"
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|(can't|Cannot) allocate memory|_ALLOC_FAILED|bad_alloc"
)


class _Untrimmed(host.Resident):
    """The resident size of a step that no `limit` watches, so that malloc keeps what it likes."""

    def settle(self, size: int) -> int:
        return self.poll()


class _NoRetry(TensorBytes):
    """The engine answers a full card by evicting. A plain step would have ended there."""

    def allocation_failed(self, size: int) -> None:
        raise OutOfBudget("CUDA out of memory. The allocator found no room.")


class Trials:
    """Runs `make_step(n)()` for a search. With `evicts` off, `settings` only give the ceiling."""

    def __init__(self, make_step: MakeStep, settings: Settings, evicts: bool, start: Start) -> None:
        self._make_step, self._settings, self._evicts, self._start = (
            make_step,
            settings,
            evicts,
            start,
        )
        known = settings.device is not None or not torch.cuda.device_count()
        self._device = targets.resolve(settings.device) if known else None
        """None until a run has shown where the step computes."""
        self._walls: list[Wall] = []
        self._refused: tuple[int, str, int | None] | None = None
        """The latest refusal's batch, text and least budget. Its traceback would hold tensors."""
        self._held = 0
        self._allow: Callable[[int], None]
        """Raises the cap of the run in progress."""
        self._warm = False
        """A run has fitted, so what a first step makes is there, such as an optimizer's state."""
        # A thread pool that cannot map its stacks ends the process, so it starts before any cap.
        torch.ones(1 << 18, device=targets.CPU).sum()

    def run(self, n: int, profile: bool) -> Trial:
        self._start.rewind(gradients=self._settings.extra is not None)
        self.clean()
        self._held, self._walls = self._level(), []
        free = min(host.free(), rlimits.spare())
        machine = min(host.capacity(), host.resident() + free) - int(free * _HOST_RESERVE)
        try:
            cap = rlimits.growth_capped(int(free * _HOST_CAP))
            with optimizers_kept_whole(), cap as self._allow:
                return self._attempt(n, profile, machine)
        except Exception as error:
            if _is_about_memory(error):
                self._refused = n, str(error), getattr(error, "least_bytes", None)
            # Batch norm cannot train on one sample. The refusal of two then stands.
            elif not (n == 1 and self._refused and _ONE_SAMPLE in str(error)):
                error.add_note(f"largest_batch was trying a batch of {n:,}.")
                raise
        missing = [w.refusal.least - w.size for w in self._walls if w.refusal and w.refusal.least]
        return Trial(n, False, missing=max(missing, default=None), grain=self._grain())

    def clean(self) -> None:
        """Give back all that the last run has left."""
        gc.collect()
        malloc.trim()
        torch.cuda.empty_cache()

    def refusal(self) -> BudgetExceeded:
        """The error for a step that fits with no batch at all."""
        assert self._refused is not None
        n, text, least = self._refused
        lines = [
            "Not even a batch of 1 fits."
            if n == 1
            else f"A batch of {n} does not fit, and the step cannot run on one sample.",
            text if "out of memory" in text else f"The process ran out of memory. {text}",
        ]
        if self._settings.extra is None:
            weights = weight_bytes(self._device or targets.CPU)
            lines.append(
                f"{format_size(self._held)} was held before the batch was made, of which "
                f"{format_size(weights)} is parameters."
            )
        if not self._evicts:
            lines.append("No budget was evicting: this is what the plain step holds.")
        error = OutOfBudget("\n".join(lines))
        error.least_bytes = least
        return error

    def _attempt(self, n: int, profile: bool, machine: int) -> Trial:
        step, on_host, on_device = self._make(n, machine)
        if self._device is None:
            self._discover(step)
            return Trial(n, True)
        settings, ratchet = self._tightened(n, machine), None
        if self._on_host() and (settings.extra or 0) >= max(machine - self._held, 1):
            self._evicts = False  # the machine is full before this budget evicts anything
        with self._block(settings, self._evicts, machine) as block:
            if profile or not self._evicts:
                ratchet = Ratchet(block.account, self._walls, self._evicts)
                block.account.ceilings.append(ratchet)
                block.engine.update_accounts()
            step()
        self._require_a_profile(block.account)
        final, self._warm = self._warm and not (profile and self._evicts), True
        demands = ratchet.demands(on_device) if ratchet else []
        if demands and not self._on_host():
            demands.append(Demand([on_host], machine - host.resident() + on_host))
        return Trial(n, True, final, demands, grain=self._grain())

    def _make(self, n: int, machine: int) -> tuple[Callable[[], object], int, int]:
        """The step, and the bytes that making it has added on the host and on the device."""
        before = host.anonymous()
        with self._block(Settings(limit=machine, device="cpu"), False, machine) as block:
            step = self._make_step(n)
        if not callable(step):
            raise BadType(
                f"make_step({n}) must return the step as a function of no arguments, and it "
                f"returned {type(step).__name__}."
            )
        self._walls = []
        malloc.trim()
        on_host = max(host.anonymous() - before - _NOISE, block.account.tensors.level)
        return step, on_host, on_host if self._on_host() else self._level() - self._held

    def _discover(self, step: Callable[[], object]) -> None:
        block = session.current().open(replace(self._settings))
        try:
            with _closing(block):
                step()
            self._device, self._warm = targets.CPU, True
        finally:
            if block.engine.device != targets.CPU:
                self._device = block.engine.device

    def _tightened(self, n: int, machine: int) -> Settings:
        """A copy of the settings, so that the user's budget learns nothing from the trials."""
        assert self._device is not None
        settings = replace(self._settings, device=str(self._device), detail=False)
        index = self._device.index
        most = machine if self._on_host() else self._less_margin(cuda.capacity(index))
        if settings.extra is not None:
            if not self._on_host():
                settings.extra = min(settings.extra, max(most - self._level(), 0))
            return settings
        limit = most if settings.limit is None else settings.limit
        if isinstance(limit, Share):
            limit = limit.of(host.total() if self._on_host() else cuda.total(index))
        if settings.limit is not None and n > 1:
            limit = self._less_margin(limit)
        return replace(settings, limit=min(limit, most))

    def _less_margin(self, limit: int) -> int:
        return max(limit - max(int((limit - self._held) * _MARGIN), _LEAST_MARGIN), 0)

    @contextmanager
    def _block(self, settings: Settings, evicts: bool, machine: int) -> Iterator[session.Block]:
        """A block that remembers a refusal, even if the step catches the error."""
        block = session.current().open(settings)
        with _closing(block):
            (own, *others), device = block.account.ceilings, block.engine.device
            gauge = _Untrimmed() if own.gauge.counts_pages and not evicts else own.gauge
            self._walls = [Wall(gauge, own.size, evicts)]
            if device == targets.CPU:
                if settings.extra is not None:
                    self._walls.append(Wall(_Untrimmed(), machine, evicts=False))
                self._walls[-1].on_admit = lambda nbytes: self._allow(nbytes + _FOR_CODE)
                others = others if evicts else []
            elif not evicts:
                others = [Ceiling(_NoRetry(), 1 << 62)]
            block.account.ceilings[:] = [*self._walls, *others]
            for ceiling in block.account.ceilings:
                ceiling.tensors = block.account.tensors
            block.engine.update_accounts()
            yield block
        for wall in self._walls:
            if wall.refusal is not None:  # the step has caught the error, and gone on
                raise OutOfBudget(f"{device.type.upper()} out of memory. {wall.refusal.problem}")

    def _require_a_profile(self, account: Account) -> None:
        if not account.cost:
            raise BadValue(
                f"the step ran no PyTorch operator on {account.device}, in this thread. "
                "largest_batch profiles only PyTorch. For JAX, call .lower() on a function from "
                "er.jax with each batch's shapes: it raises BudgetExceeded, and runs nothing."
            )
        if account.evictions and not self._evicts:
            raise BadValue(
                "the step enters a budget of its own, which hides how much memory it needs. "
                "Give that budget to largest_batch as fit."
            )

    def _on_host(self) -> bool:
        return self._device is None or self._device == targets.CPU

    def _level(self) -> int:
        return host.resident() if self._on_host() else torch.cuda.memory_allocated(self._device)

    def _grain(self) -> float:
        return 0.0 if self._on_host() and self._settings.extra is not None else _GRAIN


@contextmanager
def _closing(block: session.Block) -> Iterator[None]:
    try:
        yield
    except BaseException:
        block.close(failed=True)
        raise
    block.close(failed=False)


def _is_about_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and _is_about_memory(error.__cause__)
