"""Lightning under `BudgetCallback`, against the same run without it."""

import copy
import os
import pickle
import signal
import sys
from functools import partial
from importlib import import_module
from inspect import signature
from unittest import mock

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.tuner import Tuner
from support import ACTIVATION, ROWS, WIDTH, Tower, assert_identical, assert_nothing_is_on
from torch import nn
from torch.utils.data import DataLoader

import elbowroom as er
from elbowroom.integrations.lightning import BudgetCallback
from elbowroom.torch.blocks import open_blocks
from elbowroom.torch.tools.meter import allocator_peak

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated",
    "ignore:The '.*_dataloader' does not have many workers",
    "ignore:GPU available but not used",
)

TIGHT = 14 * ACTIVATION
"""Under half of what a plain batch adds."""
both_packages = pytest.mark.parametrize(
    "package", [pl, pytorch_lightning], ids=lambda package: package.__name__
)


class Automatic:
    """The body of a LightningModule, for either package."""

    def __init__(self):
        super().__init__()
        self.tower = Tower(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)), depth=6)
        self.lr = 1e-2
        self.seen = set()

    def note(self, place):
        self.seen.add((place, len(open_blocks())))

    def training_step(self, batch, batch_idx):
        self.note("train")
        loss = self.tower(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


class Manual(Automatic):
    """Two optimizers that take turns, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.note("train")
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.tower(batch))
                optimizer.step()

    def configure_optimizers(self):
        layers = self.tower.layers
        return [torch.optim.AdamW(layers[first::2].parameters()) for first in (0, 1)]


class Closures(Automatic):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class Validated(Automatic):
    def validation_step(self, batch, batch_idx):
        self.note("validation")
        self.log("validation", self.tower(batch))

    def on_save_checkpoint(self, checkpoint):
        self.note("save")


class Spawned(Automatic, pl.LightningModule):
    """Importable, so that it can be sent to another process."""

    def on_train_start(self):
        torch.manual_seed(2)


class MustEvict(pl.Callback):
    """Reads the report in the process that trains."""

    def on_train_end(self, trainer, pl_module):
        assert trainer.callbacks[0].report.evictions > 0


def batches(count=4):
    data = torch.randn(count, ROWS, WIDTH, generator=torch.Generator().manual_seed(1))
    return DataLoader(data, batch_size=None)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)  # Lightning ignores it after an interrupt


def make(callbacks=(), body=Automatic, package=pl, **settings):
    torch.manual_seed(0)
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    model = type(body.__name__, (body, package.LightningModule), {})()
    return package.Trainer(callbacks=list(callbacks), **defaults | settings), model


def outcome(trainer, model):
    return {
        "weights": model.state_dict(),
        "optimizers": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers],
        "metrics": trainer.callback_metrics,
        "generator": torch.get_rng_state(),
    }


def check(make, callback=None, validation=None):
    """Plain's results, by evicting. Returns the trainer and the model."""
    callback, data = callback or BudgetCallback(extra=TIGHT), batches()
    peaks, outcomes = [], []
    for callbacks in ([], [callback]):
        trainer, model = make(callbacks)
        peaks.append(allocator_peak(partial(trainer.fit, model, data, validation)))
        outcomes.append(outcome(trainer, model))
    assert_identical(*outcomes)
    assert callback.report.evictions > 0
    assert peaks[1] <= TIGHT + 2 * ACTIVATION < peaks[0]  # optimizer state is there on entry
    assert ("train", 1) in model.seen
    return trainer, model


def assert_restored(trainer):
    assert_nothing_is_on()
    epoch = trainer.fit_loop.epoch_loop
    assert "run" not in vars(epoch.automatic_optimization) | vars(epoch.manual_optimization)


@both_packages
@pytest.mark.parametrize("body", [Automatic, Manual])
def test_training_is_identical(package, body):
    assert isinstance(BudgetCallback(), package.Callback)
    trainer, _ = check(partial(make, body=body, package=package))
    assert_restored(trainer)


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.01},
        {"precision": "bf16-mixed"},
        {"body": Closures, "limit_train_batches": 2},
    ],
    ids=["accumulation and clipping", "bfloat16", "L-BFGS"],
)
def test_other_ways_to_optimize(settings):
    check(partial(make, **settings))


