"""Train a small Llama with the Transformers Trainer, plain and then under a budget.

    python examples/trainer.py

It needs `pip install "transformers[torch]"`, and downloads nothing.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from elbowroom.integrations.transformers import apply_budget


def make_trainer(folder):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=4,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 256))]
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    return Trainer(LlamaForCausalLM(config), arguments, train_dataset=data)


def main():
    with tempfile.TemporaryDirectory() as folder:
        plain = make_trainer(folder)
        plain.train()

        trainer = make_trainer(folder)
        fit = apply_budget(trainer, extra="40MB")  # or a limit on the whole process: "20GB"
        trainer.train()

    print(fit.report.summary())
    same = all(map(torch.equal, trainer.model.parameters(), plain.model.parameters()))
    print(f"same weights as without a budget: {same}")


if __name__ == "__main__":
    main()
