"""Every error that elbowroom raises."""


class Error(Exception):
    """The base of all of elbowroom's errors."""


class BudgetExceeded(Error, MemoryError):
    """The step does not fit, even with everything evicted that can be.

    Under PyTorch it is also a `torch.OutOfMemoryError`, and comes before the allocation is made. It
    is also raised when memory that PyTorch did not allocate is seen over the ceiling, or when
    recomputation has cost 20 times the step itself and 10 modelled seconds. In JAX it comes before
    anything runs or is donated.
    """

    least_bytes: int | None = None
    """A budget that fits the whole step: one forward, its backward and the optimizer's update.

    The text says if no optimizer was counted. Where the rest of the step cannot be known, this fits
    the known part, and the text says that it is only a lower bound. None if the device's own
    allocator gave out.
    """


class CannotRecompute(Error, RuntimeError):
    """An evicted tensor cannot be rebuilt exactly, so backward stops instead of guessing.

    Something that it was made from has changed unseen, or its offloaded copy is damaged. The
    gradients of that backward are not to be used.
    """


class CannotHold(Error, RuntimeError):
    """A JAX budget is used where its memory cannot be confirmed.

    That is inside `jax.jit` or `jax.vmap`, under a `limit` on a device that gives no counts, or
    when a plan that several processes share no longer fits.
    """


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
    """The native engine cannot be compiled for this torch and Python, or fails its self-test."""


class ThresholdWarning(UserWarning):
    """Eviction could not keep the process under `dtr.eviction_threshold`."""
