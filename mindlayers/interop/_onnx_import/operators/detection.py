"""What detectors add to a network: choosing boxes, pooling inside them, and distinct values."""

import math
from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import count
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.operators.axes import as_first_axis


@operator("NonMaxSuppression", allowed={"center_point_box": (0, 1)})
def _suppress(call: Call) -> Any:
    boxes = call.tensor()
    if call["center_point_box"]:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ops.concatenate([centres - halves, centres + halves], -1)
    numbers = (call.number(i, default=default) for i, default in enumerate((0, 0.0, -math.inf), 2))
    chosen = ops.non_max_suppression(boxes, call.tensor(1), *numbers)
    return call.workspace.late_sizes.shaped(chosen, (None, 3))


@operator(
    "RoiAlign",
    allowed={
        "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
        "mode": ("avg", "max"),
    },
)
def _pool_boxes(call: Call) -> Any:
    return ops.roi_align(
        call.tensor(),
        call.tensor(1),
        call.tensor(2),
        (call["output_height"], call["output_width"]),
        call["spatial_scale"],
        call["sampling_ratio"],
        aligned=call["coordinate_transformation_mode"] == "half_pixel",
        mode="mean" if call["mode"] == "avg" else "max",
    )


def _row_order(rows: Tensor) -> Tensor:
    """The dictionary order of a matrix's rows, found by stable sorts from the last column back."""
    if rows.shape[1] == 1:
        return ops.argsort(rows[:, 0])

    def by_column(order: Tensor, column: Tensor) -> tuple[Tensor, None]:
        return ops.take(order, ops.argsort(ops.take(column, order, 0)), 0), None

    order: Tensor = ops.scan(
        by_column, ops.arange(rows.shape[0]), ops.transpose(rows), reverse=True
    )[0]
    return order


@operator("Unique", never_folds=True)
def _unique(call: Call) -> Any:
    x, axis = call.tensor(), call["axis"]
    if axis is None:
        x, axis = call.workspace.late_sizes.shaped(ops.reshape(x, (-1,)), (None,)), 0
    items = as_first_axis(x, axis)
    length = items.shape[0]
    rows = ops.reshape(items, (length, count(items.shape[1:])))
    order = _row_order(rows)
    ordered = ops.take(rows, order, 0)
    differs = ops.any(ops.not_equal(ordered, ops.roll(ordered, 1, 0)), 1)
    is_first = ops.logical_or(differs, ops.equal(ops.arange(length), 0))
    starts = call.workspace.late_sizes.shaped(ops.argwhere(is_first), (None, 1))[:, 0]
    firsts = ops.take(order, starts, 0)
    counts = ops.concatenate([starts, ops.full((1,), length, "int64")])[1:] - starts
    groups = ops.take(ops.cumsum(cast(is_first, "int64"), 0) - 1, ops.argsort(order), 0)
    if not call["sorted"]:
        by_appearance = ops.argsort(firsts)
        firsts, counts = (ops.take(values, by_appearance, 0) for values in (firsts, counts))
        groups = ops.take(ops.argsort(by_appearance), groups, 0)
    return ops.take(x, firsts, axis), firsts, groups, counts