def test_offload(folder, instant_tier):
    check(make, callback := BudgetCallback(extra=TIGHT, offload=folder))
    assert callback.report.offloaded_bytes > 0


def test_a_ready_budget():
    fit = er.budget(extra=TIGHT)
    callback = BudgetCallback(fit)
    check(make, callback)
    assert callback.budget is fit
    assert callback.report is fit.report


def test_validation_and_checkpoints_are_outside_extra():
    def validated(callbacks):
        saver = pl.callbacks.ModelCheckpoint(f"with{len(callbacks)}", every_n_train_steps=1)
        return make([*callbacks, saver], Validated, val_check_interval=2, enable_checkpointing=True)

    _, model = check(validated, validation=batches(1))
    assert model.seen == {("train", 1), ("validation", 0), ("save", 0)}


def test_a_limit_covers_validation_testing_and_prediction():
    class Inferring(Validated):
        def test_step(self, batch, batch_idx):
            self.note("test")

        def predict_step(self, batch, batch_idx):
            self.note("predict")
            return batch

    callbacks = [BudgetCallback("4TB"), pl.callbacks.ModelCheckpoint("saved")]
    trainer, model = make(callbacks, Inferring, val_check_interval=1, enable_checkpointing=True)
    trainer.fit(model, batches(2), batches(1))
    for run in (trainer.validate, trainer.test, trainer.predict):
        run(model, batches(1))
    places = "train", "validation", "test", "predict"
    assert model.seen == {("save", 0), *[(place, 1) for place in places]}
    assert "_predict_step" not in vars(trainer.predict_loop)


def test_a_checkpoint_resumes_with_or_without_the_callback(tmp_path):
    callback, path = BudgetCallback(extra=TIGHT), tmp_path / "saved.ckpt"
    trainer, model = make([callback])
    trainer.fit(model, batches())
    trainer.save_checkpoint(path)
    assert not torch.load(path)["callbacks"]
    outcomes = []
    for callbacks in ([], [callback]):
        trainer, model = make(callbacks, max_epochs=2)
        trainer.fit(model, batches(), ckpt_path=path)
        assert trainer.global_step == 8
        outcomes.append(outcome(trainer, model))
    assert_identical(*outcomes)
    assert model.seen == {("train", 1)}
    assert callback.report.evictions > 0


def test_a_batch_skipped_with_minus_one():
    class Skipping(Automatic):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

        def on_train_epoch_end(self):
            self.note("epoch end")

    trainer, model = check(partial(make, body=Skipping, max_epochs=2))
    assert trainer.global_step == 4
    assert model.seen == {("train", 1), ("epoch end", 0)}


def test_a_step_that_ends_the_epoch_with_stop_iteration():
    class Stopping(Automatic):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 2:
                raise StopIteration
            return loss

        def on_train_epoch_end(self):
            self.note("epoch end")

    _, model = check(partial(make, body=Stopping))
    assert model.seen == {("train", 1), ("epoch end", 0)}


def fail_in_backward(model, error):
    def fail(_):
        raise error

    return model.tower.layers[0].weight.register_hook(fail)


@both_packages
@pytest.mark.parametrize("body", [Automatic, Manual])
@pytest.mark.parametrize(
    ("error", "raised"), [(ZeroDivisionError, ZeroDivisionError), (KeyboardInterrupt, SystemExit)]
)
def test_an_exception_leaves_nothing_on(package, body, error, raised):
    callback = BudgetCallback(extra=TIGHT)
    trainer, model = make([callback], body, package)
    with fail_in_backward(model, error), pytest.raises(raised):
        trainer.fit(model, batches())
    assert callback.report.evictions > 0
    assert_restored(trainer)


def test_another_callback_that_fails_in_on_exception_leaves_nothing_on():
    class Clumsy(pl.Callback):
        def on_exception(self, *_):
            raise OSError

    callback = BudgetCallback(extra=TIGHT)
    trainer, model = make([Clumsy(), callback])
    with fail_in_backward(model, ZeroDivisionError), pytest.raises(OSError, match=r"^$"):
        trainer.fit(model, batches())
    assert_nothing_is_on()
    trainer.fit(model, batches())
    assert model.seen == {("train", 1)}
    assert callback.report.evictions > 0
    assert_restored(trainer)


def test_a_refusal_reaches_the_caller():
    trainer, model = make([BudgetCallback(extra=ACTIVATION)])
    with pytest.raises(er.BudgetExceeded, match="least budget"):
        trainer.fit(model, batches())
    assert_restored(trainer)


