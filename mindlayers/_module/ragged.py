"""Sequences of different lengths, and how a model is given them as one padded array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core.tensor import Tensor, as_array
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._module import masks
from mindlayers._module.module import Module

VALUES = "values"  # beside its mask, in the dict that a `Sequential` takes


class Ragged:
    """Sequences whose steps lie end to end in one array."""

    def __init__(self, steps: Array, lengths: Array) -> None:
        self.steps, self.lengths = steps, lengths
        self._starts = np.cumsum(lengths) - lengths

    @classmethod
    def of(cls, sequences: Any, rows: Sequence[int] | None = None) -> Ragged:
        """From a list of sequences, or an array of them. `rows` numbers them in an error."""
        if isinstance(sequences, np.ndarray) and sequences.ndim > 1:
            count, length, *step = sequences.shape
            return cls(sequences.reshape(count * length, *step), np.full(count, length))
        filled: list[Array] = []
        for row, sequence in zip(range(len(sequences)) if rows is None else rows, sequences):
            try:
                array = to_host(as_array(sequence))
            except InputError as error:
                raise InputError(f"row {row}: {error}") from None
            if not array.ndim or (len(array) and filled and array.shape[1:] != filled[0].shape[1:]):
                steps = f" of steps of shape {filled[0].shape[1:]}" if filled else ""
                raise InputError(
                    f"row {row}: expected a sequence{steps}, found shape {array.shape}"
                )
            if len(array) or array.ndim > 1:  # an empty list has neither the shape nor the type
                filled.append(array)
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return cls(np.concatenate(filled) if filled else np.zeros(0, np.int64), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array) -> Ragged:
        lengths = self.lengths[rows]
        shifts = np.repeat(self._starts[rows] - (np.cumsum(lengths) - lengths), lengths)
        return Ragged(self.steps[shifts + np.arange(len(shifts))], lengths)

    def padded(self, width: int = 1) -> tuple[Array, Array]:
        """The sequences with zeros after them, and which steps are real. `width` is the least."""
        is_real = np.arange(max(width, self.lengths.max())) < self.lengths[:, None]
        values = np.zeros((*is_real.shape, *self.steps.shape[1:]), self.steps.dtype)
        values[is_real] = self.steps
        return as_array(values), is_real


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or bool(getattr(value, "shape", ()))


def listed_sequences(value: Any) -> list[Any] | None:
    """The rows of a list or a table's column whose rows are sequences. None for anything else."""
    if not isinstance(value, list):
        library = type(value).__module__.partition(".")[0]
        if library == "pyarrow" and hasattr(getattr(value, "type", None), "value_field"):
            return listed_sequences(value.to_pylist())
        if library == "polars" and hasattr(getattr(value, "dtype", None), "inner"):
            return listed_sequences(value.to_list())
        kind = getattr(getattr(value, "dtype", None), "kind", None)
        if kind != "O" or getattr(value, "ndim", 0) != 1:
            return None
        value = list(value)
    return value if value and is_sequence(value[0]) and all(map(is_sequence, value)) else None


def differ_in_length(sequences: Sequence[Any]) -> bool:
    return len(set(map(len, sequences))) > 1


def mask_for(model: Module, is_real: Array) -> Array:
    """Which steps are real, in the form in which the model takes that."""
    name = masks.mask_argument(model)
    if name == masks.LENGTHS:
        return is_real.sum(axis=1)
    return ~is_real if name == masks.PADDING else is_real.astype(np.int64)


def with_sequences_padded(
    layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call, with a first input of several sequences padded and masked."""
    if not args or isinstance(args[0], Tensor) or (rows := listed_sequences(args[0])) is None:
        return args, kwargs
    if isinstance(rows[0], Tensor):
        return args, kwargs
    name, is_ragged = masks.mask_argument(layer), differ_in_length(rows)
    first = next((part for part in masks.in_order(layer) if part._type != "Identity"), None)
    if first is None:
        return args, kwargs
    if name is None or not masks.takes_steps(first):
        # To a layer that merges, a graph or a user's code, a list of arrays is several inputs.
        takes_one = layer._chain() and first._positional_inputs() and not masks.is_opaque(first)
        are_numbers = type(rows[0]) is list and np.isscalar(next(iter(rows[0]), 0))
        if is_ragged and (takes_one or are_numbers):
            raise masks.would_mix_padding(first)
        return args, kwargs
    if name in kwargs or name in layer._positional_inputs()[: len(args)]:
        return args, kwargs
    is_plain = rows is args[0] and type(rows[0]) is list and len(rows[0])
    if not is_ragged and is_plain and not masks.needs_mask(layer):
        return args, kwargs
    values, is_real = Ragged.of(rows).padded()
    if is_real.all() and not masks.needs_mask(layer):
        return (values, *args[1:]), kwargs
    if layer._chain():
        return ({VALUES: values, name: mask_for(layer, is_real)}, *args[1:]), kwargs
    return (values, *args[1:]), {**kwargs, name: mask_for(layer, is_real)}
