"""Recognising `softmax(query @ key.T * scale + mask) @ value`, to run it as one op."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import differ
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.matching import both_ways, scalar, scaled
from mindlayers.interop._onnx_import.operators.axes import swapped_last
from mindlayers.interop._onnx_import.operators.shaping import transposed

# No file can name this, as the standard has no such operator.
FUSED = "<attention>"
# Adding this to a score leaves nothing of the score, so it does the same as replacing it.
_SWAMPING = -1e30
_MOST_MASKS = 3


@operator(FUSED)
def _fused(call: Call) -> Any:
    query, key, value = map(call.tensor, range(3))
    scale = call["scale"]
    usual = type(query.shape[-1]) is int and math.isclose(
        scale**2 * query.shape[-1], 1, rel_tol=1e-6
    )
    return ops.scaled_dot_product_attention(
        query,
        key,
        value,
        call.optional(3),
        call["dropout"],
        scale=None if usual and scale > 0 else scale,
    )


def attention(call: Call) -> Iterator[Call]:
    weights, value = call.inputs
    dropout = call.source(weights, "Dropout")
    rate = dropout.number(1, "ratio", 0.5) if dropout else 0.0
    softmax = call.source(_unguarded(call, dropout.input(0) if dropout else weights), "Softmax")
    if softmax is None or not call.workspace.sources[id(weights)].is_read_once():
        return
    scores = softmax.tensor()
    if len(scores._shape or ()) < 2 or softmax["axis"] not in (-1, scores.ndim - 1):
        return
    for factor, product, masks in _masked_products(call, scores, 0):
        (first, query), (second, keys) = (scaled(call, side) for side in product.inputs)
        shapes = [call.as_tensor(part)._shape or () for part in (query, keys, value)]
        if any(len(s) != scores.ndim or s[:-2] != shapes[0][:-2] for s in shapes):
            continue
        full = (*shapes[0][:-1], shapes[1][-1])
        if any(differ(a, b) or (a == 1) != (b == 1) for a, b in zip(full, scores.shape)):
            continue  # the mask is larger than the scores
        mask = reduce(ops.add, masks) if masks else None
        key, scale = _untransposed(call, call.as_tensor(keys)), factor * first * second
        yield call.made_up(FUSED, query, key, value, mask, scale=scale, dropout=rate)


def _unguarded(call: Call, weights: Any) -> Any:
    """Look through `where(isnan(weights), 0, weights)`: the op gives those zeros by itself."""
    guard = call.source(weights, "Where")
    test = guard and call.source(guard.input(0), "IsNaN")
    if guard and test and scalar(guard.input(1)) == 0 and test.input(0) is guard.input(2):
        return guard.input(2)
    return weights


def _masked_products(
    call: Call, scores: Any, depth: int
) -> Iterator[tuple[float, Call, list[Any]]]:
    """Each way to see `scores` as a number times a matrix product, plus masks."""
    factor, inner = scaled(call, scores)
    if product := call.source(inner, "MatMul"):
        yield factor, product, []
    made = call.source(scores, "Add", "Where")
    if made is None or depth == _MOST_MASKS:
        return
    for rest, other in both_ways(made.inputs[-2:]):
        fill = scalar(other)
        if made.operator == "Where" and (fill is None or fill > _SWAMPING):
            continue
        for factor, product, masks in _masked_products(call, rest, depth + 1):
            mask = call.as_tensor(other)
            if made.operator == "Where":
                sides = (mask, 0) if other is made.input(1) else (0, mask)
                mask = ops.where(made.tensor(), *sides)
            yield factor, product, [*masks, mask]


def _untransposed(call: Call, keys: Tensor) -> Tensor:
    """`keys` with its last two axes swapped back."""
    # PyTorch merges the leading axes, transposes, and parts them again.
    outer = call.source(keys, "Reshape")
    turned = outer and call.source(outer.input(0), "Transpose")
    inner = turned and turned["perm"] == (0, 2, 1) and call.source(turned.input(0), "Reshape")
    if turned and inner:
        key, swapped = inner.tensor(), (*keys.shape[:-2], *keys.shape[:-3:-1])
        if key._shape == swapped and (turned.tensor()._shape or ())[1:] == swapped[-2:]:
            return key
    return transposed(call, keys, swapped_last(keys.ndim))
