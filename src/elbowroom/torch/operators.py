"""What each operator does besides computing its result.

An ATen operator is taken at its schema's word, except as listed here. Any other operator is
opaque: it is never replayed, and may have written to any tensor that it was given.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from elbowroom.torch import private
from elbowroom.torch.private import Operator


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes _efficientzerotensor")
"""Allocate nothing, though their schemas do not say so."""

_RESIZING = names("resize_ resize_as_ set_ _resize_output_")
"""May reallocate the storage that they are given."""

_RUNNING_STATISTICS = names("""
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm
    miopen_batch_norm batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts
""")
"""In training they write `running_mean` and `running_var`, on which no result depends."""

_OPAQUE = names("""
    record_stream _lazy_clone from_file _pin_memory _print
    _cudnn_rnn _cudnn_init_dropout_state _cudnn_rnn_flatten_weight miopen_rnn
    _nested_view_from_buffer _nested_view_from_jagged
""")
"""Have effects or hidden state, or hand a storage to something that we cannot follow."""

_NOT_REPEATABLE = names("""
    index_put _index_put_impl _unsafe_index_put put index_copy max_unpool2d max_unpool3d
    topk sort kthvalue mode multinomial mkldnn_rnn_layer linalg_lstsq
""")
"""May race over duplicate indices, leave padding unset or pivot freely; or they choose indices,
as in routing, where a different choice would be a different program."""

_NOT_REPEATABLE_ON_CUDA = names("""
    index_add index_reduce scatter scatter_add scatter_reduce cumsum cumprod logcumsumexp bincount
    histc median nanmedian nll_loss2d_forward _ctc_loss _cudnn_ctc_loss _embedding_bag
    _embedding_bag_forward_only segment_reduce
""")
"""Use atomics or scans whose order varies. So may any backward kernel."""

_SAFE_ON_FLAGGED = names("""
    mm addmm bmm baddbmm convolution convolution_backward embedding native_layer_norm
    native_layer_norm_backward _to_copy copy clone cat sum
""")
"""With pointwise operators, those known not to ask for an input's writable pointer inside a
parallel loop. PyTorch forbids that for a copy-on-write storage, so any other gets it unflagged."""

MATMULS = names("mm addmm bmm baddbmm")

_SELF_CONTAINED = MATMULS | names("sum native_layer_norm native_layer_norm_backward")
"""With pointwise operators, those whose inner calls on real numbers need no dispatch key."""

_SHAPE_READERS = names("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty
    new_empty_strided new_zeros new_ones new_full
""")
"""Never read the data of their first operand."""

_MASK_MAKERS = names("""
    bernoulli native_dropout eq ne lt le gt ge isnan isinf logical_not logical_and logical_or mul
    div
""")
"""May give a mask. `packing.py` tells when."""

_UNINITIALIZED = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

_AUTOCAST = ("AutocastCPU", "AutocastCUDA")

MODE_SENSITIVE_NODES = names("""
    ProdBackward0 ProdBackward1 CumprodBackward0 MaskedFillBackward1 IndexFillBackward1
    OrmqrBackward0 LinalgHouseholderProductBackward0 LinalgEigBackward0 LinalgEighBackward0
    LinalgSvdBackward0
""")
"""Backward formulas that round differently, or skip a check, when any dispatch mode is on."""

_ON_DETOUR = names("gather masked_fill index_fill cumprod sum")

SCATTERING_NODES = names("""
    GatherBackward0 IndexBackward0 IndexSelectBackward0 TakeBackward0 MaskedSelectBackward0
    MaxBackward0 MinBackward0 TopkBackward0 SortBackward0 SortBackward1 KthvalueBackward0
    MedianBackward1 ModeBackward0
""")
"""Backward formulas that scatter into new zeros, and under any mode into a copy of those."""

_IN_PLACE_TWINS = {
    torch.ops.aten.scatter_add.default: torch.ops.aten.scatter_add_.default,
    torch.ops.aten.scatter.src: torch.ops.aten.scatter_.src,
    torch.ops.aten.index_put.default: torch.ops.aten.index_put_.default,
    torch.ops.aten.index_add.default: torch.ops.aten.index_add_.default,
    torch.ops.aten.put.default: torch.ops.aten.put_.default,
    torch.ops.aten.masked_scatter.default: torch.ops.aten.masked_scatter_.default,
}

_BINDINGS: dict[Operator, Callable[..., Any]] = {
    getattr(getattr(torch.ops.aten, name), overload or "default"): getattr(torch, name)
    for text in names("""
        mm addmm bmm add.Tensor sub.Tensor mul.Tensor neg relu rsqrt sigmoid tanh t transpose.int
        unsqueeze permute
    """)
    for name, _, overload in [text.partition(".")]
}
"""Public functions that call just that operator, in half the time that calling it takes."""


