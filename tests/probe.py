"""Each operator's forecast beside what PyTorch's profiler measures."""

from bisect import bisect
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from elbowroom.torch import forecast, operators
from elbowroom.torch.calls import Call
from elbowroom.torch.tools import meter


def misses(step):
    """The operators in `step` whose measured peak is outside their forecast."""
    needs = []

    class Probe(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            traits, kwargs = operators.traits_of(func), kwargs or {}
            if traits.view:
                return func(*args, **kwargs)
            state = (torch.get_num_threads(), torch.backends.mkldnn.enabled)
            plan = forecast.forecast(Call(traits, args, kwargs), torch.device("cpu"), state)
            needs.append((func, plan.need))
            with record_function(f"probe {len(needs) - 1}"):
                return func(*args, **kwargs)

    meter.allocator_peak(int)  # quiets the profiler's log
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run,
        Probe(),
    ):
        step()
    events = run.profiler.kineto_results.events()
    memory = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    found = []
    for event in events:
        if event.name().startswith("probe "):
            func, need = needs[int(event.name().split()[1])]
            inside = memory[bisect(memory, (event.start_ns(),)) : bisect(memory, (event.end_ns(),))]
            peak = max(accumulate((nbytes for _, nbytes in inside), initial=0))
            if not need.certain - 1024 <= peak <= need.cautious:
                found.append(f"{func}: {peak} is outside {need.certain}..{need.cautious}")
    return found
