"""Why a tensor stayed in memory."""

from enum import StrEnum


class Reason(StrEnum):
    ROOM = "there was room for it"
    IN_USE = "the program still refers to it"
    GRADIENT = "made by backward, such as a gradient"
    WEIGHT = "it is a weight"
    STATE = "made between steps, as optimizer state is"
    EXISTING = "it was not computed in the block"
    EARLIER = "left from before the last backward"
    UNANNOUNCED = "made by compiled code, or outside PyTorch's operators"
    NO_GRAD = "computed under no_grad before anything was saved"
    UNKNOWN_OPERATOR = "made by an operator that is not known to be pure"
    NOT_REPEATABLE = "made by an operator that may not repeat bit for bit"
    EXPOSED = "its memory is open to code outside PyTorch's operators"
    INPUT_GONE = "what it was made from was freed, overwritten or exposed"
    SMALL = "it is at or under min_size"
    COPY = "a copy of an input that recomputation needs"
    PACKED = "the packed form of an evicted tensor"
    SIDE_STREAM = "used on a side stream"
    EFFECT = "made by an operator with an effect, which must run once"
    DISCONTINUOUS = "a choice between floats, which a replay might round the other way"
    CUT = "kept so that what follows can be recomputed from it"


REASONS = list(Reason)
"""The engine gives a reason by its index: see native/pool/values.h."""
