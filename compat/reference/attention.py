"""Scaled dot-product attention on (batch, heads, length, features) arrays.

The scores exist one block at a time, and the backward pass computes them again, so memory
grows with the length and not with its square.
"""

from typing import NamedTuple

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel, widen
from mindlayers.compat.reference.dropout import scale_kept, survivor_scale
from mindlayers.compat.reference.linear import matmul
from mindlayers.compat.reference.pieces import runs
from mindlayers.compat.reference.random import Draw, keep_mask
from mindlayers.compat.reference.softmax import masked_softmax, softmax_backward

BLOCK = 2**26  # scores
FEWEST_ROWS = 128  # of a block, as thinner products waste time on reading the keys


class Attending(NamedTuple):
    """The settings of one call. `draw` is None without dropout."""

    scale: float
    causal: bool = False
    rate: float = 0.0
    draw: Draw | None = None


class Block(NamedTuple):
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


def blocks(query: Array, key: Array, causal: bool, budget: int) -> list[list[Block]]:
    """Blocks of about `budget` scores, in groups that read the same keys."""
    samples, heads, rows, _ = query.shape
    width = key.shape[2]

    def block(n: slice, h: slice, r: slice) -> Block:
        seen = slice(0, r.stop if causal else width)
        start = ((n.start * heads + h.start) * rows + r.start) * width
        return Block((n, h, r), (n, h, seen), r.start if causal else None, start, width)

    return [
        [block(n, h, r) for r in runs(rows, width, max(budget, FEWEST_ROWS * width))]
        for n in (runs(samples, heads * rows * width, budget) if width else ())
        for h in runs(heads, rows * width, budget)
    ]


def zeros_with_heads_inside(k: Context, like: Array, features: int) -> Array:
    """Zeros that are laid out so that joining the heads again needs no copy."""
    samples, heads, length, _ = like.shape
    return k.xp.zeros((samples, length, heads, features), like.dtype).swapaxes(1, 2)


def _weights(k: Context, block: Block, scaled: Array, key: Array, mask: Array | None) -> Array:
    scores = matmul(k, scaled, key[block.keys].swapaxes(2, 3))
    return widen(masked_softmax(k, scores, block.part_of(mask), block.first_row))


def after_dropout(k: Context, block: Block, weights: Array, how: Attending) -> Array:
    """A block's weights, with those that dropout removes set to zero."""
    if how.draw is None:
        return weights
    keep = block.keep(k, weights.shape, how.draw, how.rate)
    return scale_kept(k, weights, keep, survivor_scale(how.rate))


class Gradients:
    """The gradients of one call, to which each block adds its share."""

    def __init__(
        self,
        k: Context,
        grad: Array,
        query: Array,
        key: Array,
        value: Array,
        learning_mask: Array | None,
        how: Attending,
    ) -> None:
        self.k, self.grad, self.key, self.value, self.how = k, grad, key, value, how
        d_query, d_key, d_value = (
            zeros_with_heads_inside(k, a, a.shape[3]) for a in (query, key, value)
        )
        d_mask = None if learning_mask is None else k.xp.zeros_like(learning_mask)
        self.totals = d_query, d_key, d_value, d_mask

    def add(self, block: Block, scaled: Array, weights: Array) -> None:
        """Add a block's share, from its scaled queries and its weights before dropout."""
        k, how, upstream = self.k, self.how, self.grad[block.queries]
        d_query, d_key, d_value, d_mask = self.totals
        used, d_weights = weights, matmul(k, upstream, self.value[block.keys].swapaxes(2, 3))
        if how.draw is not None:
            keep = block.keep(k, weights.shape, how.draw, how.rate)
            used = scale_kept(k, weights, keep, survivor_scale(how.rate))
            d_weights = scale_kept(k, d_weights, keep, survivor_scale(how.rate))
        d_scores = softmax_backward(k, d_weights, weights, -1)
        d_query[block.queries] = matmul(k, d_scores, self.key[block.keys]) * how.scale
        d_key[block.keys] += matmul(k, d_scores.swapaxes(2, 3), scaled)
        d_value[block.keys] += matmul(k, used.swapaxes(2, 3), upstream)
        if (part := block.part_of(d_mask)) is not None:
            shared = tuple(axis for axis, size in enumerate(part.shape) if size == 1)
            part += d_scores.sum(axis=shared, keepdims=True)


@kernel
def attention(
    k: Context, query: Array, key: Array, value: Array, mask: Array | None, how: Attending
) -> Array:
    """`mask` has four axes that broadcast to the scores; `masked_softmax` gives its meaning."""
    y = zeros_with_heads_inside(k, query, value.shape[3])
    for group in blocks(query, key, how.causal, BLOCK):
        for block in group:
            weights = _weights(k, block, query[block.queries] * how.scale, key, mask)
            y[block.queries] = matmul(k, after_dropout(k, block, weights, how), value[block.keys])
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
    gradients = Gradients(k, grad, query, key, value, mask if mask_learns else None, how)
    for group in blocks(query, key, how.causal, BLOCK):
        for block in group:
            scaled = query[block.queries] * how.scale
            gradients.add(block, scaled, _weights(k, block, scaled, key, mask))
    return gradients.totals
