"""Arguments as a flat tuple that is equal for two calls only if they can share an entry.

The tree is written breadth first. A string, an integer or None stands for itself. All else starts
with its type, which tells what follows, and a container gives its length: so no two trees read the
same. An object that is keyed by identity is written as its id and listed as pinned. The key holds
for only as long as the pinned objects live, and keeps none of them alive.
"""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from elbowroom.compiles.kinds import Role, kind_of, known
from elbowroom.compiles.sharing import sharing
from elbowroom.compiles.trees import refuse_cycles

Key = tuple[object, ...]

EXACT = 1
"""Arrays count by identity, as where they are bound to a function, static data or a key."""
BOUND = 2
"""So does what has no hash, since a function is never refused."""
STATELESS = 4
"""A module counts by its identity alone."""

BARE = frozenset([str, int, type(None)])
_BUILT_IN = frozenset([tuple, dict, list, frozenset, float, bool])
_LARGE = 100_000
_ARRAY, _NODE, _METHOD, _VALUE, _MODULE = (
    Role.ARRAY,
    Role.NODE,
    Role.METHOD,
    Role.VALUE,
    Role.MODULE,
)


def spell(
    queue: list[Any], pinned: list[object], mode: int = 0, arrays: list[object] | None = None
) -> Key:
    """The key for a list of trees. It uses up the list. Hashing the key may raise TypeError.

    `arrays` is given those that count by their shape.
    """
    key: list[object] = []
    statics: list[object] = []
    arrays = [] if arrays is None else arrays
    large = _LARGE
    for value in queue:
        cls = type(value)
        if cls in BARE:
            key.append(value)
            continue
        key.append(cls)
        if cls in _BUILT_IN:
            if cls is tuple:  # a cycle has to pass through something else as well
                key.append(len(value))
                queue += value
                continue
            if cls is dict:
                key.append(len(value))
                statics += value
                queue += value.values()
            elif cls is float:
                key.append(value if value and value == value else repr(value))
                continue
            elif cls is bool:
                key.append(value)
                continue
            elif cls is list:
                key.append(len(value))
                queue += value
            else:
                keys = [spell([item], pinned, mode | EXACT) for item in value]
                key.append(frozenset(Counter(keys).items()))  # NaN can be there twice
        else:
            kind = known.get(id(cls)) or kind_of(value)
            role = kind.role
            if role is _ARRAY and not mode & EXACT:
                key.append(kind.read(value))
                if kind.is_real:
                    arrays.append(value)
                continue
            if role is _NODE:
                children, static = kind.read(value)
                key.append(len(children))
                queue += children
                statics.append(static)
            elif role is _VALUE and not (mode & BOUND and cls.__hash__ is None):
                key.append(kind.read(value))
            elif role is _METHOD:
                instance, function = kind.read(value)
                pinned.append(instance)
                key.append(id(instance))
                queue.append(function)
            else:
                pinned.append(value)
                key.append(id(value))
                if role is _MODULE and not mode & STATELESS:
                    key.append((*kind.read(value).items(), *map(id, kind.holds(value))))
        if len(queue) > large:
            refuse_cycles(queue)
            large = sys.maxsize
    if statics:
        is_bare = BARE.issuperset(map(type, statics))
        key.append(tuple(statics) if is_bare else spell(statics, pinned, mode | EXACT))
    if len(arrays) > 1:
        key.append(sharing(arrays))
    return tuple(key)
