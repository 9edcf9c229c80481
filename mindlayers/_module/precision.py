"""The precision in which layers compute, and the one in which their weights are stored."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce

import numpy as np

from mindlayers._backends import to_host
from mindlayers._compact import Compact, expanded, map_arrays
from mindlayers._context import scope
from mindlayers._core.parameter import Parameter, first_overflow
from mindlayers._core.tensor import own_copy
from mindlayers._dtypes import FLOATS, HALVES, Array, precision_name, promote, storage_name
from mindlayers._errors import SettingError
from mindlayers._module.module import Module
from mindlayers._module.walk import layers_in, parameters_in, walk
from mindlayers.serialization.quantization import (
    is_too_coarse_as_int8,
    is_vector,
    loses_small_values,
    to_int8,
)

_default: str | None = None
_inheriting = ContextVar("inheriting", default=False)


def set_default_precision(name: str | None) -> None:
    """Set the precision of layers made from now on. None restores the original behaviour."""
    global _default
    _default = None if name is None else precision_name(name)


def default() -> str | None:
    return None if _inheriting.get() else _default


def inheriting() -> AbstractContextManager[None]:
    """Layers made in the block ignore the default, so that they follow their parent."""
    return scope.using(_inheriting, True)


def implied(layer: Module) -> str | None:
    """The precision of a layer that has none set: the widest of its weights and children."""
    cached: tuple[int, str | None] | None = layer._cache.get("precision")
    if cached is None or cached[0] != scope.Changes.precisions:
        cached = layer._cache["precision"] = scope.Changes.precisions, _widest(layer)
    return cached[1]


def has_halves(layer: Module) -> bool:
    """Whether the layer, or one inside it, computes in 16 bits."""
    cached: tuple[int, bool] | None = layer._cache.get("halves")
    if cached is None or cached[0] != scope.Changes.precisions:
        now = scope.Changes.precisions
        found = any((part.precision or implied(part)) in HALVES for part in layers_in(layer))
        cached = layer._cache["halves"] = now, found
    return cached[1]


def _widest(layer: Module) -> str | None:
    parts = layer._members.values()
    floats = [p for p in parts if isinstance(p, Parameter) and p._dtype in FLOATS]
    own = [p._dtype for p in floats if not p._buffer] or [p._dtype for p in floats]
    inner = [c.precision or implied(c) for c in parts if not isinstance(c, Parameter)]
    found = own + [name for name in inner if name is not None]
    if not found:
        return None
    # A layer without weights of its own starts at float32, so a 16-bit child cannot narrow it.
    return reduce(promote, found, own[0] if own else "float32")


def widen_weights(layer: Module) -> None:
    """Store a new layer's weights in at least its precision, and refuse any that overflow it."""
    if layer.precision is not None:
        for name, part in walk(layer, enter=lambda inner: inner.precision is None):
            if isinstance(part, Parameter) and part._dtype in FLOATS:
                _refuse_overflow(name, part, layer.precision)
                wide = promote(part._dtype, layer.precision)
                if wide != part._dtype:
                    part._hold(own_copy(part._data, wide), wide)


@dataclass(frozen=True)
class PrecisionReport:
    """What narrowing did to each weight. The report is false if no value overflowed or vanished."""

    overflowed: dict[str, int]  # how many values would have become infinite
    vanished: dict[str, int]  # how many values became zero
    kept: list[str]  # the weights that keep their type, as their values do not fit the new one

    def __bool__(self) -> bool:
        return bool(self.overflowed or self.vanished)

    def __str__(self) -> str:
        names = ", ".join(map(repr, self.kept[:5])) + (", ..." if len(self.kept) > 5 else "")
        kept = f"; these weights do not fit, and keep their type: {names}" if self.kept else ""
        return f"{sum(self.vanished.values()):,} value(s) became zero{kept}"


def set_precision(layer: Module, compute: str | None, storage: str | None) -> PrecisionReport:
    compute = None if compute is None else precision_name(compute)
    storage = None if storage is None else storage_name(storage)
    report = PrecisionReport({}, {}, [])
    weights = {name: p for name, p in parameters_in(layer).items() if p._dtype in FLOATS}
    changed: list[tuple[Parameter, Array, str]] = []
    for name, parameter in weights.items():
        if compute is not None:
            _refuse_overflow(name, parameter, compute)
        wanted = _storage_for(parameter, compute, storage)
        if (new := _converted(report, name, parameter, wanted)) is not None:
            changed.append((parameter, new, "float32" if wanted == "int8" else wanted))

    layers = layers_in(layer)
    # A converted graph has casts to its original's type. They must widen along with the weights.
    earlier = {p._dtype for p in weights.values()} | {part.precision for part in layers}
    widest = compute or (None if storage == "int8" else storage)
    scope.run_deferred_ops()
    _note_change()
    try:
        for parameter, new, dtype in changed:
            parameter._hold(new, dtype)
        for part in layers:
            part.__dict__["precision"] = compute
            if widest is not None:
                part._widen_casts({"float32", *earlier}, widest)
    finally:
        _note_change()
    return report


def _storage_for(weight: Parameter, compute: str | None, storage: str | None) -> str:
    old = weight._dtype
    if storage == "int8":
        is_matrix = not weight._buffer and weight.size and not is_vector(weight.shape)
        return "int8" if is_matrix else weight.storage
    if storage is None and weight.storage == "int8" and compute in (None, *HALVES):
        return "int8"
    dtype = storage or promote(old, compute or old)
    return promote(old, dtype) if weight._buffer and dtype in HALVES else dtype


def _converted(
    report: PrecisionReport, name: str, weight: Parameter, storage: str
) -> Array | Compact | None:
    """The weight's values as `storage` holds them, or None if it is to stay as it is."""
    if storage == weight.storage:
        return None
    old = _on_host(weight)
    if storage == "int8":
        compact = to_int8(old)
        if compact is None or is_too_coarse_as_int8(old, compact):
            report.kept.append(name)
            return None
        return compact
    new = own_copy(old, storage)
    fits = promote(weight._dtype, storage) == storage or _fits(report, name, old, new)
    return new if fits else None


def _on_host(weight: Parameter) -> Array:
    """Weights are converted on the host, so that a model can be narrowed when its card is full."""
    return expanded(map_arrays(to_host, weight._held()))


def _fits(report: PrecisionReport, name: str, before: Array, after: Array) -> bool:
    """Whether a weight can be stored in a narrower type. The losses go into the report."""
    if overflowed := int(np.count_nonzero(np.isinf(after) & np.isfinite(before))):
        report.overflowed[name] = overflowed
    if overflowed or loses_small_values(before, after):
        report.kept.append(name)
        return False
    if vanished := int(np.count_nonzero((after == 0) & (before != 0))):
        report.vanished[name] = vanished
    return True


def _note_change() -> None:
    scope.Changes.precisions += 1
    scope.Changes.values += 1


def _refuse_overflow(name: str, weight: Parameter, dtype: str) -> None:
    """Refuse a precision that cannot hold a weight. A buffer is never narrowed to 16 bits."""
    if promote(weight._dtype, dtype) == dtype or (weight._buffer and dtype in HALVES):
        return
    if (value := first_overflow(old := _on_host(weight), own_copy(old, dtype))) is not None:
        remedy = "bfloat16 or float32" if dtype == "float16" else "a wider precision"
        raise SettingError(
            f"{name!r} would overflow: expected values that {dtype} can hold, found {value:g}; "
            f"use {remedy}"
        )
