"""Layers that merge several tensors, and their masks."""

import operator
from functools import reduce
from typing import Any

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import expression_of
from mindlayers.interop._keras.rules.norms import unit_length
from mindlayers.interop._keras.site import Flow, Rule, Site

_MERGES: dict[str, Any] = {
    "Add": ops.add,
    "Subtract": ops.subtract,
    "Average": ops.add,
    "Multiply": ops.multiply,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
}
_MASKS_JOIN = (3, 5)  # From this release on, a step counts if it counts in any input.


def passes_masks_of_lists(site: Site) -> bool:
    """Whether a layer that takes a list passes masks on. In Keras 3.0 to 3.4 it does not."""
    return not (3, 0) <= site.build.version < _MASKS_JOIN


def in_one_layout(flows: list[Flow]) -> tuple[list[Tensor], bool]:
    """The tensors in a common layout, and whether that has Keras's last axis as axis 1."""
    is_moved = any(x.is_moved for x in flows) and len({x.ndim for x in flows}) == 1
    return [x.moved if is_moved else x.plain for x in flows], is_moved


def _merge(site: Site, inputs: list[Flow]) -> Flow:
    kind = site.spec.kind
    masks = [x.mask for x in inputs if x.mask is not None]
    mask = reduce(operator.and_, masks) if masks and passes_masks_of_lists(site) else None
    if masks and site.build.version >= _MASKS_JOIN:
        mask = reduce(operator.or_, masks) if len(masks) == len(inputs) else None
        if kind in ("Multiply", "Maximum", "Minimum"):
            plain = [Flow(x.plain, mask=x.mask) for x in inputs]
            return Flow(site.formula(_of_unmasked, kind, plain), mask=mask)
    tensors, is_moved = in_one_layout(inputs)
    shapes = {tuple(map(expression_of, x.shape)) for x in tensors}
    if kind in ("Add", "Multiply") and len(shapes) == 1:
        return Flow(site.apply(getattr(L, kind)(), *tensors), is_moved, mask)
    return Flow(site.formula(_merged, kind, tensors), is_moved, mask)


def _in_rank(x: Tensor, rank: int) -> Tensor:
    """Add the axes that an input lacks, after its batch axis, as Keras does."""
    return ops.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) if x.ndim < rank else x


def _merged(kind: str, tensors: list[Tensor]) -> Tensor:
    rank = max(x.ndim for x in tensors)
    y: Tensor = reduce(_MERGES[kind], (_in_rank(x, rank) for x in tensors))
    return y / len(tensors) if kind == "Average" else y


def _of_unmasked(kind: str, inputs: list[Flow]) -> Tensor:
    """Merge, at each step, only those inputs whose mask lets it through."""
    rank = max(x.ndim for x in inputs)
    y, seen = None, None  # `seen` is None where every step has had an input
    for x in inputs:
        values = _in_rank(x.tensor, rank)
        counts = None if x.mask is None or x.ndim < rank else ops.expand_dims(x.mask, -1)
        if y is None:
            y, seen = values, counts
            continue
        if kind == "Multiply":
            y = y if seen is None else ops.where(seen, y, 1)
            values = values if counts is None else ops.where(counts, values, 1)
        else:
            values = values if counts is None else ops.where(counts, values, y)
            y = y if seen is None else ops.where(seen, y, values)
        y = _MERGES[kind](y, values)
        seen = None if seen is None or counts is None else seen | counts
    assert y is not None
    return ops.where(seen, y, 0) if kind == "Multiply" and seen is not None else y


def _concatenate(site: Site, inputs: list[Flow]) -> Flow:
    tensors, is_moved = in_one_layout(inputs)
    if len({x.dtype for x in tensors}) > 1:
        tensors = list(map(site.floats, tensors))
    y = site.apply(L.Concatenate(Flow(tensors[0], is_moved).axis(site["axis"])), *tensors)
    if all(x.mask is None for x in inputs) or not passes_masks_of_lists(site):
        return Flow(y, is_moved)
    masks = [ops.ones_like(x.plain[..., 0], "bool") if x.mask is None else x.mask for x in inputs]
    axis = site["axis"] % y.ndim
    if axis < y.ndim - 1:
        return Flow(y, is_moved, ops.concatenate(masks, axis))
    joins = site.build.version >= _MASKS_JOIN
    return Flow(y, is_moved, reduce(operator.or_ if joins else operator.and_, masks))


def _dot(site: Site, inputs: list[Flow]) -> Flow:
    axes = site["axes"] if isinstance(site["axes"], list) else [site["axes"]] * 2
    least = 1e-14 if site.is_keras_3 else 1e-12

    def product(*pair: Tensor) -> Tensor:
        first, second = (ops.moveaxis(x, axis, -1) for x, axis in zip(pair, axes, strict=True))
        if site["normalize"]:
            first, second = unit_length(first, -1, least), unit_length(second, -1, least)
        left, right = "cdefgh"[: first.ndim - 2], "ijklmn"[: second.ndim - 2]
        y = ops.einsum(f"b{left}z,b{right}z->b{left}{right}", first, second)
        return ops.expand_dims(y, 1) if y.ndim == 1 else y

    return Flow(site.formula(product, *(site.floats(x.plain) for x in inputs)))


RULES = {
    **dict.fromkeys(_MERGES, Rule(_merge)),
    "Concatenate": Rule(_concatenate, "axis"),
    "Dot": Rule(_dot, "axes normalize"),
}
