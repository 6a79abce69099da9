"""Time against memory when a budget manages optimizer state and frozen weights.

    python benchmarks/managing.py [adamw lora] [--device cuda]

The model is a pretrained SmolLM2 in float32, and the text is Python's reference manual. `adamw`
trains all of it, and `lora` adapters beside frozen weights. Each run has a process of its own.
Memory is the peak above that of the process without the model: resident on a CPU, and reserved on a
card, where torchao's offloading optimizer runs too if it is installed. A time is that of the median
step after the first two, with the optimizer. The exit code says whether every budget that ran ended
with the plain weights, within its limit.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "HuggingFaceTB/SmolLM2-1.7B"}
TOKENS = {"cpu": 256, "cuda": 2048}
SHARES = {"adamw": (2, 0.8, 0.6), "lora": (2, 0.7, 0.5)}
"""Of the plain step's memory."""
WARM_UP = 2
MIB = 1 << 20


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def train(job, contender, room, options, folder):
    import peft
    import torch
    import transformers

    import elbowroom as er

    device, on_card = options.device, options.device == "cuda"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    batches = torch.tensor(tokens[: options.steps * options.tokens]).view(options.steps, 1, -1)
    classes = transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM, peft.PeftModel
    with er.budget():
        torch.optim.AdamW([torch.ones(1)])  # these import much
    er.release()
    base = 0 if on_card else resident("VmRSS")
    torch.manual_seed(0)
    model = classes[0].from_pretrained(options.model, dtype=torch.float32).to(device)
    if job == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    if contender == "torchao":
        from torchao.optim import CPUOffloadOptimizer

        optimizer = CPUOffloadOptimizer(weights, torch.optim.AdamW, lr=1e-5, fused=True)
    else:
        optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)
    if contender == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    fit = er.budget(base + room, offload="host" if on_card else folder) if room else nullcontext()
    if contender == "managed":
        fit.manage(model, optimizer)
    er.release()
    torch.cuda.reset_peak_memory_stats() if on_card else Path("/proc/self/clear_refs").write_text(
        "5"
    )
    seconds = []
    for batch in batches.to(device):
        start = time.perf_counter()
        with fit:
            model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_reserved() if on_card else resident("VmHWM") - base
    digest = hashlib.sha1()
    for weight in weights:
        digest.update(weight.detach().cpu().numpy())
    return {"peak": peak, "seconds": median(seconds[WARM_UP:]), "weights": digest.hexdigest()}


def run(job, contender, room=0):
    """None if it was refused."""
    command = [sys.executable, __file__, *sys.argv[1:], "--one", job, contender, str(room)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and "BudgetExceeded" not in done.stderr:
        sys.exit(done.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def compare(job, options):
    plain, kept = run(job, "plain"), True

    def show(name, found):
        cells = ["Refused", "", ""]
        if found:
            same = "Identical" if found["weights"] == plain["weights"] else "Different"
            cells = [
                f"{found['peak'] / MIB:,.0f}",
                f"{found['seconds'] / plain['seconds']:.2f}",
                same,
            ]
        print("|", " | ".join([name, *cells]), "|", flush=True)

    print(
        f"\n| `{job}`, {plain['seconds']:.1f} s a step | MiB | Time | Weights |\n|---|---|---|---|"
    )
    show("Plain", plain)
    show("Checkpointing", run(job, "checkpointing"))
    if options.device == "cuda" and job == "adamw" and find_spec("torchao"):
        show("torchao's `CPUOffloadOptimizer`", run(job, "torchao"))
    for share in options.shares or SHARES[job]:
        room = int(plain["peak"] * share)
        for contender in ("unmanaged", "managed")[share > 1 :]:
            show(f"{share:.0%}, {contender}", found := run(job, contender, room))
            kept &= not found or (found["peak"] <= room and found["weights"] == plain["weights"])
    return kept


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=[*SHARES])
    parser.add_argument("--device", choices=[*MODELS], default="cpu")
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--shares", type=float, nargs="+")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.model = options.model or MODELS[options.device]
    options.tokens = options.tokens or TOKENS[options.device]
    if options.one:
        job, contender, room = options.one
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            print(json.dumps(train(job, contender, int(room), options, folder)))
    else:
        sys.exit(not all([compare(job, options) for job in options.jobs]))
