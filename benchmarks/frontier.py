"""Time against memory: PyTorch's own ways to save memory, and elbowroom in the same bytes.

Prints a Markdown table for each workload, and saves the figures for plot.py. All are relative to
the plain step:

  peak   the most bytes that a step adds, by the allocator's count
  work   kernel time, with one price for each operator and input shapes (on a CPU only)
  time   wall time, as the median over rounds in which every contender runs once

A row loses if a peer within its budget is faster, or runs where we refuse. The exit code is 1 if a
budget was exceeded or changed the gradients.
"""

import argparse
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import measure
import peers
import results
from results import Result, Run
from workloads import TRANSFORMERS, WORKLOADS, build

import elbowroom as er

ROUNDS = 9
LEARNING_STEPS = 3
"""A budget learns from repeats. A peer gets one step, to compile and to fill caches."""
SHARES = {"50% of plain": 0.5, "30% of plain": 0.3, "twice plain": 2}


class Contender:
    def __init__(self, workload, step, name, budget=None):
        self.workload, self.step = workload, step
        self.run = Run(name, budget)
        self.seconds = []

    @contextmanager
    def may_drop_out(self):
        """Ours may be refused, at any step, and a peer may not support the model."""
        tolerated = RuntimeError if self.run.budget is None else er.BudgetExceeded
        try:
            yield
        except tolerated as error:
            if self.run.name == "plain":
                raise
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            self.run = Run(self.run.name, self.run.budget, error=reason)

    def qualify(self, expected, warm_ups):
        """Takes the peak after the warm-ups, and compares the gradients of every step."""
        with self.may_drop_out():
            same = []
            for _ in range(warm_ups):
                measure.seconds(self.workload, self.step)
                same.append(measure.gradient_bits(self.workload) == expected)
            self.run.peak = measure.peak(self.workload, self.step)
            self.run.identical = all(same) and measure.gradient_bits(self.workload) == expected


def running(contenders):
    return [contender for contender in contenders if not contender.run.error]


def compare_work(contenders):
    """The first contender is the plain step, here and in `compare_time`."""
    profiles = {}
    for contender in running(contenders):
        with contender.may_drop_out():
            profiles[contender] = measure.kernel_times(contender.workload, contender.step)
    totals = measure.work(list(profiles.values()))
    for contender, total in zip(profiles, totals, strict=True):
        contender.run.work = total / totals[0]


def compare_time(contenders, rounds):
    for index in range(rounds):
        # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
        for contender in running(contenders)[:: -1 if index % 2 else 1]:
            with contender.may_drop_out():
                contender.seconds.append(measure.seconds(contender.workload, contender.step))
    for contender in running(contenders):
        pairs = zip(contender.seconds, contenders[0].seconds, strict=True)
        contender.run.time = median(own / plain for own, plain in pairs)


def compare(name, device="cpu", rounds=ROUNDS, **sizes):
    workload = build(name, device, **sizes)
    measure.seconds(workload, peers.plain(workload))
    expected = measure.gradient_bits(workload)

    makers = {"plain": peers.plain} | peers.EAGER | (peers.COMPILED if name in TRANSFORMERS else {})
    theirs = [Contender(workload, make(workload), label) for label, make in makers.items()]
    for contender in theirs:
        contender.qualify(expected, warm_ups=1)
    plain = theirs[0]

    budgets = {peer.run.name: peer.run.peak for peer in running(theirs[1:])}
    budgets |= {label: int(share * plain.run.peak) for label, share in SHARES.items()}
    ours = [
        Contender(workload, peers.ours(workload, extra), label, extra)
        for label, extra in budgets.items()
    ]
    for contender in ours:
        contender.qualify(expected, LEARNING_STEPS)

    if device == "cpu":
        compare_work(theirs + ours)
    compare_time(theirs + ours, rounds)
    return Result(
        workload=name,
        device=device,
        machine=measure.machine(device),
        sizes=sizes,
        rounds=rounds,
        plain_seconds=median(plain.seconds),
        peers=[contender.run for contender in theirs],
        ours=[contender.run for contender in ours],
    )


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--device", type=measure.device_argument, default="cpu")
    parser.add_argument("--rounds", type=measure.count_argument, default=ROUNDS)
    parser.add_argument("--layers", type=measure.count_argument, help="default: the workload's")
    parser.add_argument("--batch", type=measure.count_argument, help="default: the workload's")
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="FOLDER")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(WORKLOADS)}")
    sizes = {key: value for key in ("layers", "batch") if (value := getattr(args, key))}

    measure.prepare(args.device)
    broken = False
    for name in args.workloads or WORKLOADS:
        result = compare(name, args.device, args.rounds, **sizes)
        results.save(result, args.results)
        print(results.table(result), flush=True)
        broken |= any(map(result.faults, result.ours))
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
