"""An ONNX model as plain Python objects, and the values that flow through it on import."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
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
CODES = {dtype: code for code, dtype in DTYPES.items()}
# Integers of 4 bits are read as these types, for the operators that dequantise them.
NIBBLES: dict[int, str] = {TensorProto.INT4: "int8", TensorProto.UINT4: "uint8"}


SINGLE_BIAS = "single bias"  # a note on a recurrent node whose second bias may be mere filling


class Unsupported(FormatError):
    """One part of a model cannot be imported. The parts are collected into one error."""


class AlreadyReported(Exception):
    """A branch or a loop's body has a fault that is already in the list."""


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
    has_4_bits: bool = False  # whether the file holds its integers in half a byte each
    scales: NDArray[Any] | None = None  # by which stored integers were multiplied to give it

    @classmethod
    def of(cls, values: Any, dtype: str | None = None) -> Known:
        """Make one from an array, or from whole numbers of which some may be free sizes."""
        array = np.asarray(values, object) if isinstance(values, list | tuple) else values
        array = np.asarray(array)
        if array.dtype != object:
            return cls(array, dtype or dtype_of(array))
        dtype = dtype or "int64"
        fixed = all(isinstance(item, int | np.integer | np.bool_) for item in array.flat)
        return cls(array.astype(dtype) if fixed else array, dtype)

    def like(self, array: NDArray[Any], dtype: str | None = None, name: str | None = None) -> Known:
        """Other values with the same role as these: weight, frozen weight or constant."""
        name = self.name if name is None else name
        return Known(
            array, dtype or self.dtype, name, self.is_weight, self.is_frozen, scales=self.scales
        )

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


@dataclass(eq=False)
class Stacked:
    """A sequence whose length is not known on import. Its items lie along a tensor's first axis."""

    tensor: Tensor


class ItemKind(NamedTuple):
    """What all the items of a sequence have in common."""

    dtype: str
    sizes: tuple[Any, ...]  # None for one that may differ from item to item


@dataclass(eq=False)
class Ragged:
    """A sequence whose length is not known on import, and whose items may differ in shape."""

    values: Tensor  # of all the items, in one vector
    shapes: Tensor  # a row for each item
    kind: ItemKind


# These carry such a sequence through a loop. No file can name them, as they have no definition.
JOIN_SEQUENCE, PART_SEQUENCE = "<join sequence>", "<part sequence>"

# A list is one of ONNX's sequences, and None an optional input that is left out.
Value: TypeAlias = Known | Tensor | list[Any] | Stacked | Ragged | None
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
    made: list[Known] = field(default_factory=list)  # the weights that its attributes have become
    opset: int | None = None  # if it is not the model's, as inside the definition of an operator

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def bodies(self) -> Iterator[Body]:
        return (value for value in self.attributes.values() if isinstance(value, Body))

    def step(self) -> Node:
        """A node for a part of this one's work. It has the same module, and one nameless output."""
        return Node("", (), ("",), {}, self.label, self.scope, [])

    def reads(self) -> set[str]:
        """Its inputs, and the values around it that its nested graphs use."""
        return set(self.inputs).union(*(body.reads() for body in self.bodies())) - {""}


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

    def reads(self) -> set[str]:
        """The values that it takes from the graphs around it."""
        own = {given.name for given in self.inputs}.union(
            self.initializers, self.faults, *(node.outputs for node in self.nodes)
        )
        return set(self.outputs).union(*(node.reads() for node in self.nodes)) - own

    def origin_of(self, name: str) -> str:
        """The value of which this one is a copy, or else the value itself."""
        for node in reversed(self.nodes):
            if node.operator == "Identity" and node.outputs == (name,) and not node.stops_gradient:
                name = node.input(0)
        return name

    def leading_to(self, outputs: Sequence[str]) -> Body:
        """The graph with other outputs, and with only the nodes that these need."""
        wanted, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted |= node.reads()
                kept.append(node)
        return replace(self, nodes=kept[::-1], outputs=list(outputs))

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
