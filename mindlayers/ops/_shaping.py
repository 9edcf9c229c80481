"""The same values in another shape or order. A result may share memory with its input."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from mindlayers._core.cast import unchanged
from mindlayers._core.op import Op, op
from mindlayers._core.op_settings import checked_settings
from mindlayers._core.tensor import Tensor, TensorLike, as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, broadcasts_to, count, differ
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.formulas import reshaped
from mindlayers.ops._axes import Axes, Integers, as_tuple, checked_axes, possible, replaced
from mindlayers.serialization.fields import Count, FieldType, Min, field_type

__all__ = [
    "broadcast_to",
    "expand_dims",
    "flatten",
    "flip",
    "moveaxis",
    "reshape",
    "squeeze",
    "swapaxes",
    "transpose",
    "unflatten",
]

Sizes = Annotated[int | tuple[int, ...], Min(-1)]
_AXIS, _AXES = field_type(int), field_type(int | tuple[int, ...])


def moved(shape: Callable[..., Any], **rules: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op that only moves or picks values, of any type."""
    return op(shape=shape, domain="any", style="movement", **rules)


def _reshape_back(y: Tensor, x: Tensor, **settings: Any) -> Any:
    """The gradient rule of every op that only changes the shape."""
    before = x.shape
    return [lambda g: reshape(g, before)]


def check_sizes(sizes: Shape) -> None:
    if sizes.count(-1) > 1:
        raise SettingError(f"expected at most one size of -1, found {sizes}")


