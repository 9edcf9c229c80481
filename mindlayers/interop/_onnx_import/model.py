"""An ONNX model as plain Python objects, and the values that flow through it on import."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, dtype_of
from mindlayers._errors import FormatError
from mindlayers._ir.dims import Shape

DTYPES: dict[int, str] = {
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.COMPLEX64: "complex64",
    TensorProto.COMPLEX128: "complex128",
    TensorProto.BOOL: "bool",
    **{
        getattr(TensorProto, f"{sign}INT{bits}"): f"{sign.lower()}int{bits}"
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
}


SINGLE_BIAS = "single bias"  # a note on a recurrent node whose second bias may be mere filling


class Unsupported(FormatError):
    """One part of a model cannot be imported. The parts are collected into one error."""


def named_twice(name: str) -> FormatError:
    return FormatError(f"expected each value to have its own name, found two named {name!r}")


def dtype_named(code: int) -> str:
    if code not in DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise Unsupported(f"the element type {name} is not supported")
    return DTYPES[code]


@dataclass(eq=False)
class Known:
    """A tensor whose values are known on import. An array of objects holds free sizes."""

    array: NDArray[Any]
    dtype: str
    name: str = ""
    is_weight: bool = False
    is_frozen: bool = False
    notes: dict[str, str] = field(default_factory=dict)  # what the file says about it
    readers: tuple[tuple[Any, ...], ...] = ()  # for each node that reads it, the way it does
    forms: dict[str, Any] = field(default_factory=dict)  # what has been made of it so far

    @classmethod
    def of(cls, values: Any, dtype: str | None = None) -> Known:
        """Numbers, or whole numbers of which some may be free."""
        array = np.asarray(values, object) if isinstance(values, list | tuple) else values
        array = np.asarray(array)
        if array.dtype != object:
            return cls(array, dtype or dtype_of(array))
        dtype = dtype or "int64"
        fixed = all(isinstance(item, int | np.integer | np.bool_) for item in array.flat)
        return cls(array.astype(dtype) if fixed else array, dtype)

    def like(self, array: NDArray[Any], dtype: str | None = None, name: str | None = None) -> Known:
        """Other values that are a weight, a frozen weight or a constant as these are."""
        name = self.name if name is None else name
        return Known(array, dtype or self.dtype, name, self.is_weight, self.is_frozen)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def is_free(self) -> bool:
        return bool(self.array.dtype == object)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def numbers(self) -> list[Any]:
        """The values in a row. A float32 is spelt as briefly as gives the same float32."""
        if self.dtype == "float32":
            return [float(str(value)) for value in self.array.flat]
        return list(self.array.ravel().tolist())

    def is_all(self, number: float) -> bool:
        return not self.is_weight and not self.is_free and bool((self.array == number).all())


# A list is one of ONNX's sequences, and None an optional input that is left out.
Value: TypeAlias = Known | Tensor | list[Any] | None
FAILED: Any = object()  # stands for a value that cannot be imported, and is already reported


@dataclass(eq=False)
class Node:
    operator: str  # with its domain in front, unless that is the standard one
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    label: str  # how an error names it
    scope: str  # the dotted name of the module that it was exported from, if that is known
    faults: list[str]  # whatever does not fit the operator's definition
    notes: dict[str, str] = field(default_factory=dict)  # what the file or a pass says about it
    stops_gradient: bool = False  # for an Identity
    repeat: int = 0  # how often its module had been called before

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def bodies(self) -> Iterator[Body]:
        return (value for value in self.attributes.values() if isinstance(value, Body))


class GraphInput(NamedTuple):
    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: str


@dataclass(eq=False)
class Body:
    """A graph. What cannot be represented is left out, and the reason is in `faults`."""

    inputs: list[GraphInput]
    initializers: dict[str, Known]
    nodes: list[Node]
    outputs: list[str]
    faults: dict[str, tuple[str, str]]  # by value: "input" or "initializer", and the reason

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies():
                yield from body.all_nodes()


class Model(NamedTuple):
    body: Body
    opset: int
    metadata: dict[str, Any]
    producer: str
    notes: dict[str, str]  # what the file says about its graph
