"""PyTorch's own samples of every operator and module, with every result evicted and rebuilt.

The suite takes a slice. `make sweep` sets SWEEP=full: all entries, samples and more dtypes.
"""

import copy
import os
import warnings
from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from support import bits, erf_draws_unannounced, storm
from torch.utils._pytree import tree_leaves, tree_map_only

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    torch.backends.m.__allow_nonbracketed_mutation_flag = True  # which that import switches off

pytestmark = pytest.mark.filterwarnings("ignore")

FULL = os.environ.get("SWEEP") == "full"
EVERY, SAMPLES = (1, None) if FULL else (7, 4)
DTYPES = [torch.float32, *[torch.complex64, torch.bfloat16, torch.int64] * FULL]
UNINITIALIZED = ("empty", "new_empty", "resize_")


class Keep(torch.autograd.Function):
    """Saves any tensor, so that it can be dropped, evicted, and asked for again."""

    @staticmethod
    def forward(ctx, anchor, tensor):
        ctx.save_for_backward(tensor)
        return anchor.clone()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def twin(tensor):
    """A copy with the same strides, made by operators so that it has a recipe."""
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    if tensor.is_contiguous() or tensor.requires_grad or not length:
        return tensor.clone()
    whole = tensor.as_strided([length], [1], 0).clone()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def outcome(function, arguments, scope, state=lambda: ()):
    """All that a call and its backward leave behind, or the type of its error."""
    torch.default_generator.manual_seed(0)
    leaves = [t for t in tensors_in([arguments, state()]) if t.requires_grad]
    anchor = torch.zeros((), requires_grad=True)
    with scope:
        try:
            args, kwargs = inputs = tree_map_only(torch.Tensor, twin, arguments)
            results = tensors_in(function(*args, **kwargs))
        except Exception as error:
            return {"error": type(error).__name__}
        kept = [Keep.apply(anchor, tensor) for tensor in [*results, *tensors_in(inputs)]]
        losses = [
            (dense * torch.rand_like(dense)).sum().real
            for dense in (result.to_dense() for result in results if result.requires_grad)
            if dense.dtype is not torch.complex32  # which has no sum
        ]
        del args, kwargs, inputs, results
        anchor + 1  # one more operator, before which everything is evicted
        seen = {"results and inputs": bits([one.grad_fn.saved_tensors for one in kept])}
        try:
            gradients = losses and leaves and torch.autograd.grad(losses, leaves, allow_unused=True)
        except RuntimeError as error:
            gradients = type(error).__name__
    return seen | bits({"gradients": gradients, "state": state(), "rng": torch.get_rng_state()})


def faults(run):
    """`run(scope)` gives an outcome. A sample on which plain differs from itself proves nothing."""
    plain, ours = run(nullcontext()), run(storm())
    if ours == plain or any(run(nullcontext()) != plain for _ in range(3)):
        return []
    return [part for part in plain | ours if plain.get(part) != ours.get(part)]


def variants(op):
    def with_out(*args, **kwargs):
        with torch.no_grad():
            out = tree_map_only(torch.Tensor, torch.zeros_like, op(*args, **kwargs))
            return op(*args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))

    found = {"plain": op, "in place": op.inplace_variant, "out": op.supports_out and with_out}
    return {name: function for name, function in found.items() if function}


@pytest.mark.parametrize(
    "op",
    [op for op in op_db if not op.name.startswith((*UNINITIALIZED, "jiterator"))][::EVERY],
    ids=lambda op: op.full_name,
)
def test_operator(op):
    found = set()
    for dtype in [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]:
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        torch.default_generator.manual_seed(0)
        samples = [
            ((sample.input, *sample.args), sample.kwargs)
            for sample in islice(op.sample_inputs("cpu", dtype, differentiable), SAMPLES)
            if sample.kwargs.get("driver") != "gelsy"  # which differs from run to run
        ]
        for name, function in variants(op).items():
            for arguments in samples:
                parts = faults(lambda scope: outcome(function, arguments, scope))  # noqa: B023
                found |= {f"{name}, {dtype}: different {part}" for part in parts}
    assert not found, "\n".join(sorted(found)[:8])


@pytest.mark.parametrize("entry", module_db[::EVERY], ids=lambda entry: entry.name)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_module(entry, training):
    torch.default_generator.manual_seed(0)
    samples = entry.module_inputs_func(entry, "cpu", torch.float32, True, training)
    found = set()
    for sample in islice(samples, SAMPLES):
        made, given = sample.constructor_input, sample.forward_input
        original = entry.module_cls(*made.args, **made.kwargs).train(training)

        def run(scope, original=original, given=given):
            module = copy.deepcopy(original)
            arguments = given.args, given.kwargs
            return outcome(module, arguments, scope, lambda: module.state_dict(keep_vars=True))

        found |= {f"{sample.desc}: different {part}" for part in faults(run)}
    assert not found, "\n".join(sorted(found)[:8])


def test_the_sweep_really_evicts_and_would_notice_a_wrong_replay():
    def run(scope):
        return outcome(torch.erf, ((torch.ones(99),), {}), scope)

    assert faults(run) == []
    with erf_draws_unannounced():
        assert "results and inputs" in faults(run)
