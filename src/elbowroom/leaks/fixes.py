"""What to do about each kind of leak."""

from __future__ import annotations

from elbowroom.leaks.growth import Growth
from elbowroom.leaks.names import CACHE
from elbowroom.leaks.paths import NATIVE

GRAPH = (
    "it carries the autograd graph of every step before. Cut that with .detach() or .item(), as "
    "in `total += loss.detach()`, or `state = state.detach()` for a recurrent state."
)
DETACH = "Store it with .detach(), or compute it under torch.no_grad()."
WINDOW = "Its tensors keep their graphs, which .detach() would drop"
CYCLE = (
    "each step leaves this cycle behind, and its tensors stay until the collector happens to run. "
    "Delete one of its references when you are done, or make one a weakref."
)
STUCK = "the collector cannot free this cycle, which passes through native code. Break it by hand."
_CREATE_GRAPH = (
    "backward(create_graph=True) leaves a graph in each .grad, and {}. Use "
    "torch.autograd.grad(loss, inputs, create_graph=True), or set .grad to None after use: call "
    "zero_grad(), and clear any input that requires a gradient too."
)
GRAD_GROWS = _CREATE_GRAPH.format("the next backward adds to it")
GRAD_STUCK = _CREATE_GRAPH.format("it leads back to the tensor. The collector cannot free that")
CONTEXT = "a custom function keeps a tensor on `ctx`. Use ctx.save_for_backward for it."
UNSEEN = (
    "the framework counts this memory, but no tensor that Python can reach has it. Look at "
    "extensions, compiled code, and graphs that are kept."
)
IN_GRAPHS = "the framework does not show which of the growing graphs has saved this. Cut them all."
HOST = (
    "it is in no tensor or array. Look at compile caches (a new shape or function at each step), "
    "Python objects and native libraries. er.release() clears the compile caches."
)
HEAP = (
    "this memory has been freed, but malloc has neither used it again nor given it back. "
    "er.release() gives it back, and with jemalloc preloaded less of it builds up."
)
DEVICE_CACHE = (
    "freed blocks are cached, but do not fit the next requests. er.release() gives them back. "
    "Pad to a few sizes, or set PYTORCH_ALLOC_CONF=expandable_segments:True."
)
WORKERS = (
    "the dataset keeps what it loads, or forked workers copy a large list or dict by reading it. "
    "Keep such data in one array or tensor, and bound any cache. Workers also grow while they "
    "fill their queues, so try a longer warm-up."
)


def for_path(path: str, growth: Growth) -> str:
    graphs = f"each tensor here keeps its step's graph too. {DETACH}"
    if CACHE in path:
        return (
            "the cache keeps its arguments and results, and on a method `self` too. Cache on the "
            "instance, or call the function's cache_clear()."
        ) + f" A tensor in it keeps its step's graph too. {DETACH}" * bool(growth.nodes)
    if growth.bound:
        return f"{graphs} If backward needs these graphs, warm up until it is full."
    if "__traceback__" in growth.example:
        return "a stored exception keeps the variables of every call it passed. Store its text."
    if "_hooks" in path:
        return (
            "a hook keeps these. Store less, clear them after each step, or call remove() on the "
            "handle that registering the hook returned."
        )
    if NATIVE in path:
        return "no variable leads here. Look at what an extension, a callback or a thread keeps."
    if not growth.tensors and not growth.nodes:
        return (
            "it is replaced by a larger tensor at each step, as concatenating does. Cap its "
            "length. If its size only varies from batch to batch, try more repeats."
        )
    keep = "clear it, bound it as deque(maxlen=n) does, or store numbers from .item()."
    if growth.nodes:
        return f"{graphs} Then {keep}"
    return f"{keep} A view keeps all of the tensor that it came from, and a copy does not."
