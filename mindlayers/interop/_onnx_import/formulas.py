"""Telling values that a formula gave from values that were drawn at random or learned."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 256
_LINES = 8
_MASKING = 1e4  # exporters hide a score by adding at least this much below zero
_TOLERANCE = 1e-3


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    """Values from all over an array. The step is odd, so that it meets every column."""
    return array.flat[:: array.size // _SAMPLE | 1]


def _few(array: NDArray[Any], most: int) -> NDArray[Any] | None:
    """The distinct values, if there are no more than `most`."""
    if len(set(array.flat[-4:].tolist())) > most or len(set(_sample(array).tolist())) > most:
        return None
    distinct = np.unique(array)
    return distinct if len(distinct) <= most else None


def is_uniform(array: NDArray[Any]) -> bool:
    return _few(array, 1) is not None


def is_plain(array: NDArray[Any]) -> bool:
    """Whether the values are zeros, ones or the like, which unrelated tensors often share."""
    distinct = _few(array, 2)
    return distinct is not None and (len(distinct) < 2 or (array.size > 2 and 0 in distinct))


def is_mask(array: NDArray[Any]) -> bool:
    return is_plain(array) and not is_uniform(array)


def hides_scores(array: NDArray[Any]) -> bool:
    sample = _sample(array)
    return bool(np.isinf(sample).any() or sample.min() <= -_MASKING)


def has_repeats(array: NDArray[Any]) -> bool:
    """Whether many values are copies. Learned values repeat only if they have few bits."""
    return array.itemsize > 2 and share_of_distinct(array) <= 0.6 and not is_uniform(array)


def share_of_distinct(array: NDArray[Any]) -> float:
    sample = array.flat[: 16 * _SAMPLE]
    return len(np.unique(sample)) / len(sample)


def share_of_zeros(array: NDArray[Any]) -> float:
    return float((_sample(array) == 0).mean())


def follows_a_formula(array: NDArray[Any], is_kernel: bool) -> bool:
    """Whether a matrix or a convolution's kernel is a mask, a filter bank or a table of waves."""
    if is_uniform(array):
        return is_kernel and array.size > 1 and bool(np.isclose(array[0].sum(), 1, _TOLERANCE))
    if is_mask(array) or (share_of_zeros(array) > 0.5 and array.min() == 0):
        return True  # a mask, or bands such as those of a mel scale
    if is_kernel and array.ndim > 2:
        layouts = [array.reshape(array.shape[0] * array.shape[1], -1)]
    else:
        matrix = array.reshape(-1, [1, *(size for size in array.shape if size > 1)][-1])
        layouts = [matrix, matrix.T]
    for rows in layouts:
        picked = rows[:: len(rows) // _LINES | 1]
        if _all_pass(_has_unit_waves, picked) or _all_pass(_is_symmetric, picked):
            return True
        if _all_pass(_is_predictable, picked) and not _all_pass(_is_sorted, picked):
            return True
    return False


def _all_pass(test: Callable[[NDArray[Any]], bool], rows: NDArray[Any]) -> bool:
    """Whether every row that is not all zeros passes the test, and there is such a row."""
    lines = (line for line in (row.astype(np.float64) for row in rows) if line.any())
    results = (bool(np.isfinite(line).all()) and test(line) for line in lines)
    return next(results, False) and all(results)


def _has_unit_waves(line: NDArray[Any]) -> bool:
    """Whether the mean square is one half, as it is for pairs of a sine and a cosine."""
    return len(line) > 3 and bool(abs((line**2).mean() - 0.5) < 1e-4)


def _is_symmetric(line: NDArray[Any]) -> bool:
    """Whether the line is its own mirror image apart from signs, as a designed filter is."""
    sizes = np.abs(np.trim_zeros(line))
    return len(line) > 2 and len(sizes) > 1 and np.allclose(sizes, sizes[::-1], 1e-5, 1e-9)


def _is_predictable(line: NDArray[Any]) -> bool:
    """Whether each value is a fixed mix of the few before it, as in a wave, windowed or not."""
    line = line[max(len(line) - _SAMPLE, 0) // 2 :][:_SAMPLE]
    order = min(len(line) // 4, 8)
    if order < 2 or not line.any():
        return False
    windows = np.lib.stride_tricks.sliding_window_view(line, order + 1)
    before, after = windows[:, :-1], windows[:, -1]
    errors = before @ np.linalg.lstsq(before, after, rcond=None)[0] - after
    return bool(np.linalg.norm(errors) <= _TOLERANCE * np.linalg.norm(after))


def _is_sorted(line: NDArray[Any]) -> bool:
    return bool((np.diff(line) >= 0).all() or (np.diff(line) <= 0).all())
