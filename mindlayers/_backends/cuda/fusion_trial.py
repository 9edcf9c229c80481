"""Compares a generated kernel with the array code from which it was traced."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.checks.comparison import (
    TOLERANCES,
    as_numpy,
    copy_to,
    difference,
    wrong_elements,
)
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

_ELEMENTS = 1300  # about ten blocks
_FULL_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # a GPU's own NaN, which rounding could wrap
_EXTREMES = np.nan, _FULL_NAN, np.inf, -np.inf, 1e30, -1e30, 300, -300
# Values at which formulas overflow, branch, or round to even.
_EDGES = np.array([*_EXTREMES, 0, 1, -1, 3, -3, 0.5, 2.5, 1 + 2**-8, 1 + 3 * 2**-8])


@np.errstate(all="ignore")
def problem_of(
    run: Callable[[list[Array]], Any],
    text: str,
    function: Callable[..., Any],
    precision: str,
    like: tuple[Any, ...],
) -> str | None:
    """Describe how `run` differs from `function` on operands like these, or give None.

    A chain of ops may turn a last bit into any difference, as a comparison or a cancellation does.
    So if NumPy disagrees in only a few places, CuPy's own kernels decide in those places, as they
    round the same.
    """
    on_host = _awkward(like)
    on_card = [copy_to(cupy, x) if isinstance(x, np.ndarray) else x for x in on_host]
    found = [as_numpy(y) for y in _listed(run([x for x in on_card if isinstance(x, cupy.ndarray)]))]
    tolerance = TOLERANCES["float32" if "const float v" in text else "float64"]
    for number, y in enumerate(_listed(function(Context(np, precision), *on_host))):
        expected = np.broadcast_to(as_numpy(y), found[number].shape)
        wrong = wrong_elements(found[number], expected, tolerance)
        if not wrong.any():
            continue
        if wrong.mean() < 0.25:
            y = _listed(function(Context(cupy, precision), *on_card))[number]
            expected = np.where(wrong, as_numpy(y), expected)
        if (problem := difference(found[number], expected, tolerance)) is not None:
            return problem
    return None


def _listed(result: Any) -> tuple[Array, ...]:
    return result if isinstance(result, tuple) else (result,)


def _awkward(operands: tuple[Any, ...]) -> list[Any]:
    """Make test arrays with the layout of the call's, so that they run the same kernel."""
    shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, cupy.ndarray)))
    long_axes = sum(size != 1 for size in shape)
    side = round(_ELEMENTS ** (1 / max(long_axes, 1)))
    random = np.random.default_rng(0)

    def like(x: Array) -> Array:
        sizes = [1 if size == 1 else side + (back == 0) for back, size in enumerate(x.shape[::-1])]
        sizes = sizes[::-1] if long_axes else [side]
        order = sorted(range(len(sizes)), key=lambda axis: -x.strides[axis] if long_axes else 0)
        values = _values(random, x.dtype, [sizes[axis] for axis in order])
        return values.transpose(np.argsort(order))

    return [like(x) if isinstance(x, cupy.ndarray) else x for x in operands]


def _values(random: np.random.Generator, dtype: np.dtype[Any], shape: list[int]) -> Array:
    if dtype.kind == "b":
        return random.random(shape) < 0.6
    if dtype.kind in "iu":
        return random.integers(-3 if dtype.kind == "i" else 0, 10, shape).astype(dtype)
    # Half are between 0 and 1, where every function is defined.
    wide, narrow = random.standard_normal(shape) * 3, random.uniform(0.05, 0.95, shape)
    values = np.where(random.random(shape) < 0.5, wide, narrow)
    edges = values.reshape(-1)[7::6]  # at the same places in each operand, so that some are equal
    edges[:] = random.choice(_EDGES, len(edges))
    return values.astype(dtype)
