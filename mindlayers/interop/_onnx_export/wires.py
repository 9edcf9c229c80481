"""An ONNX graph under construction, and its values, on which rules write formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from mindlayers._core.op import OPS, Op
from mindlayers._dtypes import IN_MEMORY, dtype_of
from mindlayers._errors import FormatError, TraceError
from mindlayers._ir.dims import Dim, Expression, Shape, expression_of, known
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.rounding import convert
from mindlayers.interop._onnx_export.kernels import DATA_INPUTS, stand_in

# From an op's operands as wires, and its settings, to its result or a tuple of them.
Rules: TypeAlias = dict[Op, Callable[..., Any]]

ENDLESS = 2**63 - 1
MADE_UP = "#"  # starts the names of sizes that are only known when the graph runs
_SMALL = 64  # constants up to this many values are shared by content


def ops_named(names: str) -> frozenset[Op]:
    """The ops with these names, which are separated by spaces."""
    return frozenset(OPS[name] for name in names.split())


def rules_for(rules: dict[str, Callable[..., Any]]) -> Rules:
    """Register each rule against the op that it is named after."""
    return {OPS[name]: rule for name, rule in rules.items()}


class Unexportable(FormatError):
    """One op cannot be exported. They are collected into one error."""


def element_type(dtype: str) -> int:
    if dtype == "bfloat16":
        return int(TensorProto.BFLOAT16)
    return int(helper.np_dtype_to_tensor_dtype(IN_MEMORY[dtype]))


def _binary(name: str, *, reflected: bool = False, dtype: str | None = None) -> Any:
    def apply(self: Wire, other: Any) -> Wire:
        first, second = (self.like(other), self) if reflected else (self, other)
        return first.op(name, second, dtype=dtype)

    return apply


class Wire:
    """A value of the graph. Only constants and the operands of a rule are sure to have a shape."""

    def __init__(
        self,
        graph: Builder,
        dtype: str,
        shape: Shape | None = None,
        array: NDArray[Any] | None = None,
    ) -> None:
        self.graph, self.dtype, self.sizes, self.array = graph, dtype, shape, array
        self.name = ""  # of an input, an output or a weight
        self.open_ranks: set[int] = set()  # the ranks that it may have, if the input decides
        self.role = "constant"  # of stored values: that, "weight" or "frozen"

    @property
    def shape(self) -> Shape:
        if self.sizes is None:
            raise TraceError("the number of axes is not known until the model runs")
        return self.sizes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def ranks(self) -> set[int]:
        return self.open_ranks if self.sizes is None else {len(self.sizes)}

    def of_rank_among(self, ranks: set[int]) -> Wire:
        """Note the ranks that it may have, if it has no shape yet."""
        self.open_ranks = ranks
        return self.shaped((None,) * min(ranks)) if len(ranks) == 1 else self

    def shaped_like(self, other: Wire) -> Wire:
        return self.shaped(other.sizes).of_rank_among(other.ranks)

    def shaped(self, shape: Shape | None) -> Wire:
        """Note the shape, if there is none yet. None is a size that depends on values."""
        if self.sizes is None and shape is not None:
            self.sizes = tuple(
                self.graph.new_size(self.size(axis)) if size is None else size
                for axis, size in enumerate(shape)
            )
        return self

    def size(self, axis: int) -> Wire:
        """The length of an axis, as a vector of one."""
        return self.op("Shape", dtype="int64", start=axis, end=axis + 1)

    def like(self, value: Any) -> Wire:
        """A number or a free size in this wire's type. A wire stays as it is."""
        return value if isinstance(value, Wire) else self.graph.scalar(value, self.dtype)

    def op(self, name: str, /, *others: Any, dtype: str | None = None, **attributes: Any) -> Wire:
        """A node on this wire and `others`: wires, numbers of its type, lists of sizes or None."""
        return self.several(name, [dtype or self.dtype], *others, **attributes)[0]

    def several(self, name: str, dtypes: list[str], /, *others: Any, **named: Any) -> list[Wire]:
        def wire(value: Any) -> Wire | None:
            if isinstance(value, tuple | list):
                return self.graph.vector(value)
            return None if value is None else self.like(value)

        return self.graph.node(name, [self, *map(wire, others)], dtypes, named)

    def to(self, dtype: str) -> Wire:
        if dtype == self.dtype:
            return self
        if self.array is not None and not self.name and self.array.size <= _SMALL:
            with np.errstate(all="ignore"):
                return self.graph.constant(convert(Context(), self.array, dtype), dtype)
        return self.op("Cast", dtype=dtype, to=element_type(dtype)).shaped_like(self)

    def reshape(self, shape: Sequence[Any]) -> Wire:
        return self.op("Reshape", tuple(shape), allowzero=1)

    def expand(self, shape: Shape) -> Wire:
        if self.sizes == shape:
            return self
        x = self
        for axis in range(-min(len(self.sizes or ()), len(shape)), 0):
            # ONNX Runtime's optimiser drops an Expand that only takes a length from 1 to 0.
            if type(shape[axis]) is int and shape[axis] == 0:
                x = x.cut(x.ndim + axis, 0, 0)
        return x.op("Expand", shape)

    def unsqueeze(self, *axes: int) -> Wire:
        return self.op("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> Wire:
        return self.op("Squeeze", axes) if axes else self

    def trailed(self, ones: int) -> Wire:
        """Add axes of size 1 at the end, so that it broadcasts along an earlier axis."""
        return self.unsqueeze(*range(-ones, 0))

    def transpose(self, *order: int) -> Wire:
        return self if order == tuple(range(len(order))) else self.op("Transpose", perm=order)

    def cut(self, axis: int, start: Any, stop: Any) -> Wire:
        return self.op("Slice", [start], [stop], [axis])

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool = True) -> Wire:
        return self.op(f"Reduce{kind}", tuple(axes), keepdims=int(keepdims)) if axes else self

    def where(self, chosen: Any, otherwise: Any) -> Wire:
        """`chosen` where this is true. At least one of the two is a wire."""
        typed = chosen if isinstance(chosen, Wire) else otherwise
        return self.op("Where", typed.like(chosen), typed.like(otherwise), dtype=typed.dtype)

    def __neg__(self) -> Wire:
        return self.op("Neg")

    def __abs__(self) -> Wire:
        return self.op("Abs")

    def __invert__(self) -> Wire:
        return self.op("Not")

    def __floordiv__(self, other: Any) -> Wire:
        """For integers. ONNX's Div rounds towards zero, so the remainder goes first."""
        quotient: Wire = (self - self % other) / other
        return quotient

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __mod__, __pow__, __matmul__ = _binary("Mod"), _binary("Pow"), _binary("MatMul")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    __lt__, __le__ = _binary("Less", dtype="bool"), _binary("LessOrEqual", dtype="bool")
    __gt__, __ge__ = _binary("Greater", dtype="bool"), _binary("GreaterOrEqual", dtype="bool")
    equals, at_least, at_most = _binary("Equal", dtype="bool"), _binary("Max"), _binary("Min")


