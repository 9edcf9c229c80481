"""The backward pass: it runs a tape's records in reverse, and sums the gradients that meet.

Every step is an op, so an outer tape or a trace records the pass like any other computation.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mindlayers._backends import Backend, pinned_backend
from mindlayers._context import scope
from mindlayers._core.cast import plain_cast, unchanged
from mindlayers._core.facts import Pullback
from mindlayers._core.lineage import Lineage
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, Array, promote
from mindlayers._ir.dims import Shape
from mindlayers._ir.shapes import same_shape
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.formulas import arithmetic
from mindlayers.compat.reference.linear import sum_to_shape


class Slot(NamedTuple):
    """A tape's note about one tensor, without the tensor's values."""

    key: int
    shape: Shape
    dtype: str


def slot_of(tensor: Tensor) -> Slot:
    return Slot(tensor._key, tensor.shape, tensor._dtype)


class Record(NamedTuple):
    """One call on a tape."""

    inputs: list[Slot | None]  # None where no gradient can be wanted
    outputs: Slot | list[Slot]
    pullback: Pullback
    # The type in which the pullback's ops compute. With None they follow the usual rules, and
    # make the usual checks, as a user's function needs.
    dtype: str | None
    backend: Backend
    unseen: Sequence[Lineage] = ()  # what went into its inputs where this tape could not see it

    def output_slots(self) -> list[Slot]:
        return self.outputs if isinstance(self.outputs, list) else [self.outputs]


def _given_shape(*_: Any, shape: Shape, **__: Any) -> Shape:
    return shape


@op(shape=_given_shape, is_private=True)
def _filled(k: Context, *, shape: Shape, value: float) -> Array:
    return k.xp.full(shape, value, IN_MEMORY[k.precision])


@op(shape=_given_shape, is_private=True, style="movement")
def _spread(k: Context, x: Array, *, shape: Shape) -> Array:
    return k.xp.broadcast_to(x, shape)


@op(shape=_given_shape, is_private=True)
def _sum_to(k: Context, x: Array, *, shape: Shape) -> Array:
    return sum_to_shape(k, x, shape)


@op(shape=same_shape, is_private=True, style="elementwise")
def _accumulate(k: Context, total: Array, more: Array) -> Array:
    return arithmetic(k, "add", total, more)


@op(shape=same_shape, is_private=True, style="movement")
def _unshared(k: Context, x: Array) -> Array:
    return x.copy()


@_sum_to.gradient
def _(y: Tensor, x: Tensor, *, shape: Shape) -> Any:
    before = x.shape
    return [lambda g: _spread(g, shape=before)]


for _passing in _spread, _accumulate, _unshared:
    _passing.gradient(lambda y, *inputs, **settings: [unchanged] * len(inputs))


def filled(slot: Slot, value: float) -> Tensor:
    """A tensor of one value, with the slot's shape and type."""
    tensor: Tensor = _filled.call_as(slot.dtype, [], {"shape": slot.shape, "value": value})
    return tensor


def run_backward(records: list[Record], seed: Slot, sources: Sequence[Slot]) -> list[Tensor | None]:
    """The gradient of `seed` for each source, or None if there is no path. It empties `records`.

    It changes the context variables that it runs with, so give it a context of its own.
    """
    keys = {source.key for source in sources}
    needed = set(keys)
    for record in records:
        if not needed.isdisjoint([slot.key for slot in record.inputs if slot is not None]):
            needed.update([slot.key for slot in record.output_slots()])
    backend = pinned_backend.get()
    gradients = {seed.key: filled(seed, 1.0)}
    # Popping a record drops its pullback, and with it the activations that it holds.
    while records:
        _propagate(records.pop(), gradients, needed, keys)
    pinned_backend.set(backend)
    found = (gradients.pop(source.key, None) for source in sources)
    return _distinct(g if g is None else plain_cast(g, s.dtype) for g, s in zip(found, sources))


def _propagate(
    record: Record, gradients: dict[int, Tensor], needed: set[int], sources: set[int]
) -> None:
    outputs = record.output_slots()
    found = [
        gradients.get(slot.key) if slot.key in sources else gradients.pop(slot.key, None)
        for slot in outputs
    ]
    needs = [slot is not None and slot.key in needed for slot in record.inputs]
    if not any(needs) or not [g for g in found if g is not None]:
        return
    pinned_backend.set(record.backend)
    scope.rule_dtype.set(record.dtype)
    arrived = [
        filled(slot, 0.0) if g is None else plain_cast(g, slot.dtype)
        for g, slot in zip(found, outputs)
    ]
    del found
    several = isinstance(record.outputs, list)
    passed = record.pullback(tuple(arrived) if several else arrived[0], needs)
    for slot, need, g in zip(record.inputs, needs, passed):
        if slot is None or not need or g is None:
            continue
        # Sums are made in at least float32, and are rounded once, when they are complete.
        if g._shape != slot.shape:
            g = _sum_to.call_as(promote(g._dtype, "float32"), [g], {"shape": slot.shape})
        if (earlier := gradients.get(slot.key)) is not None:
            wide = promote(promote(earlier._dtype, g._dtype), "float32")
            g = _accumulate.call_as(wide, [earlier, g], {})
        gradients[slot.key] = g


def _distinct(gradients: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Copy views and repeats, so that writing to one gradient cannot change another."""
    seen: set[int] = set()
    distinct = []
    for g in gradients:
        if g is not None and (data := g._data) is not None:
            owner = id(data if data.base is None else data.base)
            if owner in seen or 0 in data.strides:
                g = _unshared.call_as(g._dtype, [g], {})
            seen.add(owner)
        distinct.append(g)
    return distinct
