"""PyTorch's own ways to trade time for memory, and ours. Each makes a step out of a workload.

A step runs forward and backward once, and leaves the gradients on the model.
"""

from contextlib import ExitStack
from functools import partial
from math import ceil

import torch
from torch._functorch import config as partitioner
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import elbowroom as er

COMPILE_BUDGET = 0.3


def plain(workload):
    return lambda: workload.loss().backward()


def ours(workload, extra, offload=None):
    return er.budget(extra=extra, device=workload.device, offload=offload)(plain(workload))


def save_on_cpu(workload):
    def step():
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = workload.loss()
        loss.backward()

    return step


def _checkpointing(workload, blocks, **options):
    """All contenders share one model, so its blocks are wrapped only while the step runs."""

    def step():
        with ExitStack() as unwrap:
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
                unwrap.callback(delattr, block, "forward")
            workload.loss().backward()

    return step


def checkpoint_all(workload):
    return _checkpointing(workload, workload.blocks)


def checkpoint_half(workload):
    """The first half: backward has freed the other half's activations before it gets there."""
    return _checkpointing(workload, workload.blocks[: ceil(len(workload.blocks) / 2)])


_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution"}


def _keep_products(context, operator, *args, **kwargs):
    name = operator.name()
    fused_attention = name.startswith("aten::_scaled_dot_product")  # one operator for each backend
    if name in _PRODUCTS or fused_attention:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def selective(workload):
    """Checkpoints every block, but keeps the results of matmuls, convolutions and attention."""
    contexts = partial(create_selective_checkpoint_contexts, _keep_products)
    return _checkpointing(workload, workload.blocks, context_fn=contexts)


def compiled(workload):
    """The compiler chooses what to keep. `aot_eager` runs the same kernels as the other steps."""
    torch.compiler.reset()  # workloads share code, which would count toward the recompile limit
    objective = torch.compile(workload.objective, backend="aot_eager", dynamic=False)

    def step():
        with partitioner.patch(activation_memory_budget=COMPILE_BUDGET):
            objective(*workload.inputs).backward()

    return step


EAGER = {
    "checkpoint all": checkpoint_all,
    "checkpoint half": checkpoint_half,
    "selective": selective,
}
COMPILED = {f"compile {COMPILE_BUDGET}": compiled}
