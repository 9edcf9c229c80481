"""Runs one case through an override and through the reference kernel, and compares the two."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mindlayers._backends.checks.values import Arguments, Cases, Rounded
from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

# The error that a value may have, as a share of its own size plus its array's typical size.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "tf32": 8e-3, "float16": 8e-3, "bfloat16": 4e-2}


class Declined(Exception):
    """The override does not take this case."""


def mismatch(
    k: Context, override: Callable[..., Any], cases: Cases, case: Arguments, tf32: bool = False
) -> str | None:
    """Describe how the override's answer to a case is wrong, or give None if it is right.

    The arguments are compared afterwards too, as most kernels must leave them alone and a few
    change them.
    """

    def insisting(*arguments: Any, **settings: Any) -> Any:
        if (result := override(*arguments, **settings)) is NotImplemented:
            raise Declined
        return result

    precision, arguments = case if isinstance(case, Rounded) else ("float64", case)
    precisions = [precision, *(array.dtype.name for array in _arrays_in(arguments))]
    if cases.multiplies:
        precisions += [k.precision, "tf32" if tf32 and k.precision == "float32" else ""]
    tolerance = max(TOLERANCES.get(name, 0.0) for name in precisions)
    tested = dataclasses.replace(k, overrides={**k.overrides, cases.kernel.__name__: insisting})
    outcomes = []
    for context in tested, Context(np, k.precision, k.taped):
        given = _copied(arguments, context.xp)
        with np.errstate(all="ignore"):
            result = cases.kernel(context, *given)
        result = result if cases.compared is None else cases.compared(result)
        outcomes.append([list(map(as_numpy, _arrays_in(part))) for part in (result, given)])
    for part, found, expected in zip(("result", "argument"), *outcomes):
        if len(found) != len(expected):
            return f"expected {len(expected)} arrays, found {len(found)}"
        for number, pair in enumerate(zip(found, expected)):
            if (problem := difference(*pair, tolerance)) is not None:
                return f"{part} {number}: {problem}"
    return None


def difference(found: Array, expected: Array, tolerance: float) -> str | None:
    """Describe the first element that is wrong, or give None if none is."""
    if found.shape != expected.shape:
        return f"expected shape {expected.shape}, found {found.shape}"
    wrong = wrong_elements(found, expected, tolerance)
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"{wrong.sum()} of {wrong.size} values are wrong; "
        f"at {list(at)}, expected {expected[at]!s}, found {found[at]!s}"
    )


@np.errstate(all="ignore")
def wrong_elements(found: Array, expected: Array, tolerance: float) -> Array:
    """Where two host arrays of one shape differ by more than rounding."""
    if found.dtype.kind not in "fc" or expected.dtype.kind not in "fc":
        return np.asarray(found != expected)
    tolerance = max(tolerance, *(TOLERANCES[a.real.dtype.name] for a in (found, expected)))
    if found.dtype == np.float16:  # an override may round its result at once, and so overflow
        expected = expected.astype(np.float16)
    wide = np.promote_types(expected.dtype, np.float64)
    found, expected = found.astype(wide), expected.astype(wide)
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    # A few huge values must not hide errors in the rest, so the largest tenth is left out.
    typical = np.sort(sizes)[sizes.size * 9 // 10] if sizes.size else 1.0
    return np.asarray(~np.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True))


def _arrays_in(tree: Any) -> Iterator[Array]:
    """The arrays in nested tuples and lists."""
    if isinstance(tree, tuple | list):
        for item in tree:
            yield from _arrays_in(item)
    elif type(tree) is Compact:  # widened on the host, so that no other kernel is involved
        yield tree.map(as_numpy).expanded().astype(np.float32)
    elif hasattr(tree, "strides"):
        yield tree


def as_numpy(array: Array) -> Array:
    """The array on the host, with bfloat16 as float32."""
    # `to_host` would raise the errors of the user's own pending work.
    host = array.get() if hasattr(array, "get") else np.asarray(array)
    return host.astype(np.float32) if host.dtype.char == "E" else host


def _copied(tree: Any, xp: Any) -> Any:
    """Copy the arrays among the arguments, keeping their layout. Named tuples stay as they are."""
    if type(tree) in (tuple, list):
        return type(tree)(_copied(item, xp) for item in tree)
    if type(tree) is Compact:
        return tree.map(lambda array: copy_to(xp, array))
    return copy_to(xp, tree) if isinstance(tree, np.ndarray) else tree


def copy_to(xp: Any, array: Array) -> Array:
    """A copy of a host array whose axes lie in memory in the same order."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    copy = xp.asarray(array.transpose(order).copy())
    return copy.transpose([order.index(axis) for axis in range(array.ndim)])
