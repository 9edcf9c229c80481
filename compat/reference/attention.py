"""Scaled dot-product attention on (batch, heads, length, features) arrays.

The scores exist one block at a time, and the backward pass computes them again, so memory
grows with the length and not with its square.
"""

from typing import NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel, widen
from mindlayers.compat.reference.dropout import scale_kept, survivor_scale
from mindlayers.compat.reference.linear import matmul
from mindlayers.compat.reference.random import Draw, keep_mask
from mindlayers.compat.reference.rows import row_sums
from mindlayers.compat.reference.softmax import are_safe, hide, masked_softmax, softmax_backward
from mindlayers.compat.tuned.chunks import CHUNK, each, runs

HOST_BLOCK = 4 * CHUNK  # scores
DEVICE_BLOCK = 2**26
FEWEST_ROWS = 128  # of a block, as thinner products waste time on reading the keys


class Attending(NamedTuple):
    """The settings of one call. `draw` is None without dropout."""

    scale: float
    causal: bool = False
    rate: float = 0.0
    draw: Draw | None = None


class _Block(NamedTuple):
    """A run of whole rows of the (batch, heads, queries, keys) scores."""

    queries: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]  # those that any of the queries can see
    first_row: int | None
    start: int  # of the run among all the scores, for dropout
    width: int

    def part_of(self, mask: Array | None) -> Array | None:
        if mask is None:
            return None
        parts = zip((*self.queries, self.keys[2]), mask.shape)
        return mask[tuple(slice(None) if size == 1 else part for part, size in parts)]

    def keep(self, k: Context, shape: tuple[int, ...], draw: Draw, rate: float) -> Array:
        count = shape[0] * shape[1] * shape[2] * self.width
        bits = keep_mask(k, draw._replace(start=draw.start + self.start), count, rate)
        return bits.reshape(*shape[:3], self.width)[..., : shape[3]]


def _blocks(k: Context, query: Array, key: Array, causal: bool) -> list[list[_Block]]:
    """In groups that read the same keys."""
    samples, heads, rows, _ = query.shape
    width = key.shape[2]
    budget = HOST_BLOCK if k.on_host else DEVICE_BLOCK

    def block(n: slice, h: slice, r: slice) -> _Block:
        seen = slice(0, r.stop if causal else width)
        start = ((n.start * heads + h.start) * rows + r.start) * width
        return _Block((n, h, r), (n, h, seen), r.start if causal else None, start, width)

    return [
        [block(n, h, r) for r in runs(rows, width, max(budget, FEWEST_ROWS * width))]
        for n in (runs(samples, heads * rows * width, budget) if width else ())
        for h in runs(heads, rows * width, budget)
    ]


def _zeros_with_heads_inside(k: Context, like: Array, features: int) -> Array:
    """Laid out so that joining the heads again needs no copy."""
    samples, heads, length, _ = like.shape
    return k.xp.zeros((samples, length, heads, features), like.dtype).swapaxes(1, 2)


def _weights(
    k: Context, scaled: Array, key: Array, mask: Array | None, first_row: int | None
) -> tuple[Array, Array | None]:
    """A block's attention weights, and the totals still to be divided out of them, if any."""
    columns = key.swapaxes(2, 3)
    if k.on_host:
        # Most scores are moderate: their exponentials need no search for each row's maximum.
        scores = matmul(k, scaled, columns)
        hide(k, scores, mask, first_row)
        totals = row_sums(k, np.exp(scores, out=scores))
        if are_safe(totals):
            return scores, totals[..., None]
    return widen(masked_softmax(k, matmul(k, scaled, columns), mask, first_row)), None


@kernel
def attention(
    k: Context, query: Array, key: Array, value: Array, mask: Array | None, how: Attending
) -> Array:
    """`mask` has four axes that broadcast to the scores; `masked_softmax` gives its meaning."""
    y = _zeros_with_heads_inside(k, query, value.shape[3])

    def fill(block: _Block) -> None:
        scaled = query[block.queries] * how.scale
        weights, totals = _weights(k, scaled, key[block.keys], block.part_of(mask), block.first_row)
        if how.draw is not None:
            keep = block.keep(k, weights.shape, how.draw, how.rate)
            weights = scale_kept(k, weights, keep, survivor_scale(how.rate))
        mixed = matmul(k, weights, value[block.keys])
        if totals is None:
            y[block.queries] = mixed
        else:
            np.divide(mixed, totals, out=y[block.queries])

    each(k, fill, [block for group in _blocks(k, query, key, how.causal) for block in group])
    return y


@kernel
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
    """Gradients of the query, the key, the value and, if it learns, the mask."""
    d_query, d_key, d_value = (
        _zeros_with_heads_inside(k, a, a.shape[3]) for a in (query, key, value)
    )
    d_mask = k.xp.zeros_like(mask) if mask_learns else None

    def fill(group: list[_Block]) -> None:
        for block in group:
            scaled, keys = query[block.queries] * how.scale, key[block.keys]
            weights, totals = _weights(k, scaled, keys, block.part_of(mask), block.first_row)
            if totals is not None:
                weights /= totals
            upstream = grad[block.queries]
            used, d_weights = weights, matmul(k, upstream, value[block.keys].swapaxes(2, 3))
            if how.draw is not None:
                keep = block.keep(k, weights.shape, how.draw, how.rate)
                used = scale_kept(k, weights, keep, survivor_scale(how.rate))
                d_weights = scale_kept(k, d_weights, keep, survivor_scale(how.rate))
            d_scores = softmax_backward(k, d_weights, weights, -1)
            d_query[block.queries] = matmul(k, d_scores, keys) * how.scale
            d_key[block.keys] += matmul(k, d_scores.swapaxes(2, 3), scaled)
            d_value[block.keys] += matmul(k, used.swapaxes(2, 3), upstream)
            if (part := block.part_of(d_mask)) is not None:
                shared = tuple(axis for axis, size in enumerate(part.shape) if size == 1)
                part += d_scores.sum(axis=shared, keepdims=True)

    groups = _blocks(k, query, key, how.causal)
    # Blocks that add to the same gradient must take turns.
    each(k, fill, [[block for group in groups for block in group]] if mask_learns else groups)
    return d_query, d_key, d_value, d_mask
