"""The largest batch of ResNet-50 and GPT-2 small in fixed memory, and the time per sample there.

The memory holds the weights, the buffers, the batch and the step's peak with its gradients, by the
allocator's count. There is no optimizer. Every batch in the table was seen to fit, and the next one
not to. The exit code is 1 if a budget was exceeded without a refusal.
"""

import argparse
import sys
from dataclasses import dataclass, field

import measure
import peers
import results
import torch
from workloads import build

import elbowroom as er

RESNET_50 = {"layers": 16, "width": 64, "pixels": 224, "classes": 1000}
GPT2_SMALL = {"layers": 12, "width": 768, "vocabulary": 50257}
CASES = {
    "cpu": {
        "resnet": ("ResNet-50, 224 px", "384MB", RESNET_50),
        "gpt2": ("GPT-2 small, 128 tokens", "1.375GB", GPT2_SMALL | {"tokens": 128}),
    },
    "cuda": {
        "resnet": ("ResNet-50, 224 px", "12GB", RESNET_50),
        "gpt2": ("GPT-2 small, 512 tokens", "12GB", GPT2_SMALL | {"tokens": 512}),
    },
}
"""Title, memory and sizes."""
ROUNDS = {"cpu": 2, "cuda": 9}
METHODS = {
    "Plain": lambda workload, room: peers.plain(workload),
    "Checkpoint all": lambda workload, room: peers.checkpoint_all(workload),
    "elbowroom": peers.ours,
}


def search(need, memory, start=1, extrapolate=True):
    """A batch that fits while the next does not, or 0.

    `need(batch)` gives the bytes that a batch took, or None if it could not run. The next try is
    where the line through the last two meets `memory`. With no line, it doubles or bisects.
    """
    fits, fails, points, batch = 0, None, [], start
    while True:
        nbytes = need(batch)
        if nbytes is not None and nbytes <= memory:
            fits = batch
        else:
            fails = batch
        if fails == fits + 1:
            return fits
        # Gradients hide the slope of small batches, so a line alone could overshoot by far.
        most = fails - 1 if fails else 2 * fits
        points = [] if nbytes is None else [*points[-1:], (batch, nbytes)]
        batch = (fits + fails) // 2 if fails else most
        if extrapolate and len(points) == 2:
            (n0, bytes0), (n1, bytes1) = points
            if (slope := (bytes1 - bytes0) / (n1 - n0)) > 0:
                batch = min(max(n1 + int((memory - bytes1) // slope), fits + 1), most)


@dataclass
class Largest:
    method: str
    batch: int = 0
    nbytes: int = 0
    seconds_per_sample: float = 0
    exceeded: list[int] = field(default_factory=list)
    """Batches at which a budget was passed without a refusal."""


def standing_bytes(workload):
    model = workload.model
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers(), *workload.inputs))


def largest(method, base, memory, rounds, start=1):
    found, budgeted = Largest(method), METHODS[method] is peers.ours
    best = None

    def need(batch):
        nonlocal best
        workload = base.with_batch(batch)
        standing = standing_bytes(workload)
        if standing >= memory:
            return None
        step = METHODS[method](workload, memory - standing)
        try:
            nbytes = standing + measure.peak(workload, step)
        except torch.OutOfMemoryError:  # which er.BudgetExceeded is too
            print(f"{method}, batch {batch}: out of memory", file=sys.stderr)
            return None
        print(f"{method}, batch {batch}: {er.format_size(nbytes)}", file=sys.stderr)
        if nbytes <= memory:
            best = workload, step, nbytes  # the search tries only batches above the last fit
        elif budgeted:
            found.exceeded.append(batch)
        return nbytes

    # A budget fills whatever room it has, so its peak says nothing of the next batch.
    found.batch = search(need, memory, start, extrapolate=not budgeted)
    if best:
        workload, step, found.nbytes = best
        fastest = min(measure.seconds(workload, step) for _ in range(rounds))
        found.seconds_per_sample = fastest / found.batch
    return found


def compare(workload, memory, rounds):
    measure.seconds(workload, peers.plain(workload))  # libraries keep what they first allocate
    found = []
    for method in METHODS:
        start = max([1, *(earlier.batch for earlier in found)])
        found.append(largest(method, workload, memory, rounds, start))
    return found


def table(found):
    plain, rows = found[0], []
    for one in found:
        size = er.format_size(one.nbytes) if one.batch else ""
        if one.exceeded:
            size += f" (**over budget** at {', '.join(map(str, one.exceeded))})"
        time = f"{one.seconds_per_sample * 1000:.4g} ms" if one.batch else ""
        comparable = one.batch and plain.batch
        ratio = f"{one.seconds_per_sample / plain.seconds_per_sample:.2f}" if comparable else ""
        rows.append([one.method, str(one.batch or "None"), size, time, ratio])
    header = ["Method", "Largest batch", "Memory used", "Time per sample", "Over plain"]
    return results.markdown(header, rows)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(CASES['cpu'])}")
    parser.add_argument("--device", type=measure.device_argument, default="cpu")
    parser.add_argument("--memory", type=er.parse_size, help="default: by model and device")
    parser.add_argument(
        "--rounds", type=measure.count_argument, help="timed steps, of which the fastest counts"
    )
    args = parser.parse_args(argv)
    kind = results.device_kind(args.device)
    cases, rounds = CASES[kind], args.rounds or ROUNDS[kind]
    if unknown := [name for name in args.models if name not in cases]:
        parser.error(f"no model {', '.join(unknown)}: choose from {', '.join(cases)}")
    memories = {name: args.memory or er.parse_size(cases[name][1]) for name in args.models or cases}

    measure.prepare(args.device)
    if kind == "cuda" and (free := torch.cuda.mem_get_info(args.device)[0]) < max(
        memories.values()
    ):
        parser.error(f"the card has only {er.format_size(free)} free: give a --memory under that")
    exceeded = False
    for name, memory in memories.items():
        title, _, sizes = cases[name]
        found = compare(build(name, args.device, batch=1, **sizes), memory, rounds)
        print(f"### {title}, in {er.format_size(memory)}\n\n{measure.machine(args.device)}.\n")
        print(table(found), end="\n\n", flush=True)
        exceeded |= any(one.exceeded for one in found)
    return int(exceeded)


if __name__ == "__main__":
    sys.exit(main())
