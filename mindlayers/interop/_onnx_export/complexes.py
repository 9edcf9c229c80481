"""Complex values, which runtimes lack, as pairs of real ones; and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mindlayers._core.op import Op
from mindlayers._dtypes import COMPLEXES
from mindlayers._ir.dims import Shape
from mindlayers.interop._onnx_export.elementwise import arctan2
from mindlayers.interop._onnx_export.wires import (
    Rules,
    Unexportable,
    Wire,
    concatenate,
    ops_named,
    rules_for,
)
from mindlayers.ops._elementwise import real_part_type

# Like the ops that only move values, these act on each part by itself.
_LINEAR = ops_named("add subtract negative sum mean cumsum astype")
_PRODUCTS, _FILLS = ops_named("multiply matmul"), ops_named("full full_like")


@dataclass
class Pair:
    real: Wire
    imag: Wire

    @property
    def dtype(self) -> str:
        return "complex128" if self.real.dtype == "float64" else "complex64"

    @property
    def sizes(self) -> Shape | None:
        return self.real.sizes

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def shaped(self, shape: Shape | None) -> Pair:
        self.imag.shaped(self.real.shaped(shape).sizes)
        return self


def cast(x: Wire | Pair, dtype: str) -> Wire | Pair:
    if dtype not in COMPLEXES:
        if isinstance(x, Pair) and dtype == "bool":
            either: Wire = x.real.to(dtype) | x.imag.to(dtype)
            return either.shaped(x.sizes)
        return (x.real if isinstance(x, Pair) else x).to(dtype)
    part = real_part_type(dtype)
    if isinstance(x, Pair):
        return Pair(x.real.to(part), x.imag.to(part))
    return Pair(x.to(part), _zeros_like(x.to(part)))


def _zeros_like(x: Wire) -> Wire:
    return x.like(0).expand(x.shape).shaped(x.shape)


def _product(rule: Callable[..., Any], a: Pair, b: Pair, **settings: Any) -> Pair:
    times = partial(rule, **settings)
    return Pair(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )


def _power(z: Pair) -> Any:
    return z.real * z.real + z.imag * z.imag


def _divide(a: Pair, b: Pair) -> Pair:
    return _product(Wire.__mul__, a, Pair(b.real / _power(b), -b.imag / _power(b)))


def _exp(z: Pair) -> Pair:
    return Pair(*(z.real.op("Exp") * z.imag.op(name) for name in ("Cos", "Sin")))


def _fourier(x: Wire | Pair, *, n: Any, axis: int, inverse: int) -> Pair:
    parts = [x.real, x.imag] if isinstance(x, Pair) else [x, _zeros_like(x)]
    graph = parts[0].graph
    # DFT wants a batch axis in front, and the two parts along the last.
    signal = concatenate([part.unsqueeze(0, -1) for part in parts], -1)
    length, along = n if n is None else graph.scalar(n), graph.scalar(axis % len(x.shape) + 1)
    spectrum = signal.op("DFT", length, along, inverse=inverse).squeeze(0)
    return Pair(*(spectrum.op("Gather", graph.scalar(part), axis=-1) for part in (0, 1)))


# For real operands.
RULES: Rules = rules_for(
    {
        "real": lambda x: x,
        "imag": _zeros_like,
        "conj": lambda x: x,
        "angle": lambda x: arctan2(x.like(0), x),
        "fft": partial(_fourier, inverse=0),
        "ifft": partial(_fourier, inverse=1),
    }
)
_FOR_PAIRS: Rules = rules_for(
    {
        "real": lambda z: z.real,
        "imag": lambda z: z.imag,
        "conj": lambda z: Pair(z.real, -z.imag),
        "angle": lambda z: arctan2(z.imag, z.real),
        "abs": lambda z: _power(z).op("Sqrt"),
        "square": lambda z: _product(Wire.__mul__, z, z),
        "divide": _divide,
        "exp": _exp,
        "shape": lambda z: z.real.op("Shape", dtype="int64"),
        "fft": partial(_fourier, inverse=0),
        "ifft": partial(_fourier, inverse=1),
    }
)


def apply(op: Op, rule: Callable[..., Any], operands: list[Any], settings: dict[str, Any]) -> Any:
    """Export an op that has a complex operand, given its rule for real ones."""
    if op in _FOR_PAIRS:
        return _FOR_PAIRS[op](*operands, **settings)
    if op in _PRODUCTS:
        return _product(rule, *operands)
    by_parts = op in _LINEAR or (op.style == "movement" and op.result != "int64")
    inexact = [x for place, x in enumerate(operands) if place in op.exact and isinstance(x, Pair)]
    if not by_parts or inexact or op in _FILLS:
        raise Unexportable("it is not exported for complex values")
    real = rule(*(x.real if isinstance(x, Pair) else x for x in operands), **settings)
    settings = {**settings, "value": 0} if op.name == "pad" else settings
    imag = rule(*(x.imag if isinstance(x, Pair) else x for x in operands), **settings)
    return list(map(Pair, real, imag)) if isinstance(real, list) else Pair(real, imag)
