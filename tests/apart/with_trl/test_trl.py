"""TRL's trainers under a budget, against the same trainers without one."""

import os
import sys
from pathlib import Path

import pytest
from support import assert_identical
from trl_support import outcome, step_peaks, trained

from elbowroom.integrations.transformers import apply_budget

JOBS = ["sft", "dpo", "grpo"]


def check(make, said, **settings):
    """The results of TRL's checkpointing, by evicting, in the memory that it takes."""
    extra = max(step_peaks(plain := make(**settings)))
    expected = outcome(plain)
    assert plain.model.is_activation_checkpointing
    assert any(row.get("grad_norm") for row in expected["log"])
    fit = apply_budget(ours := make(**settings), extra=extra)
    assert max(step_peaks(ours)) <= extra
    assert_identical(outcome(ours), expected)
    assert fit.report.evictions > 0
    (message,) = said()
    assert "takes over" in message


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("job", JOBS)
def test_training_is_identical_in_the_memory_of_trls_defaults(make, said, job, lora):
    check(make, said, job=job, lora=lora)


@pytest.mark.parametrize(
    "settings",
    [
        {"bf16": True},
        {"bf16": True, "job": "dpo", "lora": True},
        {"job": "grpo", "lora": True, "gradient_accumulation_steps": 2, "max_steps": 2},
        {"activation_checkpointing_kwargs": {"every_n_layers": 2}},
    ],
    ids=["bfloat16", "DPO in bfloat16", "accumulation", "every second layer"],
)
def test_other_settings(make, said, settings):
    check(make, said, **settings)


@pytest.mark.parametrize("job", JOBS)
def test_a_loose_budget_recomputes_nothing_after_the_first_step(make, job):
    def run(trainer):
        calls = []
        layer = trainer.model.get_base_model().model.layers[0]
        layer.input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        return trained(trainer), len(calls)

    expected, plain_calls = run(make(job, lora=True))
    fit = apply_budget(ours := make(job, lora=True), "4TB")
    result, calls = run(ours)
    assert_identical(result, expected)
    assert calls == plain_calls - 2
    assert fit.report.evictions == fit.report.recomputed_ops == 0


def test_unchanged_scripts_through_elbowroom_run(python):
    """The command's own block is made to evict all that it can, as in `support.storm`."""
    done = python(
        """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from support import assert_identical
        from trl_support import make_trainer, trained
        from elbowroom.torch.blocks import open_blocks

        def run(job, lora):
            return trained(make_trainer(job, job, lora, max_steps=2))

        torch.set_num_threads(1)
        (block,) = open_blocks()
        block.ceilings[0].native.spare = 1 << 50
        for case in [("sft", False), ("dpo", True), ("grpo", True)]:
            with ThreadPoolExecutor(1) as unmanaged:
                plain = unmanaged.submit(run, *case).result()
            before = block.native.evictions
            assert_identical(run(*case), plain)
            assert block.native.evictions > before, case
        """,
        command=["-m", "elbowroom", "run", "--budget", "4TB"],
        PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), *sys.path]),
    )
    assert "evictions" in done.stderr
    assert "takes over" not in done.stderr


def test_the_guide(make, said, guide):
    assert guide("trainer", trainer=make(lora=True))["fit"].report.peak_bytes > 0
    assert "takes over" in said()[0]
