"""Time against memory: PyTorch's own ways to save memory, and elbowroom in the same bytes.

Prints Markdown tables for each workload, and saves the figures for tables.py and plot.py.

  peak      the most bytes that a step adds, by the allocator's count, over the plain step's
  work      kernel time, with one price for each operator and input shapes (eager, on a CPU)
  time      wall time over the plain step's, as the median over rounds
  reserved  the most that the allocator held of a card, weights included
  retries   how often the allocator freed its cache to serve a request, in the timed steps

On a card, each contender starts from an empty cache, and two untimed steps refill it. Gradients are
compared in a run of their own with deterministic algorithms. `save_on_cpu` is a peer too, and two
more budgets are limits: checkpointing's reserved peak, and the whole card.

A row loses if a peer within its budget is faster, or runs where we refuse. The exit code is 1 if a
budget was exceeded, changed the gradients, or failed other than by refusing.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median

import cards
import jobs
import largest_batch
import measure
import peers
import results
import tables
import torch
import workloads
from contenders import LEARNING_STEPS, Contender, compare_time, compare_work, reference, running
from jobs import JOBS
from results import CHECKPOINTING, CHECKPOINTING_LIMIT, TWICE_PLAIN, WHOLE_CARD, Result
from workloads import TRANSFORMERS, WORKLOADS

import elbowroom as er

CPU_ROUNDS, CARD_ROUNDS = 5, 9
SHARES = {"50% of plain": 0.5, "30% of plain": 0.3, TWICE_PLAIN: 2}


def budgets(workload, found, compiled):
    """Yields our contenders, given the runs of the peers that ran, by name.

    Beside a compiled peer, we run the `compiled` step, which has Inductor's defaults.
    """
    card = cards.of(workload)
    extras = {name: run.peak for name, run in found.items() if name != "plain"}
    if plain := found.get("plain"):
        extras |= {name: int(share * plain.peak) for name, share in SHARES.items()}
    for name, extra in extras.items():
        offload = "host" if name in peers.OFFLOADING and workload.device != "cpu" else None
        step = peers.ours(
            workload, extra, offload, step=compiled if name in peers.COMPILED else None
        )
        yield Contender(workload, step, name, extra)
    if not card:
        return
    # Only a limit caps the allocator, so only here can fragmentation make it retry.
    if peer := found.get(CHECKPOINTING):
        step = peers.ours(workload, limit=peer.reserved)
        yield Contender(workload, step, CHECKPOINTING_LIMIT, peer.reserved, limit=True)
    yield Contender(workload, peers.ours(workload), WHOLE_CARD, card.total(), limit=True)


def line_up(workload, makers, expected):
    """The peers and our budgets, warmed up and with their peaks."""
    theirs = []
    for name, make in makers.items():
        theirs.append(Contender(workload, make(workload), name))
        theirs[-1].qualify(None if name in peers.COMPILED else expected, warm_ups=1)
    compiled = next((peer.step for peer in running(theirs) if peer.run.name == "Inductor"), None)
    fused = expected and compiled and reference(workload, [lambda _: compiled])
    ours = list(budgets(workload, {peer.run.name: peer.run for peer in running(theirs)}, compiled))
    for contender in ours:
        contender.qualify(
            fused if contender.run.name in peers.COMPILED else expected, LEARNING_STEPS
        )
    return theirs, ours


def line_up_on_card(workload, makers):
    """Gradients are compared in a run of their own, which sets its own budgets.

    They repeat only under deterministic algorithms, whose time and memory are not what users see.
    """
    eager = {name: make for name, make in makers.items() if name not in peers.COMPILED}
    with cards.deterministic():
        expected = reference(workload)
        checked = line_up(workload, eager, expected) if expected else ([], [])
    checked = [{one.run.name: one.run for one in side} for side in checked]
    timed = line_up(workload, makers, None)
    for side, twins in zip(timed, checked, strict=True):
        for contender in side:
            if twin := twins.get(contender.run.name):
                contender.run.identical = twin.identical
                if twin.error and not twin.out_of_memory and twin.budget is not None:
                    contender.run = twin
    return timed


def compare(name, workload, rounds, inductor=False, tiny=False, **sizes):
    card = cards.of(workload)
    makers = {"plain": peers.plain} | peers.EAGER | (peers.OFFLOADING if card or tiny else {})
    makers |= peers.COMPILED if inductor else {}
    with cards.cudnn_benchmark(workload.cudnn_benchmark):
        if card:
            theirs, ours = line_up_on_card(workload, makers)
        else:
            theirs, ours = line_up(workload, makers, reference(workload))
            # The profiler does not see compiled kernels as operators.
            compare_work([one for one in theirs + ours if one.run.name not in peers.COMPILED])
        compare_time(theirs + ours, rounds)
    finished = running(theirs + ours)
    return Result(
        workload=name,
        device=workload.device,
        machine=measure.machine(workload.device),
        sizes=sizes,
        rounds=rounds,
        base_seconds=median(finished[0].seconds) if finished else None,
        peers=[contender.run for contender in theirs],
        ours=[contender.run for contender in ours],
        tiny=tiny,
    )


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    defaults = f"{' '.join(WORKLOADS)}; on a card or with --tiny, the jobs {' '.join(JOBS)}"
    add("workloads", nargs="*", help=f"default: {defaults}")
    add("--device", type=measure.device_argument, default="cpu")
    add("--tiny", action="store_true", help="the jobs at sizes that run anywhere")
    add(
        "--inductor",
        action=argparse.BooleanOptionalAction,
        help=f"whether the compiled peers run. Default: for {' '.join(TRANSFORMERS)}",
    )
    add("--memory", type=er.parse_size, help="for the largest batch. Default: the whole card")
    add(
        "--rounds",
        type=measure.count_argument,
        help=f"default: {CPU_ROUNDS}, or {CARD_ROUNDS} on a card",
    )
    add("--layers", type=measure.count_argument, help="default: the workload's")
    add("--batch", type=measure.count_argument, help="default: the workload's")
    add("--results", type=Path, default=results.FOLDER, metavar="FOLDER")
    add("--only", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(argv)
    known = JOBS if args.tiny else WORKLOADS if args.device == "cpu" else JOBS | WORKLOADS
    if unknown := [name for name in args.workloads if name not in known]:
        hint = ". On a CPU, a job needs --tiny" if JOBS.keys() & unknown else ""
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(known)}{hint}")
    args.workloads = args.workloads or list(known if args.device == "cpu" else JOBS)
    args.rounds = args.rounds or (CPU_ROUNDS if args.device == "cpu" else CARD_ROUNDS)
    return args


def run_one(name, args):
    sizes = {key: value for key in ("layers", "batch") if (value := getattr(args, key))}
    inductor = name in TRANSFORMERS if args.inductor is None else args.inductor
    measure.prepare(args.device)
    try:
        if name in JOBS:
            workload = jobs.build(name, args.device, args.tiny, **sizes)
        else:
            workload = workloads.build(name, args.device, **sizes)
    except torch.OutOfMemoryError:
        print(f"### {name}\n\nIts weights and batch do not fit on the card.\n", flush=True)
        return 0
    result = compare(name, workload, args.rounds, inductor, args.tiny, **sizes)
    results.save(result, args.results)  # the search is slow, and a huge batch may crash a kernel
    if name in JOBS or args.memory:
        result.memory = args.memory or largest_batch.default_memory(workload, result)
        result.batches = largest_batch.compare(workload, result.memory)
        results.save(result, args.results)
    print(tables.report(result), flush=True)
    return int(result.is_broken)


def main(argv):
    args = parse(argv)
    if args.only or len(args.workloads) == 1:
        return run_one(args.only or args.workloads[0], args)
    # A process for each. cuDNN remembers its choice for a shape whether or not it was tuned,
    # Dynamo counts recompiles by code that workloads share, and a CUDA error is for good.
    again = [sys.executable, __file__, *argv, "--only"]
    return int(any([subprocess.run([*again, name]).returncode for name in args.workloads]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
