"""Attention in cache-sized blocks of scores, over the host's cores."""

import math
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import attention as reference
from mindlayers.compat.reference.attention import Attending, Block, Gradients, after_dropout, blocks
from mindlayers.compat.reference.softmax import hide, shifted_softmax
from mindlayers.compat.tuned.chunks import CHUNK, each
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.overrides.softmax import are_safe
from mindlayers.compat.tuned.products import product
from mindlayers.compat.tuned.rows import row_sums

BLOCK = 4 * CHUNK  # scores


def _weights(
    k: Context, scaled: Array, key: Array, mask: Array | None, first_row: int | None
) -> tuple[Array, Any]:
    """A block's attention weights, and the totals that are still to be divided out of them."""
    columns = key.swapaxes(2, 3)
    # Most scores are moderate: their exponentials need no search for each row's maximum.
    scores = product(scaled, columns)
    hide(k, scores, mask, first_row)
    totals = row_sums(np.exp(scores, scores))
    if are_safe(totals):
        return scores, totals[..., None]
    return shifted_softmax(k, product(scaled, columns), mask, first_row), 1


@overrides(reference.attention)
def attention(
    k: Context, query: Array, key: Array, value: Array, mask: Array | None, how: Attending
) -> Array:
    y = reference.zeros_with_heads_inside(k, query, value.shape[3])
    if how.draw is None and 0 < math.prod(query.shape[:3]) * key.shape[2] <= BLOCK:
        weights, totals = _weights(k, query * how.scale, key, mask, 0 if how.causal else None)
        return np.divide(product(weights, value), totals, y)

    def fill(block: Block) -> None:
        scaled = query[block.queries] * how.scale
        weights, totals = _weights(k, scaled, key[block.keys], block.part_of(mask), block.first_row)
        mixed = product(after_dropout(k, block, weights, how), value[block.keys])
        np.divide(mixed, totals, y[block.queries])

    each(fill, [block for group in blocks(query, key, how.causal, BLOCK) for block in group])
    return y


@overrides(reference.attention_backward)
def attention_backward(
    k: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    how: Attending,
    mask_learns: bool,
) -> tuple[Array, Array, Array, Array | None]:
    gradients = Gradients(k, grad, query, key, value, mask if mask_learns else None, how)

    def fill(group: list[Block]) -> None:
        for block in group:
            scaled, keys = query[block.queries] * how.scale, key[block.keys]
            weights, totals = _weights(k, scaled, keys, block.part_of(mask), block.first_row)
            weights /= totals
            gradients.add(block, scaled, weights)

    groups = blocks(query, key, how.causal, BLOCK)
    # Blocks that add to the same gradient must take turns.
    each(fill, [[block for group in groups for block in group]] if mask_learns else groups)
    return gradients.totals
