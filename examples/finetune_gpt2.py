"""Fine-tune the pretrained distilgpt2 on a text. Nothing in this script knows about elbowroom.

    python examples/finetune_gpt2.py
    elbowroom run --budget 3GB examples/finetune_gpt2.py

Both end with the same checksum of the weights. It needs `pip install transformers`, and downloads
the model once. On a CPU each run takes a minute or two, and the plain one about 6 GiB.
"""

import argparse
import hashlib
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file (default: Python's reference manual)"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, and --length asks for {args.length}")
    windows = tokens.unfold(0, args.length, 1)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (args.batch,))].to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.1f} s", flush=True
        )

    checksum = hashlib.sha256()
    for weight in model.parameters():
        checksum.update(weight.detach().cpu().numpy())
    print(f"weights: {checksum.hexdigest()}")


if __name__ == "__main__":
    main()
