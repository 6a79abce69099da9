"""Giving a model, or each part of a Diffusers pipeline, its dtype and memory format.

Everything is checked before anything changes. Then one tensor is converted at a time, so that no
second copy of the model is needed. Pipelines expect all their parts to share a dtype, so hooks
cast what one part hands to another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from elbowroom.core.errors import BadType, BadValue
from elbowroom.torch import private
from elbowroom.torch.tools import layouts
from elbowroom.torch.tools.state import everything

_HALVES = (torch.float16, torch.bfloat16)
_ORDINARY = (*_HALVES, torch.float32, torch.float64)
_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
_VAES = ("vae", "vqvae", "movq", "vqgan")
_LATENTS = ("sample", "hidden_states")


class _Change(NamedTuple):
    tensor: Tensor
    dtype: torch.dtype
    layout: torch.memory_format


def apply(
    target: object,
    role: str | None,
    dtypes: Mapping[str, torch.dtype],
    layout: torch.memory_format,
    kind: str,
) -> None:
    parts = _parts(target, role)
    changes = [
        change
        for label, model, role in parts
        for change in _changes(label, model, dtypes[role], layout, role == "training")
    ]
    layouts.watch_optimizers()
    for change in changes:
        _convert(*change)
    mixed = any(dtypes[one] != torch.float32 for one in ("unet", "text_encoder", "vae"))
    for _, model, role in parts:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()  # cuDNN wants its weights in one block
        if mixed and role == "vae":
            overflows = getattr(getattr(model, "config", None), "force_upcast", False)
            pinned = kind == "mps" or bool(overflows)
            for door in _doors(model):
                _guard(door, _Entry(dtypes[role], everything=True, pinned=pinned))
        elif mixed and role == "unet":
            _guard(model, _Entry(dtypes[role], everything=False, pinned=False))


def _parts(target: object, role: str | None) -> list[tuple[str, nn.Module, str]]:
    """Each model, with a label for messages and its role."""
    if isinstance(target, nn.Module):
        return [(type(target).__name__, target, role or "training")]
    components = getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise BadType(
            f"apply takes a torch.nn.Module or a Diffusers pipeline, not {type(target).__name__}."
        )
    if role is not None:
        raise BadValue(
            "a pipeline's parts get their roles by name. Leave the role out, or give one part, "
            f"as in apply(pipeline.unet, {role!r})."
        )
    models = {name: one for name, one in components.items() if isinstance(one, nn.Module)}
    return [(name, model, _role_of(name)) for name, model in models.items()]


def _role_of(name: str) -> str:
    """Transformers, ControlNets, image encoders and safety checkers go with the UNet."""
    if any(word in _VAES for word in name.split("_")):
        return "vae"
    return "text_encoder" if "text_encoder" in name else "unet"


def _changes(
    label: str, model: nn.Module, dtype: torch.dtype, layout: torch.memory_format, training: bool
) -> Iterator[_Change]:
    # A 4-D table that is no convolution's weight gains nothing, and may be read through `view`.
    kernels = {
        id(weight)
        for module in model.modules()
        if isinstance(module, _CONVOLUTIONS)
        for weight in module.parameters(recurse=False)
    }
    wide = [] if training else _kept_wide(model, dtype)
    shared = _shared(model) if training else set()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not _is_plain(tensor):
            if training:
                continue
            raise BadValue(
                f"cannot convert {label}, since {name} is quantized, sharded, sparse or lazy "
                f"({type(tensor).__name__} of {tensor.dtype}). Nothing was changed. Apply the "
                "choice before that step, or to the other models one by one."
            )
        if not tensor.is_floating_point():
            continue
        if training:
            wanted = _for_training(tensor, dtype)
        elif name.endswith("inv_freq") or any(f".{part}." in f".{name}." for part in wide):
            wanted = torch.float32  # rotary frequencies are multiplied by positions in thousands
        else:
            wanted = dtype
        if wanted == torch.float16 != tensor.dtype and _overflows(tensor):
            raise BadValue(
                f"cannot convert {label} to float16, since {name} has values beyond 65504. "
                "Nothing was changed."
            )
        if id(tensor) in shared and wanted != tensor.dtype:
            raise BadValue(
                f"cannot widen {label}, since {name} shares its memory with another tensor, such "
                "as a flat buffer, whose updates it would no longer see. Nothing was changed. "
                "Apply the choice before the memory is shared."
            )
        takes_layout = id(tensor) in kernels and id(tensor) not in shared and tensor.dim() == 4
        yield _Change(tensor, wanted, layout if takes_layout else torch.preserve_format)


def _is_plain(tensor: Tensor) -> bool:
    """Whether giving it new `data` converts all of it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout in (torch.strided, torch.sparse_coo)
        and (tensor.dtype in _ORDINARY or not tensor.is_floating_point())
    )


