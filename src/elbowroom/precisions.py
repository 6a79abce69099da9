"""Choosing number formats for a device, and applying them."""

from __future__ import annotations

import logging
import sys
import warnings
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from elbowroom.core.errors import BadValue
from elbowroom.core.frameworks import require_torch
from elbowroom.devices import policy
from elbowroom.devices.info import DeviceInfo
from elbowroom.devices.policy import LAYOUT, ROLES, Choice, PrecisionWarning
from elbowroom.discovery import describe
from elbowroom.report.tables import table

if TYPE_CHECKING:
    import torch

__all__ = ["Precision", "describe", "maybe_bfloat16", "precision", "supports_bfloat16"]

_T = TypeVar("_T")
_log = logging.getLogger("elbowroom")


class _Float32:
    """Stands for `torch.float32` in a signature, which must not import PyTorch."""

    def __repr__(self) -> str:
        return "torch.float32"


_FLOAT32: Any = _Float32()


def supports_bfloat16(device: object = None) -> bool:
    """Whether the device has native bfloat16. Emulation does not count.

    | Kind | Has it | Going by |
    |---|---|---|
    | `cuda` | From capability 8.0 | `torch.cuda.is_bf16_supported` |
    | `rocm` | gfx908, gfx90a, gfx94x, gfx95x, and from gfx11 | rocWMMA and XLA |
    | `mps` | From macOS 14 | PyTorch's MPS allocator |
    | `xpu` | With `has_bfloat16_conversions` | `torch.xpu.is_bf16_supported` |
    | `xla` | Always | PyTorch/XLA's guide to mixed precision |
    | `cpu` | With AMX or AVX512-BF16 | `/proc/cpuinfo` |
    """
    return policy.bfloat16(describe(device))[0]


def maybe_bfloat16(device: object = None, fallback: Any = _FLOAT32) -> Any:
    """bfloat16 where it is native, else `fallback`. It is JAX's bfloat16 if `fallback` is JAX's."""
    if not supports_bfloat16(device):
        return _torch().float32 if fallback is _FLOAT32 else fallback
    maker = type(fallback).__module__.partition(".")[0]
    if maker in ("jax", "numpy") and sys.modules.get("jax") is not None:
        return import_module("jax.numpy").bfloat16
    return _torch().bfloat16


def precision(device: object = None, force_half_vae: bool = False) -> Precision:
    """Choose a dtype for each role, and a memory format. Nothing is changed.

    The choice is logged at level INFO of the logger "elbowroom".

    | Device | UNet, text encoder | VAE | Training |
    |---|---|---|---|
    | An accelerator with bfloat16 | float16 | bfloat16 | bfloat16 |
    | One without, such as a T4 or V100 | float16 | float32 | float16, scaled |
    | One on which float16 gives NaN, or is unknown | float32 | float32 | float32 |
    | A CPU | float32 | float32 | bfloat16 where native |

    The third are the GTX 1630 to 1660, T400 to T2000, MX450, MX550 and CMP 30HX. The layout is
    channels-last on other NVIDIA cards from capability 7.0 and on XPU.

    Args:
        device: Anything that `describe` takes.
        force_half_vae: Run the VAE in float16, at the risk of black images. An error on a CPU.
    """
    info = describe(device)
    plan = policy.choose(info, force_half_vae)
    chosen = Precision(info, plan.choices)
    _log.info("%s", chosen)
    for text in plan.warnings:
        warnings.warn(text, PrecisionWarning, stacklevel=2)
    return chosen


@dataclass(frozen=True)
class Precision:
    """The formats that suit one device. Printed, it is a table with the reasons."""

    device: DeviceInfo
    choices: dict[str, Choice] = field(hash=False)
    """A `value` as text and a `reason`, for each role and for "memory_format"."""

    def dtype(self, role: str) -> torch.dtype:
        """The dtype for "unet", "text_encoder", "vae" or "training"."""
        name = self.choices[_checked(role)].value
        return getattr(_torch(), name)  # type: ignore[no-any-return]

    @property
    def memory_format(self) -> torch.memory_format:
        return getattr(_torch(), self.choices[LAYOUT].value)  # type: ignore[no-any-return]

    @property
    def needs_scaler(self) -> bool:
        """Whether training needs a `torch.amp.GradScaler`."""
        return self.choices["training"].value == "float16"

    @property
    def reasons(self) -> tuple[str, ...]:
        """One line for each choice."""
        return tuple(f"{name} is {one.value}: {one.reason}" for name, one in self.choices.items())

    def autocast(self) -> torch.autocast:
        """For the forward pass of training. Where that is float32, it turns autocast off."""
        kind = "cuda" if self.device.kind == "rocm" else self.device.kind
        half = self.choices["training"].value != "float32"
        dtype = self.dtype("training") if half else None
        return _torch().autocast(kind, dtype, enabled=half)  # type: ignore[no-any-return]

    def apply(self, target: _T, role: str | None = None) -> _T:
        """Convert a model or a Diffusers pipeline in place, and return it. It is not moved.

        - Apply it after `torch.jit.script` and `from_pipe`. Hooks cast the latents between a
          pipeline's parts, and bring back a VAE that SDXL has cast to float16.
        - Only the kernels of 2-D convolutions become channels-last. Their outputs follow, so
          `.view` on one needs `.reshape`, and safetensors and `parameters_to_vector` need
          contiguous copies.
        - A fused optimizer's gradients and state follow that layout. State is not widened with its
          weight, so Adam then raises.
        - Layers that Transformers and Diffusers keep in float32 stay so, as do rotary frequencies.
        - Refused before anything changes: quantized or sharded weights, values that would overflow
          float16 (but for a mask), and weights in a shared buffer that would have to widen.
        - If memory runs out, a second call finishes the job.

        Args:
            target: A `torch.nn.Module`, or a pipeline, whose parts get their roles by name.
            role: A lone model's role. The default is "training", which rounds no weight, since
                `autocast()` makes the narrow copies. It widens half weights that could not be
                trained.
        """
        role = role if role is None else _checked(role)
        dtypes = {one: self.dtype(one) for one in ROLES}
        from elbowroom.torch.tools import casting

        casting.apply(target, role, dtypes, self.memory_format, self.device.kind)
        return target

    def __str__(self) -> str:
        rows = [(name, *choice) for name, choice in self.choices.items()]
        return "\n".join([f"elbowroom: precision for {self.device}", *table(rows, "<<<")])


def _checked(role: str) -> str:
    if role not in ROLES:
        raise BadValue(f"unknown role {role!r}. The roles are {', '.join(map(repr, ROLES))}.")
    return role


def _torch() -> Any:
    require_torch()
    return import_module("torch")
