"""Data that comes in batches of its own, such as a generator or PyTorch's `DataLoader`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers._module.masks import takes_steps
from mindlayers._tree import leaves
from mindlayers.training._columns import naming
from mindlayers.training._digests import digest
from mindlayers.training._items import ends_in_weights
from mindlayers.training._labels import as_labels
from mindlayers.training._samples import Samples, labelled
from mindlayers.training._sources import Reading
from mindlayers.training._weights import ClassWeights, checked_sample_weight

_END = object()
GIVE_A_FUNCTION = "Give a function that makes a new one for each epoch, as in lambda: batches()"


def is_stream(data: Any) -> bool:
    """Whether data can only be gone through in order, or is a function that gives such data."""
    if hasattr(data, "__getitem__"):  # which PyTorch's IterableDataset has, but cannot answer
        kinds = [kind.__name__ for kind in type(data).__mro__]
        return "IterableDataset" in kinds or (not hasattr(data, "__len__") and _is_iterable(data))
    return _is_iterable(data) or callable(data)


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) and not isinstance(data, set | frozenset)


class Stream:
    """Reads ready-made batches of `(inputs, targets)`, which may also have weights.

    The checks before training use only the batch `first`. The first epoch does not read it again.
    """

    def __init__(self, given: Any, reading: Reading, prefix: str, may_be_endless: bool) -> None:
        self._given, self._reading, self._prefix = given, reading, prefix
        self.is_one_shot = isinstance(given, Iterator)
        self._may_be_endless = may_be_endless and not hasattr(given, "__len__")
        self._takes_epoch = not isinstance(given, Iterable) and _needs_argument(given)
        self.class_weights: ClassWeights | None = None
        reading.expects_lengths = True
        begun = self._opened(0)
        item = next(begun)
        if self._names_in(item) and reading.labels.classes is None and reading.records:
            every = self._whole_pass("set the model's metadata[\"classes\"] to the labels' names")
            cells = [cell for batch in every for cell in self._names_in(batch)]
            reading.labels.learn(np.array(cells, object), f"{prefix}y")
        self.first = self._samples(item, 0)
        self._begun: Iterator[Any] | None = chain([item], begun)

    @property
    def length(self) -> int | None:
        """The number of batches, if the data tells."""
        with suppress(TypeError):
            return len(self._given)
        return None

    def _opened(self, epoch: int) -> Iterator[Any]:
        return _opened(self._given, epoch, self._prefix)

    def _whole_pass(self, remedy: str) -> Iterator[Any]:
        """All the batches, for something that has to be known before the first step."""
        if self.is_one_shot or self._may_be_endless:
            raise InputError(f"these batches cannot all be read before training, so {remedy}")
        return self._opened(0)

    def _names_in(self, item: Any) -> list[Any]:
        """The labels of a batch, if they are names."""
        with naming(f"{self._prefix}batch 0"):
            targets = parts_of(item, self._reading.model)[1]
        parts = targets.values() if isinstance(targets, Mapping) else targets
        found: list[Any] = []
        for part in parts if isinstance(targets, tuple | Mapping) else [targets]:
            cells = None if isinstance(part, list) else as_labels(part)
            found += leaves(part) if cells is None else cells.flat
        return [cell for cell in found if isinstance(cell, str | bytes)]

    def _samples(self, item: Any, number: int) -> Samples:
        with naming(f"{self._prefix}batch {number}"):
            x, y, weights = parts_of(item, self._reading.model)
            samples = labelled(x, y, self._reading)
            if weights is not None:
                samples.sample_weight = checked_sample_weight(
                    weights, samples.size, "weights", is_batch=True
                )
        samples.class_weights = self.class_weights
        return samples

    def batches(self, epoch: int, first: int = 0) -> Iterator[Samples]:
        """The batches of an epoch, from number `first` on."""
        items, self._begun = self._begun, None
        if items is None or (epoch and self._takes_epoch):
            items = self._opened(epoch)
        form = _form(self.first)
        for number, item in islice(enumerate(items), first, None):
            samples = self._samples(item, number)
            if _form(samples) != form:
                raise InputError(
                    f"{self._prefix}batch {number}: expected {form} like the first batch, found "
                    f"{_form(samples)}. Give unpadded sequences as a list in every batch"
                )
            if (samples.sample_weight is None) != (self.first.sample_weight is None):
                raise InputError(
                    f"{self._prefix}batch {number}: expected weights in every batch or in none"
                )
            yield samples

    def all_targets(self) -> list[Any]:
        every = self._whole_pass('give class_weight as a dict, not as "balanced"')
        return [y for n, item in enumerate(every) for y in self._samples(item, n).all_targets()]

    def repeats(self) -> bool:
        """Whether the batches begin in the same way when they are asked for again."""
        if self.is_one_shot:
            return False
        return digest(self._samples(next(self._opened(0)), 0)) == digest(self.first)


def parts_of(item: Any, model: Layer | None) -> tuple[Any, Any, Any]:
    """The inputs of a batch, its targets, and its weights or None."""
    if isinstance(item, tuple | list) and len(item) > 1:
        has_weights = ends_in_weights(item, model, is_batch=True)
        *inputs, targets = item[:2] if has_weights else item
        if targets is not None:
            return _as_inputs(inputs, model), _uncollated(targets), item[2] if has_weights else None
    raise InputError(
        f"expected (inputs, targets) or (inputs, targets, weights), found {type(item).__name__}"
    )


def inputs_in(given: Any, model: Layer) -> Iterator[Any]:
    """The inputs of each batch, which is `inputs`, `(inputs,)` or a batch that `fit` takes."""
    # PyTorch's own collation turns tuples into lists. Any other list is taken for rows.
    lists_parts = getattr(getattr(given, "collate_fn", None), "__name__", "") == "default_collate"
    lists_parts |= isinstance(given, list)  # of batches with targets, or it would count as rows
    for item in _opened(given, 0, ""):
        has_parts = isinstance(item, tuple) or (lists_parts and isinstance(item, list))
        if has_parts and item and not isinstance(item[0], str):
            has_weights = ends_in_weights(item, model, is_batch=True)
            yield _as_inputs(item[: -1 - has_weights] or item, model)
        else:
            yield _uncollated(item)


def _opened(given: Any, epoch: int, prefix: str) -> Iterator[Any]:
    if not isinstance(given, Iterable):
        given = given(epoch) if _needs_argument(given) else given()
    if not isinstance(given, Iterable):
        raise InputError(f"expected the function to give {prefix}batches, found {given!r:.60}")
    items = iter(given)
    if (item := next(items, _END)) is _END:
        raise InputError(
            f"expected {prefix}batches, found none: an iterator can be read only once. "
            f"{GIVE_A_FUNCTION}"
        )
    return chain([item], items)


def _as_inputs(parts: Sequence[Any], model: Layer | None) -> Any:
    """The parts of a batch before its targets, as the `x` of `fit`."""
    inputs = list(map(_uncollated, parts))
    first = inputs[0]
    if (
        len(inputs) == 1
        and isinstance(first, list)
        and model is not None
        and not takes_steps(model)
    ):
        are_arrays = all(hasattr(part, "shape") for part in first)
        if are_arrays and len(first) == len(model._positional_inputs()) > 1:
            inputs = first  # a `DataLoader` turns a tuple of inputs into a list
    return inputs[0] if len(inputs) == 1 else tuple(inputs)


def _form(samples: Samples) -> list[str]:
    source = samples.source
    return [f"{n} (padded)" if p in source.sequences else n for p, n in enumerate(source.names)]


def _uncollated(part: Any) -> Any:
    """A `DataLoader` gives a batch of texts as a tuple, which would stand for several inputs."""
    if isinstance(part, tuple) and part and isinstance(part[0], str):
        return list(part)
    return part


def _needs_argument(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return any(p.kind in kinds and p.default is p.empty for p in parameters)
