"""How far the planner is from the least recomputation that is possible, and how long it takes.

Costs are the engine's model of kernel time, as a share of the step. Two-layer models are solved
with a stage for every load. Full models get fewer stages, which gives a lower bound.
"""

import argparse
import time
from dataclasses import replace
from math import inf

import measure
import peers
import results
from bound import lower_bound
from workloads import build

from elbowroom.planning.planner import make_plan
from elbowroom.planning.simulator import simulate
from elbowroom.torch.traces import trace_of

SMALL = ["gpt2", "llama", "vit", "resnet", "unet"]
FULL = [*SMALL, "chain", "lstm"]
SHARES = (0.5, 0.3)
STAGES = 12


def rows(name, layers, seconds):
    workload = build(name, "cpu", **({"layers": layers} if layers else {}))
    plain = peers.plain(workload)
    peak, step_seconds = measure.peak(workload, plain), measure.seconds(workload, plain)
    trace = trace_of(lambda: measure.seconds(workload, plain), peak * 9 // 10)
    for share in SHARES:
        room, title = int(peak * share), [name, f"{share:.0%}"]
        online = simulate(trace, room).cost
        if online == inf:
            possible = lower_bound(trace, room, STAGES, seconds=seconds).cost < inf
            yield [*title, "Refused" if possible else "Nothing fits", "", "", "", ""]
            continue
        start = time.perf_counter()
        planned = make_plan(replace(trace, room=room)).recompute_cost
        planning = (time.perf_counter() - start) / step_seconds
        bound = lower_bound(trace, room, None if layers else STAGES, seconds=seconds)
        costs = [f"{cost / trace.cost:.3f}" for cost in (online, planned, bound.cost)]
        costs[-1] += "" if bound.solved else "*"
        yield [*title, *costs, f"{(planned - bound.cost) / trace.cost:.3f}", f"{planning:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["two-layer", "full"])
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--seconds", type=float, default=40, help="for the solver, for each row")
    args = parser.parse_args()
    measure.prepare("cpu")
    layers, names = (2, SMALL) if args.size == "two-layer" else (None, FULL)
    header = ["Model", "Budget", "Online", "Planned", "Bound", "Gap", "Planning, in steps"]
    found = [row for name in args.workloads or names for row in rows(name, layers, args.seconds)]
    print(results.markdown(header, found))
    print("\n\\* The solver ran out of time, so the optimum may be higher.")
