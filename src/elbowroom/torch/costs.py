"""The figures by which the engine models a kernel's time. Only their ratios matter."""

from __future__ import annotations

from typing import NamedTuple


class Speeds(NamedTuple):
    launch: float
    """Seconds for any kernel, with the bookkeeping of its replay."""
    bytes_per_second: float
    flops: float
    half_flops: float
    draws_per_second: float


SPEEDS = {
    "cpu": Speeds(3e-6, 1.5e10, 1.5e11, 1.5e11, 1.4e8),
    "cuda": Speeds(8e-6, 1.5e12, 4e13, 2.5e14, 1e11),
}

SECONDS_PER_ELEMENT = {
    name: nanoseconds * 1e-9
    for nanoseconds, group in (
        (0.2, "gelu silu tanh sigmoid exp log pow erf sin cos native_layer_norm native_group_norm"),
        (0.5, "_softmax _log_softmax"),
        (1.5, "upsample_nearest2d upsample_bilinear2d avg_pool2d"),
        (2.5, "native_batch_norm _native_batch_norm_legit _safe_softmax"),
        (6.0, "max_pool2d_with_indices max_pool3d_with_indices"),
    )
    for name in group.split()
}
"""On a CPU, beyond moving the element. Measured on one core of a Xeon with AVX-512."""

GENERATED_SECONDS_PER_ELEMENT = {
    "normalized_rand_cpu": 25e-9,
    "randn_cpu": 40e-9,
    "randint64_cpu": 25e-9,
    "tanh": 3e-9,
    "erf": 1e-9,
    "sin": 1e-9,
    "cos": 1e-9,
    "log": 1e-9,
    "exp": 0.5e-9,
}
"""The same for what Inductor's C++ calls. Its random numbers are drawn with no vectors."""