@dataclass(eq=False, slots=True)
class Traits:
    operator: Operator
    name: str
    """Without namespace, overload or the underscore of an in-place variant."""
    call: Callable[..., Any] = field(init=False)
    numbers_matter: bool = field(init=False)
    """The sizes of its results may depend on the numbers among its arguments."""
    view: bool = False
    """Touches no data and allocates nothing."""
    composite: bool = False
    """Made of other operators. A mode meets these only where autograd is off."""
    opaque: bool = False
    asynchronous: bool = False
    """May go on using its inputs after it has returned."""
    has_meta: bool = False
    writes: frozenset[int] = frozenset()
    statistics: frozenset[int] = frozenset()
    """Arguments that are written in training, and that a replay replaces with scratch."""
    may_resize: bool = False
    returns_new: bool = True
    returns_one: bool = False
    lifts: bool = False
    """Its operand was allocated just now, by no operator."""
    uninitialized: bool = False
    random: bool = False
    pointwise: bool = False
    data_dependent: bool = False
    on_detour: bool = False
    """`formulas.Detours` has to see it."""
    safe_on_flagged: bool = False
    self_contained: bool = False
    reads_shape: bool = False
    makes_masks: bool = False
    in_place_twin: Operator = None
    """What `SCATTERING_NODES` call in its place when there is no mode."""
    inner_writes: bool = False
    """Its writes are made by inner calls, which must bump versions themselves."""
    inner_autocast: tuple[str, ...] = ()
    """Autocast keys that pass over it, and so reach its inner calls."""
    unrepeatable_on: frozenset[str] = frozenset()
    arguments: dict[str, int] = field(default_factory=dict)
    defaults: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        self.call = _BINDINGS.get(self.operator) or private.entry(self.operator)
        self.numbers_matter = not self.pointwise and (self.returns_new or self.may_resize)

    def argument(self, name: str, args: Any, kwargs: Any) -> Any:
        """The value of a named argument in a call; None if the operator has no such argument."""
        index = self.arguments.get(name)
        if index is None:
            return None
        return args[index] if index < len(args) else kwargs.get(name, self.defaults[index])

    def draws(self, args: Any, kwargs: Any) -> bool:
        """Whether this call uses a random generator."""
        return self.random and self.argument("dropout_p", args, kwargs) != 0

    def trains(self, args: Any, kwargs: Any) -> bool:
        return self.argument("training", args, kwargs) is not False

    def repeats(self, device: torch.device, args: Any, kwargs: Any) -> bool:
        if device.type == "cuda" and self.name == "convolution":
            # cuDNN keeps its benchmark results by thread, and backward runs on another.
            return not (torch.backends.cudnn.benchmark or self.argument("transposed", args, kwargs))
        return device.type not in self.unrepeatable_on


KNOWN: dict[int, Traits] = {}
"""By `id`, since hashing an operator runs Python code. `Traits.operator` keeps the id taken."""


def traits_of(operator: Operator) -> Traits:
    found = KNOWN.get(id(operator))
    if found is None:
        found = KNOWN[id(operator)] = _describe(operator)
    return found


def _describe(operator: Operator) -> Traits:
    schema = private.schema(operator)
    if schema is None:
        return Traits(operator, operator.name(), opaque=True)
    namespace, _, full_name = schema.name.partition("::")
    name = full_name if full_name.endswith("__") else full_name.removesuffix("_")
    arguments = {argument.name: index for index, argument in enumerate(schema.arguments)}
    writes = frozenset(
        index
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    composite = private.has_kernel(operator, "CompositeImplicitAutograd") and not any(
        private.has_kernel(operator, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd")
    )
    shared: dict[str, Any] = {
        "arguments": arguments,
        "defaults": tuple(argument.default_value for argument in schema.arguments),
        "composite": composite,
        "inner_writes": bool(writes) and not private.has_kernel(operator, "ADInplaceOrView"),
    }
    if namespace in ("prim", "profiler"):
        return Traits(operator, name, view=True)
    wraps = "sparse" in name and "_tensor" in name and not composite
    if namespace != "aten" or full_name in _OPAQUE or wraps:
        # Collectives and storage resizes declare none of their writes.
        writes_all = namespace == "c10d" or full_name == "resize_storage_bytes_"
        return Traits(
            operator,
            f"{namespace}::{name}",
            opaque=True,
            asynchronous=namespace == "c10d" or name == "record_stream" or wraps,
            has_meta=not writes_all and private.has_kernel(operator, "Meta"),
            writes=frozenset(arguments.values()) if writes_all else writes,
            may_resize=True,
            inner_autocast=tuple(key for key in _AUTOCAST if not private.has_kernel(operator, key)),
            **shared,
        )

    tags = set(operator.tags)
    resizing = full_name in _RESIZING
    aliases = operator.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in tags
    statistics: frozenset[int] = frozenset()
    if name in _RUNNING_STATISTICS:
        statistics = frozenset(i for key, i in arguments.items() if key.startswith("running_"))
    unrepeatable_on: set[str] = set()
    if name in _NOT_REPEATABLE or torch.Tag.nondeterministic_bitwise in tags:
        unrepeatable_on = {"cpu", "cuda"}
    elif name in _NOT_REPEATABLE_ON_CUDA or "backward" in name:
        unrepeatable_on = {"cuda"}
    twin = _IN_PLACE_TWINS.get(operator)
    return Traits(
        operator,
        name,
        view=aliases and not (resizing or composite or name == "lift_fresh"),
        has_meta=True,
        writes=writes - statistics,
        statistics=statistics,
        may_resize=resizing or any(argument.is_out for argument in schema.arguments),
        returns_new=any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns),
        returns_one=[str(result.type) for result in schema.returns] == ["Tensor"],
        lifts=name == "lift_fresh",
        safe_on_flagged=torch.Tag.pointwise in tags or name in _SAFE_ON_FLAGGED,
        on_detour=twin is not None or name in _ON_DETOUR,
        self_contained=name in _SELF_CONTAINED,
        reads_shape=name in _SHAPE_READERS,
        makes_masks=name in _MASK_MAKERS and not any(a.is_out for a in schema.arguments),
        in_place_twin=twin,
        uninitialized=name in _UNINITIALIZED,
        random=torch.Tag.nondeterministic_seeded in tags or "generator" in arguments,
        pointwise=torch.Tag.pointwise in tags or name.startswith("_foreach_"),
        data_dependent=torch.Tag.dynamic_output_shape in tags,
        unrepeatable_on=frozenset(unrepeatable_on),
        **shared,
    )
