"""The Transformers Trainer under a budget, against the same Trainer without one."""

import inspect
import sys
import traceback
import weakref
from functools import partial
from inspect import signature
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import assert_identical, assert_nothing_is_on, collector_off
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback

import elbowroom as er
from elbowroom.integrations.transformers import apply_budget
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.tools.meter import allocator_peak

VOCABULARY, LENGTH = 32, 48
TIGHT = "1.5MB"
"""About half of what a plain step of `llama` adds."""


def llama(depth=3, dropout=0.1):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=48,
        num_hidden_layers=depth,
        num_attention_heads=2,
        attention_dropout=dropout,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def lora():
    config = peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


@pytest.fixture
def make(tmp_path_factory):
    """Makes a trainer that starts from the same state every time."""

    def trainer(build=llama, kind=Trainer, **settings):
        transformers.set_seed(0)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(2, VOCABULARY, (32, LENGTH))]
        defaults = {
            "max_steps": 2,
            "per_device_train_batch_size": 8,
            "learning_rate": 1e-2,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
            "use_cpu": True,
        }
        arguments = Seq2SeqTrainingArguments(
            str(tmp_path_factory.mktemp("run")), **defaults | settings
        )
        return kind(build(), arguments, train_dataset=data, eval_dataset=data[:8])

    return trainer


def outcome(trainer):
    logged = ("loss", "grad_norm", "eval_loss")
    return {
        "weights": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "log": [[row[key] for key in logged if key in row] for row in trainer.state.log_history],
        "generator": torch.get_rng_state(),
    }


def trained(trainer, **arguments):
    trainer.train(**arguments)
    return outcome(trainer)


def check(make, share=0.5):
    """Plain's results, by evicting, in `share` of plain's peak and the optimizer's state."""
    plain = make()
    extra = int(allocator_peak(plain.train) * share)
    expected = outcome(plain)
    ours = make()
    fit = apply_budget(ours, extra=extra)
    peak = allocator_peak(ours.train)
    assert_identical(outcome(ours), expected)
    assert fit.report.evictions > 0
    # Two moments and the accumulated gradients are there before a block, as are the batches.
    before = 3 * sum(p.nbytes for p in ours.model.parameters() if p.requires_grad) + (32 << 10)
    assert peak <= extra + before
    return ours, plain


