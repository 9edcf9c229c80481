"""Resizing by interpolation."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import resampling as kernels
from mindlayers.compat.reference.resampling import Coordinates, Rounding, Sampling
from mindlayers.ops._axes import possible
from mindlayers.ops._padding import fill_value
from mindlayers.ops._windows import per_axis, spatial_rank
from mindlayers.serialization.fields import Above, Count, Max

__all__ = ["resize"]

Factor: TypeAlias = Annotated[float, Above(0), Max(2**31)]
Method: TypeAlias = Literal["nearest", "linear", "cubic"]
AspectRatio: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]

# PyTorch has a kernel of its own for images whose new height and width add up to at most this.
SMALL_IMAGE = 128


def scaled(length: Any, scale: float) -> Any:
    """`floor(length * scale)`, which for a free length needs a scale that is a simple fraction."""
    top, bottom = scale.as_integer_ratio()
    if bottom <= 1024:
        return length * top // bottom
    # A float that is further below its fraction, as 0.7 is, makes some whole products fall short.
    simple, divisor = kernels.as_ratio(scale)
    if divisor > 1 and (simple * bottom - top * divisor) * 2**54 < simple * bottom:
        return length * simple // divisor
    return math.floor(length * scale)


def _targets(
    x: Shape, size: Any, scale: Any, axes: Any, aspect_ratio: str, region: Any = None, **_: Any
) -> dict[int, tuple[Any, float | None]]:
    """The new length of each resized axis, and its scale if that is not new length / old."""
    if (size is None) == (scale is None):
        raise SettingError(f"expected either a size or a scale, found {size} and {scale}")
    if axes is None:
        axes = range(2, 2 + spatial_rank(x, size, scale))
    chosen = [checked_axis(axis, x) for axis in axes]
    if len(set(chosen)) < len(chosen):
        raise SettingError(f"axes: expected distinct axes, found {axes}")
    if region is not None and len(region) != len(chosen):
        raise SettingError(f"region: expected {len(chosen)} pairs, found {region}")
    if size is None:
        scales = per_axis("scale", scale, len(chosen))
        return {axis: (scaled(x[axis], s), s) for axis, s in zip(chosen, scales)}
    counts = dict(zip(chosen, per_axis("size", size, len(chosen))))
    if any(
        x[axis] == 0 and (count != 0 or aspect_ratio != "stretch") for axis, count in counts.items()
    ):
        raise InputError(f"expected an input with no empty axis to resize, found shape {x}")
    if aspect_ratio == "stretch":
        return {axis: (count, None) for axis, count in counts.items()}
    pick = min if aspect_ratio == "not_larger" else max
    common = pick((count / x[axis] for axis, count in counts.items()), default=1.0)
    return {axis: (int(x[axis] * common + 0.5), common) for axis in chosen}


def _resize_shape(x: Shape, **settings: Any) -> Shape:
    targets = _targets(x, **settings)
    return possible(tuple(targets[axis][0] if axis in targets else n for axis, n in enumerate(x)))


def _resize_dtype(dtype: str, method: str, **_: Any) -> str:
    return dtype if method == "nearest" or dtype in FLOATS else "float32"


@op(
    shape=_resize_shape,
    domain="real",
    result=_resize_dtype,
    style="kernel",
    batch=batching.first_axis_of_first_operand,
)
def _resize(
    k: Context,
    x: Array,
    *,
    size: Count | tuple[Count, ...] | None = None,
    scale: Factor | tuple[Factor, ...] | None = None,
    axes: tuple[int, ...] | None = None,
    method: Method = "linear",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    aspect_ratio: AspectRatio = "stretch",
    region: tuple[tuple[float, float], ...] | None = None,
    fill: float = 0.0,
) -> Array:
    if method == "nearest":
        fill = fill_value(k, fill)
    elif x.dtype.kind != "f":
        x = x.astype("float32")
    options = coordinates, rounding, cubic_coefficient, exclude_outside, antialias
    targets = _targets(x.shape, size, scale, axes, aspect_ratio)
    samplings = _samplings(x.shape, targets, method, options, region)
    return kernels.resample(k, x, samplings, fill)


def _samplings(
    x: Shape, targets: Mapping[int, Any], method: str, options: Any, region: Any
) -> dict[int, Sampling]:
    """How to sample each axis that changes. `options` are those of a `Sampling`, in its order."""
    samplings, coordinates = {}, options[0]
    is_small = len(targets) == 2 and sum(count for count, _ in targets.values()) <= SMALL_IMAGE
    for i, (axis, (count, factor)) in enumerate(targets.items()):
        if is_small and coordinates == "pytorch_nearest" and count in (x[axis], 2 * x[axis]):
            factor = None  # that kernel ignores the scale where a length stays or doubles
        part = region[i] if region and coordinates == "tf_crop_and_resize" else (0.0, 1.0)
        if not all(map(math.isfinite, part)):
            raise SettingError(f"region: expected finite numbers, found {region}")
        if count != x[axis] or (count and (factor not in (None, 1) or part != (0, 1))):
            samplings[axis] = Sampling._make((x[axis], count, method, factor, *options, part))
    return samplings


@backward_of(_resize, linear_in=(0,), linear_with={"fill": 0.0})
def _resize_backward(k: Context, g: Array, *, shapes: Any, **settings: Any) -> Array:
    names = "coordinates", "rounding", "cubic_coefficient", "exclude_outside", "antialias"
    options, targets = [settings[name] for name in names], _targets(shapes[0], **settings)
    samplings = _samplings(shapes[0], targets, settings["method"], options, settings["region"])
    return kernels.resample_backward(k, g, samplings)


def resize(
    x: TensorLike,
    size: int | Sequence[int] | Tensor | None = None,
    scale: float | Sequence[float] | Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    method: Method = "linear",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    aspect_ratio: AspectRatio = "stretch",
    region: Sequence[Sequence[float]] | Tensor | None = None,
    fill: float = 0.0,
) -> Tensor:
    """Resize `axes`, by default those after batch and channels, to a `size` or by a `scale`.

    The options have the same meanings as in ONNX's Resize:

    - `coordinates` says where each output lies in the input.
    - `rounding` says which input counts as the nearest.
    - `exclude_outside` ignores positions beyond the edges, instead of repeating the edge.
    - `antialias` widens the filter when shrinking.
    - `aspect_ratio` can keep the proportions, so that the result fits inside `size` or covers it.
    - `region`, for `"tf_crop_and_resize"`, is a `(start, stop)` for each axis, as fractions of its
      length. Outputs that lie beyond the input get the value `fill`.

    To pick the same inputs as PyTorch's float32 arithmetic, use `"pytorch_nearest"` with the
    rounding `"floor"`, or `"pytorch_nearest_exact"` with `"round_prefer_ceil"`. `"pytorch_linear"`
    is like `"half_pixel"`, but skips an axis whose length does not change.

    >>> resize([[[0, 4]]], scale=2).numpy()
    array([[[0., 1., 3., 4.]]], dtype=float32)
    """
    return _resize(
        x,
        size=size,
        scale=scale,
        axes=axes,
        method=method,
        coordinates=coordinates,
        rounding=rounding,
        cubic_coefficient=cubic_coefficient,
        exclude_outside=exclude_outside,
        antialias=antialias,
        aspect_ratio=aspect_ratio,
        region=region,
        fill=fill,
    )
