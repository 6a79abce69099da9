"""Inductor generates Triton kernels as it does for a card, and Triton's interpreter runs them.

The driver and the card's maths library are made up, and inputs are checked as a card's are.
"""

import os
from functools import partial

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import pytest
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime.interpreter import TensorHandle


class Libdevice:
    def __getattr__(self, name):
        return partial(_elementwise, getattr(torch, name))


def _elementwise(function, x):
    result = function(torch.from_numpy(np.array(x.handle.data))).numpy()
    return tl.tensor(TensorHandle(result, x.handle.dtype), x.type)


def _inputs_to_check(inputs, static):
    return [at for at, one in enumerate(inputs) if torch.is_tensor(one) and at not in static]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "interpreter")
    monkeypatch.setattr(triton_helpers, "libdevice", Libdevice())
    monkeypatch.setattr("torch._inductor.compile_fx.get_input_idxs_to_check", _inputs_to_check)
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1, cpu_backend="triton"):
        yield
