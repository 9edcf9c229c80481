"""Recognising attention that a module spells out with products and a softmax."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.linearize import calls_behind
from mindlayers._core.symbolic import Node
from mindlayers._core.tensor import Tensor
from mindlayers.interop._torch.fusing import call_of, number


class SharedDropout(Exception):
    """Attention's weights are used again after their dropout, whose mask our op keeps to itself."""


class AttentionFinder:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self.is_training = True  # whether a `Dropout` layer acts
        self._dropouts: list[Node] = []  # those that have become part of an attention

    def fused(self, value: Any) -> Any:
        """The same value from our op, if it is `dropout(softmax(scores)) @ values`."""
        if not self._is_on or (product := call_of(value, "matmul")) is None:
            return value
        (weights, values), rate = product.args, 0.0
        dropout = weights._origin[0] if getattr(weights, "_origin", None) else None
        if dropout is not None and isinstance(dropout.target, layers.Dropout):
            weights, rate = dropout.args[0], dropout.target.p if self.is_training else 0.0
        elif dropout is not None and call_of(weights, "dropout"):
            weights, rate = dropout.args[0], dropout.kwargs["p"]
        softmax = call_of(weights, "softmax")
        if softmax is None or not weights._shape or not values._shape or rate == 1:
            return value
        if softmax.kwargs["axis"] not in (-1, weights.ndim - 1):
            return value
        for query, key, scale, masks in _readings(softmax.args[0], weights):
            forms = {str((x.shape[:-2], x.dtype)) for x in (query, key, values, weights)}
            if len(forms) == 1 and query.ndim > 2:
                if rate and dropout is not None:
                    if dropout in self._dropouts:
                        raise SharedDropout
                    self._dropouts.append(dropout)
                mask = sum(masks[1:], masks[0]) if masks else None
                return ops.scaled_dot_product_attention(query, key, values, mask, rate, scale=scale)
        return value

    def check(self, outputs: Any, updates: Sequence[Node]) -> None:
        """Raise `SharedDropout` if these results need a dropout that is now inside an attention."""
        if self._dropouts and not set(self._dropouts).isdisjoint(
            calls_behind(outputs, updates, set())
        ):
            raise SharedDropout


def _readings(
    scores: Any, like: Tensor, depth: int = 4
) -> Iterator[tuple[Any, Any, float, list[Any]]]:
    """The query, the key, the scale and the masks to add, by which the scores may be explained."""
    if not depth or not isinstance(scores, Tensor) or str(scores._shape) != str(like.shape):
        return
    if (node := call_of(scores, "matmul")) and (swap := call_of(node.args[1], "transpose")):
        rank, axes = like.ndim, swap.kwargs["axes"]
        is_swap = rank > 2 and tuple(axes or ()) == (*range(rank - 2), rank - 1, rank - 2)
        yield node.args[0], swap.args[0] if is_swap else node.args[1].mT, 1.0, []
    elif node := call_of(scores, "add"):
        for inner, mask in node.args, node.args[::-1]:
            if isinstance(mask, Tensor) and mask.dtype == like.dtype:
                for query, key, scale, masks in _readings(inner, like, depth - 1):
                    yield query, key, scale, [*masks, mask]
    elif (node := call_of(scores, "where")) and number(node.args[1]) == -math.inf:
        for query, key, scale, masks in _readings(node.args[2], like, depth - 1):
            hidden = ops.where(node.args[0], -math.inf, ops.zeros((), like.dtype))
            yield query, key, scale, [*masks, hidden]
    elif (node := call_of(scores, "multiply") or call_of(scores, "divide")) and (
        factor := number(node.args[1])
    ):
        factor = factor if call_of(scores, "multiply") else 1 / factor
        for query, key, scale, masks in _readings(node.args[0], like, depth - 1):
            if not masks:
                yield query, key, scale * factor, []