class Probe(Trainer):
    """Notes how many blocks are open in each forward."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = set()

    def compute_loss(self, model, *args, **kwargs):
        self.seen.add(("train" if model.training else "eval", len(open_blocks())))
        return super().compute_loss(model, *args, **kwargs)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"bf16": True},
        {"neftune_noise_alpha": 5.0, "label_smoothing_factor": 0.1},
        {"build": lora, "gradient_accumulation_steps": 2},
    ],
    ids=["defaults", "accumulation", "bfloat16", "noise and smoothing", "LoRA"],
)
def test_training_is_identical(make, settings):
    check(partial(make, **settings))


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing_already_on(make, reentrant):
    checkpointed = partial(
        make,
        partial(llama, depth=12),
        max_steps=1,
        activation_checkpointing=True,
        activation_checkpointing_kwargs={"use_reentrant": reentrant},
    )
    check(checkpointed, share=0.95)


def test_a_subclass_runs_its_own_step_and_loss_once_and_inside_the_block(make):
    class Adversarial(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.blocks = []

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.blocks.append(len(open_blocks()))
            loss = super().training_step(model, inputs, num_items_in_batch)
            with torch.no_grad():
                table = model.get_input_embeddings().weight
                table += 1e-3 * table.grad.sign()
            return loss + super().training_step(model, inputs, num_items_in_batch)

        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            return outputs.loss + 0.1 * outputs.logits.logsumexp(-1).square().mean()

    ours, _ = check(partial(make, kind=Adversarial))
    assert ours.blocks == [1, 1]


def test_seq2seq_trains_and_generates(make):
    ours, plain = check(
        partial(make, t5, Seq2SeqTrainer, predict_with_generate=True, generation_max_length=4)
    )
    assert_identical(*(one.predict(one.eval_dataset).predictions for one in (ours, plain)))


def test_offload(make, folder, instant_tier):
    expected = trained(make())
    fit = apply_budget(ours := make(), extra=TIGHT, offload=folder)
    assert_identical(trained(ours), expected)
    assert fit.report.offloaded_bytes > 0


def test_a_model_made_by_model_init(make):
    def lazily(model, arguments, **data):
        return Trainer(args=arguments, model_init=lambda: llama(), **data)

    check(partial(make, kind=lazily))


@pytest.mark.long
def test_a_refusal_shrinks_the_batch(make):
    steady = partial(make, partial(llama, dropout=0.0))  # the failed tries would move the generator
    ours = steady(per_device_train_batch_size=32, auto_find_batch_size=True)
    fit = apply_budget(ours, extra="1MB")
    result = trained(ours)
    found = ours.state.train_batch_size
    assert 8 <= found < 32
    assert fit.report.evictions > 0
    plain = trained(steady(per_device_train_batch_size=found))
    assert_identical(result["weights"], plain["weights"])


def test_a_refusal_reaches_the_caller(make):
    trainer = make()
    apply_budget(trainer, extra="64KB")
    with pytest.raises(er.BudgetExceeded, match="least budget"):
        trainer.train()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_on_and_the_budget_in_place(make, error):
    def fail(*_):
        raise error

    trainer = make()
    fit = apply_budget(trainer, extra=TIGHT)
    with trainer.model.lm_head.register_forward_hook(fail), pytest.raises(error):
        trainer.train()
    assert_nothing_is_on()
    failed = fit.report
    trainer.train()
    assert fit.report is not failed
    assert fit.report.evictions > 0


def test_evaluation_saving_and_the_optimizer_are_outside_extra(make):
    class Outside(TrainerCallback):
        def on_save(self, *_, **__):
            seen.append(len(open_blocks()))

        on_optimizer_step = on_save

    seen = []
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    plain = trained(make(**every_step))
    ours = make(kind=Probe, **every_step)
    ours.add_callback(Outside)
    fit = apply_budget(ours, extra=TIGHT)
    assert_identical(trained(ours), plain)
    assert fit.report.evictions > 0
    assert ours.seen == {("train", 1), ("eval", 0)}
    assert seen == [0] * 4


def test_a_limit_covers_the_optimizer_evaluation_prediction_and_generation(make):
    class Noting(torch.optim.SGD):
        def step(self, closure=None):
            seen.add(("optimizer", len(open_blocks())))

    seen = set()
    trainer = make(t5, Seq2SeqTrainer, eval_strategy="steps", predict_with_generate=True)
    trainer.optimizer = Noting(trainer.model.parameters())
    trainer.model.lm_head.register_forward_hook(
        lambda head, *_: seen.add((head.training, len(open_blocks())))
    )
    fit = apply_budget(trainer, "4TB")
    trainer.train()
    report = fit.report
    trainer.predict(trainer.eval_dataset, max_length=4)
    assert seen == {(True, 1), (False, 1), ("optimizer", 1)}
    assert fit.report is report

    apply_budget(trainer, "1MB")
    with pytest.raises(er.BudgetExceeded):
        trainer.evaluate()
    apply_budget(trainer, extra=1)
    assert not {"evaluate", "predict"} & set(vars(trainer))


def test_checkpoints_are_the_same_and_resume_with_or_without_a_budget(make):
    saving = partial(make, max_steps=3, save_strategy="steps", save_steps=1)
    plain = saving()
    expected = trained(plain)
    ours = saving()
    fit = apply_budget(ours, extra=TIGHT)
    ours.train()
    assert fit.report.evictions > 0

    folders = [Path(one.args.output_dir, "checkpoint-1") for one in (ours, plain)]
    files = [{path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders]
    assert files[0].keys() == files[1].keys()
    assert files[0]["model.safetensors"] == files[1]["model.safetensors"]
    assert not any(b"elbowroom" in data for data in files[0].values())

    assert_identical(trained(saving(), resume_from_checkpoint=str(folders[0])), expected)
    resumed = saving()
    fit = apply_budget(resumed, extra=TIGHT)
    assert_identical(trained(resumed, resume_from_checkpoint=str(folders[1])), expected)
    assert fit.report.evictions > 0


@pytest.mark.long
def test_a_limit_holds_the_process_and_counts_the_optimizer_state(python):
    python(
        """
        import psutil, torch, transformers
        import elbowroom as er
        from elbowroom.devices import malloc
        from elbowroom.integrations.transformers import apply_budget

        def make():
            transformers.set_seed(0)
            config = transformers.LlamaConfig(
                vocab_size=64, hidden_size=32, intermediate_size=512, num_hidden_layers=8,
                num_attention_heads=2,
            )
            arguments = transformers.TrainingArguments(
                "run", max_steps=2, save_strategy="no", report_to="none", use_cpu=True
            )
            data = [{"input_ids": x, "labels": x} for x in torch.randint(64, (16, 256))]
            return transformers.Trainer(
                transformers.LlamaForCausalLM(config), arguments, train_dataset=data
            )

        def resident():
            with er.budget():  # loads what the engine needs
                malloc.trim()
            return psutil.Process().memory_info().rss

        plain = make()
        plain.train()
        ours, limit = make(), resident() + (110 << 20)
        fit = apply_budget(ours, limit)
        ours.train()
        assert fit.report.evictions > 0 and fit.report.peak_bytes <= limit, fit.report
        assert all(map(torch.equal, ours.model.parameters(), plain.model.parameters()))

        class Heavy(torch.optim.SGD):
            def step(self, closure=None):
                self.ballast = torch.ones(200 << 20, dtype=torch.uint8)

        ours = make()
        ours.optimizer = Heavy(ours.model.parameters())
        apply_budget(ours, fit)
        try:
            ours.train()
        except er.BudgetExceeded:
            assert ours.state.global_step == 0
        else:
            raise AssertionError("the optimizer's step was not counted")
        """
    )


def test_a_block_around_the_whole_run(make):
    run = partial(make, eval_strategy="steps", save_strategy="steps", save_steps=1)
    plain, ours = trained(run()), run(kind=Probe)
    with er.budget(extra=TIGHT) as fit:
        ours.train()
    assert_identical(outcome(ours), plain)
    assert fit.report.evictions > 0
    assert ours.seen == {("train", 1), ("eval", 1)}


@pytest.mark.parametrize("wrapped_between", [False, True])
def test_a_second_call_replaces_the_budget(make, wrapped_between):
    trainer = make(kind=Probe, max_steps=1)
    first = apply_budget(trainer, extra=1)
    if wrapped_between:
        inner, calls = trainer.training_step, []
        trainer.training_step = lambda *args: calls.append(1) or inner(*args)
    second = er.budget(extra=TIGHT)
    assert apply_budget(trainer, second) is second
    assert apply_budget(trainer, second) is second
    trainer.train()
    assert trainer.seen == {("train", 1)}
    assert first.report.device is None
    assert second.report.evictions > 0
    assert not wrapped_between or calls == [1]


def test_the_step_keeps_its_signature(make):
    trainer = make()
    signature = inspect.signature(trainer.training_step)
    apply_budget(trainer)
    assert inspect.signature(trainer.training_step) == signature


def test_the_trainer_is_freed_without_the_collector(make):
    trainer = make(max_steps=1)
    fit = apply_budget(trainer, extra=TIGHT)
    trainer.train()
    alive = weakref.ref(trainer)
    with collector_off():
        del trainer
        assert alive() is None
    assert fit.report.evictions > 0


def test_mistakes_are_named_and_change_nothing(make):
    trainer = make()
    with pytest.raises(TypeError, match=r"transformers\.Trainer first, not LlamaForCausalLM"):
        apply_budget(trainer.model, "1GB")
    with pytest.raises(ValueError, match="either limit or extra"):
        apply_budget(trainer, "1GB", extra="1GB")
    with pytest.raises(ValueError, match=r"give min_size to er\.budget"):
        apply_budget(trainer, er.budget(), min_size=0)
    assert "training_step" not in vars(trainer)


def test_data_parallel_is_refused_unless_budgets_are_off(make, monkeypatch):
    trainer = make()
    monkeypatch.setattr(type(trainer.args), "n_gpu", 2)
    with pytest.raises(ValueError, match="DataParallel on 2 GPUs"):
        apply_budget(trainer)
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    apply_budget(trainer)


def test_missing_transformers_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="Transformers is not installed") as caught:
        apply_budget(object())
    assert isinstance(caught.value, er.Error)


def test_the_import_loads_no_framework(python):
    python(
        """
        import sys
        import elbowroom.integrations.transformers
        assert not {"torch", "transformers", "lightning"} & set(sys.modules)
        """
    )


def test_it_takes_every_argument_of_a_budget_and_its_advice_is_a_call_of_it(make, folder):
    assert set(signature(er.budget).parameters) <= set(signature(apply_budget).parameters)
    trainer = make()
    apply_budget(trainer, extra="300KB", offload=folder, offload_limit="1GB")
    with pytest.raises(
        er.BudgetExceeded, match=r'Try: apply_budget\(trainer, extra=.*limit="1GB"'
    ) as caught:
        trainer.train()
    assert er.__path__[0] not in "".join(traceback.format_exception(caught.value))
    fit = apply_budget(trainer, extra=TIGHT, detail=True)
    trainer.train()
    assert any([site.evictions for site in fit.report.picture.sites])
