"""A NumPy pass: convolutions and dense layers take in their residual and their activation."""

import copy
import math
from collections.abc import Collection
from typing import Any

from mindlayers._backends import current_backend
from mindlayers._compile.derived import derive
from mindlayers._compile.known_ops import ADD, CONV, HARDTANH, LINEAR, RELU
from mindlayers._compile.matching import calls, is_constant, prepared_op, sole_readers
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._ir.dims import known
from mindlayers._ir.program import Program, Step, Value
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference.windows import Window
from mindlayers.compat.tuned.host_convolution import PreparedConvolution
from mindlayers.compat.tuned.host_dense import PreparedDense
from mindlayers.ops._convolution import conv_window

Clamp = tuple[float, float] | None


@prepared_op
def fused_linear(k: Context, x: Array, weights: Any, residual: Array, *, clamp: Clamp) -> Array:
    return weights(x, residual, clamp)


@prepared_op
def fused_conv(
    k: Context, x: Array, weights: Any, residual: Array, *, clamp: Clamp, pads: Any
) -> Array:
    if pads != weights.window.pads:  # "same" padding follows the input's size
        weights = copy.copy(weights)
        weights.window = weights.window._replace(pads=pads)
    return weights(x, residual, clamp)


def fuse_epilogues(program: Program, dtypes: Collection[str] | None = None) -> Program:
    """Turn each product with constant weights, and the sum and clamp after it, into one step."""
    readers = sole_readers(program)
    replaced: dict[int, Step | None] = {}  # by the step's id
    for step in program.steps:
        if not _can_prepare(step) or (dtypes and step.dtype not in dtypes):
            continue
        members, residual, clamp = [step], None, None
        reader = readers.get(step.results)
        if reader and id(reader) not in replaced and (residual := _residual(step, reader)):
            members.append(reader)
            reader = readers.get(reader.results)
        if reader and reader.dtype == step.dtype and (clamp := _clamp(reader)):
            members.append(reader)
        # It runs where its last member did, since the residual may be made after the product.
        replaced.update(dict.fromkeys(map(id, members)))
        fused = _fused(step, residual, clamp)
        replaced[id(members[-1])] = fused._replace(results=members[-1].results)
    kept = (replaced.get(id(step), step) for step in program.steps)
    return program.with_steps(step for step in kept if step is not None)


def _can_prepare(step: Step) -> bool:
    if not calls(step, CONV, LINEAR) or not is_constant(*step.args[1:], *leaves(step.kwargs)):
        return False
    if step.target.compact_operand(1, step.args[1], step.dtype):
        return False
    return type(x := step.args[0]) is Value and x.spec.dtype == step.dtype


def _residual(step: Step, reader: Step) -> Value | None:
    if not calls(reader, ADD) or reader.dtype != step.dtype:
        return None
    others = [value for value in reader.reads if value != step.results]
    return others[0] if others and others[0].spec == step.results.spec else None


def _clamp(step: Step) -> Clamp:
    if calls(step, HARDTANH) and is_constant(*step.kwargs.values()):
        return step.kwargs["min_val"], step.kwargs["max_val"]
    return (0.0, math.inf) if calls(step, RELU) else None


def _fused(step: Step, residual: Value | None, clamp: Clamp) -> Step:
    x, weight, bias = step.args
    if step.target is LINEAR:
        args = x, derive(_packed_linear, weight, bias, step.dtype), residual
        return step._replace(target=fused_linear, args=args, kwargs={"clamp": clamp})
    settings = dict(step.kwargs)
    groups = settings.pop("groups")
    window = conv_window(x.spec.shape, weight.shape, **settings)
    fixed = window if known(*leaves(window.pads)) else window._replace(pads=())
    args = x, derive(_packed_conv, weight, bias, step.dtype, fixed, groups), residual
    return step._replace(target=fused_conv, args=args, kwargs={"clamp": clamp, "pads": window.pads})


def _packed_linear(weight: Tensor, bias: Tensor | None, dtype: str) -> PreparedDense:
    return PreparedDense(_array(weight, dtype), _array(bias, dtype))


def _packed_conv(
    weight: Tensor, bias: Tensor | None, dtype: str, window: Window, groups: int
) -> PreparedConvolution:
    return PreparedConvolution(_array(weight, dtype), _array(bias, dtype), window, groups)


def _array(constant: Tensor | None, dtype: str) -> Array:
    """A weight or a bias, rounded to `dtype` and held in at least float32."""
    backend = current_backend()
    return widen(LINEAR.prepare(backend, backend.contexts[dtype, False], 1, constant))