def _shared(model: nn.Module) -> set[int]:
    """The ids of its tensors that overlap another of them, or lie in a larger one anywhere."""
    own = list(filter(_has_memory, (*model.parameters(), *model.buffers())))
    users = Counter(map(private.storage_id, own))
    sharers: dict[int, list[Tensor]] = {
        private.storage_id(one): []
        for one in own
        if users[private.storage_id(one)] > 1 or one.nbytes < one.untyped_storage().nbytes()
    }
    for other in filter(_has_memory, everything(Tensor) if sharers else ()):
        sharers.get(private.storage_id(other), []).append(other)
    ours, found = set(map(id, own)), set()
    for tensor in own:
        start, end = private.extent(tensor)
        for other in sharers.get(private.storage_id(tensor), ()):
            if other is not tensor and (id(other) in ours or other.nbytes > tensor.nbytes):
                first, last = private.extent(other)
                if first < end and start < last:
                    found.add(id(tensor))
    return found


def _has_memory(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter)
    return plain and private.is_strided(tensor) and not tensor.is_nested


def _for_training(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Weights only ever widen: without autocast, and because a scaler refuses float16 gradients."""
    if dtype == torch.float32:
        widen = tensor.dtype in _HALVES
    else:
        widen = tensor.requires_grad and tensor.dtype == torch.float16
    return torch.float32 if widen else tensor.dtype


def _kept_wide(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """The layers that `from_pretrained` would leave in float32, such as T5's `wo`."""
    found: list[str] = []
    for module in model.modules():
        # Transformers has two lists, and applies the first only to float16. Diffusers has one.
        strict: Any = getattr(module, "_keep_in_fp32_modules_strict", False)
        if strict is False or dtype == torch.float16:
            found += getattr(module, "_keep_in_fp32_modules", None) or ()
        found += strict or ()
    return found


def _overflows(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return False
    ends = torch.stack(tensor.detach().aminmax())
    return bool((ends.isfinite() & ends.half().isinf()).any()) and not _is_mask(tensor)


def _is_mask(tensor: Tensor) -> bool:
    """A buffer of zeros and one negative number, which is meant to become infinite."""
    if isinstance(tensor, nn.Parameter) or (least := tensor.min()) >= 0:
        return False
    return bool(((tensor == 0) | (tensor == least)).all())


def _convert(tensor: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> None:
    """The objects stay, so that optimizers and tied layers see the change."""
    both = [tensor, *([tensor.grad] if tensor.is_leaf and tensor.grad is not None else [])]
    with torch.inference_mode(tensor.is_inference()):
        converted = [one.data.to(dtype=dtype, memory_format=layout) for one in both]
        for one, data in zip(both, converted, strict=True):
            one.data = data


class _Entry(NamedTuple):
    """How a module's inputs are cast."""

    dtype: torch.dtype
    everything: bool
    """All floating inputs, and not just the latents. A UNet's timestep must keep its digits."""
    pinned: bool
    """SDXL's pipelines leave the VAE in float16, where it overflows: on MPS, and after encoding."""


def _doors(vae: nn.Module) -> list[nn.Module]:
    """`encode` and `decode` run no hooks of their own, but those of the children they call."""
    owners = [one for one in vae.modules() if hasattr(one, "encode") or hasattr(one, "decode")]
    return [vae, *(child for owner in owners for child in owner.children())]


def _guard(module: nn.Module, entry: _Entry) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
        return
    if "elbowroom_entry" not in vars(module):
        module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
    vars(module)["elbowroom_entry"] = entry


def _cast_inputs(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    entry = module.elbowroom_entry
    dtype = _dtype_now(module, entry.dtype)
    if entry.pinned and dtype == torch.float16 != entry.dtype:
        nn.Module.to(module, dtype := entry.dtype)

    def cast(value: Any, wanted: bool) -> Any:
        floating = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(dtype) if wanted and floating and dtype is not None else value

    return (
        tuple(cast(value, entry.everything or n == 0) for n, value in enumerate(args)),
        {key: cast(value, entry.everything or key in _LATENTS) for key, value in kwargs.items()},
    )


def _dtype_now(module: nn.Module, chosen: torch.dtype) -> torch.dtype | None:
    """The module may have been cast again since, by the user or by the pipeline."""
    found = None
    for weight in module.parameters():
        if weight.dtype == chosen:
            return chosen
        if weight.dtype in _ORDINARY:
            found = weight.dtype
    return found
