"""What frontier.py found, on disk and as Markdown. Run it to print the saved tables again."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from elbowroom import format_size

FORMAT = 1
FOLDER = Path(__file__).parent / "results"


@dataclass
class Run:
    """One contender on one workload. If it has an `error`, it has no figures."""

    name: str
    """The peer. For one of ours, the peer or the share that its budget came from."""
    budget: int | None = None
    peak: int | None = None
    time: float | None = None
    """Over the plain step's, as is `work`, which only a CPU gives."""
    work: float | None = None
    identical: bool | None = None
    """Whether its gradients were the plain step's."""
    error: str | None = None


@dataclass
class Result:
    workload: str
    device: str
    machine: str
    sizes: dict[str, int]
    """Those that were not left at their defaults."""
    rounds: int
    plain_seconds: float
    peers: list[Run]
    """The plain step comes first."""
    ours: list[Run]

    @property
    def plain(self):
        return self.peers[0]

    @property
    def title(self):
        return ", ".join([self.workload, *(f"{key} {size}" for key, size in self.sizes.items())])

    def faults(self, run):
        """The promises that one of our runs broke. A refusal breaks none."""
        if run.error:
            return []
        faults = ["over budget"] if run.peak > run.budget else []
        if not run.identical and self.plain.identical:
            faults.append("gradients differ")
        return faults

    def beaten_by(self, run):
        """The fastest peer within a run's budget, if the run was refused or was slower."""
        rivals = [peer for peer in self.peers if not peer.error and peer.peak <= run.budget]
        best = min(rivals, key=lambda peer: peer.time, default=None)
        if best and (run.error or round(best.time, 2) < round(run.time, 2)):
            return best
        return None


def device_kind(device):
    return device.partition(":")[0]


def save(result, folder=FOLDER):
    path = folder / device_kind(result.device) / f"{result.workload}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": FORMAT} | asdict(result), indent=2) + "\n")


def load(device="cpu", folder=FOLDER):
    results, folder = [], folder / device_kind(device)
    for path in sorted(folder.glob("*.json")):
        fields = json.loads(path.read_text())
        if fields.pop("format", None) != FORMAT:
            raise SystemExit(f"{path} is not in format {FORMAT}: run frontier.py on it again.")
        runs = {side: [Run(**run) for run in fields[side]] for side in ("peers", "ours")}
        results.append(Result(**fields | runs))
    if not results:
        raise SystemExit(f"{folder} holds no results: run frontier.py first.")
    return results


def markdown(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def table(result):
    """A row for each budget, with the peer that set it beside us."""
    plain = result.plain
    columns = ["peak", "time"] if plain.work is None else ["peak", "work", "time"]

    def figures(run, failure):
        if run is None or run.error:
            return [failure if run else ""] + [""] * (len(columns) - 1)
        return [f"{run.peak / plain.peak:.1%}", *(f"{getattr(run, c):.2f}" for c in columns[1:])]

    def outcome(run):
        if run is None:
            return ["", ""]
        same = "Identical" if run.identical else "Differ" if plain.identical else "Plain varies"
        marks = result.faults(run)
        if rival := result.beaten_by(run):
            marks.append(f"loses to {rival.name}")
        return ["" if run.error else same, f"**{', '.join(marks).capitalize()}**" if marks else ""]

    peers = {run.name: run for run in result.peers[1:]}
    ours = {run.name: run for run in result.ours}
    header = ["Budget", *(f"{side} {c}" for side in ("Peer's", "Our") for c in columns)]
    rows = [
        [
            name.capitalize(),
            *figures(peers.get(name), "Fails"),
            *figures(ours.get(name), "**Refused**"),
            *outcome(ours.get(name)),
        ]
        for name in peers | ours
    ]
    parts = [
        f"### {result.title}",
        f"Figures are relative to the plain step: {format_size(plain.peak)} and "
        f"{result.plain_seconds:.3g} s.\n{result.machine}; rounds: {result.rounds}.",
        markdown([*header, "Gradients", "Outcome"], rows),
        *(f"{run.name.capitalize()} fails: `{run.error}`" for run in result.peers if run.error),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, default=FOLDER, metavar="FOLDER")
    args = parser.parse_args()
    print(*map(table, load(args.device, args.results)), sep="\n")
