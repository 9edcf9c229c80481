"""Sizes that depend on values, such as the count of non-zero items or a computed shape.

While a model is converted each is a free axis like any other, so that converters always have a
shape to work with. At the end, every mention of one is replaced by a measurement of its tensor.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from onnx import checker, helper, numpy_helper, shape_inference

from mindlayers import ops
from mindlayers._core import symbolic
from mindlayers._core.linearize import calls_behind
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, Expression, axis_names, evaluate
from mindlayers._ir.program import Spec
from mindlayers._tree import map_leaves
from mindlayers.interop._onnx_import.call import Call
from mindlayers.interop._onnx_import.model import DTYPES, Body, Known
from mindlayers.interop._onnx_import.schemas import schema_of

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LONGEST_SETTING = 64


class LateSizes:
    def __init__(self) -> None:
        self._axes: dict[str, tuple[Tensor, int]] = {}
        self._measured: dict[Expression, Any] = {}

    def name_unknown_sizes(self, call: Call, outputs: list[Any]) -> None:
        """Give a shape to each output that has none, if ONNX can at least tell its rank."""
        unknown = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y._shape is None]
        inferred = _inferred_shapes(call) if unknown else {}
        for position in unknown:
            if position in inferred:
                tensor, sizes = outputs[position], enumerate(inferred[position])
                tensor._shape = tuple(self._new(tensor, i) if n is None else n for i, n in sizes)

    def _new(self, tensor: Tensor, axis: int) -> Dim:
        name = f"<size {len(self._axes)}>"
        self._axes[name] = tensor, axis
        return Dim(name)

    def resolve(self, outputs: list[Tensor]) -> None:
        if not self._axes:
            return
        sources = [tensor for tensor, _ in self._axes.values()]
        for node in calls_behind([outputs, sources]):
            node.args, node.kwargs = map_leaves(self._resolved, (node.args, node.kwargs))
            node.results = map_leaves(self._forgotten, node.results)
            node.serial = next(symbolic._serials)  # after the measurements that it now reads

    def _is_late(self, size: Any) -> bool:
        names = axis_names([size.expression]) if isinstance(size, Dim) else ()
        return any(name in self._axes for name in names)

    def _forgotten(self, spec: Any) -> Any:
        late = isinstance(spec, Spec) and any(map(self._is_late, spec.shape or ()))
        return Spec(None, spec.dtype) if late else spec

    def _resolved(self, leaf: Any) -> Any:
        return self._measure(leaf.expression) if self._is_late(leaf) else leaf

    def _measure(self, expression: Expression) -> Any:
        if not self._is_late(size := evaluate(expression)):
            return size
        if expression not in self._measured:
            if isinstance(expression, str):
                tensor, axis = self._axes[expression]
                tensor._shape = None
                self._measured[expression] = ops.shape(tensor)[axis]
            else:
                symbol, *operands = expression
                self._measured[expression] = reduce(_OPS[symbol], map(self._measure, operands))
        return self._measured[expression]


_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "+": ops.add,
    "*": ops.multiply,
    "//": ops.floor_divide,
    "max": ops.maximum,
    "min": ops.minimum,
}


def _inferred_shapes(call: Call) -> dict[int, list[Any]]:
    """By output, the sizes that ONNX's own rules give, with None for those they leave open."""
    schema = schema_of(call.operator, call.opset)
    attributes = call.node.attributes
    if schema is None or any(isinstance(value, list) for value in call.inputs):
        return {}
    free: dict[str, Dim] = {}
    types, data = {}, {}
    names = ["" if value is None else f"x{i}" for i, value in enumerate(call.inputs)]
    for name, value in zip(names, call.inputs):
        if value is None:
            continue
        shape = value.shape if isinstance(value, Known) else value._shape
        free.update((str(size), size) for size in shape or () if isinstance(size, Dim))
        spelt = shape and [str(size) if isinstance(size, Dim) else size for size in shape]
        types[name] = helper.make_tensor_type_proto(_CODES[value.dtype], spelt)
        if isinstance(value, Known) and not value.is_free and value.array.size <= _LONGEST_SETTING:
            data[name] = numpy_helper.from_array(value.array)
    outputs = [f"y{i}" for i in range(len(call.node.outputs))]
    plain = {k: v for k, v in attributes.items() if not isinstance(v, Known | Body) and v != ()}
    try:
        node = helper.make_node(call.operator, names, outputs, **plain)
        opsets = [helper.make_opsetid("", call.opset)]
        found = shape_inference.infer_node_outputs(
            schema.definition, node, types, data, opset_imports=opsets
        )
    except (checker.ValidationError, shape_inference.InferenceError):
        found = {}
    shapes = {
        outputs.index(name): [
            axis.dim_value if axis.HasField("dim_value") else free.get(axis.dim_param)
            for axis in kind.tensor_type.shape.dim
        ]
        for name, kind in found.items()
        if kind.tensor_type.HasField("shape")
    }
    if (rank := _evident_rank(call)) is not None:
        shapes.setdefault(0, [None] * rank)
    return shapes


def _evident_rank(call: Call) -> int | None:
    """Ranks that ONNX's rules miss, in some opsets or in all."""
    x, listed = call.input(0), call.input(1)
    shape = x.shape if isinstance(x, Known) else getattr(x, "_shape", None)
    if call.operator in ("Reshape", "Squeeze", "Unsqueeze") and listed is not None:
        count = len(call.numbers(1) or ())
        if call.operator == "Reshape":
            return count
        return None if shape is None else len(shape) + count * (-1) ** (call.operator == "Squeeze")
    same = call.operator in ("Pad", "Resize", "Slice", "Tile", "Upsample") or call["keepdims"]
    return len(shape) if same and shape is not None else None
