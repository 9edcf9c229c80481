"""Finds the first difference between two models."""

from collections import deque
from typing import Any

import numpy as np

from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._module.module import Module
from mindlayers._tree import join


def first_difference(first: Any, second: Any, metadata: bool = False) -> str | None:
    """Describe the first difference in settings, weights or sharing, or give None.

    Settings must have the same types, and weights must be equal bit for bit.
    """
    # For each side, this maps every part seen so far to its path and its match on the other side.
    partners: tuple[dict[int, tuple[str, Any]], ...] = {}, {}
    pending = deque([("", first, second)])
    while pending:
        path, a, b = pending.popleft()
        place = path or "the model"
        if _kind(a) != _kind(b):
            return f"{place}: {_show(a)} against {_show(b)}"
        if isinstance(a, Module | Parameter):
            for known, one, other in zip(partners, (a, b), (b, a)):
                where, partner = known.get(id(one), (place, other))
                if partner is not other:
                    return f"{place}: shared with {where} in one model only"
            if id(a) in partners[0]:
                continue
            partners[0][id(a)], partners[1][id(b)] = (place, b), (place, a)
        if a is b:
            continue
        if isinstance(a, Module):
            theirs = b._values()
            for name, value in a._values().items():
                inline = name in a._inline and not _outline_difference(value, theirs.get(name))
                pending.append((path if inline else join(path, name), value, theirs.get(name)))
            if metadata and _unordered(a._metadata) != _unordered(b._metadata):
                return f"{join(path, 'metadata')}: {a._metadata!r:.80} against {b._metadata!r:.80}"
        elif difference := _outline_difference(a, b) or _leaf_difference(a, b):
            return f"{place}: {difference}"
        elif isinstance(a, dict):
            pending.extend((join(path, key), a[key], b[key]) for key in a)
        elif isinstance(a, tuple | list):
            keys = getattr(a, "_fields", range(len(a)))
            pending.extend((join(path, key), x, y) for key, x, y in zip(keys, a, b))
    return None


def _kind(value: Any) -> Any:
    if isinstance(value, Module):
        return value._type or type(value)  # a class that is defined again is the same type
    bare = isinstance(value, Tensor) and not isinstance(value, Parameter)
    return Tensor if bare else type(value)


def _show(value: Any) -> str:
    return f"{value!r:.60} ({type(value).__name__})"


def _unordered(value: Any) -> str:
    """Text that is equal for equal metadata, NaN included, whatever the order of its keys."""
    if isinstance(value, dict):
        return repr(sorted((repr(key), _unordered(item)) for key, item in value.items()))
    if isinstance(value, tuple | list):
        return repr(type(value)(map(_unordered, value)))
    return repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def _outline_difference(a: Any, b: Any) -> str | None:
    if type(a) is not type(b) and isinstance(a, tuple | list | dict):
        return f"a {type(a).__name__} against a {type(b).__name__}"
    if isinstance(a, dict) and list(map(repr, a)) != list(map(repr, b)):
        return f"keys {list(a)!r:.80} against {list(b)!r:.80}"
    if isinstance(a, tuple | list) and len(a) != len(b):
        return f"{len(a)} items against {len(b)}"
    return None


def _leaf_difference(a: Any, b: Any) -> str | None:
    if isinstance(a, tuple | list | dict):
        return None
    if isinstance(a, Parameter) and (a._frozen, a._buffer) != (b._frozen, b._buffer):
        return "frozen in one model only"
    if isinstance(a, Parameter) and a.dtype == b.dtype and a.storage != b.storage:
        return f"stored as {a.storage} against {b.storage}"
    if isinstance(a, Tensor | np.ndarray):
        return array_difference(a, b)
    same = repr(a) == repr(b) if isinstance(a, float | complex) else a == b  # for NaN and -0.0
    return None if same else f"{a!r:.60} against {b!r:.60}"


def array_difference(a: Any, b: Any) -> str | None:
    """How two arrays or tensors differ in dtype, shape or bits."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return f"{a.dtype} of shape {a.shape} against {b.dtype} of shape {b.shape}"
    x, y = (
        np.ascontiguousarray(v._host_view() if isinstance(v, Tensor) else v).ravel() for v in (a, b)
    )
    unequal = x.view(np.uint8) != y.view(np.uint8)
    if not unequal.any():
        return None
    positions = np.flatnonzero(unequal.reshape(x.size, -1).any(axis=1))
    index = tuple(map(int, np.unravel_index(positions[0], a.shape)))
    first = f"{x[positions[0]]!s} against {y[positions[0]]!s}"
    return f"{positions.size} of {x.size} values differ, first at {index}: {first}"
