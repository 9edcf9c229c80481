"""The ops that object detectors add to a network."""

import math
from typing import Any, Literal

from mindlayers._backends import IndexRange
from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, differ, shapes_differ
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import detection
from mindlayers.serialization.fields import Count, Size

__all__ = ["non_max_suppression", "roi_align"]


def _suppression_shape(boxes: Shape, scores: Shape, *numbers: Shape) -> None:
    if len(scores) != 3 or shapes_differ(boxes, (scores[0], scores[2], 4)):
        raise InputError(
            "expected boxes (batch, boxes, 4) and scores (batch, classes, boxes), "
            f"found {boxes} and {scores}"
        )
    if any(numbers):
        raise InputError(f"expected one number as the limit and as each threshold, found {numbers}")


@op(shape=_suppression_shape, result="int64", exact=(2,))
def _non_max_suppression(
    k: Context,
    boxes: Array,
    scores: Array,
    limit: Array,
    iou_threshold: Array,
    score_threshold: Array,
) -> Array:
    return detection.suppress_overlaps(k, boxes, scores, limit, iou_threshold, score_threshold)


def non_max_suppression(
    boxes: TensorLike,
    scores: TensorLike,
    limit: TensorLike,
    iou_threshold: TensorLike = 0.5,
    score_threshold: TensorLike = -math.inf,
) -> Tensor:
    """The best boxes of each class that do not overlap, as rows of `(sample, class, box)`.

    `boxes` is `(batch, boxes, 4)` and holds two opposite corners, and `scores` is `(batch, classes,
    boxes)`. A box is dropped unless its score is above `score_threshold`, or if its intersection
    over union with a better one is above `iou_threshold`. Each class keeps at most `limit`.

    >>> boxes = [[[0, 0, 2, 2], [0, 0, 2, 1.8], [3, 3, 4, 4]]]
    >>> non_max_suppression(boxes, [[[0.8, 0.9, 0.1]]], 10).tolist()
    [[0, 0, 1], [0, 0, 2]]
    """
    return _non_max_suppression(boxes, scores, limit, iou_threshold, score_threshold)


def _aligned_shape(
    x: Shape, boxes: Shape, samples: Shape, *, output_size: Shape, **_: Any
) -> Shape:
    if len(x) != 4 or len(samples) != 1 or len(boxes) != 2 or differ(boxes[1], 4):
        raise InputError(
            "expected features (batch, channels, height, width), boxes (boxes, 4) and samples "
            f"(boxes,), found {x}, {boxes} and {samples}"
        )
    if differ(boxes[0], samples[0]):
        raise InputError(f"expected a sample for each of {boxes[0]} boxes, found {samples[0]}")
    return boxes[0], x[1], *output_size


@op(
    shape=_aligned_shape,
    exact=(1, 2),
    no_gradient=(1,),
    indices=lambda x, *_, **__: {2: IndexRange("sample", 0, x[0])},
)
def _roi_align(
    k: Context,
    x: Array,
    boxes: Array,
    samples: Array,
    *,
    output_size: tuple[Size, Size],
    spatial_scale: float = 1.0,
    sampling_ratio: Count = 0,
    aligned: bool = True,
    mode: Literal["mean", "max"] = "mean",
) -> Array:
    grid = detection.Grid(output_size, spatial_scale, sampling_ratio, aligned)
    return detection.pool_regions(k, x, boxes.astype(x.dtype), samples, grid, mode == "max")


@backward_of(_roi_align, linear_in=(0,))
def _roi_align_backward(
    k: Context, g: Array, boxes: Array, samples: Array, *, shapes: list[Shape], **settings: Any
) -> Array:
    if settings["mode"] == "max":
        raise InputError('roi_align has a gradient only with mode="mean"')
    names = "output_size", "spatial_scale", "sampling_ratio", "aligned"
    grid = detection.Grid(*(settings[name] for name in names))
    return detection.pool_regions_backward(k, g, boxes.astype(g.dtype), samples, shapes[0], grid)


def roi_align(
    x: TensorLike,
    boxes: TensorLike,
    samples: TensorLike,
    output_size: tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    mode: Literal["mean", "max"] = "mean",
) -> Tensor:
    """The features inside each box, resampled to `output_size`, as in Mask R-CNN.

    A box is `(left, top, right, bottom)`, and is multiplied by `spatial_scale` to give pixels.
    `samples` has, for each box, the index of its picture in the batch. Each output cell is sampled
    `sampling_ratio` times along each side, where 0 means about once for each pixel. With `aligned`,
    pixel centres lie at 0.5, 1.5 and so on.

    `mode="max"` follows ONNX: it takes the largest weighted pixel, and has no gradient. The boxes
    never get a gradient.
    """
    return _roi_align(
        x,
        boxes,
        samples,
        output_size=output_size,
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=aligned,
        mode=mode,
    )
