"""The precision in which layers compute, and the one in which their weights are stored."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core import scope
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import own_copy
from mindlayers._core.walk import layers_in, parameters_in, walk
from mindlayers._dtypes import FLOATS, Array, precision_name, promote
from mindlayers._errors import MindLayersWarning

_default: str | None = None
_inheriting = ContextVar("inheriting", default=False)


def set_default_precision(name: str | None) -> None:
    """Set the precision of layers made from now on. None leaves theirs unset, as at the start."""
    global _default
    _default = None if name is None else precision_name(name)


def default() -> str | None:
    return None if _inheriting.get() else _default


def inheriting() -> AbstractContextManager[None]:
    """Layers made in the block ignore the default, so that they follow their parent."""
    return scope.using(_inheriting, True)


def implied(layer: Any) -> str | None:
    """The precision of a layer that has none set: the widest of its weights and children."""
    cached: tuple[int, str | None] | None = layer._cache.get("precision")
    if cached is None or cached[0] != scope.Changes.precisions:
        cached = layer._cache["precision"] = scope.Changes.precisions, _widest(layer)
    return cached[1]


def _widest(layer: Any) -> str | None:
    parts = layer._members.values()
    floats = [p for p in parts if isinstance(p, Parameter) and p._dtype in FLOATS]
    own = [p._dtype for p in floats if not p._buffer] or [p._dtype for p in floats]
    inner = [c.precision or implied(c) for c in parts if not isinstance(c, Parameter)]
    found = own + [name for name in inner if name is not None]
    if not found:
        return None
    # A mere container must not narrow its input on account of one 16-bit child.
    return reduce(promote, found, own[0] if own else "float32")


def widen_weights(layer: Any) -> None:
    """Widen the weights that compute in a new layer's precision."""
    if layer.precision is not None:
        for _, part in walk(layer, enter=lambda inner: inner.precision is None):
            if isinstance(part, Parameter) and part._dtype in FLOATS:
                wide = promote(part._dtype, layer.precision)
                if wide != part._dtype:
                    part._replace(own_copy(part._data, wide), wide)


@dataclass(frozen=True)
class PrecisionReport:
    """What narrowing lost, as counts by parameter name. It is false when nothing was lost."""

    overflowed: dict[str, int]  # finite values that became infinite
    vanished: dict[str, int]  # non-zero values that became zero

    def __bool__(self) -> bool:
        return bool(self.overflowed or self.vanished)

    def __str__(self) -> str:
        kinds = ("overflowed to infinity", self.overflowed), ("vanished to zero", self.vanished)
        losses = [_counted(counts, verb) for verb, counts in kinds if counts]
        return "; ".join(losses) or "no value overflowed or vanished"


def _counted(counts: dict[str, int], verb: str) -> str:
    total = sum(counts.values())
    names = [f"{count} in {name!r}" for name, count in list(counts.items())[:5]]
    more = ", ..." if len(counts) > len(names) else ""
    return f"{total} value{'s' * (total != 1)} {verb} ({', '.join(names)}{more})"


def set_precision(layer: Any, compute: str | None, storage: str | None) -> PrecisionReport:
    compute = None if compute is None else precision_name(compute)
    storage = None if storage is None else precision_name(storage)
    report = PrecisionReport({}, {})
    changed: list[tuple[Parameter, Array, str]] = []
    for name, parameter in parameters_in(layer).items():
        old = parameter._dtype
        dtype = storage or promote(old, compute or old)
        if old in FLOATS and dtype != old:
            new = own_copy(parameter._data, dtype)
            changed.append((parameter, new, dtype))
            if promote(old, dtype) != dtype:
                _count_losses(report, name, to_host(parameter._data), to_host(new))
    # Warn first: where warnings are errors, the model is then left as it was.
    if report:
        warnings.warn(f"stored as {storage}, {report}", MindLayersWarning, stacklevel=3)
    for parameter, new, dtype in changed:
        parameter._replace(new, dtype)
    for part in layers_in(layer):
        part.__dict__["precision"] = compute
    scope.Changes.precisions += 1
    scope.Changes.values += 1
    return report


def _count_losses(report: PrecisionReport, name: str, old: Array, new: Array) -> None:
    if overflowed := int(np.count_nonzero(np.isinf(new) & np.isfinite(old))):
        report.overflowed[name] = overflowed
    if vanished := int(np.count_nonzero((new == 0) & (old != 0))):
        report.vanished[name] = vanished
