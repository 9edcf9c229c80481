"""Asking ONNX's own rules for the shapes that our ops leave open."""

from typing import Any

from onnx import checker, helper, numpy_helper, shape_inference

from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim
from mindlayers.interop._onnx_import.call import Call
from mindlayers.interop._onnx_import.model import CODES, Body, Known
from mindlayers.interop._onnx_import.schemas import schema_of

_LONGEST_SETTING = 64


def name_unknown_sizes(call: Call, outputs: list[Any]) -> None:
    """Give a shape to each output that has none, if ONNX can at least tell its rank."""
    unknown = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y._shape is None]
    inferred = _inferred_shapes(call) if unknown else {}
    for position in unknown:
        call.workspace.late_sizes.shaped(outputs[position], inferred.get(position))


def _inferred_shapes(call: Call) -> dict[int, list[Any]]:
    """By output, the sizes that ONNX's own rules give, with None for those they leave open."""
    schema = schema_of(call.operator, call.opset)
    attributes = call.node.attributes
    are_tensors = all(isinstance(value, Known | Tensor | None) for value in call.inputs)
    if schema is None or schema.definition is None or not are_tensors or any(call.node.bodies()):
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
        types[name] = helper.make_tensor_type_proto(CODES[value.dtype], spelt)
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
