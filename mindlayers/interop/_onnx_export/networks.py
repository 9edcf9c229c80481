"""Rules for products, norms and attention."""

import math
import operator
import string
from functools import reduce
from typing import Any

import numpy as np

from mindlayers._ir.dims import Shape, count, known, larger
from mindlayers.interop._onnx_export.shaping import pad_node
from mindlayers.interop._onnx_export.wires import Rules, Wire, rules_for
from mindlayers.interop._onnx_metadata import FIXED, to_notes
from mindlayers.ops._einsum import parse


def _linear(x: Wire, weight: Wire, bias: Wire | None) -> Any:
    if x.ndim == 2:
        return x.op("Gemm", weight, bias, transB=1)
    # The weight keeps its layout, so that a tied one is stored once. Runtimes fold the Transpose.
    product = x @ weight.transpose(1, 0)
    return product + bias if bias else product


def _einsum(*arrays: Wire, equation: str) -> Any:
    terms, result = parse(equation, [x.shape for x in arrays])
    sized = {c for term, x in zip(terms, arrays) for c, size in zip(term, x.shape) if size != 1}
    # Einsum takes no scalars, and does not broadcast a named axis.
    factors, operands, spelt = [], [], []
    for term, x in zip(terms, arrays):
        ones = [axis for axis, c in enumerate(term) if x.shape[axis] == 1 and c in sized]
        if len(ones) == len(term):
            factors.append(x.squeeze(*ones))
        else:
            operands.append(x.squeeze(*ones))
            spelt.append("".join(c for axis, c in enumerate(term) if axis not in ones))
    if operands:
        lowered = dict(zip(map(ord, sorted(set("".join(spelt)))), string.ascii_letters))
        explicit = f"{','.join(spelt)}->{result}".translate(lowered)
        factors.append(operands[0].op("Einsum", *operands[1:], equation=explicit))
    return reduce(operator.mul, factors)


def _affine(y: Wire, weight: Wire | None, bias: Wire | None, after: int = 0) -> Wire:
    y = y * weight.trailed(after) if weight else y
    return y + bias.trailed(after) if bias else y


def _standardized(x: Wire, axes: Shape, eps: float) -> tuple[Wire, Wire, Wire]:
    """`x` with no mean and a variance of 1, and the two that it had."""
    mean = x.reduce("Mean", axes)
    centred = x - mean
    variance = (centred * centred).reduce("Mean", axes)
    return centred / (variance + eps).op("Sqrt"), mean, variance


def _or_neutral(x: Wire, shape: Shape, weight: Wire | None, bias: Wire | None) -> tuple[Wire, ...]:
    """A weight and a bias for nodes that require them."""

    def filled(value: int) -> Wire:
        if known(*shape):
            return x.graph.constant(np.full(shape, value), x.dtype)
        return x.like(value).expand(shape)

    return weight or filled(1), bias or filled(0)


def _batch_norm(
    x: Wire, mean: Wire, variance: Wire, *weights: Wire | None, eps: float, momentum: float | None
) -> Wire:
    """`momentum` is None where training leaves the statistics alone."""
    statistics = mean.to(x.dtype), variance.to(x.dtype)
    neutral = _or_neutral(x, mean.shape, *weights)
    training: dict[str, Any] = (
        {"doc_string": to_notes({FIXED: ""})} if momentum is None else {"momentum": 1.0 - momentum}
    )
    return x.op("BatchNormalization", *neutral, *statistics, epsilon=float(eps), **training)


def _batch_norm_training(x: Wire, weight: Wire | None, bias: Wire | None, *, eps: float) -> Any:
    axes = (0, *range(2, x.ndim))
    y, mean, variance = _standardized(x, axes, eps)
    return _affine(y, weight, bias, x.ndim - 2), mean.squeeze(*axes), variance.squeeze(*axes)


