"""Prints the results that frontier.py saved, as Markdown."""

import argparse
from pathlib import Path

import results
import targets
from results import markdown

from elbowroom import format_size


def _label(name):
    return name if "_" in name else name[0].upper() + name[1:]


def _ratio(value):
    return "" if value is None else f"{value:.2f}"


def _failure(run):
    if not run.out_of_memory:
        return "Fails"
    return "Out of memory" if run.budget is None else "**Refused**"


def _rows(result):
    """The name of each budget, with the peer that set it and our run. Either may be None."""
    peers = {run.name: run for run in result.peers}
    ours = {run.name: run for run in result.ours}
    if not result.plain.error and result.plain.reserved is None:
        del peers["plain"]  # all its figures are 1
    return [(_label(name), peers.get(name), ours.get(name)) for name in peers | ours]


def budgets(result):
    formats = {
        "peak": lambda peak: f"{peak / result.base.peak:.1%}",
        "reserved": format_size,
        "work": _ratio,
        "time": _ratio,
        "retries": str,
    }
    columns = [name for name in formats if getattr(result.base, name) is not None]

    def figures(run):
        if run is None or run.error:
            return [_failure(run) if run else ""] + [""] * (len(columns) - 1)
        return [formats[name](getattr(run, name)) for name in columns]

    def outcome(run):
        if run is None:
            return ["", ""]
        differ = "Differ" if result.repeats else "Plain varies"
        same = {True: "Identical", False: differ, None: "Not compared"}[run.identical]
        marks = result.faults(run)
        if rival := result.beaten_by(run):
            marks.append(f"loses to {rival.name}")
        text = ", ".join(marks)
        return ["" if run.error else same, text and f"**{text[0].upper()}{text[1:]}**"]

    header = ["Budget", *(f"{side} {name}" for side in ("Peer's", "Our") for name in columns)]
    rows = [
        [name, *figures(peer), *figures(our), *outcome(our)] for name, peer, our in _rows(result)
    ]
    return markdown([*header, "Gradients", "Outcome"], rows)


def batches(found):
    plain, rows = found[0].seconds_per_sample, []
    for one in found:
        size = format_size(one.nbytes) if one.batch else ""
        if one.exceeded:
            size += f" (**over budget** at {', '.join(map(str, one.exceeded))})"
        own = one.seconds_per_sample
        times = [f"{own * 1000:.4g} ms", _ratio(plain and own / plain)] if own else ["", ""]
        rows.append([one.method, str(one.batch or "None"), size, *times])
    return markdown(["Method", "Largest batch", "Allocated", "Time per sample", "Over plain"], rows)


def verdicts(result):
    words = {True: "Met", False: "**Missed**", None: "Not judged"}
    rows = [[target, found, words[met]] for target, found, met in targets.judge(result)]
    return markdown(["Target on a card", "Found", "Verdict"], rows)


def report(result):
    """All the tables of one workload."""
    parts = [f"### {result.title}", f"{result.machine}; rounds: {result.rounds}."]
    if base := result.base:
        figures = f"{format_size(base.peak)} and {result.base_seconds:.3g} s"
        parts += [f"Figures are relative to the {base.name} step: {figures}.", budgets(result)]
    failed = [run for run in result.peers if run.error]
    parts += [f"{_label(run.name)} fails: `{run.error}`" for run in failed]
    failed = [run for run in result.ours if run.error and not run.out_of_memory]
    parts += [f"We fail at {run.name}: `{run.error}`" for run in failed]
    if result.batches:
        parts += [f"The largest batch in {format_size(result.memory)}:", batches(result.batches)]
    if result.tiny or result.device != "cpu":
        parts.append(verdicts(result))
    return "\n\n".join(parts) + "\n"


def summary(found):
    """The tables of docs/measurements.md: a row for each workload, and a column for each budget."""

    def cell(result, peer, our):
        if our is None or our.error:
            return _failure(our).strip("*") if our else ""
        if peer is None or peer.error:
            return _ratio(our.time)
        loses = round(peer.time, 2) < round(our.time, 2)
        time = f"**{our.time:.2f}**" if loses else _ratio(our.time)
        return f"{our.budget / result.base.peak:.0%}: {peer.time:.2f} / {time}"

    def table(compiled):
        cells = {
            result.title: {
                name: cell(result, peer, our)
                for name, peer, our in _rows(result)
                if our and not our.limit and name.startswith("Inductor") == compiled
            }
            for result in found
            if result.base
        }
        names = list({name: None for row in cells.values() for name in row})
        rows = [[key, *[row.get(name, "") for name in names]] for key, row in cells.items() if row]
        return markdown(["Model", *names], rows) if rows else ""

    return "\n\n".join(filter(None, map(table, (False, True))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tiny", action="store_true", help="the results of the tiny jobs")
    parser.add_argument("--summary", action="store_true", help="all workloads side by side")
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="FOLDER")
    args = parser.parse_args()
    saved = results.load(results.folder_of(args.device, args.tiny, args.results))
    print(summary(saved) if args.summary else "\n".join(map(report, saved)))
