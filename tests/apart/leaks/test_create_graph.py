"""What `backward(create_graph=True)` leaves in `.grad`."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import elbowroom as er

pytestmark = pytest.mark.filterwarnings(r"ignore:Using backward\(\) with create_graph=True")

CYCLE = "<cycle Tensor.grad.grad_fn, left by backward(create_graph=True)>"
WIDTH = 512
WEIGHTS = 2 * WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def make():
    """Gives models, and at the end frees those that nothing else can."""
    weights = []

    def make():
        first, last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        weights.extend([weakref.ref(first.weight), weakref.ref(last.weight)])
        return nn.Sequential(first, nn.Tanh(), last)

    yield make
    for weight in weights:
        if weight() is not None:
            weight().grad = None


def loss_of(model, inputs=None):
    return model(torch.ones(4, WIDTH) if inputs is None else inputs).square().mean()


def names_the_cause_and_both_fixes(text):
    words = "backward(create_graph=True)", "torch.autograd.grad(", "set .grad to None"
    return all([one in text for one in words])


@pytest.fixture(scope="module")
def leaks(make):
    reused, zeroed, weight = make(), make(), torch.ones(256, requires_grad=True)
    mine = SimpleNamespace(grad=0)

    def step():
        for one in zeroed.parameters():
            if one.grad is not None:
                one.grad.data.zero_()
        for model in (make(), reused, zeroed):
            loss_of(model).backward(create_graph=True)
        weight.pow(3).sum().backward(create_graph=True)
        mine.grad = mine.grad + weight.sum()

    found = er.find_leaks(step)
    weight.grad = None
    return {leak.path: leak for leak in found.leaks}


def test_a_model_that_each_step_builds_is_never_freed(leaks):
    leak = leaks[CYCLE]
    assert leak.kind == "held by a path"
    assert leak.bytes_per_step == pytest.approx(2 * WEIGHTS, rel=0.05)  # and their gradients
    assert names_the_cause_and_both_fixes(leak.fix)
    assert "collector cannot" in leak.fix


@pytest.mark.parametrize("name", ["reused", "zeroed", "weight"])
def test_a_gradient_that_stays_has_a_growing_graph(leaks, name):
    leak = leaks[f"{name}.<graph of .grad>"]
    assert leak.kind == "growing graph"
    assert min(leak.bytes_per_step, leak.nodes_per_step) > 0
    assert names_the_cause_and_both_fixes(leak.fix)


def test_each_model_is_one_leak_and_another_attribute_named_grad_is_not_blamed(leaks):
    assert len(leaks) == 5
    assert "create_graph" not in leaks["mine.grad"].fix


def test_an_input_is_kept_though_the_model_is_cleared(make):
    model, made = make(), []

    def step():
        inputs = torch.ones(4, WIDTH, requires_grad=True)
        made.append(weakref.ref(inputs))
        loss_of(model, inputs).backward(create_graph=True)
        model.zero_grad()

    found = er.find_leaks(step, warmup=1, repeats=1)
    for inputs in made:
        inputs().grad = None
    (leak,) = found.leaks
    assert leak.path == CYCLE
    assert "any input" in leak.fix


def test_with_either_fix_the_step_is_clean(make):
    asked, cleared, cleared_first = make(), make(), make()

    def step():
        for model in (make(), asked):
            torch.autograd.grad(loss_of(model), list(model.parameters()), create_graph=True)
        for model in (make(), cleared):
            inputs = torch.ones(4, WIDTH, requires_grad=True)
            loss_of(model, inputs).backward(create_graph=True)
            model.zero_grad()
            inputs.grad = None
        cleared_first.zero_grad()
        loss_of(cleared_first).backward(create_graph=True)

    assert er.find_leaks(step, warmup=1, repeats=2).leaks == []


def test_holders_and_release_name_the_cycle_until_it_is_cut(make):
    model = make()
    loss_of(model).backward(create_graph=True)
    paths = er.holders(model[0].weight)
    assert (paths[0], paths.count(CYCLE)) == ("model[0].weight", 1)

    weights = [weakref.ref(one) for one in model.parameters()]
    model.itself = model
    del model
    released = er.release()
    assert CYCLE in [held.path for held in released.held]
    assert any(map(names_the_cause_and_both_fixes, released.notes))

    for weight in weights:
        weight().grad = None
    gc.collect()
    assert [weight() for weight in weights] == [None, None]
