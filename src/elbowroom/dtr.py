"""MegEngine's switches. The threshold is soft, and holds from `enable()` until `disable()`.

If eviction cannot get under it, or only by recomputing more than twice the step, the step goes on
with one `ThresholdWarning`. Only a full device raises. Both settings read back as integers, and can
change while enabled.
"""

from elbowroom import switches as _switches
from elbowroom.switches import disable, enable, report

__all__ = ["disable", "enable", "report"]

eviction_threshold: int | str
"""Counts what a budget's `limit` counts. Default 0: evict only when the device is full."""

evictee_minimum_size: int | str
"""Tensors at or under this size are never evicted. Default 1 MiB."""

_switches.give_settings(__name__)