def _reshape_shape(x: Shape, *, shape: Any) -> Shape:
    sizes = as_tuple(shape)
    check_sizes(sizes)
    if -1 in sizes and (others := -count(sizes)) != 0:
        sizes = tuple(count(x) // others if size == -1 else size for size in sizes)
    if -1 in sizes or differ(count(sizes), count(x)):
        raise InputError(f"cannot reshape {x} to {shape}, as the numbers of values differ")
    return possible(sizes)


@moved(_reshape_shape, batch=batching.same_place, takes_shape=True)
def _reshape(k: Context, x: Array, *, shape: Sizes) -> Array:
    return reshaped(k, x, as_tuple(shape))


_reshape.gradient(_reshape_back)


def reshape(x: TensorLike, shape: Integers) -> Tensor:
    """Give the values a new shape, in row-major order. One size may be -1, and is inferred."""
    return _reshape(x, shape=shape)


def _flatten_shape(x: Shape, *, start_dim: int, end_dim: int) -> Shape:
    first, last = (checked_axis(axis, x or (1,)) for axis in (start_dim, end_dim))
    if first > last:
        raise InputError(
            f"expected start_dim not to be after end_dim in shape {x}, "
            f"found {start_dim} and {end_dim}"
        )
    return (*x[:first], count(x[first : last + 1]), *x[last + 1 :])


@moved(_flatten_shape, batch=batching.same_place)
def _flatten(k: Context, x: Array, *, start_dim: int, end_dim: int) -> Array:
    return reshaped(k, x, _flatten_shape(x.shape, start_dim=start_dim, end_dim=end_dim))


_flatten.gradient(_reshape_back)


def flatten(x: TensorLike, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, both included."""
    return _flatten(x, start_dim=start_dim, end_dim=end_dim)


def _unflatten_shape(x: Shape, *, axis: int, sizes: Any) -> Shape:
    length = x[checked_axis(axis, x)]
    try:
        return replaced(x, axis, *_reshape_shape((length,), shape=sizes))
    except InputError:
        raise InputError(
            f"expected sizes whose product is {length}, as on axis {axis} of {x}, found {sizes}"
        ) from None


@moved(_unflatten_shape, batch=batching.same_place)
def _unflatten(k: Context, x: Array, *, axis: int, sizes: Sizes) -> Array:
    return x.reshape(_unflatten_shape(x.shape, axis=axis, sizes=sizes))


_unflatten.gradient(_reshape_back)


def unflatten(x: TensorLike, axis: int, sizes: Integers) -> Tensor:
    """Turn one axis into several. One of their `sizes` may be -1, and is inferred."""
    return _unflatten(x, axis=axis, sizes=sizes)


def _squeeze_shape(x: Shape, *, axis: Axes) -> Shape:
    if axis is None:
        return tuple(size for size in x if int(size) != 1)
    axes = checked_axes(axis, x)
    if any(differ(x[place], 1) for place in axes):
        raise InputError(f"expected a size of 1 on axis {axis}, found shape {x}")
    return tuple(size for place, size in enumerate(x) if place not in axes)


@moved(_squeeze_shape, batch=batching.always)
def _squeeze(k: Context, x: Array, *, axis: Axes) -> Array:
    return x.reshape(_squeeze_shape(x.shape, axis=axis))


_squeeze.gradient(_reshape_back)


def squeeze(x: TensorLike, axis: Integers | None = None) -> Tensor:
    """Drop the given axes, which must have size 1. By default, drop every axis of size 1."""
    return _squeeze(x, axis=axis)


def _expand_dims_shape(x: Shape, *, axis: Axes) -> Shape:
    rank = len(x) + len(as_tuple(axis))
    try:
        axes = checked_axes(axis, (1,) * rank)
    except InputError:
        raise InputError(
            f"expected distinct axes from {-rank} to {rank - 1} to add to shape {x}, found {axis}"
        ) from None
    sizes = iter(x)
    return possible(tuple(1 if place in axes else next(sizes) for place in range(rank)))


@moved(_expand_dims_shape, batch=batching.always)
def _expand_dims(k: Context, x: Array, *, axis: int | tuple[int, ...]) -> Array:
    return x.reshape(_expand_dims_shape(x.shape, axis=axis))


_expand_dims.gradient(_reshape_back)


def expand_dims(x: TensorLike, axis: Integers) -> Tensor:
    """Add axes of size 1, at these places in the result."""
    return _expand_dims(x, axis=axis)


def _order(x: Shape, axes: Axes) -> tuple[int, ...]:
    if axes is not None and len(as_tuple(axes)) != len(x):
        raise InputError(f"expected an order of all {len(x)} axes of shape {x}, found {axes}")
    return checked_axes(axes, x)[:: -1 if axes is None else 1]


@moved(lambda x, *, axes: tuple(x[axis] for axis in _order(x, axes)), batch=batching.always)
def _transpose(k: Context, x: Array, *, axes: Axes) -> Array:
    return x.transpose(_order(x.shape, axes))


@_transpose.gradient
def _(y: Tensor, x: Tensor, *, axes: Axes) -> Any:
    order = _order(x.shape, axes)
    return [lambda g: transpose(g, tuple(map(order.index, range(len(order)))))]


def transpose(x: TensorLike, axes: Integers | None = None) -> Tensor:
    """Put the axes in the given order. By default, reverse them."""
    return _transpose(x, axes=axes)


def _as_settings(kind: FieldType, **given: Any) -> Iterable[Any]:
    """Validate the settings of a function that reads them before any op does."""
    return checked_settings(dict.fromkeys(given, kind), {}, given)[0].values()


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    axis1, axis2 = _as_settings(_AXIS, axis1=axis1, axis2=axis2)
    shape = as_tensor(x).shape
    first, second = checked_axis(axis1, shape), checked_axis(axis2, shape)
    swaps = {first: second, second: first}
    return transpose(x, [swaps.get(axis, axis) for axis in range(len(shape))])


def moveaxis(
    x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int]
) -> Tensor:
    """Move axes to new places. The others keep their order."""
    shape = as_tensor(x).shape
    given = _as_settings(_AXES, source=source, destination=destination)
    sources, places = (checked_axes(axes, shape) for axes in given)
    if len(sources) != len(places):
        raise InputError(f"moveaxis: cannot pair the axes {source} with {destination}")
    order = [axis for axis in range(len(shape)) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return transpose(x, order)


def broadcast_to_shape(x: Shape, *, shape: Any) -> Shape:
    sizes = as_tuple(shape)
    if len(x) > len(sizes) or not all(map(broadcasts_to, reversed(x), reversed(sizes))):
        raise InputError(f"expected a shape that broadcasts to {sizes}, found {x}")
    return possible(sizes)


@moved(broadcast_to_shape, batch=batching.broadcast, takes_shape=True)
def _broadcast_to(k: Context, x: Array, *, shape: Count | tuple[Count, ...]) -> Array:
    return k.xp.broadcast_to(x, as_tuple(shape))


_broadcast_to.gradient(lambda y, x, **_: [unchanged])


def broadcast_to(x: TensorLike, shape: Integers) -> Tensor:
    """Repeat `x` along new leading axes and those of size 1, without copying."""
    return _broadcast_to(x, shape=shape)


def _flip_shape(x: Shape, *, axis: Axes) -> Shape:
    checked_axes(axis, x)
    return x


@moved(_flip_shape, batch=batching.along_another_axis)
def _flip(k: Context, x: Array, *, axis: Axes) -> Array:
    axes = checked_axes(axis, x.shape)
    key = tuple(slice(None, None, -1 if place in axes else 1) for place in range(x.ndim))
    return x[key]


_flip.gradient(lambda y, x, *, axis: [lambda g: flip(g, axis)])


def flip(x: TensorLike, axis: Integers | None = None) -> Tensor:
    """Reverse the given axes, or else all of them."""
    return _flip(x, axis=axis)
