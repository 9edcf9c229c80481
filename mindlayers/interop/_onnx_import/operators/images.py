"""Resizing, sampling, and moving pixels between space and channels."""

import math
from fractions import Fraction
from functools import reduce
from itertools import product
from typing import Any, get_args

import numpy as np

from mindlayers import layers, ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INTEGERS
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.reference.resampling import Coordinates, Rounding
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Unsupported
from mindlayers.interop._onnx_import.operators.axes import fixed, positions
from mindlayers.ops._resizing import AspectRatio

_METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}
_PIXEL_CENTRES = "tf_half_pixel_for_nn"  # of opset 11: half a pixel past "half_pixel"
_LARGEST_DENOMINATOR = 100
# Attributes of Resize under the names that the op has for them.
_OPTIONS = {
    "coordinate_transformation_mode": "coordinates",
    "nearest_mode": "rounding",
    "cubic_coeff_a": "cubic_coefficient",
    "keep_aspect_ratio_policy": "aspect_ratio",
    "extrapolation_value": "fill",
}


@operator(
    "Resize",
    "Upsample",
    allowed={
        "mode": _METHODS,
        "coordinate_transformation_mode": (*get_args(Coordinates), _PIXEL_CENTRES),
        "nearest_mode": get_args(Rounding),
        "keep_aspect_ratio_policy": get_args(AspectRatio),
    },
)
def _resize(call: Call) -> Any:
    x = call.tensor()
    options = {ours: call[name] for name, ours in _OPTIONS.items() if call[name] is not None}
    if call.operator == "Upsample" or call.opset < 11:
        scales, sizes = _scales(call, 1), None
        options.update(coordinates="asymmetric", rounding="floor")
        if call["mode"] == "nearest" and call.operator == "Resize":
            x, scales = _shrunk(x, scales)
    else:
        scales, sizes = _scales(call, 2), call.numbers(3)
    if options["coordinates"] == _PIXEL_CENTRES:
        if (call["mode"], options["rounding"]) != ("nearest", "floor"):
            raise Unsupported(f"{_PIXEL_CENTRES!r} needs mode='nearest' and nearest_mode='floor'")
        options.update(coordinates="half_pixel", rounding="round_prefer_ceil")
    targets = sizes or scales
    axes = call["axes"] or range(len(targets) if x._shape is None else x.ndim)
    if len(targets) != len(axes):
        raise Unsupported(f"expected {len(axes)} scales or sizes, found {len(targets)}")
    if options["coordinates"] == "tf_crop_and_resize":
        ends = call.numbers(1) or [0.0] * len(axes) + [1.0] * len(axes)
        options["region"] = tuple(zip(ends[: len(axes)], ends[len(axes) :], strict=True))
    elif options.get("aspect_ratio", "stretch") == "stretch" and x._shape is not None:
        same = [x.shape[checked_axis(axis, x.shape)] if sizes else 1 for axis in axes]
        moved = [i for i, n in enumerate(targets) if isinstance(n, Tensor) or n != same[i]]
        axes, targets = [axes[i] for i in moved], [targets[i] for i in moved]
    if not targets:
        return x
    y = ops.resize(
        x,
        size=tuple(targets) if sizes else None,
        scale=None if sizes else tuple(targets),
        axes=tuple(axes),
        method=_METHODS[call["mode"]],  # type: ignore[arg-type]
        exclude_outside=bool(call["exclude_outside"]),
        antialias=bool(call["antialias"]),
        **options,
    )
    if y.dtype != x.dtype and x.dtype in INTEGERS:
        raise Unsupported(f"interpolating {x.dtype} values is not supported; cast them to floats")
    return y


def _scales(call: Call, position: int) -> list[Any]:
    """The scales as the simple fractions that were meant. float32's 1/3 would shift pixels."""

    def meant(scale: Any) -> Any:
        if not fixed(scale) or not math.isfinite(scale):
            return scale
        simple = float(Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR))
        return simple if np.float32(simple) == np.float32(scale) else scale

    return list(map(meant, call.numbers(position, "scales") or ()))


def _shrunk(x: Tensor, scales: list[Any]) -> tuple[Tensor, list[Any]]:
    """Opset 10 rounds up on the axes that shrink. Do those, and give the scales that are left."""
    if not fixed(*scales):
        raise Unsupported("in opset 10, the nearest mode is supported only with constant scales")
    if min(scales) < 1:
        down, axes = [min(scale, 1) for scale in scales], range(len(scales))
        x = ops.resize(
            x,
            None,
            down,
            axes=tuple(axes),
            method="nearest",
            coordinates="asymmetric",
            rounding="ceil",
        )
    return x, [max(scale, 1) for scale in scales]


