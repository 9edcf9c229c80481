"""The pass that folds batch norm, and other constant scales and shifts, into the weights before."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mindlayers._compile.draft import Call, Draft, is_constant
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import HALVES, Array


@dataclass
class _Weights:
    weight: Tensor
    bias: Tensor
    finite: bool


def fold_affine(draft: Draft) -> None:
    readers = draft.sole_readers()
    absorbed = set()
    for call in draft.calls:
        if not call.is_plain("conv", "linear") or not is_constant(*call.args[1:]):
            continue
        while (reader := readers.get(call.results[0])) and _is_per_channel(draft, call, reader):
            constants = [operand for operand in reader.args if is_constant(operand)]
            recipe = reader.op, reader.settings, call.dtype, *call.args[1:], *constants
            folded = draft.once(partial(_fold, call, reader, constants), *recipe)
            if not folded.finite:
                break
            call.args[1:], call.results = [folded.weight, folded.bias], reader.results
            absorbed.add(reader)
    draft.calls = [call for call in draft.calls if call not in absorbed]


def _is_per_channel(draft: Draft, call: Call, reader: Call) -> bool:
    """Whether `reader` scales and shifts each of `call`'s output channels by constants."""
    output = draft.spec(call.results[0])
    if output.shape is None or len(reader.reads()) != 1 or reader.dtype != call.dtype:
        return False
    axis = 1 if call.op.name == "conv" else len(output.shape) - 1
    if reader.is_plain("batch_norm"):
        return axis == 1 and not is_constant(reader.args[0])
    if not reader.is_plain("add", "multiply") or draft.spec(reader.results[0]) != output:
        return False
    shape = draft.spec(next(a for a in reader.args if is_constant(a))).shape or ()
    return all(
        size == 1 or i == axis for i, size in enumerate(shape, len(output.shape) - len(shape))
    )


def _fold(call: Call, reader: Call, constants: list[Any]) -> _Weights:
    """Computed on the host, so that both devices get the same weights."""
    weight = call.args[1]
    scale: Array = 1.0
    shift: Array = 0.0
    if reader.op.name == "batch_norm":
        mean, variance, gain, offset = constants
        scale = _vector(gain, 1.0) / np.sqrt(_vector(variance) + reader.settings["eps"])
        shift = _vector(offset) - _vector(mean) * scale
    elif reader.op.name == "add":
        shift = _vector(constants[0])
    else:
        scale = _vector(constants[0])
    bias = Tensor(np.broadcast_to(_vector(call.args[2]) * scale + shift, len(weight)), call.dtype)
    finite = np.isfinite(bias._data).all()
    if reader.op.name != "add":
        values = weight._host_view()
        wide = np.float32 if call.dtype in (*HALVES, "float32") else np.float64
        weight = Tensor(
            values * scale.astype(wide).reshape(-1, *(1,) * (values.ndim - 1)), call.dtype
        )
        finite &= np.isfinite(weight._data).all()
    return _Weights(weight, bias, bool(finite))


def _vector(operand: Any, absent: float = 0.0) -> Array:
    if operand is None:
        operand = absent
    values = operand._host_view() if isinstance(operand, Tensor) else operand
    return np.asarray(values, np.float64).ravel()
