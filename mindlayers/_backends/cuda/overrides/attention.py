"""Attention as a product, a masked softmax and another product, if all its scores fit at once."""

import math

from mindlayers._backends.cuda.launch import accumulator, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import attention as reference
from mindlayers.compat.reference.linear import matmul
from mindlayers.compat.reference.softmax import masked_softmax


@overrides(reference.attention)
def attention(
    k: Context, query: Array, key: Array, value: Array, mask: Array | None, how: reference.Attending
) -> Array:
    count = math.prod(query.shape[:3]) * key.shape[2]
    if how.draw is not None or not 0 < count <= reference.BLOCK:
        return NotImplemented
    scores = k.overrides[matmul.__name__](k, query, key.swapaxes(2, 3), scale=how.scale)
    if scores is NotImplemented:
        return NotImplemented
    weights = masked_softmax(k, scores, mask, 0 if how.causal else None)
    wide = accumulator(value.dtype)
    return matmul(k, weights, value if value.dtype == wide else packed(value, wide))
