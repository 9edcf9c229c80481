"""Recognising formulas that a module spells out, and that one of our ops computes in one step.

A pattern is a tuple of an op's name and its operands. A string among them names a value, and a
number or None must be matched.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from mindlayers import ops
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Node
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._ir.dims import known

Found = dict[str, Any]


def fused(value: Any) -> Any:
    """The same value from one op, if the steps that have just made it are a known formula."""
    if isinstance(value, Tensor) and value._shape and value.dtype in FLOATS:
        for pattern, build in _FORMULAS:
            for found in _matches(pattern, value, {}):
                x = found["x"]
                is_like = isinstance(x, Tensor) and x._shape and x.dtype == value.dtype
                result = build(**found) if is_like else None
                if result is not None and str(result.shape) == str(value.shape):
                    return result
    return value


def call_of(value: Any, name: str) -> Node | None:
    """The call that made a tensor, if it is one of the op of this name."""
    node = value._origin[0] if isinstance(value, Tensor) and value._origin else None
    return node if node and isinstance(node.target, Op) and node.target.name == name else None


def number(value: Any) -> float | None:
    """The value, if it is a plain number or a constant with no axes."""
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        is_plain = value._data is not None and value._origin is None and value.ndim == 0
        value = value.item() if is_plain else None
    return value if type(value) in (int, float) else None


def _matches(pattern: Any, value: Any, found: Found) -> Iterator[Found]:
    """Each way in which the value fits. An op's result is also found under that op's name."""
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield {**found, pattern: value}
    elif not isinstance(pattern, tuple):
        given = None if pattern is None else number(value)
        if value is pattern or (given is not None and math.isclose(given, pattern, rel_tol=1e-7)):
            yield found
    elif (node := call_of(value, name := pattern[0])) is not None:
        for operands in (node.args, node.args[::-1])[: 1 + (name in ("add", "multiply"))]:
            ways = [{**found, name: value}]
            for part, operand in zip(pattern[1:], operands):
                ways = [more for way in ways for more in _matches(part, operand, way)]
            yield from ways


def _settings(result: Any) -> dict[str, Any]:
    settings: dict[str, Any] = result._origin[0].kwargs
    return settings


def _rms_norm(x: Any, eps: Any, mean: Any, **_: Any) -> Any:
    is_last = _settings(mean)["axis"] in (-1, (-1,), x.ndim - 1, (x.ndim - 1,))
    if is_last and mean.ndim == x.ndim and known(x.shape[-1]) and (number(eps) or 0) > 0:
        return ops.rms_norm(x, x.shape[-1:], None, number(eps))
    return None


def _with_weight(x: Any, weight: Any, rms_norm: Any, **_: Any) -> Any:
    settings = _settings(rms_norm)
    fits = isinstance(weight, Tensor) and weight.dtype == x.dtype and known(x.shape[-1])
    if fits and weight._shape == x.shape[-1:] and settings["normalized_shape"] == weight.shape:
        return ops.rms_norm(x, weight.shape, weight, settings["eps"])
    return None


def _grouped_heads(x: Any, slice: Any, broadcast_to: Any, **_: Any) -> Any:
    """`x[:, :, None].expand(...).reshape(...)`, by which several heads get the same keys."""
    key = _settings(slice)["key"]
    if x.ndim != 4 or broadcast_to.ndim != 5 or not known(times := broadcast_to.shape[2]):
        return None
    is_whole = all(part == (None if i == 2 else (None,) * 3) for i, part in enumerate(key))
    is_widened = str(broadcast_to.shape) == str((*x.shape[:2], times, *x.shape[2:]))
    return ops.repeat(x, times, 1) if len(key) > 2 and is_whole and is_widened else None


def _gelu(curve: Any, approximate: Any) -> list[tuple[Any, Callable[..., Any]]]:
    gate = "add", 1, curve
    orders = ("multiply", ("multiply", "x", 0.5), gate), ("multiply", "x", ("multiply", 0.5, gate))
    return [(pattern, lambda x, **_: ops.gelu(x, approximate)) for pattern in orders]


_CUBIC = "add", "x", ("multiply", 0.044715, ("power", "x", 3))
_ROOTS = [
    ("sqrt", ("add", ("mean", square), "eps"))
    for square in (("power", "x", 2), ("square", "x"), ("multiply", "x", "x"))
]
_FORMULAS: list[tuple[Any, Callable[..., Any]]] = [
    *((("multiply", "x", ("reciprocal", root)), _rms_norm) for root in _ROOTS),
    *((("divide", "x", root), _rms_norm) for root in _ROOTS),
    (("multiply", ("rms_norm", "x", None), "weight"), _with_weight),
    *_gelu(("tanh", ("multiply", math.sqrt(2 / math.pi), _CUBIC)), "tanh"),
    *_gelu(("erf", ("divide", "x", math.sqrt(2))), "none"),
    (("multiply", "x", ("sigmoid", "x")), lambda x, **_: ops.silu(x)),
    (("reshape", ("broadcast_to", ("slice", "x"))), _grouped_heads),
]
