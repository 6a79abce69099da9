"""The example, plain and at 70% of plain's peak resident size as `/usr/bin/time -v` sees it."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_gpt2.py"


def run(*launcher):
    command = ["/usr/bin/time", "-v", sys.executable, *launcher, EXAMPLE, *sys.argv[1:]]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    peak = int(re.search(r"Maximum resident set size \(kbytes\): (\d+)", done.stderr)[1]) * 1024
    summary = re.findall(r"^elbowroom: .*\n.*\n", done.stderr, re.MULTILINE)
    print(done.stdout, *summary, f"peak resident size: {peak >> 20} MiB\n", sep="", flush=True)
    return peak, done.stdout.split()[-1]


if __name__ == "__main__":
    plain_peak, plain_weights = run()
    limit = plain_peak * 7 // 10
    peak, weights = run("-m", "elbowroom", "run", "--budget", str(limit))
    held, same = peak <= limit, weights == plain_weights
    print("under" if held else "OVER", f"{limit >> 20} MiB")
    print("weights", "identical" if same else "DIFFERENT")
    sys.exit(not (held and same))
