"""Records which tensors a value was computed from.

A tape uses this to notice a value that depends on one of its sources but was computed where the
tape could not see it. A graph and a layer's constructor use it to refuse a value that only looks
tied to a weight. A lineage takes constant time to extend, and keeps no tensor alive.
"""

import weakref
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, TypeAlias

# A depth, flags for what is among the sources, and then other lineages and weak references.
Lineage: TypeAlias = tuple[Any, ...] | None

_WEIGHTS, _RANDOM, _THROUGH_NUMPY = 1, 2, 4
RANDOM_SOURCE: Lineage = (0, _RANDOM)
_DEEPEST = 256  # a deeper lineage is flattened, so that a long loop takes no more memory


def descent_from(tensors: Iterable[Any]) -> Lineage:
    """The lineage of a value that is computed from these tensors."""
    parts, depth, flags = [], 0, 0
    for tensor in tensors:
        parts.append(weakref.ref(tensor))
        if (earlier := tensor._lineage) is None:
            flags |= _WEIGHTS if tensor._is_weight() else 0
        else:
            parts.append(earlier)
            depth = earlier[0] if earlier[0] > depth else depth
            flags |= earlier[1]
    lineage = (depth + 1, flags, *parts)
    return lineage if depth < _DEEPEST else flattened([lineage])


def flattened(lineages: Sequence[Lineage], without: object = None) -> Lineage:
    """One lineage with the sources of all these, except the one given."""
    sources = (weakref.ref(source) for source in sources_in(lineages) if source is not without)
    return (0, reduce(or_, [lineage[1] for lineage in lineages if lineage], 0), *sources)


def has_weights(lineage: Lineage) -> bool:
    """Whether a weight went into the value, even one that no longer exists."""
    return lineage is not None and bool(lineage[1] & _WEIGHTS)


def may_change(lineage: Lineage) -> bool:
    """Whether weights or random numbers went into the value, so that it is no true constant."""
    return lineage is not None and bool(lineage[1])


def has_random(lineage: Lineage) -> bool:
    """Whether random numbers went into the value."""
    return lineage is not None and bool(lineage[1] & _RANDOM)


class ReadByNumpy:
    """Stands for a weight in the lineage of a value that NumPy has computed from it."""

    def __init__(self, weight: Any) -> None:
        self._key = ~weight._key


def through_numpy(tensor: Any) -> Lineage:
    """The lineage of what NumPy computes from a tensor. None if no trainable weight went in."""
    sources = [tensor, *sources_in([tensor._lineage])]
    weights = [source for source in sources if getattr(source, "trainable", False)]
    marks = [vars(w).setdefault("_read_by_numpy", ReadByNumpy(w)) for w in weights]
    return (0, _THROUGH_NUMPY, *map(weakref.ref, marks)) if marks else None


def changing(lineage: Lineage) -> Lineage:
    """The lineage of a value that was chosen by weights or by chance."""
    return flattened([lineage, RANDOM_SOURCE])


def sources_in(lineages: Iterable[Lineage]) -> list[Any]:
    """The tensors in these lineages that still exist, each once."""
    pending: list[Any] = list(lineages)
    seen, sources = set(), []
    while pending:
        part = pending.pop()
        if part is None or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tuple):
            pending.extend(part[2:])
        elif (source := part()) is not None:
            sources.append(source)
    return sources
