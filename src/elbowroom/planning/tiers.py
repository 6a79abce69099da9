"""The interface of a tier: a disk or host memory that tensors can be offloaded to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from elbowroom.planning.trace import Speed


class OffloadedCopy(ABC):
    """The bytes of one storage in a tier. Its room there is free again once it is dropped."""

    @abstractmethod
    def arrive(self) -> bool:
        """Wait for the copy out, after which the storage may go. False if it failed."""

    @abstractmethod
    def fetch(self, data: Any) -> None:
        """Start the copy back, into a new storage."""

    @abstractmethod
    def collect(self) -> None:
        """Wait for the copy back. Raises `CannotRecompute` unless it is what was sent."""

    @abstractmethod
    def stop(self) -> None:
        """End any copy that is under way, so that its storage may be changed or freed."""


class Tier(ABC):
    name: str
    problem: str | None = None
    """Why the latest offload failed, if it did."""
    waited = 0.0
    """The total seconds that steps have waited for its transfers, as measured."""

    @abstractmethod
    def speed(self) -> Speed:
        """In the seconds of the cost model."""

    @abstractmethod
    def send(self, data: Any) -> OffloadedCopy | None:
        """Start to copy a storage out. None if there is no room."""

    def drain(self) -> int:
        """Wait for transfers whose copies were dropped. Returns the bytes that they held."""
        return 0

    def __str__(self) -> str:
        return self.name


class Parked:
    """A claim's copy in a tier. While the claim has its data too, it can be evicted for free."""

    __slots__ = ("arrived", "due", "incoming", "label", "parcel")

    def __init__(self, parcel: OffloadedCopy, label: object = None) -> None:
        self.parcel, self.label = parcel, label
        self.arrived = False
        self.due = 0.0
        """When its latest transfer ends, by the model."""
        self.incoming: Any = None
        """The storage that it is being fetched into."""

    def stop(self) -> None:
        self.parcel.stop()
        self.incoming = None
