"""Users' data, in any of its forms, as rows that can be taken in batches."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mindlayers import ops
from mindlayers._core.frames import is_table
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._module import masks
from mindlayers._module.columns import input_name
from mindlayers._module.ragged import VALUES, Ragged, mask_for
from mindlayers._tree import map_leaves
from mindlayers.training._columns import rows_of
from mindlayers.training._picture_folder import ImageFolder
from mindlayers.training._sources import Items, Parallel, Reading, Source
from mindlayers.training._tokens import ByToken, classes_first, labels_for_texts, padded_labels
from mindlayers.training._weights import ClassWeights, checked_sample_weight

Columns = tuple[Array, ...]

_ROUNDED_TO = 8  # steps, so that few shapes of batches occur and their steps are captured
_READ_AT_ONCE = 64  # rows of a data set


class ByStep(NamedTuple):
    """Inputs whose targets are for each step, and lie end to end without padding."""

    inputs: Any
    real_steps: Any  # their positions among all the steps of the padded batch


def apply(function: Any, inputs: Any) -> Any:
    """Call a model on one input, a tuple of them, or a dict of them."""
    if isinstance(inputs, dict):
        return function(**inputs)
    if type(inputs) is ByToken:
        return classes_first(apply(function, inputs.inputs))
    if type(inputs) is ByStep:
        return map_leaves(lambda y: _at(y, inputs.real_steps), apply(function, inputs.inputs))
    return function(*inputs) if isinstance(inputs, tuple) else function(inputs)


def _at(output: Any, real_steps: Any) -> Any:
    """An output for each step of a padded batch, as a row for each real step."""
    if not isinstance(output, Tensor) or not output.ndim:
        return output
    if output.shape[:2] != real_steps[1]:
        raise InputError(
            "the targets are for each step, so expected outputs of shape (batch, steps, ...), "
            f"found {output.shape} for {real_steps[1]}: leave out the layer that pools the steps"
        )
    return ops.take(ops.flatten(output, 0, 1), real_steps[0], 0)


class Samples:
    """A data set of `size` rows, from which batches are taken.

    A batch is a flat tuple of columns. The inputs come first, and then the targets. If needed, they
    are followed by the mask of padded sequences, the positions of the real steps, and the weights.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.size = source, source.size
        self.names, self.input_count = source.names, source.input_count
        # Each whole column, or None if it is not one array. A subset has those of the whole.
        self.arrays = [c if isinstance(c, np.ndarray) else None for c in source.columns]
        self.chosen: Array | None = None  # the source's rows, if these are only some of them
        self.sample_weight: Array | None = None
        self.class_weights: ClassWeights | None = None
        self.is_by_step = len(source.sequences) > 1
        self._are_arrays = not source.sequences and all(a is not None for a in self.arrays)
        self._are_arrays &= not source.are_tokens
        self._is_pair = not source.sequences and source.inputs.keys is source.targets.keys is None
        lead = source.columns[source.sequences[0]] if source.sequences else None
        self._longest = int(lead.lengths.max()) if isinstance(lead, Ragged) else 0
        if self.is_by_step and len(source.sequences) + self.input_count <= len(self.names):
            raise InputError(
                "some targets have a value for each step, and others have one for each row. Give "
                "all targets in the same way"
            )

    @property
    def is_padded(self) -> bool:
        """Whether the shape of a batch depends on which rows are in it."""
        readers = self.source.readers.values()
        return bool(self.source.sequences) or any(r._raw_kind in ("text", "audio") for r in readers)

    def subset(self, rows: Array) -> Samples:
        """Some of the rows, without a copy of their data."""
        part = copy.copy(self)
        part.chosen, part.size = self.original(rows), len(rows)
        return part

    def original(self, rows: Array) -> Array:
        """The numbers that these rows have in the data that the user gave."""
        return rows if self.chosen is None else self.chosen[rows]

    def take(self, rows: Array) -> Columns:
        rows = self.original(rows)
        if self._are_arrays:
            parts = [rows_of(column, rows) for column in self.source.columns]
        else:
            parts = self.source.read(rows)
        return self._batch(parts, rows)

    def unpadded(self, rows: Array) -> tuple[Any, Any]:
        """The inputs and targets of some rows, with sequences as lists."""
        parts = [
            np.split(part.steps, np.cumsum(part.lengths)[:-1]) if isinstance(part, Ragged) else part
            for part in self.source.read(self.original(rows))
        ]
        count = self.input_count
        return self.source.inputs.build(parts[:count]), self.source.targets.build(parts[count:])

    def take_part(self, rows: Array, own: slice) -> Columns:
        """Some rows of a batch. They are padded as the whole is, so that dropout is the same."""
        if len(rows[own]) == len(rows) or not self.is_padded:
            return self.take(rows[own])
        rows = self.original(rows)
        whole, kept = self.source.read(rows), np.arange(len(rows))[own]
        longest = max((int(p.lengths.max()) for p in whole if isinstance(p, Ragged)), default=0)
        parts = [p.take(kept) if isinstance(p, Ragged) else p[own] for p in whole]
        return self._batch(parts, rows[own], longest)

    def _batch(self, parts: list[Any], rows: Array, longest: int = 0) -> Columns:
        lengths = None
        if sequences := self.source.sequences:
            lead, model = parts[sequences[0]], self.source.reading.model
            assert model is not None
            longest = max(1, longest, int(lead.lengths.max()))
            width = max(longest, min(-(-longest // _ROUNDED_TO) * _ROUNDED_TO, self._longest))
            parts[sequences[0]], is_real = lead.padded(width)
            parts.append(mask_for(model, is_real))
            if self.is_by_step:
                lengths = self._checked_lengths(lead.lengths, parts, rows)
                parts = [part.steps if isinstance(part, Ragged) else part for part in parts]
                parts.append(np.flatnonzero(is_real))
        elif self.source.are_tokens or isinstance(parts[-1], Ragged):
            parts[-1] = self._token_labels(parts, rows)
        for place in self.source.reading.one_hot:
            owners = rows if lengths is None else np.repeat(rows, lengths)
            parts[place] = self._one_hot(parts[place], place, owners)
        if self.sample_weight is not None or self.class_weights is not None:
            parts.append(self._weights(parts[self.input_count], rows, lengths))
        return tuple(parts)

    def _one_hot(self, targets: Array, place: int, rows: Array) -> Array:
        """Integer one-hot rows as the probabilities that a loss takes."""
        is_bad = ~np.isin(targets, (0, 1)).all(1) | (targets.sum(1) > 1)
        if is_bad.any():
            index = is_bad.reshape(len(rows), -1).any(1).argmax()
            raise InputError(
                f"{self.names[place]}, row {rows[index]}: expected a one-hot row, found "
                f"{targets[index].tolist()!r:.60}. If a row may have several labels, use "
                "BCEWithLogitsLoss"
            )
        return targets.astype(np.float32)

    def _token_labels(self, parts: list[Any], rows: Array) -> Array:
        """The labels of a batch, as wide as its tokens."""
        labels, reader = parts[-1], self.source.readers.get(0)
        is_text = reader is not None and reader._raw_kind == "text" and self.input_count == 1
        if is_text and self.source.are_tokens:
            return labels_for_texts(
                labels, parts[0], self.source.reading.loss, rows, self.names[-1]
            )
        if not isinstance(labels, Ragged):
            return labels
        width = parts[-2].shape[1] if self.source.are_tokens else 1
        return padded_labels(labels, self.source.reading.loss, width)

    def _checked_lengths(self, lengths: Array, parts: list[Any], rows: Array) -> Array:
        for place in self.source.sequences[1:]:
            if (is_wrong := (parts[place].lengths != lengths) | (lengths == 0)).any():
                index = is_wrong.argmax()
                raise InputError(
                    f"{self.names[place]}, row {rows[index]}: expected some steps and a target for "
                    f"each, found {parts[place].lengths[index]} for {lengths[index]} steps"
                )
        return lengths

    def _weights(self, targets: Array, rows: Array, lengths: Array | None) -> Array:
        by_class = None if self.class_weights is None else self.class_weights.of(targets)
        if self.sample_weight is None:
            assert by_class is not None
            return by_class.astype(np.float32)
        weights = self.sample_weight[rows]
        if lengths is not None and weights.ndim == 1:
            weights = np.repeat(weights, lengths)
        elif lengths is not None:
            weights = weights[np.arange(weights.shape[1]) < lengths[:, None]]
        if by_class is not None:
            axes = max(weights.ndim, by_class.ndim)
            weights = np.multiply(
                *(w[(..., *[None] * (axes - w.ndim))] for w in (weights, by_class))
            )
        return weights.astype(np.float32)

    def take_targets(self, rows: Array) -> tuple[list[Array], Array]:
        """The targets of these rows, and the user's row for each entry of their first axis."""
        rows = self.original(rows)
        parts = self.source.read(rows, self.input_count)
        if self.is_by_step or isinstance(parts[0], Ragged):
            parts, rows = [part.steps for part in parts], np.repeat(rows, parts[0].lengths)
        for place in self.source.reading.one_hot:
            index = place - self.input_count
            parts[index] = self._one_hot(parts[index], place, rows)
        return parts, rows

    def all_targets(self) -> list[Array]:
        """The first target of every row, in some pieces."""
        step = _READ_AT_ONCE if self.arrays[self.input_count] is None else self.size
        return [self.take_targets(rows)[0][0] for rows in self.in_order(0, self.size, step)]

    def find_not_finite(self, rows: Array) -> str | None:
        """The first of these rows that holds NaN or infinity, as in "row 3 of x"."""
        for name, column in zip(self.names, self.source.read(rows := self.original(rows))):
            is_ragged = isinstance(column, Ragged)
            values = column.steps if is_ragged else column
            finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
            if not finite.all():
                owners = np.repeat(rows, column.lengths) if is_ragged else rows
                return f"row {owners[finite.argmin()]} of {name}"
        return None

    def split(self, columns: Sequence[Any]) -> tuple[Any, Any]:
        """Inputs and targets in the forms in which they were given, and any mask with them."""
        if self._is_pair and not self.source.are_tokens:
            return columns[0], columns[1]
        source, count, end = self.source, self.input_count, len(self.names)
        targets = source.targets.build(columns[count:end])
        if not source.sequences:
            inputs = source.inputs.build(columns[:count])
            return ByToken(inputs) if source.are_tokens else inputs, targets
        inputs = self._masked(list(columns[:count]), columns[end])
        if self.is_by_step:
            inputs = ByStep(inputs, (columns[end + 1], columns[source.sequences[0]].shape[:2]))
        return inputs, targets

    def _masked(self, inputs: list[Any], mask: Any) -> Any:
        model, lead = self.source.reading.model, self.source.sequences[0]
        assert model is not None
        name = masks.mask_argument(model)
        if model._chain() and not isinstance(self.source.inputs.keys, tuple):
            return ({VALUES: inputs[lead], name: mask}, *inputs[1:])
        names = [input_name(model, place) for place in self.source.inputs.places]
        return dict(zip(names, inputs)) | ({} if name is None else {name: mask})

    def weights_in(self, columns: Sequence[Any]) -> Any:
        """The weights of a batch's rows, or None if they have none."""
        return None if self.sample_weight is None and self.class_weights is None else columns[-1]

    def scored_rows(self, columns: Sequence[Any]) -> int:
        """How many rows a batch's outputs have. With targets for steps, each step is a row."""
        return len(columns[self.input_count if self.is_by_step else 0])

    def check_head(self, outputs: Any, targets: Any) -> None:
        """Refuse outputs that do not fit the classes, or are for steps when the targets are not."""
        model = self.source.reading.model
        if model is not None and getattr(outputs, "ndim", 0) == 3 and not self.is_by_step:
            has_one_target = getattr(targets, "ndim", 0) == 1 and masks.reads_sequences(model)
            if (self.is_padded or has_one_target) and masks.never_pools(model):
                raise InputError(
                    "the model gives an output for each step, but the targets are not sequences "
                    "as long as the inputs. For one answer to each row, put LastStep, MaskedMean "
                    "or MaskedMax before the model's last layer"
                )
        self.source.reading.labels.check_head(outputs, targets)
        if self.class_weights is not None:
            self.class_weights.check_head(outputs)

    def in_order(self, start: int, stop: int, batch_size: int) -> Iterator[Array]:
        for first in range(start, stop, batch_size):
            yield np.arange(first, min(first + batch_size, stop))


def labelled(
    x: Any, y: Any, reading: Reading, prefix: str = "", sample_weight: Any = None
) -> Samples:
    """Read inputs with their targets, which are `y` or else the last part of each item of `x`."""
    if y is None and isinstance(x, ImageFolder):
        x, y = x.inputs, x.labels
    if y is None and (
        isinstance(x, Mapping | np.ndarray)
        or is_table(x)
        or (isinstance(x, tuple) and not all(isinstance(item, tuple | list) for item in x))
    ):
        raise InputError(
            f"expected {prefix}targets as y, or data whose items are (input, target), "
            "found only inputs"
        )
    source = Items(x, prefix, reading) if y is None else Parallel(x, y, prefix, reading)
    samples, name = Samples(source), f"{prefix}sample_weight"
    if isinstance(source, Items) and source.has_weights:
        if sample_weight is not None:
            raise InputError(f"{name}: the items have weights of their own, so leave this out")
        sample_weight = source.weights()
    if sample_weight is not None:
        samples.sample_weight = checked_sample_weight(sample_weight, samples.size, name)
    return samples


def unlabelled(x: Any, reading: Reading) -> Samples:
    return Samples(Parallel(x.inputs if isinstance(x, ImageFolder) else x, None, "", reading))
