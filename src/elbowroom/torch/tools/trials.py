"""Trial runs for the batch search, under a copy of the budget and below the machine's memory."""

from __future__ import annotations

import errno
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from elbowroom.core.errors import BadType, BadValue, BudgetExceeded
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Share, format_size
from elbowroom.core.trials import Demand, Trial
from elbowroom.devices import host, malloc, rlimits
from elbowroom.torch import ceilings, cuda, optimizers, refusals, targets
from elbowroom.torch.blocks import Block
from elbowroom.torch.ceilings import TENSOR_BYTES, Ceiling
from elbowroom.torch.engine import native
from elbowroom.torch.refusals.breaches import Breach
from elbowroom.torch.tools.rewinding import Start, optimizers_kept_whole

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
        self._walls: list[Ceiling] = []
        """The hard ceilings of the run in progress. The budget's is the first."""
        self._refused: tuple[int, str, int | None] | None = None
        """The latest refusal's batch, text and least budget. Its traceback would hold tensors."""
        self._held = 0
        self._allow: Callable[[int], None]
        """Raises the cap of the run in progress."""
        self._warm = False
        """A run has fitted, so what a first step makes is there, such as an optimizer's state."""
        optimizers.watch()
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
        missing = [one.least - wall.native.size for wall, one in self._refusals() if one.least]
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
            weights = self._start.weight_bytes(self._device or targets.CPU)
            lines.append(
                f"{format_size(self._held)} was held before the batch was made, of which "
                f"{format_size(weights)} is parameters."
            )
        if not self._evicts:
            lines.append("No budget was evicting: this is what the plain step holds.")
        error = refusals.BudgetExceeded("\n".join(lines))
        error.least_bytes = least
        return error

    def _attempt(self, n: int, profile: bool, machine: int) -> Trial:
        step, on_host, on_device = self._make(n, machine)
        if self._device is None:
            self._discover(step)
            return Trial(n, True)
        settings = self._tightened(n, machine)
        if self._on_host() and (settings.extra or 0) >= max(machine - self._held, 1):
            self._evicts = False  # the machine is full before this budget evicts anything
        measures = profile or not self._evicts
        with self._block(settings, self._evicts, machine, measures) as block:
            step()
        self._require_a_profile(block)
        final, self._warm = self._warm and not (profile and self._evicts), True
        demands = self._demands(block.ceilings[-1].native, on_device) if measures else []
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
        on_host = max(host.anonymous() - before - _NOISE, block.native.tensors.level)
        return step, on_host, on_host if self._on_host() else self._level() - self._held

    def _discover(self, step: Callable[[], object]) -> None:
        block = Block(replace(self._settings))
        try:
            with block:
                step()
            self._device, self._warm = targets.CPU, True
        finally:
            if block.native and block.device != targets.CPU:
                self._device = block.device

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
    def _block(
        self, settings: Settings, evicts: bool, machine: int, measures: bool = False
    ) -> Iterator[Block]:
        """A block that remembers a refusal, even if the step catches the error.

        If it `measures`, its last ceiling finds the least memory in which the step can run.
        """

        def make_ceilings(block: Any, settings: Settings, device: torch.device) -> list[Ceiling]:
            own, *others = ceilings.of_settings(block, settings, device)
            memory = ceilings.memory_of(device)
            if device == targets.CPU and not evicts and own.measure != TENSOR_BYTES:
                own = ceilings.hard(block, memory, own.native.size, trims=False)
            own.native.evicts, self._walls = evicts, [own]
            if device == targets.CPU:
                if settings.extra is not None:
                    self._walls.append(ceilings.hard(block, memory, machine, trims=False))
                    self._walls[-1].native.evicts = False
                self._walls[-1].native.on_admit(lambda nbytes: allow(nbytes + _FOR_CODE))
            found = [*self._walls, *(others if evicts else [])]
            if measures:
                ratchet = native().Ratchet(block.tensors, [wall.native for wall in self._walls])
                ratchet.evicts = evicts
                found.append(Ceiling(ratchet, TENSOR_BYTES))
            return found

        allow = self._allow
        with Block(settings, make_ceilings=make_ceilings) as block:
            yield block
        for wall, breach in self._refusals():
            raise refusals.BudgetExceeded(
                f"{block.device.type.upper()} out of memory. {breach.problem(wall)}"
            )

    def _refusals(self) -> list[tuple[Ceiling, Breach]]:
        return [(wall, Breach(*wall.native.refusal)) for wall in self._walls if wall.native.refusal]

    def _demands(self, ratchet: Any, batch: int) -> list[Demand]:
        """What the finished step has asked of each wall. `batch` bytes were there before it."""
        found = []
        for wall, high in zip(self._walls, ratchet.highs, strict=True):
            levels = [*ratchet.levels, ratchet.size]
            before = batch * (wall.measure != TENSOR_BYTES)
            room = wall.native.size - (high - ratchet.size - before)
            if self._evicts and not wall.native.evicts:
                levels = [self._walls[0].native.size]  # a real step fills its budget
            found.append(Demand([before + level for level in levels], room))
        return found

    def _require_a_profile(self, block: Block) -> None:
        if not block.native.cost:
            raise BadValue(
                f"the step ran no PyTorch operator on {block.device}, in this thread. "
                "largest_batch profiles only PyTorch. For JAX, call .lower() on a function from "
                "er.jax with each batch's shapes: it raises BudgetExceeded, and runs nothing."
            )
        if block.native.evictions and not self._evicts:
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


def _is_about_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and _is_about_memory(error.__cause__)