def test_a_refusal_counts_the_optimizer_that_steps_later_in_the_batch():
    trainer, model = make([BudgetCallback(extra=2 * ACTIVATION)], Manual)
    with pytest.raises(er.BudgetExceeded, match=r"Still to come: .*optimizer state"):
        trainer.fit(model, batches())


def test_the_trials_of_the_tuner_are_under_the_budget():
    losses, callback = [], BudgetCallback(extra=TIGHT)
    for callbacks in ([], [callback]):
        trainer, model = make(callbacks)
        found = Tuner(trainer).lr_find(model, batches(16), num_training=13, max_lr=1e-3)
        losses.append(found.results["loss"])
    assert losses[0] == losses[1]
    assert model.seen == {("train", 1)}
    assert callback.report.evictions > 0
    assert_restored(trainer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_the_callback_can_be_copied_before_during_and_after_a_batch(clone):
    class Copying(Automatic):
        def on_after_backward(self):
            copies.append(clone(callback))

    callback = BudgetCallback(extra=TIGHT)
    copies = [clone(callback)]
    trainer, model = make([callback], Copying, limit_train_batches=1)
    trainer.fit(model, batches())
    copies.append(clone(callback))
    assert len(copies) == 3
    assert copies[-1].report == callback.report
    for one in copies:
        check(partial(make, limit_train_batches=1), one)


def test_a_trainer_pickled_in_mid_run_has_a_budget_of_its_own():
    class Pickling(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.callbacks.remove(self)
            copies.append(pickle.loads(pickle.dumps(trainer)))

    copies = []
    trainer, _ = make([BudgetCallback(extra=TIGHT), Pickling()], limit_train_batches=1)
    trainer.fit(Spawned(), batches())
    (twin,) = copies
    twin.fit_loop.max_epochs = 2
    twin.fit(twin.lightning_module, batches())
    assert twin.lightning_module.seen == {("train", 1)}
    assert twin.callbacks[0].report is not trainer.callbacks[0].report
    assert twin.callbacks[0].report.evictions > 0


@pytest.mark.long
def test_the_callback_travels_to_a_spawned_process():
    trainer, _ = make()
    trainer.fit(plain := Spawned(), batches())
    callbacks = [BudgetCallback(extra=TIGHT), MustEvict()]
    trainer, _ = make(callbacks, strategy="ddp_spawn", use_distributed_sampler=False)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(torch.get_num_threads())):
        trainer.fit(ours := Spawned(), batches())
    assert_identical(ours.state_dict(), plain.state_dict())


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="2 gorillas"):
        BudgetCallback("2 gorillas")
    with pytest.raises(ValueError, match=r"give extra to er\.budget"):
        BudgetCallback(er.budget(), extra="1GB")
    trainer, model = make([BudgetCallback(), BudgetCallback()])
    with pytest.raises(ValueError, match="more than one BudgetCallback"):
        trainer.fit(model, batches())


def import_afresh(monkeypatch, without):
    for name in without:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, BudgetCallback.__module__)
    monkeypatch.delattr("elbowroom.integrations.lightning")
    return import_module(BudgetCallback.__module__)


@both_packages
def test_either_package_is_enough(package, monkeypatch):
    others = {"lightning.pytorch", "pytorch_lightning"} - {package.__name__}
    callback = import_afresh(monkeypatch, others).BudgetCallback(extra=TIGHT)
    check(partial(make, package=package, limit_train_batches=1), callback)


def test_missing_lightning_is_named(monkeypatch):
    with pytest.raises(ImportError, match="pip install lightning") as caught:
        import_afresh(monkeypatch, ["lightning.pytorch", "pytorch_lightning"])
    assert isinstance(caught.value, er.Error)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of Lightning's default logger
def test_the_guide(guide):
    model = make()[1]
    assert guide("lightning", model=model, loader=batches())["callback"].report.peak_bytes > 0
    assert ("train", 1) in model.seen


def test_it_takes_every_argument_of_a_budget(folder):
    assert set(signature(er.budget).parameters) <= set(signature(BudgetCallback).parameters)
    callback = BudgetCallback(extra=TIGHT, offload=folder, offload_limit="1GB", detail=True)
    check(make, callback)
    assert callback.report.picture.sites
