"""Random numbers that are new at every call, and the same on every device."""

from typing import Any

from mindlayers._core.op import op
from mindlayers._core.random import next_draw_for
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array, Precision, precision_name
from mindlayers._errors import InputError
from mindlayers._ir.dims import count, shapes_differ
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.random import normal, random_words
from mindlayers.ops._axes import Integers, as_tuple, possible
from mindlayers.serialization.fields import Count

__all__ = ["random_normal", "random_uniform"]

_SIGNIFICANT_BITS = {"float64": 32, "float32": 24, "float16": 11, "bfloat16": 8}

_random = op(
    shape=lambda *, shape, dtype: possible(as_tuple(shape)),
    result=lambda default, *, shape, dtype: dtype or default,
    role="random",
)


def _name(dtype: object) -> str | None:
    return None if dtype is None else precision_name(dtype)


def _is(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _unrepeated(drawn: Tensor, result: Tensor) -> Tensor:
    """Refuse a result in which broadcasting has used a draw more than once."""
    if None not in (drawn._shape, result._shape) and shapes_differ(drawn.shape, result.shape):
        raise InputError(
            f"the other arguments broadcast shape {drawn.shape} to {result.shape}, which would "
            f"repeat random numbers: pass {result.shape} as the shape"
        )
    return result


@_random
def _random_normal(
    k: Context, *, shape: Count | tuple[Count, ...], dtype: Precision | None
) -> Array:
    sizes = as_tuple(shape)
    return normal(k, next_draw_for(sizes), count(sizes)).reshape(sizes)


def random_normal(
    shape: Integers, mean: TensorLike = 0.0, std: TensorLike = 1.0, dtype: object = None
) -> Tensor:
    """New values from a normal distribution at every call, in inference too.

    Gradients pass to `mean` and `std`. The values are float32, or have the precision of the
    running layer. `ml.seed` makes them repeatable.
    """
    values = _random_normal(shape=shape, dtype=_name(dtype))
    scaled = values if _is(std, 1) else values * std
    return _unrepeated(values, scaled if _is(mean, 0) else scaled + mean)


@_random
def _random_uniform(
    k: Context, *, shape: Count | tuple[Count, ...], dtype: Precision | None
) -> Array:
    # Only as many bits as the type holds are used, so that rounding never gives 1.
    sizes, bits = as_tuple(shape), _SIGNIFICANT_BITS[dtype or k.precision]
    words = random_words(k, next_draw_for(sizes), count(sizes))
    return ((words >> (32 - bits)) * 2.0**-bits).reshape(sizes)


def random_uniform(
    shape: Integers, low: TensorLike = 0.0, high: TensorLike = 1.0, dtype: object = None
) -> Tensor:
    """New values spread evenly between `low` and `high`, at every call. See `random_normal`.

    With the default bounds, every value is below 1.
    """
    values = _random_uniform(shape=shape, dtype=_name(dtype))
    if _is(low, 0) and _is(high, 1):
        return values
    return _unrepeated(values, values * high + (1 - values) * low)
