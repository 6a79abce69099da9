import gc
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ACTIVATION, WIDTH, Tower, bits, erf_draws_unannounced
from torch import nn

import elbowroom as er
from elbowroom.core.objects import untracked

TIGHT = 14 * ACTIVATION
META = torch.empty(3, device="meta")


def state(model, optimizer):
    gradients = [p.grad for p in model.parameters()]
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    return bits([model.state_dict(), gradients, optimizer.state_dict(), generators])


@pytest.mark.parametrize("warm", [False, True])
def test_a_whole_step_agrees_and_all_state_is_restored(warm):
    model = Tower(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = model(model.x * random.random() * np.random.rand())
        loss.backward()
        optimizer.step()
        return {"loss": loss, "number": loss.item(), "object": object()}

    if warm:
        step()
    before = state(model, optimizer)
    verdict = er.verify(step, model, er.budget(extra=TIGHT))
    assert verdict
    assert str(verdict) == f"identical, with {verdict.report.evictions} evictions"
    assert state(model, optimizer) == before


def test_tuples_that_share_their_parts_are_searched_once():
    nest, generators = 1, [torch.Generator()]
    for _ in range(60):
        nest = (nest, nest)
        gc.collect(0)  # which stops tracking it
    assert not gc.is_tracked(nest)
    assert any([one is generators[0] for one in untracked(torch.Generator)])


def test_schedulers_scalers_and_weights_outside_the_model_are_restored():
    model, scale = Tower(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.param_groups[0]["eps"] *= 2
        scaler.scale(model() * scale).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    def everything():
        others = scale, scale.grad, scheduler.state_dict(), scaler.state_dict()
        return state(model, optimizer), bits(others)

    step()
    before = everything()
    assert er.verify(step, model, er.budget(extra=TIGHT))
    assert everything() == before


def test_averages_of_the_weights_and_attributes_of_any_container_are_restored():
    from diffusers.training_utils import EMAModel

    model = nn.Linear(4, 4)
    model.recent, model.seen, model.counts = deque([0], 2), {0}, np.zeros(2)
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), EMAModel(model.parameters())
    listed = [weight.detach().clone() for weight in model.parameters()]
    named = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        average.step(model.parameters())
        for shadow, (name, weight) in zip(listed, model.state_dict().items(), strict=True):
            named[name] = named[name].lerp(weight, 0.1)
            shadow.lerp_(weight, 0.1)
        model.recent.append(1)
        model.seen.add(1)
        model.counts += 1

    before = bits([average.state_dict(), listed, named])
    assert er.verify(step, model, er.budget(extra="1MB"))
    assert bits([average.state_dict(), listed, named]) == before
    assert (list(model.recent), model.seen, model.counts.any()) == ([0], {0}, False)


def test_another_threads_training_is_refused_and_not_undone_in_silence():
    model, fit, tries = nn.Linear(2, 2), er.budget(extra="1MB"), []
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        tries.append(pool.submit(optimizer.step).exception())

    with ThreadPoolExecutor(1, "trainer") as pool:
        step()
        with pytest.raises(er.Error, match="thread 'trainer_0' tried a step of SGD"):
            er.verify(step, model, fit)
        step()
    assert [isinstance(one, er.Error) for one in tries] == [False, True, True, True, False]


def test_buffers_that_the_step_fills_or_resizes_and_an_optimizer_with_a_history():
    model = Tower(depth=6)
    for name, buffer in {"cache": None, "log": torch.zeros(0), "plan": META}.items():
        model.register_buffer(name, buffer, persistent=False)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        model.cache = torch.ones(()) if model.cache is None else model.cache * 2
        model.log.resize_(len(model.log) + 1).fill_(1)
        (loss := model()).backward()
        return loss

    optimizer.step(closure)
    model.cache, before = None, state(model, optimizer)
    assert er.verify(lambda: optimizer.step(closure), model, er.budget(extra=TIGHT))
    assert (state(model, optimizer), model.cache, len(model.log)) == (before, None, 2)


@pytest.mark.parametrize("box", [make_dataclass("Box", ["value"]), SimpleNamespace, dict])
def test_the_result_is_compared_inside_its_container(box):
    values = iter(torch.tensor([1.0, 1.0, 2.0]))
    verdict = er.verify(lambda: box(value=next(values)), Tower(), er.budget(extra="1GB"))
    assert (verdict.differs, verdict.plain_differs) == (("the result",), ())


def test_a_loose_budget_is_pointed_out():
    model = Tower()
    verdict = er.verify(lambda: model().backward(), model, er.budget(extra="1GB"))
    assert verdict
    assert "evicted nothing" in str(verdict)


def test_a_wrong_replay_is_named_also_when_the_step_enters_the_budget_itself():
    model, fit = Tower(torch.erf), er.budget(extra=TIGHT)
    with erf_draws_unannounced():
        verdict = er.verify(fit(lambda: model().backward()), model, fit)
    assert not verdict
    assert {"layers.0.weight.grad", "torch's generator"} <= set(verdict.differs)
    assert "layers.0.weight.grad" in str(verdict)
    assert "agrees with itself" in str(verdict)


def test_a_step_that_does_not_repeat_is_told_apart():
    model, scales = Tower(), count(1)
    verdict = er.verify(lambda: (model() * next(scales)).backward(), model, er.budget(extra=TIGHT))
    assert not verdict
    assert "the plain step differs from itself in: layers.0.weight.grad" in str(verdict)


def test_the_state_is_restored_when_the_step_raises():
    model = Tower(nn.BatchNorm1d(WIDTH))
    optimizer = torch.optim.SGD(model.parameters())
    before = state(model, optimizer)
    with pytest.raises(er.BudgetExceeded):
        er.verify(lambda: model().backward(), model, er.budget(extra=2 * ACTIVATION))
    assert state(model, optimizer) == before


def test_bad_calls():
    model, fit = Tower(), er.budget(extra="1GB")
    with pytest.raises(TypeError, match="not Tower, function, Budget"):
        er.verify(model, lambda: None, fit)
    with pytest.raises(ValueError, match="weight is not initialized"):
        er.verify(model, nn.LazyLinear(3), fit)
    with fit, pytest.raises(ValueError, match="outside any budget"):
        er.verify(model, model, fit)
