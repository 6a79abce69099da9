"""The choice of batches, on made-up steps whose memory is known."""

import random
from bisect import bisect_left
from itertools import accumulate

import pytest

from elbowroom.batches.search import RUNS, search
from elbowroom.core.trials import Demand, Trial

ROOM = 1 << 30


class Step:
    """Twelve operators. Gradients pile up through them, and some need memory in n squared."""

    def __init__(self, seed, bias=1.0, tells=True):
        draw = random.Random(seed).random
        scale, squares = 10 ** (5 * draw()), draw() < 0.3
        self.terms = [
            (0.07 * place * draw() * draw(), draw() / scale, squares * draw() / scale**2)
            for place in range(12)
        ]
        self.bias, self.tells, self.trials = bias, tells, []

    def levels(self, n):
        return [int(ROOM * (a + b * n + c * n * n)) for a, b, c in self.terms]

    def largest(self):
        return bisect_left(range(1, ROOM), True, key=lambda n: max(self.levels(n)) > ROOM)

    def run(self, n, profile):
        levels = self.levels(n)
        if over := [level - ROOM for level in levels if level > ROOM]:
            trial = Trial(n, False, missing=over[0] if self.tells else None)
        else:
            seen = [int(level * self.bias) for level in accumulate(levels, max)]
            trial = Trial(n, True, not profile, [Demand(seen, ROOM)] * profile)
        self.trials.append(trial)
        return trial


@pytest.mark.parametrize(
    ("flaw", "usual", "least"),
    [
        ({}, 1, 0.85),
        ({"tells": False}, 1, 0.7),
        ({"bias": 0.9}, 0.98, 0.7),
        ({"bias": 1.1}, 0.9, 0.6),
    ],
)
def test_eight_runs_come_close_and_the_answer_has_run(flaw, usual, least):
    shares = []
    for seed in range(100):
        step = Step(seed, **flaw)
        found, largest = search(step.run), step.largest()
        assert len(step.trials) <= RUNS
        assert found in [trial.n for trial in step.trials if trial.fitted] or found == largest == 0
        shares.append(found / largest if largest else 1)
    assert sorted(shares)[50] >= usual
    assert min(shares) >= least


@pytest.mark.parametrize("at_most", [1, 2, 3, 8, 100, 5000])
def test_nothing_above_at_most_is_tried(at_most):
    step = Step(0)
    assert step.largest() > 5000
    assert search(step.run, at_most) == at_most == max(trial.n for trial in step.trials)
    assert step.trials[-1].final
