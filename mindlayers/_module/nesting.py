"""Clear errors for layers that lie inside one another more deeply than Python can follow."""

import sys

from mindlayers._errors import SettingError
from mindlayers._module.module import Module

_DEPTH = "depth"
_FRAMES_TO_COPY = 9  # copying, pickling and printing need at most this many for each level
_FRAMES_TO_CALL = 32  # a call needs more, and most of all one of a graph


def note_depth(layer: Module) -> None:
    """Record how deeply a new layer nests, and refuse one that could not even be copied."""
    depth = 1 + max((child._cache.get(_DEPTH, 1) for child in layer._children()), default=0)
    if depth * _FRAMES_TO_COPY > sys.getrecursionlimit():
        raise _too_deep(depth)
    layer._cache[_DEPTH] = depth


def blame_depth(layer: Module) -> None:
    """After a `RecursionError` in a call, raise a clear error if the layer's depth explains it."""
    depth = layer._cache.get(_DEPTH, 1)
    if depth * _FRAMES_TO_CALL > sys.getrecursionlimit():
        raise _too_deep(depth) from None


def _too_deep(depth: int) -> SettingError:
    return SettingError(
        f"{depth} levels of layers within layers are too many for Python's recursion limit of "
        f"{sys.getrecursionlimit()}. Put the layers side by side in one Sequential or Graph, "
        "or raise the limit with sys.setrecursionlimit"
    )
