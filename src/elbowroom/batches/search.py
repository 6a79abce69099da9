"""Choosing which batch sizes to try, so that a few runs find the largest that fits.

A profile run gives the least memory that the step needed up to each of its operators. Each of
those levels is extrapolated by itself, along a parabola through the last three profiles: at a small
batch the gradients make the peak, and would hide how fast the activations grow. Profiles approach
the estimate from below. Then it is confirmed, and corrected by what a refusal says was missing.

Only runs decide the answer. A poor estimate costs closeness, never safety.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from math import inf, isqrt

from elbowroom.core.errors import BadValue
from elbowroom.core.trials import Trial

RUNS = 8
_FIRST = 2
"""Batch norm cannot train on one sample, and `squeeze` drops a batch of one."""
_SECOND = 8
_LONGEST_STRIDE = 64
_CONFIRMATIONS = 3
_NEAR, _FAR = 1.25, 4
"""Ratios of the estimate to the largest profile. From near, it needs no further profile."""
_FIRST_APPROACH, _APPROACH, _LAST_APPROACH = 0.6, 0.9, 0.97
"""Shares of the estimate to try."""
_DOUBT = 0.03
_FLAT_FROM = 512
_MOST = 1 << 48


Run = Callable[[int, bool], Trial]
"""Runs a batch: as a profile if the flag is set, else as a real step."""


def search(run: Run, at_most: int | None = None) -> int:
    """The largest batch that was seen to fit in `RUNS` runs, or 0."""
    state = _Search(at_most)
    while len(state.trials) < RUNS and (choice := state.choose()):
        state.trials.append(run(*choice))
    return state.largest(final=True) or state.largest()


class _Search:
    def __init__(self, at_most: int | None) -> None:
        self.trials: list[Trial] = []
        self._at_most = at_most

    def largest(self, final: bool = False) -> int:
        fits = [one.n for one in self.trials if one.fitted and one.final >= final]
        return max([n for n in fits if n < self._beyond()], default=0)

    def choose(self) -> tuple[int, bool] | None:
        """The next batch and whether to profile it. None once there is nothing left to learn."""
        low, high, left = self.largest(), self._beyond(), RUNS - len(self.trials)
        if not low:
            return (min(_FIRST, high - 1), high > _FIRST) if high > 1 else None
        confirmed = low == self.largest(final=True)
        step = max(1, int(low * self.trials[-1].grain))
        if high - low <= step:
            return None if confirmed else (low, False)
        profiles = self._profiles()
        if len(profiles) < 2:
            n = min(max(_SECOND, 4 * low), (low + high) // 2)
            return (n, left > _CONFIRMATIONS) if left > 1 or confirmed else (low, False)
        if self._at_most is None and high == _MOST:
            _require_growth(*profiles[-2:])

        guess = self._estimate(profiles)
        if left > 1 and guess > low * (_NEAR if left > _CONFIRMATIONS else _FAR):
            share = _FIRST_APPROACH if len(profiles) < 3 and guess > _FAR * low else _APPROACH
            return max(min(int(guess * share), _LONGEST_STRIDE * low), low + 1), True
        if left == 1 and not confirmed:  # the last run has to fit
            return max(min(int(guess * _LAST_APPROACH), _FAR * low), low), False
        if guess >= low + step:
            return min(guess, _LONGEST_STRIDE * low), False
        if not confirmed:
            return low, False
        # The estimate has fitted. Its parabolas may have taken a change of slope for a curve.
        if (guess := self._estimate(profiles[-2:])) >= low + step:
            return min(guess, 2 * low), False
        above = len([one for one in self.trials if one.fitted and one.n > self._allowed(profiles)])
        return min(low + max(step, low * above // 20), (low + high) // 2), False

    def _beyond(self) -> int:
        """The least batch that is ruled out."""
        refused = [one.n for one in self.trials if not one.fitted]
        return min([*refused, self._at_most + 1 if self._at_most else _MOST])

    def _profiles(self) -> list[Trial]:
        """The three largest, in order."""
        by_size = {one.n: one for one in self.trials if one.fitted and one.demands}
        return [by_size[n] for n in sorted(by_size)[-3:]]

    def _allowed(self, profiles: list[Trial]) -> int:
        """The largest batch that the profiles alone allow, by straight lines."""
        spare = _extrapolate(profiles[-2:])
        return _last(profiles[-1].n, _MOST, lambda n: spare(n) >= 0)

    def _estimate(self, profiles: list[Trial]) -> int:
        low, high, spare = self.largest(), self._beyond(), _extrapolate(profiles)
        refusals = [one for one in self.trials if not one.fitted and one.n < 2 * high]
        refusal = min(refusals, key=lambda one: one.n, default=None)
        grain = self.trials[-1].grain
        if refusal is None:
            guess = _last(low, high, lambda n: spare(n) >= 0)
            return guess if guess + 1 == high else max(int(guess * (1 - grain)), low)
        error = max(spare(high) + (refusal.missing or 0), 0) / high
        guess = _last(low, high, lambda n: spare(n) >= error * n)
        if spare(high) >= 0:
            # Nothing foresaw this refusal, and it tells only of the first thing that failed.
            middle = isqrt(low * high)
            doubt = _DOUBT * (len(refusals) - 1) ** 2
            backed_off = 0 if refusal.missing is None else int(guess * (1 - doubt))
            guess = max(backed_off, min(middle, guess))
        return max(int(guess * (1 - grain)), low)


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The last number below `high` for which something holds that does for `low`."""
    return low + bisect_left(range(low + 1, high), True, key=lambda n: not holds(n))


def _extrapolate(profiles: list[Trial]) -> Callable[[int], float]:
    """Gives the bytes that a batch will leave spare under the tightest ceiling."""
    sizes = [one.n for one in profiles]
    n1, n2 = sizes[-2:]
    curves = []
    for demands in zip(*[one.demands for one in profiles], strict=True):
        runs = [demand.levels for demand in demands]
        for levels in {*zip(*runs, strict=False), tuple(levels[-1] for levels in runs)}:
            slope, bend = max(levels[-1] - levels[-2], 0) / (n2 - n1), 0.0
            if len(levels) == 3 and levels[1] >= levels[0]:
                before = (levels[1] - levels[0]) / (n1 - sizes[0])
                bend = max(slope - before, 0) / (n2 - sizes[0])
            curves.append((max(demands[-1].room - levels[-1], 0), slope, bend))

    def spare(n: int) -> float:
        left = [room - (n - n2) * (slope + bend * (n - n1)) for room, slope, bend in curves]
        return min(left, default=inf)

    return spare


def _require_growth(smaller: Trial, larger: Trial) -> None:
    if larger.n >= max(_FLAT_FROM, 8 * smaller.n):
        before, after = smaller.demands[0].levels, larger.demands[0].levels
        if after[-1] <= before[-1] and all([b <= a for a, b in zip(before, after, strict=False)]):
            raise BadValue(
                f"the step needs no more memory for a batch of {larger.n:,} than for one of "
                f"{smaller.n:,}, so no batch is the largest. Check that make_step uses its "
                "argument, or give at_most."
            )