@operator("DepthToSpace", allowed={"mode": ("DCR", "CRD")})
def _depth_to_space(call: Call) -> Any:
    x, block = call.tensor(), call["blocksize"]
    if call["mode"] == "CRD":
        return call.layer(layers.PixelShuffle, upscale_factor=block)(x)
    batch, channels, height, width = x.shape
    channels //= block * block
    blocks = ops.reshape(x, (batch, block, block, channels, height, width))
    shape = (batch, channels, height * block, width * block)
    return ops.reshape(ops.transpose(blocks, (0, 3, 4, 1, 5, 2)), shape)


@operator("SpaceToDepth", allowed={"mode": ("DCR", "CRD")})
def _space_to_depth(call: Call) -> Any:
    x, block = call.tensor(), call["blocksize"]
    if call["mode"] == "CRD":
        return call.layer(layers.PixelUnshuffle, downscale_factor=block)(x)
    batch, channels, height, width = x.shape
    height, width = height // block, width // block
    blocks = ops.reshape(x, (batch, channels, height, block, width, block))
    shape = (batch, channels * block * block, height, width)
    return ops.reshape(ops.transpose(blocks, (0, 3, 5, 1, 2, 4)), shape)


@operator("AffineGrid")
def _affine_grid(call: Call) -> Any:
    theta, size = call.tensor(), (call.numbers(1) or [])[2:]
    aligned, rank = call["align_corners"], len(size)
    grid: Any = ops.expand_dims(theta[..., rank], tuple(range(1, rank + 1)))
    for axis, length in enumerate(size):
        # From -1 to 1, at the centres or at the edges of the outermost pixels.
        span = ops.maximum(length - 1, 1) if aligned else length
        steps = cast(positions(length, axis, rank + 1) * 2 + (not aligned), theta.dtype)
        column = ops.expand_dims(theta[..., rank - 1 - axis], tuple(range(1, rank + 1)))
        grid = grid + column * (steps / span - 1)
    return grid


@operator(
    "GridSample",
    allowed={
        "mode": ("nearest", "linear", "bilinear", "cubic", "bicubic"),
        "padding_mode": ("zeros", "border", "reflection"),
    },
)
def _grid_sample(call: Call) -> Any:
    x, grid = call.tensor(), call.tensor(1)
    size = x.shape[2:]
    taps = [_taps(call, grid[..., len(size) - 1 - axis], n) for axis, n in enumerate(size)]
    pixels = ops.moveaxis(x, 1, -1)
    batch = positions(x.shape[0], 0, len(size) + 1)
    terms = []
    for corner in product(*taps):
        places, weights = zip(*corner)
        terms.append(pixels[(batch, *places)] * ops.expand_dims(reduce(ops.multiply, weights), -1))
    return cast(ops.moveaxis(reduce(ops.add, terms), -1, 1), x.dtype)


def _taps(call: Call, coordinates: Tensor, length: Any) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the pixels that each sample reads and their weights."""
    margin = 0.0 if call["align_corners"] else 0.5
    span = ops.astype(ops.add(length, 0), coordinates.dtype) + (2 * margin - 1)

    def inside(places: Tensor) -> Tensor:
        if call["padding_mode"] == "reflection":
            period = ops.maximum(span * 2, math.ulp(1.0))
            places = span - ops.abs(ops.remainder(places + margin, period) - span) - margin
        return ops.clip(places, 0, length - 1)

    places = (coordinates + 1) / 2 * span - margin
    cubic = call["mode"].endswith("cubic")
    if call["padding_mode"] != "zeros" and not cubic:
        places = inside(places)
    if call["mode"] == "nearest":
        taps = [(ops.round(places), ops.ones_like(places))]
    else:
        floor = ops.floor(places)
        t = places - floor
        weights = [1 - t, t]
        if cubic:
            near = [(d * 1.25 - 2.25) * d * d + 1 for d in (t, 1 - t)]
            far = [((d * -0.75 + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
            weights = [far[0], *near, far[1]]
        taps = [(floor + offset, weight) for offset, weight in enumerate(weights, -cubic)]
    if call["padding_mode"] == "zeros":
        taps = [(tap, weight * ops.equal(tap, inside(tap))) for tap, weight in taps]
    return [(cast(ops.round(inside(tap)), "int64"), weight) for tap, weight in taps]
