"""Recognising the layers that exporters spell out as arithmetic.

A pattern looks back from a call through the calls that gave its inputs, and offers one call that
does the same. Whatever is then left unread drops out of the graph by itself.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError
from mindlayers._ir.dims import shapes_differ
from mindlayers.interop._onnx_import.applying import apply
from mindlayers.interop._onnx_import.attention_pattern import FUSED, attention
from mindlayers.interop._onnx_import.call import Call
from mindlayers.interop._onnx_import.integer_patterns import biased_product, scaled_product
from mindlayers.interop._onnx_import.matching import (
    added_number,
    both_ways,
    factors_of,
    is_close,
    last_axes_mean,
    one_axis_reduction,
    power_of,
    product_of,
    scalar,
)
from mindlayers.interop._onnx_import.model import Known
from mindlayers.interop._onnx_import.operators.activations import is_pytorch_hard_sigmoid
from mindlayers.interop._onnx_import.operators.products import linear_weight, vector


def recognise(call: Call, result: Tensor) -> tuple[Call, Tensor]:
    """The plainest call that gives `result`, and its own result."""
    for pattern in _PATTERNS.get(call.operator, ()):
        # If a layer does not take these shapes or settings, the arithmetic stays as it is.
        with suppress(MindLayersError):
            for offer in pattern(call):
                replacement = apply(offer)[0]
                # A constant with many axes of size 1 can raise the rank of what it meets.
                exact = offer.operator != FUSED
                if replacement.dtype == result.dtype and _alike(replacement, result, exact):
                    return offer, replacement
    return call, result


def _alike(first: Tensor, second: Tensor, exact: bool) -> bool:
    """Whether two have one shape. A mask may have its own names for the same free axes."""
    if exact or first._shape is None or second._shape is None:
        return first._shape == second._shape
    return not shapes_differ(first.shape, second.shape)


def _linear(call: Call) -> Iterator[Call]:
    """A product with a weight, and then a bias."""
    for position in 0, 1:
        product = call.source(call.input(position), "MatMul")
        if product is None or not product.is_read_once():
            continue
        bias = call.input(1 - position)
        whole = product.made_up("Gemm", *product.inputs, bias)
        weight = linear_weight(whole) if isinstance(bias, Known) and scalar(bias) is None else None
        if weight is not None and vector(whole, 2, weight.shape[0]) is not None:
            yield whole


def _gated_activation(call: Call) -> Iterator[Call]:
    """`x` times a function of `x`, in any order and grouping."""
    factor, terms = factors_of(call) or (1.0, [])
    if len(terms) != 2:
        return
    for x, gate in both_ways(terms):
        if factor == 0.5 and (approximation := _gelu_gate(call, x, gate)):
            yield call.made_up("Gelu", x, approximate=approximation)
        made = call.source(gate, "Sigmoid", "HardSigmoid", "Tanh")
        if factor != 1 or made is None:
            continue
        if made.operator == "Tanh":
            if (inner := call.source(made.input(0), "Softplus")) and inner.input(0) is x:
                yield call.made_up("Mish", x)
        elif made.input(0) is x and made.operator == "Sigmoid":
            yield call.made_up("Swish", x, alpha=1)
        elif made.input(0) is x and is_pytorch_hard_sigmoid(made):
            yield call.made_up("HardSwish", x)


def _gelu_gate(call: Call, x: Any, gate: Any) -> str | None:
    """Which GELU it is whose gate, `1 + erf(...)` or `1 + tanh(...)`, this is."""
    curve, one = added_number(call, gate)
    made = call.source(curve, "Erf", "Tanh")
    if one != 1 or made is None:
        return None
    factor, terms = product_of(call, made.input(0), x)
    if made.operator == "Erf":
        return "none" if is_close(factor, 0.5**0.5, x.dtype) and _only(terms, x, 1) else None
    if not is_close(factor, math.sqrt(2 / math.pi), x.dtype):
        return None
    # The rest is x + 0.044715 * x**3, or x * (1 + 0.044715 * x**2).
    sums = [call.source(term, "Add") for term in terms if term is not x]
    if len(sums) != 1 or sums[0] is None or len(terms) > 2:
        return None
    for low, high in both_ways(sums[0].inputs):
        factor, powers = product_of(call, high, x)
        is_first_term = low is x if len(terms) == 1 else scalar(low) == 1
        if (
            is_first_term
            and is_close(factor, 0.044715, x.dtype)
            and _only(powers, x, 4 - len(terms))
        ):
            return "tanh"
    return None


def _only(terms: list[Any], x: Any, count: int) -> bool:
    return len(terms) == count and all(term is x for term in terms)


def _normalization(call: Call) -> Iterator[Call]:
    """`x / sqrt(mean(x**2) + eps)`, which is a layer norm if `x` had its own mean taken off."""
    for x, other in [call.inputs] if call.operator == "Div" else both_ways(call.inputs):
        base, exponent = power_of(call, other)
        variance, eps = added_number(call, base)
        mean = last_axes_mean(call, variance)
        if exponent != (0.5 if call.operator == "Div" else -0.5) or mean is None or eps < 0:
            continue
        squares, axis = mean
        factor, terms = product_of(call, squares, x)
        if factor != 1 or len(terms) != 2 or terms[0] is not terms[1]:
            continue
        settings = {"axis": axis, "epsilon": eps}
        whole = _before_centring(call, x, axis)
        if whole is not None and whole is _before_centring(call, terms[0], axis):
            yield call.made_up("LayerNormalization", whole, **settings)
        elif terms[0] is x:
            yield call.made_up("RMSNormalization", x, **settings)


def _before_centring(call: Call, centred: Any, axis: int) -> Any:
    difference = call.source(centred, "Sub")
    mean = difference and last_axes_mean(call, difference.input(1))
    return (
        mean[0]
        if difference and mean and mean[0] is difference.input(0) and mean[1] == axis
        else None
    )


def _softmax(call: Call) -> Iterator[Call]:
    """`exp(x) / sum(exp(x))` or `x - log(sum(exp(x)))`, with or without the maximum taken off."""
    first, second = call.inputs
    if call.operator == "Sub":
        logarithm = call.source(second, "Log")
        second = logarithm and logarithm.input(0)
    powers, axis = one_axis_reduction(call, second, "ReduceSum")
    made = call.source(powers, "Exp")
    if made is None or first is not (powers if call.operator == "Div" else made.input(0)):
        return
    x = made.input(0)
    if shift := call.source(x, "Sub"):
        whole, along = one_axis_reduction(call, shift.input(1), "ReduceMax")
        x = whole if whole is shift.input(0) and along == axis else x
    yield call.made_up("Softmax" if call.operator == "Div" else "LogSoftmax", x, axis=axis)


def _group_norm(call: Call) -> Iterator[Call]:
    """PyTorch's form: an instance norm over `(batch, groups, the rest)`."""
    norm = call.source(call.input(0), "InstanceNormalization")
    grouped = norm and call.source(norm.input(0), "Reshape")
    if norm is None or grouped is None or not norm.weights(1, 2):
        return
    x, shape = grouped.input(0), norm.tensor()._shape
    if shape is None or not isinstance(x, Tensor) or len(x._shape or ()) < 2:
        return
    neutral = norm.input(1).is_all(1) and norm.input(2).is_all(0)
    sizes = x.shape[1], shape[1]
    divides = all(type(size) is int for size in sizes) and sizes[0] % sizes[1] == 0
    if neutral and divides and shape[0] == x.shape[0]:
        yield call.made_up("GroupNormalization", x, num_groups=shape[1], epsilon=norm["epsilon"])


