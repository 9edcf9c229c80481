"""The pass that folds batch norm, and other constant scales and shifts, into the weights before."""

from typing import Any

import numpy as np

from mindlayers._compile.derived import Unusable, derive
from mindlayers._compile.known_ops import ADD, BATCH_NORM, CONV, LINEAR, MULTIPLY
from mindlayers._compile.matching import calls, is_constant, sole_readers, spec_of_operand
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import HALVES, Array
from mindlayers._ir.program import Program, Step
from mindlayers._tree import leaves


def fold_affine(program: Program) -> Program:
    """Let each convolution and dense layer absorb the per-channel scales and shifts after it."""
    readers = sole_readers(program)
    absorbed, steps = set(), []
    for step in program.steps:
        if id(step) in absorbed:
            continue
        if calls(step, CONV, LINEAR) and is_constant(*step.args[1:]):
            while (reader := readers.get(step.results)) and _is_per_channel(step, reader):
                try:
                    step = _folded(step, reader)
                except Unusable:
                    break
                absorbed.add(id(reader))
        steps.append(step)
    return program.with_steps(steps)


def _is_per_channel(step: Step, reader: Step) -> bool:
    """Whether `reader` scales and shifts each of `step`'s output channels by constants."""
    output = step.results.spec
    constants = [operand for operand in reader.args if is_constant(operand)]
    if len(constants) != len(reader.args) - 1 or reader.dtype != step.dtype:
        return False
    axis = 1 if step.target is CONV else len(output.shape) - 1
    if calls(reader, BATCH_NORM):
        return axis == 1 and not is_constant(reader.args[0]) and is_constant(*leaves(reader.kwargs))
    if not calls(reader, ADD, MULTIPLY) or reader.results.spec != output:
        return False
    shape = spec_of_operand(constants[0]).shape or ()
    return all(
        size == 1 or i == axis for i, size in enumerate(shape, len(output.shape) - len(shape))
    )


def _folded(step: Step, reader: Step) -> Step:
    x, weight, bias = step.args
    constants = [operand for operand in reader.args if is_constant(operand)]
    scale: Any = None
    shift: Any = None
    if reader.target is BATCH_NORM:
        mean, variance, gain, offset = constants
        scale = derive(_norm_scale, variance, gain, reader.kwargs["eps"])
        shift = derive(_norm_shift, mean, offset, scale)
    elif reader.target is ADD:
        (shift,) = constants
    else:
        (scale,) = constants
    if scale is not None and step.target.compact_operand(1, weight, step.dtype):
        raise Unusable  # the scaled weight would be a wide copy
    bias = derive(_scaled_bias, bias, scale, shift, len(weight), step.dtype)
    if scale is not None:
        weight = derive(_scaled_weight, weight, scale, step.dtype)
    return step._replace(args=(x, weight, bias), results=reader.results)


# These compute on the host, so that all devices get the same weights.


def _norm_scale(variance: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return Tensor._wrap(_vector(gain, 1.0) / np.sqrt(_vector(variance) + eps))


def _norm_shift(mean: Tensor, offset: Tensor | None, scale: Tensor) -> Tensor:
    return Tensor._wrap(_vector(offset) - _vector(mean) * _vector(scale))


def _scaled_bias(bias: Any, scale: Any, shift: Any, channels: int, dtype: str) -> Tensor:
    values = _vector(bias) * _vector(scale, 1.0) + _vector(shift)
    return _finite(np.broadcast_to(values, channels), dtype)


def _scaled_weight(weight: Tensor, scale: Any, dtype: str) -> Tensor:
    values = weight._host_view()
    wide = np.float32 if dtype in (*HALVES, "float32") else np.float64
    return _finite(
        values * _vector(scale).astype(wide).reshape(-1, *(1,) * (values.ndim - 1)), dtype
    )


def _finite(values: Array, dtype: str) -> Tensor:
    """An infinity in a folded weight would turn into NaN where the model gives none."""
    tensor = Tensor(values, dtype)
    if not np.isfinite(tensor._data).all():
        raise Unusable
    return tensor


def _vector(operand: Any, absent: float = 0.0) -> Array:
    if operand is None:
        operand = absent
    values = operand._host_view() if isinstance(operand, Tensor) else operand
    return np.asarray(values, np.float64).ravel()
