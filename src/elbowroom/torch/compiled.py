"""Inductor's graphs under a budget, one kernel at a time.

Nothing is compiled anew. While operators reach the engine, a graph runs a twin of the Python that
launches its kernels, in which each is an operator with a recipe, and what forward saves can be
evicted as soon as forward is done with it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from elbowroom.core.diversions import divert, is_diverted
from elbowroom.core.imports import when_imported
from elbowroom.torch import generated, private
from elbowroom.torch.private import compiler, never_compiled

_ROLES = {"in": "r", "out": "w", "in_out": "w", "": "-"}
_ALLOCATORS = "empty_strided_cpu", "empty_strided_cuda"

_local = threading.local()
_compiled_inside: dict[int, int] = {}
"""By Dynamo's number for a frame, how many of its entries are for use in a block."""


def watch(engine: Any) -> None:
    def watch_dynamo() -> None:
        divert(compiler.recompile_check(), partial(_check_recompile, engine))

    def watch_inductor() -> None:
        divert(compiler.graph_runner(), partial(_run_graph, engine))
        divert(compiler.input_aligner(), partial(_align_inputs, engine))

    when_imported(compiler.RECOMPILE_LIMITS, watch_dynamo)
    when_imported(compiler.INDUCTOR_GRAPHS, watch_inductor)


def settle(engine: Any, saved: Iterable[object]) -> None:
    """Of the stand-ins that forward has just returned, those that are not saved are its outputs."""
    if returned := vars(_local).pop("returned", None):
        ids = set(map(id, saved))
        for tensor in [one() for one in returned]:
            if tensor is not None and id(tensor) not in ids:
                engine.make_whole(tensor)


def _check_recompile(engine: Any, plain: Callable[..., Any], counts: Any, compile_id: Any) -> Any:
    """Dynamo guards on dispatch keys, so it compiles once inside blocks and once outside.

    Each side gets the whole `recompile_limit`. Past it a function runs eagerly, with other masks.
    """
    total, is_inside = counts.num_cache_entries, engine.is_heard()
    inside = min(_compiled_inside.get(compile_id.frame_id, 0), total)  # they may have been cleared
    others = total - inside if is_inside else inside
    exceeds, limit = plain(compiler.without_entries(counts, others), compile_id)
    _compiled_inside[compile_id.frame_id] = inside + (is_inside and not exceeds)
    return exceeds, limit


@never_compiled
def _run_graph(engine: Any, plain: Callable[..., Any], graph: Any, *args: Any) -> Any:
    if not engine.is_heard():
        return plain(graph, *args)
    trains = compiler.is_training_forward(graph)
    if call := compiler.generated_call(graph):
        if not is_diverted(call):
            twin = _twin(engine, call, graph.source_code, trains)
            divert(call, partial(_run_call, engine, twin, trains))
        return plain(graph, *args)
    for written in compiler.written_inputs(graph, args[0]):
        engine.before_write(written)
    if not trains:
        return plain(graph, *args)
    engine.note_whole_graph()
    results = plain(graph, *args)
    engine.expose(results)  # a CUDA graph's backward needs each at the address that it has now
    return results


@never_compiled
def _run_call(
    engine: Any, twin: Callable[..., Any], trains: bool, plain: Callable[..., Any], *args: Any
) -> Any:
    if not engine.is_heard():
        return plain(*args)
    if not trains:
        args[-1][:] = [_own_alias(engine, one) for one in args[-1]]
        return twin(*args)
    # Operators get recipes without grad mode only once something is saved.
    devices = [one.device for one in args[-1] if isinstance(one, Tensor)]
    with private.no_torch_function(), private.no_modes():
        device = next((one for one in devices if one.type != "cpu"), "cpu")
        first = engine.stand_in(torch.empty(1, dtype=torch.uint8, device=device))
    results = twin(*args)
    del first
    tensors = [one for one in results if isinstance(one, Tensor)]
    _local.returned = [ref(one) for one in tensors if engine.is_stand_in(one)]
    return results


def _own_alias(engine: Any, given: object) -> object:
    """Autograd hands out the stand-in that it keeps, which a retained graph would keep whole."""
    if not (isinstance(given, Tensor) and engine.is_stand_in(given)):
        return given
    with private.no_torch_function(), private.no_modes():
        return given.detach()


def _twin(engine: Any, call: FunctionType, source: str, trains: bool) -> Any:
    module, names = generated.Module(source), dict(call.__globals__)
    for name, kernel in module.kernels.items():
        plain = getattr(names[name], "run", names[name])
        roles = "".join(map(_ROLES.__getitem__, kernel.uses))
        names[name] = engine.Kernel(plain, roles, kernel.repeats, kernel.seconds_per_element)
    wrappers: dict[str, Callable[..., Any]] = dict.fromkeys(_ALLOCATORS * trains, _allocate)
    wrappers |= {"reinterpret_tensor": _reinterpret, "copy_if_misaligned": _align}
    for name in wrappers.keys() & names.keys():  # a module has only those that it uses
        names[name] = partial(wrappers[name], engine, names[name])
    names |= {generated.BLANK: engine.declare_blank, generated.STAND_IN: partial(_stand_in, engine)}
    exec(compile(module.call(trains), call.__code__.co_filename, "exec", dont_inherit=True), names)
    return names.pop("call")


def _allocate(engine: Any, plain: Callable[..., Tensor], *args: Any) -> Any:
    return engine.declare_blank(plain(*args))


def _needs_no_check(engine: Any, tensor: Tensor) -> bool:
    """Inductor's check takes a writable pointer, after which nothing from it could be replayed."""
    with private.no_torch_function():
        return engine.is_flagged(tensor) and compiler.is_aligned(tensor)


def _align(engine: Any, plain: Callable[..., Tensor], tensor: Tensor) -> Tensor:
    return tensor if _needs_no_check(engine, tensor) else plain(tensor)


@never_compiled
def _align_inputs(
    engine: Any, plain: Callable[..., Any], inputs: list[Any], places: Any, *args: Any
) -> Any:
    if engine.is_heard():
        places = [place for place in places if not _needs_no_check(engine, inputs[place])]
    return plain(inputs, places, *args)


def _stand_in(engine: Any, result: object) -> Any:
    """The user's own saved-tensor hooks, and checkpointing's, would only make it whole again."""
    return result if private.saved_tensor_hooks() else engine.stand_in(result)


def _reinterpret(
    engine: Any,
    plain: Callable[..., Tensor],
    tensor: Tensor,
    size: Any,
    stride: Any,
    offset: int = 0,
) -> Tensor:
    """Inductor's own would take the storage of a managed weight, which then has to stay."""
    if not engine.is_managed(tensor):
        return plain(tensor, size, stride, offset)
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)