def _affine(call: Call) -> Iterator[Call]:
    """A norm that has no scale, and then a scale; or one that has no bias, and then a bias."""
    slot = 1 if call.operator == "Mul" else 2
    norms = "LayerNormalization", "GroupNormalization", *["RMSNormalization"] * (slot == 1)
    for position in 0, 1:
        norm, other = call.source(call.input(position), *norms), 1 - position
        if norm is None or (norm.opset < 21 and norm.operator == "GroupNormalization"):
            continue
        given = [value for value in norm.inputs if value is not None]
        weight = call.input(other)
        if len(given) != slot or not norm.is_read_once() or not call.weights(other):
            continue
        shape = norm.tensor().shape
        if norm.operator == "GroupNormalization":
            wanted = (shape[1], *(1,) * (len(shape) - 2))
            fits = weight.shape in (wanted, (1, *wanted))
            weight = call.rearranged(other, "flat", np.ravel) if fits else None
        elif weight.shape != shape[norm["axis"] :]:
            continue
        if weight is not None and weight.is_weight:
            yield call.made_up(norm.operator, *given, weight, **norm.attributes)


_PATTERNS: dict[str, tuple[Callable[[Call], Iterator[Call]], ...]] = {
    "Add": (_linear, _affine, biased_product),
    "Div": (_normalization, _gated_activation, _softmax),
    "MatMul": (attention,),
    "Mul": (_affine, _normalization, _gated_activation, scaled_product),
    "Reshape": (_group_norm,),
    "Sub": (_softmax,),
}
