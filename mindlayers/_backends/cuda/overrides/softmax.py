"""Softmax, masked softmax and cross-entropy."""

from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import accumulator, each_row, launch, packed, steps
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import losses
from mindlayers.compat.reference import softmax as reference

_BOOL = np.dtype(bool)


@overrides(reference.softmax)
def softmax(k: Context, x: Array, axis: int) -> Array:
    return _along("softmax", axis, False, x)


@overrides(reference.log_softmax)
def log_softmax(k: Context, x: Array, axis: int) -> Array:
    return _along("softmax", axis, True, x)


@overrides(reference.softmax_backward)
def softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    return _along("softmax_backward", axis, False, grad, y)


@overrides(reference.log_softmax_backward)
def log_softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    return _along("softmax_backward", axis, True, grad, y)


def _along(name: str, axis: int, logarithm: bool, *arrays: Array) -> Array:
    if not arrays[0].size or not arrays[0].ndim:
        return NotImplemented
    dtype = np.promote_types(arrays[0].dtype, arrays[-1].dtype)
    inputs = [packed(array.swapaxes(axis, -1), dtype) for array in arrays]
    result = cupy.empty(inputs[0].shape, dtype)
    sizes = result.size // result.shape[-1], result.shape[-1]
    arguments = *inputs, result, *sizes, logarithm
    launch(f"softmax.cu:{name}", each_row(*sizes), *arguments, T=dtype, Mask=_BOOL)
    return result.swapaxes(axis, -1)


@overrides(reference.masked_softmax)
def masked_softmax(k: Context, scores: Array, mask: Array | None, first_row: int | None) -> Array:
    if scores.ndim != 4 or not scores.size:
        return NotImplemented
    _, heads, queries, width = scores.shape
    rows = scores.size // width
    y = cupy.empty(scores.shape, scores.dtype)
    mask_steps = (0, 0, 0, 0) if mask is None else steps(cupy.broadcast_to(mask, scores.shape))
    visible = width if first_row is None else first_row
    arguments = packed(scores), mask, y, mask_steps, rows, heads, queries, width, visible
    types = {"T": scores.dtype, "Mask": _BOOL if mask is None else mask.dtype}
    launch("softmax.cu:masked_softmax", each_row(rows, width), *arguments, **types)
    return y


@overrides(losses.cross_entropy)
def cross_entropy(
    k: Context,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> Array:
    result = cupy.empty(len(logits), accumulator(logits.dtype))
    arrays = packed(logits), packed(labels), packed(weight, logits.dtype), result
    _of_logits("cross_entropy", arrays, logits, labels, ignore_index, smoothing)
    return result


@overrides(losses.cross_entropy_backward)
def cross_entropy_backward(
    k: Context,
    grad: Array,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> Array:
    result = cupy.empty(logits.shape, logits.dtype)
    grad = cupy.broadcast_to(grad.astype(accumulator(logits.dtype), copy=False), labels.shape)
    arrays = grad, packed(logits), packed(labels), packed(weight, logits.dtype), result
    leading = *arrays, *steps(grad)
    _of_logits("cross_entropy_backward", leading, logits, labels, ignore_index, smoothing)
    return result


def _of_logits(
    name: str,
    leading: tuple[Any, ...],
    logits: Array,
    labels: Array,
    ignored: int,
    smoothing: float,
) -> None:
    arguments = *leading, *logits.shape, np.int64(ignored), float(smoothing)
    grid = each_row(*logits.shape)
    launch(f"cross_entropy.cu:{name}", grid, *arguments, T=logits.dtype, Label=labels.dtype)
