"""Every error that elbowroom raises."""


class Error(Exception):
    """The base of all of elbowroom's errors."""


class BudgetExceeded(Error, MemoryError):
    """The step does not fit, even with everything evicted that can be."""

    least_bytes: int | None = None
    """The least budget that would have got past the point of failure, where that is known."""


class CannotRecompute(Error, RuntimeError):
    """An evicted tensor cannot be rebuilt exactly, so backward stops instead of guessing."""


class CannotHold(Error, RuntimeError):
    """A JAX budget is used where its memory cannot be confirmed."""


class MemoryGrew(Error, AssertionError):
    """Memory rose between two checkpoints. Test runners count it as a failed assertion."""


class TooManyCompiles(Error, AssertionError):
    """One function compiled more often than a watch allows. Test runners count it as a failure."""


class BadValue(Error, ValueError):
    """An argument or setting that cannot be read or used."""


class BadType(Error, TypeError):
    """An argument or setting of the wrong type."""


class UnknownSetting(Error, AttributeError):
    """A setting that does not exist."""


class BadFile(Error, OSError):
    """A file that cannot be written or opened."""


class MissingFramework(Error, ImportError):
    """The framework that a call needs is not installed, or is too old."""


class CannotBuild(Error, RuntimeError):
    """The native engine cannot be compiled or loaded for this torch and Python."""


class ThresholdWarning(UserWarning):
    """Eviction could not keep the process under `dtr.eviction_threshold`."""
