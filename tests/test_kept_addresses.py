"""What a custom function keeps for its backward, beside the tensors that it saves."""

import array
import collections
import ctypes
import struct
import types
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from support import ACTIVATION, Raw, Tower, check, raw_tower, storm, train
from torch.autograd import forward_ad

import elbowroom as er

address_of = torch._C._data_address
"""Like `const_data_ptr`, which older releases lack, it asks for no writable pointer."""


@dataclass(slots=True)
class Launch:
    pointer: object


class Launching(torch.nn.Module):
    def __init__(self, pointer):
        super().__init__()
        self.pointer = pointer


def nested(thing, depth=9):
    return nested([thing], depth - 1) if depth else thing


FORMS = {
    "an offset": lambda at: at + 4,
    "a float": float,
    "uint64": np.uint64,
    "an array": lambda at: np.array([[0, at], [0, 0]]).T,
    "an array of objects": lambda at: np.array([None, at], dtype=object),
    "array.array": lambda at: array.array("Q", [at]),
    "packed": lambda at: struct.pack("<IQ", 1, at),
    "ctypes": ctypes.c_void_p,
    "a typed pointer": lambda at: ctypes.cast(at, ctypes.POINTER(ctypes.c_float)),
    "a key": lambda at: {at: "x"},
    "a set": lambda at: frozenset([at]),
    "a deque": lambda at: collections.deque([at]),
    "deep lists": nested,
    "a namespace": lambda at: types.SimpleNamespace(x=np.int64(at)),
    "slots": Launch,
    "a closure": lambda at: lambda: at,
    "a partial": lambda at: partial(print, end=at),
    "a table": lambda at: torch.tensor([at]),
    "a strided table": lambda at: torch.tensor([[0, at], [0, 0]])[:, 1],
    "a long table": lambda at: torch.arange(9000) * 4 + at,
    "a layer": lambda at: torch.nn.Sequential(Launching(at)),
    "a descriptor": lambda at: torch.tensor([0, at]).view(torch.uint8),
}
NAMED = []
state = types.ModuleType("state")
state.pointers = []


def pointing(keep, raw):
    """A function, and a list that says for each backward whether its saved tensor has moved."""
    moved = []

    class Pointing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.kept = keep(x.data_ptr() if raw else address_of(x))
            ctx.where = str(address_of(x))
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            moved.append(ctx.where != str(address_of(x)))
            return gradient * x.cos() + 0 * len(NAMED + state.pointers)

    return type("Heir", (Pointing,), {}).apply, moved


@pytest.mark.parametrize("form", FORMS)
def test_a_tensor_with_a_recipe_stays(form):
    apply, moved = pointing(FORMS[form], raw=False)
    train(Tower(apply, depth=4), storm(fit := er.budget(extra="1GB")))
    assert (moved, fit.report.evictions > 0) == ([False] * 4, True)


@pytest.mark.parametrize(
    "keep",
    [
        FORMS["a namespace"],
        FORMS["a table"],
        lambda at: [0] * 99000 + [at],
        NAMED.append,
        state.pointers.append,
    ],
    ids=["a namespace", "a table", "too much to search", "a global", "in a module"],
)
def test_a_tensor_that_could_be_offloaded_stays(folder, keep):
    apply, moved = pointing(keep, raw=True)
    fit = er.budget(extra="1GB", offload=folder)
    train(Tower(lambda h: Raw.apply(apply(h + 1)), depth=4), storm(fit))
    NAMED.clear(), state.pointers.clear()
    assert (moved, fit.report.offloaded_bytes >= 3 * ACTIVATION) == ([False] * 4, True)


def test_so_it_does_when_only_a_later_block_offloads(folder, instant_tier):
    apply, moved = pointing(np.uint64, raw=True)
    with er.budget(extra="1GB"):
        loss = Tower(lambda h: apply(h + 1), depth=4)()
    with storm(fit := er.budget(extra="1GB", offload=folder)):
        loss.backward()
    assert (moved, fit.report.evictions > 0) == ([False] * 4, True)


def test_a_tensor_that_another_node_saves_stays():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            ctx.save_for_backward(x)
            ctx.other = address_of(other)
            return x * other

        @staticmethod
        def backward(ctx, gradient):
            data = bytearray(ctypes.string_at(ctx.other, ACTIVATION))
            other = torch.frombuffer(data, dtype=torch.float32)
            return gradient * other.view_as(gradient), gradient * ctx.saved_tensors[0]

    check(lambda: Tower(lambda h: Scale.apply(h + 1, h.sigmoid())), share=0.7)


def test_a_function_that_keeps_other_numbers_is_evicted_and_offloaded(folder):
    def numbers(_):
        return [1 << 40, 0.5, torch.arange(99), np.arange(9), torch.nn.Linear(2, 2)]

    apply, _ = pointing(numbers, raw=True)
    train(raw_tower(apply, depth=6), storm(fit := er.budget(extra="1GB", offload=folder)))
    assert fit.report.offloaded_bytes >= 6 * ACTIVATION


def test_a_backward_outside_any_block_gets_the_objects_that_were_saved():
    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            (weight,) = ctx.saved_tensors
            return gradient * weight * getattr(weight, "scale", 1), None

    def step(model, scope):
        weight = model.layers[0].bias
        weight.scale, model.middle = 3, lambda h: Marked.apply(h, weight)
        with scope:
            loss = model()
        loss.backward()

    check(Tower, step, bounded=False)


@pytest.mark.filterwarnings("ignore")
def test_jvp_gets_what_was_saved_for_it():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x), ctx.save_for_forward(2 * x)
            return x * x

        @staticmethod
        def jvp(ctx, tangent):
            return ctx.saved_tensors[0] * tangent

    x = torch.full((2,), 3.0, requires_grad=True)
    with er.budget(extra="1MB"), forward_ad.dual_level():
        dual = Square.apply(forward_ad.make_dual(x, torch.ones(2)))
        assert forward_ad.unpack_dual(dual).tangent.tolist() == [6, 6]