def concatenate(wires: Sequence[Wire], axis: int) -> Wire:
    return wires[0].op("Concat", *wires[1:], axis=axis) if len(wires) > 1 else wires[0]


def divide_whole(top: Wire, bottom: Wire) -> Wire:
    """Floor division of integers, which gives 0 for a divisor of 0, where a runtime would fail."""
    if bottom.array is not None and bottom.array.all():
        return top // bottom
    zero = bottom.equals(0)
    quotient: Wire = zero.where(0, top // (bottom + zero.to(bottom.dtype)))
    return quotient


_SIZE_OPERATORS: dict[str, Callable[[Wire, Wire], Wire]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": divide_whole,
    "max": Wire.at_least,
    "min": Wire.at_most,
}


class Node(NamedTuple):
    operator: str
    inputs: list[Wire | None]
    outputs: list[Wire]
    attributes: dict[str, Any]
    scope: str  # the dotted name of the layer that it comes from

    @property
    def reads(self) -> list[Wire | None]:
        """Its inputs, and all that the nodes of its subgraphs read."""
        subgraphs = [value for value in self.attributes.values() if isinstance(value, Subgraph)]
        return [*self.inputs, *(x for g in subgraphs for node in g.nodes for x in node.reads)]


class Subgraph(NamedTuple):
    """A branch or a loop's body. Its nodes may read any wire of the graphs around it."""

    inputs: list[Wire]
    nodes: list[Node]
    outputs: list[Wire]


def needed(nodes: list[Node], outputs: list[Wire]) -> list[Node]:
    """The nodes on which the outputs depend."""
    wanted: set[Wire | None] = set(outputs)
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


class Builder:
    """Collects a graph's nodes. Equal ones are made once, and unneeded ones are never written."""

    def __init__(self) -> None:
        self.inputs: list[Wire] = []
        self.outputs: list[tuple[str, Wire]] = []
        self.nodes: list[Node] = []
        self.scope = ""
        self.narrowed: set[str] = set()  # operators that lose precision for want of a kernel
        self.differences: dict[str, str] = {}  # how the model trains, where the file cannot say
        self.columns: dict[str, list[str]] = {}  # of each input that stands for a table
        self.axes: dict[str, Wire] = {}  # each free size, as a vector of one
        self._made: dict[Any, Any] = {}

    def node(
        self, name: str, inputs: list[Wire | None], dtypes: list[str], attributes: dict[str, Any]
    ) -> list[Wire]:
        while inputs[-1] is None:
            inputs.pop()
        places = DATA_INPUTS.get(name, range(len(inputs)))
        data = inputs[places[0]]
        assert data is not None
        if (substitute := stand_in(name, data.dtype)) != data.dtype:
            if substitute == "float32" and IN_MEMORY[data.dtype].itemsize > 2:
                self.narrowed.add(name)
            inputs = [
                x.to(substitute) if x and x.dtype == data.dtype and place in places else x
                for place, x in enumerate(inputs)
            ]
            positions = 1 if name == "MaxPool" else None  # int64, whatever the data
            inner = [
                substitute if dtype == data.dtype and place != positions else dtype
                for place, dtype in enumerate(dtypes)
            ]
            results = self.node(name, inputs, inner, attributes)
            return [result.to(dtype) for result, dtype in zip(results, dtypes)]
        if not known(*leaves(attributes)):
            raise TraceError(f"ONNX's {name} cannot take a setting that depends on a free size")
        key = name, *inputs, len(dtypes), repr(attributes)
        if key not in self._made:
            self._made[key] = self.new_node(name, inputs, dtypes, attributes)
        return list(self._made[key])

    def new_node(
        self,
        name: str,
        inputs: list[Wire | None],
        dtypes: Sequence[str],
        attributes: dict[str, Any],
    ) -> list[Wire]:
        """A node that is never merged with an equal one, as a random draw must not be."""
        outputs = [Wire(self, dtype) for dtype in dtypes]
        self.nodes.append(Node(name, inputs, outputs, attributes, self.scope))
        return list(outputs)

    def subgraph(self, inputs: list[Wire], build: Callable[[], list[Wire]]) -> Subgraph:
        """The nodes that `build` makes, which nothing outside the subgraph will use."""
        around = self.nodes, self._made
        self.nodes, self._made = [], dict(self._made)
        try:
            # ONNX wants each output to come from a node of the subgraph's own.
            outputs = [
                self.new_node("Identity", [y], [y.dtype], {})[0].shaped_like(y) for y in build()
            ]
            return Subgraph(inputs, needed(self.nodes, outputs), outputs)
        finally:
            self.nodes, self._made = around

    def constant(self, values: Any, dtype: str | None = None) -> Wire:
        with np.errstate(all="ignore"):
            array = np.asarray(values, dtype and IN_MEMORY[dtype])
        wire = Wire(self, dtype or dtype_of(array), array.shape, array)
        if array.size <= _SMALL:
            wire = self._made.setdefault((wire.dtype, array.shape, array.tobytes()), wire)
        return wire

    def scalar(self, value: Any, dtype: str = "int64") -> Wire:
        """A number, a free size or a wire of one value, in the given type."""
        if isinstance(value, Dim):
            value = self._size(value.expression).squeeze(0).shaped(())
        return value.to(dtype) if isinstance(value, Wire) else self.constant(value, dtype)

    def vector(self, sizes: Sequence[Any]) -> Wire:
        if known(*sizes):
            return self.constant([min(max(size, -ENDLESS), ENDLESS) for size in sizes], "int64")
        return concatenate([self._size(expression_of(size)) for size in sizes], 0)

    def count_to(self, stop: Any, dtype: str = "int64") -> Wire:
        """0, 1, ... up to a size."""
        return self.scalar(0).op("Range", self.scalar(stop), 1).to(dtype)

    def new_size(self, value: Wire) -> Dim:
        """A free size that stands for an integer vector of one."""
        name = f"{MADE_UP}{len(self.axes)}"
        self.axes[name] = value
        return Dim(name)

    def _size(self, expression: Expression) -> Wire:
        if isinstance(expression, tuple):
            return reduce(_SIZE_OPERATORS[expression[0]], map(self._size, expression[1:]))
        if not isinstance(expression, str):
            return self.vector([expression])
        if expression not in self.axes:
            raise TraceError(f"no input gives the size of the free axis {expression!r}")
        return self.axes[expression]
