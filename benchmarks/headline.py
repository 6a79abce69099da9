"""The README's figures: a pretrained model, plain, with its checkpointing flag, and under budgets.

All weights of SmolLM2-135M train in float32 on 4 x 256 tokens of Python's reference manual. A peak
is the most that forward and backward add, gradients included. A time is the median of five rounds.
"""

import sys
from pydoc_data.topics import topics

import measure
import peers
import torch
import transformers
from contenders import Contender, compare_time, reference
from results import markdown
from workloads import Workload

from elbowroom import format_size

MODEL, BATCH, TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 256, 5
ROOMY = 1200 << 20
"""About halfway between the other two peaks, where the flag has no setting."""


def build():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)

    def objective(ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    def draw(n):
        return (text[: n * TOKENS].view(n, TOKENS),)

    return Workload(model.train(), list(model.model.layers), objective, draw).with_batch(BATCH)


def with_flag(workload):
    def step():
        workload.model.activation_checkpointing_enable()
        workload.loss().backward()
        workload.model.activation_checkpointing_disable()

    return step


def main():
    measure.prepare("cpu")
    workload = build()
    expected = reference(workload)
    steps = {"Plain": peers.plain(workload), "Checkpointing": with_flag(workload)}
    everyone = [Contender(workload, step, name) for name, step in steps.items()]
    for contender in everyone:
        contender.qualify(expected, warm_ups=0)
    for extra in (everyone[1].run.peak, ROOMY):
        everyone.append(Contender(workload, peers.ours(workload, extra), "elbowroom", extra))
        everyone[-1].qualify(expected, warm_ups=2)
    compare_time(everyone, ROUNDS)
    runs = [contender.run for contender in everyone]
    rows = [
        [run.name, format_size(run.peak), f"{run.time:.2f}", str(run.identical)] for run in runs
    ]
    print(markdown(["Step", "Peak", "Time", "Same gradients"], rows))
    return int(not all([run.identical and run.peak <= (run.budget or run.peak) for run in runs]))


if __name__ == "__main__":
    sys.exit(main())
