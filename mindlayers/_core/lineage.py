"""Records which weights and watched tensors a value was computed from.

A tape uses this to notice a value that depends on a weight but was computed where the tape could
not see it. A graph and a layer's constructor use it to refuse a value that only looks tied.

A lineage is None, a weak reference to one source, or a tuple of its depth and other lineages.
Joining two takes constant time, and no lineage keeps a source or an array alive.
"""

import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

Lineage: TypeAlias = weakref.ref[Any] | tuple[Any, ...] | None

_DEEPEST = 256  # a deeper lineage is flattened, so that a long loop takes no more memory


def joined(parts: Sequence[Lineage]) -> Lineage:
    """The lineage of a value that is computed from values with these lineages."""
    distinct = {id(part): part for part in parts if part is not None}.values()
    if len(distinct) < 2:
        return next(iter(distinct), None)
    depth = 1 + max([part[0] if type(part) is tuple else 0 for part in distinct])
    if depth > _DEEPEST:
        return (0, *map(weakref.ref, sources_in(parts)))
    return (depth, *distinct)


def sources_in(lineages: Sequence[Lineage]) -> list[Any]:
    """The weights and watched tensors in these lineages that still exist, each once."""
    pending, seen, sources = list(lineages), set(), []
    while pending:
        part = pending.pop()
        if part is None or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tuple):
            pending.extend(part[1:])
        elif (source := part()) is not None:
            sources.append(source)
    return sources
