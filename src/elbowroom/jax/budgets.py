"""`value_and_grad`, `grad` and `jit` under a ceiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial, update_wrapper
from inspect import signature
from types import MethodType
from typing import Any, overload

import jax

from elbowroom.core import registry
from elbowroom.core.errors import BadType, BadValue, CannotHold
from elbowroom.core.frameworks import disabled
from elbowroom.core.settings import Settings
from elbowroom.core.sizes import Size, parse_limit, parse_size
from elbowroom.core.tracebacks import our_frames_hidden
from elbowroom.devices.adapters import unwrapped
from elbowroom.jax import marker, mutation, objects, private
from elbowroom.jax.compiling import Compiler, Executable
from elbowroom.jax.signatures import Arguments, key_of
from elbowroom.report.record import Report

Function = Callable[..., Any]


class Budgeted:
    """A compiled function with a plan for each set of argument shapes."""

    def __init__(
        self,
        function: Function,
        settings: Settings,
        options: dict[str, Any],
        is_gradient: bool,
        twin: Budgeted | None = None,
        floats_only: bool = False,
    ) -> None:
        """`twin` takes the calls that have Flax NNX objects or Equinox modules, as arrays."""
        update_wrapper(self, function, updated=())
        self._function, self._settings, self._options = function, settings, options
        self._is_gradient, self._twin, self._floats_only = is_gradient, twin, floats_only
        self._executables: dict[Any, Executable] = {}
        self._last: Executable | None = None
        self._repeats = self._patience = 0
        self.clear_cache()
        self.report = Report()
        """Of the plan that was last called or lowered."""
        registry.register(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_nested = private.is_tracing()
        is_off = disabled() or jax.config.jax_disable_jit  # type: ignore[attr-defined]
        last = None if is_nested or is_off else self._last
        # While the shapes repeat, JAX's own dispatch checks them. It is quicker, until it fails.
        if last and last.dispatch and self._repeats >= self._patience:
            try:
                if not last.room or last.room.is_free(self._traced(args, kwargs)):
                    return last.dispatch(*args, **kwargs)
            except (CannotHold, TypeError):
                self._repeats, self._patience = 0, 4 * self._patience + 1
        if twin := self._twin_for(args, kwargs):
            with our_frames_hidden:
                results = objects.call(twin, args, kwargs)
            self._last, self.report = None, twin.report
            return results
        if is_nested:
            return self._nested(*args, **kwargs)
        if is_off:
            with marker.ours(True):
                return self._plain(*args, **kwargs)
        with our_frames_hidden:
            traced, executable = self._find(args, kwargs)
        try:
            return executable.call(*traced[0], **traced[1])
        except private.INVALID_FLOAT as error:
            with marker.ours(True):
                return private.find_invalid_float(error, self._function, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """Plan for these arrays or `ShapeDtypeStruct`s, and give the `jax.stages.Lowered`."""
        if twin := self._twin_for(args, kwargs):
            return self._ask(twin, twin.lower, args, kwargs)
        if disabled():
            return self._plain.lower(*args, **kwargs)
        with our_frames_hidden:
            return self._find(args, kwargs)[1].stages.lowered

    def jaxpr(self, /, *args: Any, **kwargs: Any) -> Any:
        """The planned program, with its replays."""
        if twin := self._twin_for(args, kwargs):
            return self._ask(twin, twin.jaxpr, args, kwargs)
        if disabled():
            return self._plain.trace(*args, **kwargs).jaxpr
        return self._find(args, kwargs)[1].stages.jaxpr

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes of the results, with no plan made."""
        if twin := self._twin_for(args, kwargs):
            with objects.as_arrays(args, kwargs) as given:
                return objects.unwrapped(twin.eval_shape(*given[0], **given[1])[1], [])
        return self._compiler.jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget every plan. The next call plans again, with the memory that is free then."""
        self._executables, self._last = {}, None
        self._repeats = self._patience = 0
        self._compiler = Compiler(self._function, self._settings, self._options)
        vars(self).pop("_plain", None)
        if self._twin:
            self._twin.clear_cache()

    clear = clear_cache

    def forget(self, function: object, /) -> bool:
        """`clear_cache`, if this is `function` or was made from it."""
        if is_mine := any([one is function for one in unwrapped(self)]):
            self.clear_cache()
        return is_mine

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{getattr(self, '__name__', 'function')} under a budget>"

    @cached_property
    def _plain(self) -> Any:
        return Compiler(self._function, self._settings, self._options).jitted

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._compiler.signature.split(args, kwargs)[0]

    def _twin_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Budgeted | None:
        traced = self._traced(args, kwargs)
        return self._twin if self._twin and objects.are_among(traced, self._floats_only) else None

    def _ask(
        self, twin: Budgeted, method: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with objects.as_arrays(args, kwargs) as given:
            answer = method(*given[0], **given[1])
        self._last, self.report = None, twin.report
        return answer

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Executable]:
        traced, static = self._compiler.signature.split(args, kwargs)
        try:
            key = key_of(traced, static)
            executable = self._executables.get(key)
        except (TypeError, ValueError) as error:
            refused, key, executable = error, None, None
        if key is None:
            self._compiler.jitted.trace(*args, **kwargs)  # for JAX's own message
            raise refused
        if executable is None:
            executable = self._executables[key] = self._compiler.compile(args, kwargs, True)
        elif executable.room and not executable.room.comes_free(traced):
            if executable.room.is_shared:
                raise CannotHold(
                    "this process has taken memory since the step was planned, and the plan no "
                    "longer fits. All processes must run the same plan, so free the memory or "
                    "call clear_cache() in all of them."
                )
            executable = self._executables[key] = self._compiler.compile(args, kwargs, False)
        self._repeats = (self._repeats + 1) * (executable is self._last)
        self._last, self.report = executable, executable.report
        return traced, executable

    def _nested(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_gradient:
            return (self._compiler.jitted if self._options else self._function)(*args, **kwargs)
        results = self._compiler.jitted(*args, **kwargs)
        return jax.tree.map(partial(marker.mark, settings=self._settings), results)


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    limit: Size | None = None,
    extra: Size | None = None,
    holomorphic: bool = False,
    allow_int: bool = False,
    **options: Any,
) -> Budgeted:
    """`jax.jit(jax.value_and_grad(fun))`, recomputing as little as keeps it within a ceiling.

    Flax NNX objects are updated as under `nnx.jit`, and `argnums` may be a `DiffState`. Of an
    Equinox module, what is no array is static, and only arrays of floats get gradients. Any other
    argument is copied, so to change one in place and not return it is a `ValueError`. With
    `ELBOWROOM_DISABLE` or `jax.disable_jit()`, the plain function runs.

    Args:
        limit: Ceiling on all that this process holds on each device: JAX's bytes in use on an
            accelerator, the resident size on a CPU. A size, or a share such as "90%". Default: what
            the device can give. Results count twice unless they replace donated arguments, since a
            loop still holds the last ones. If a call finds too little free, it plans again.
        extra: Instead of `limit`, a ceiling on XLA's temporary and output bytes on each device.
        options: Those of `jax.jit`, such as `static_argnums` and `donate_argnums`.
    """
    settings = _settings(fun, limit, extra, options, argnums)
    flags = {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    return _gradient("value_and_grad", fun, argnums, flags, settings, options)


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    limit: Size | None = None,
    extra: Size | None = None,
    holomorphic: bool = False,
    allow_int: bool = False,
    **options: Any,
) -> Budgeted:
    """`jax.jit(jax.grad(fun))` within a ceiling. The arguments are those of `value_and_grad`."""
    settings = _settings(fun, limit, extra, options, argnums)
    flags = {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    return _gradient("grad", fun, argnums, flags, settings, options)


def _gradient(
    name: str,
    fun: Function,
    argnums: object,
    flags: dict[str, bool],
    settings: Settings,
    options: dict[str, Any],
) -> Budgeted:
    def loss(updated: Callable[[], tuple[type, ...]]) -> Function:
        return marker.marked(mutation.checked(fun, updated), flags["has_aux"], settings)

    places = jax.tree.map(lambda one: getattr(one, "argnum", one), argnums)  # of NNX's DiffState
    of_arrays = getattr(jax, name)(loss(tuple), places, **flags)
    of_objects = objects.gradient(name, loss(objects.nnx_classes), argnums, **flags)
    of_objects, adapted = _on_arrays(of_objects, options)
    twin = Budgeted(marker.as_one_call(of_objects, settings), settings, adapted, True)
    whole = marker.as_one_call(of_arrays, settings)
    return Budgeted(whole, settings, options, True, twin, not flags["allow_int"])


def _on_arrays(function: Function, options: dict[str, Any]) -> tuple[Function, dict[str, Any]]:
    donates = any([options.get(name) is not None for name in ("donate_argnums", "donate_argnames")])
    if "out_shardings" in options:
        options = options | {"out_shardings": (None, options["out_shardings"])}
    return objects.on_arrays(function, donates), options


@overload
def jit(
    fun: Function, *, limit: Size | None = None, extra: Size | None = None, **options: Any
) -> Budgeted: ...


@overload
def jit(
    *, limit: Size | None = None, extra: Size | None = None, **options: Any
) -> Callable[[Function], Budgeted]: ...


def jit(
    fun: Function | None = None,
    *,
    limit: Size | None = None,
    extra: Size | None = None,
    **options: Any,
) -> Budgeted | Callable[[Function], Budgeted]:
    """`jax.jit` for a step that calls `value_and_grad` or `grad` from this module.

    The ceiling covers the whole step, and replaces any that those calls were given. With none here,
    the tightest of theirs covers the whole step. A gradient that JAX's, Flax's or Equinox's own
    `grad` takes is left as it is.
    """
    if fun is None:
        return partial(jit, limit=limit, extra=extra, **options)
    settings = _settings(fun, limit, extra, options)
    of_objects, adapted = _on_arrays(mutation.checked(fun, objects.nnx_classes), options)
    twin = Budgeted(of_objects, settings, adapted, False)
    return Budgeted(mutation.checked(fun, tuple), settings, options, False, twin)


def _settings(
    function: object,
    limit: Size | None,
    extra: Size | None,
    options: dict[str, Any],
    argnums: object = 0,
) -> Settings:
    by_name = 'Give the budget by name, as in limit="20GB" or extra="2GB".'
    if not callable(function):
        raise BadType(f"the first argument must be a function, and is {function!r}. {by_name}")
    if isinstance(argnums, str | float):
        raise BadType(f"the second argument is argnums, and cannot be {argnums!r}. {by_name}")
    if unknown := sorted(options.keys() - signature(jax.jit).parameters.keys()):
        raise BadType(f"{unknown[0]} is not an option of jax.jit. {by_name}")
    if limit is not None and extra is not None:
        raise BadValue(
            "give either limit or extra, not both: limit counts all that the process holds, "
            "and extra only what the call adds."
        )
    return Settings(
        limit=None if limit is None else parse_limit(limit),
        extra=None if extra is None else parse_size(extra),
    )