def _instance_norm(x: Wire, weight: Wire | None, bias: Wire | None, *, eps: float) -> Wire:
    if x.ndim == 2:
        return _group_norm(x, weight, bias, num_groups=x.shape[1], eps=eps)
    if x.dtype == "float64":
        return _affine(_standardized(x, tuple(range(2, x.ndim)), eps)[0], weight, bias, x.ndim - 2)
    neutral = _or_neutral(x, x.shape[1:2], weight, bias)
    return x.op("InstanceNormalization", *neutral, epsilon=float(eps))


def _group_norm(x: Wire, *weights: Wire | None, num_groups: Any, eps: float) -> Wire:
    grouped = x.shape[0], num_groups, x.shape[1] // num_groups * count(x.shape[2:])
    y = _instance_norm(x.reshape(grouped).shaped(grouped), None, None, eps=eps)
    return _affine(y.reshape(x.shape), weights[0], weights[1], x.ndim - 2)


def _layer_norm(
    x: Wire, weight: Wire | None, bias: Wire | None, *, normalized_shape: Shape, eps: float
) -> Wire:
    first = -len(normalized_shape)
    if x.dtype == "float64":  # the node keeps its statistics in float32
        return _affine(_standardized(x, tuple(range(first, 0)), eps)[0], weight, bias)
    weight = _or_neutral(x, normalized_shape, weight, bias)[0]
    return x.op("LayerNormalization", weight, bias, axis=first, epsilon=float(eps))


def _rms_norm(x: Wire, weight: Wire | None, *, normalized_shape: Shape, eps: float | None) -> Wire:
    power = (x * x).reduce("Mean", range(-len(normalized_shape), 0))
    root = (power + (float(np.finfo(x.dtype).eps) if eps is None else eps)).op("Sqrt")
    return _affine(x / root, weight, None)


def _local_response_norm(x: Wire, *, size: int, alpha: float, beta: float, k: float) -> Any:
    if x.ndim == 4 and size % 2 and x.dtype == "float32" and min(alpha, beta) > 0:
        return x.op("LRN", size=size, alpha=float(alpha), beta=float(beta), bias=float(k))
    squares = pad_node(x * x, ((0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)))
    sums = reduce(operator.add, (squares.cut(1, i, i + x.shape[1]) for i in range(size)))
    return x * (k + alpha / size * sums) ** -beta


def _weights(scores: Wire, mask: Wire | None, size: Shape, is_causal: bool) -> Any:
    """Softmax over the keys that each query sees. `size` is the number of queries and of keys."""
    if mask:
        scores = (
            mask.where(scores, -math.inf)
            if mask.dtype == "bool"
            else scores + mask.to(scores.dtype)
        )
    if is_causal:
        queries, keys = map(scores.graph.count_to, size)
        scores = (keys <= queries.trailed(1)).where(scores, -math.inf)
    weights = scores.op("Softmax", axis=-1)
    if mask is None:
        return weights
    return scores.equals(-math.inf).where(0, weights)  # also where a query sees no key at all


def _attention(
    query: Wire, key: Wire, value: Wire, mask: Wire | None, *, is_causal: bool, scale: Any, **_: Any
) -> Any:
    rank, features = key.ndim, larger(query.shape[-1], 1)
    if scale is None:
        scale = features**-0.5 if known(features) else query.like(features) ** -0.5
    scores = query * scale @ key.transpose(*range(rank - 2), rank - 1, rank - 2)
    return _weights(scores, mask, (query.shape[-2], key.shape[-2]), is_causal) @ value


RULES: Rules = rules_for(
    {
        "linear": _linear,
        "matmul": operator.matmul,
        "einsum": _einsum,
        "batch_norm": _batch_norm,
        "batch_norm_training": _batch_norm_training,
        "instance_norm": _instance_norm,
        "group_norm": _group_norm,
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "local_response_norm": _local_response_norm,
        "attention": _attention,
        "masked_softmax": lambda x, mask, is_causal: _weights(x, mask, x.shape[-2:], is_causal),
    }
)
