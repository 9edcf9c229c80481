"""The base of layers that take raw input, such as a table, texts or pictures.

Such a layer works in two parts. `_encode` turns the raw input into one array on the host, before
anything is traced or compiled. An ordinary `forward` then computes on that array. So plans,
captured steps and graphs only ever see tensors. An array or a tensor of numbers counts as encoded
already and goes straight to `forward`, which must refuse one that `_encode` could not have given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError
from mindlayers._module.module import Module

RawKind: TypeAlias = Literal["table", "text", "picture", "audio"]


class RawInput(Module):
    """A layer that takes raw input. Declare one as `class Name(RawInput, Layer, type=...)`."""

    _raw_kind: ClassVar[RawKind]

    def input(self, name: str | None = None) -> Input:
        """The symbolic input that stands for this layer's raw input in a `Graph`."""
        shape, dtype = self._encoded_form()
        return Input(shape, dtype, self._raw_kind if name is None else name)

    def _encode(self, raw: Any) -> NDArray[Any]:
        """A new array with one row for each sample of the raw input."""
        raise NotImplementedError

    def _encoded_form(self) -> tuple[Sequence[int | str | None], str]:
        """The shape and the dtype of what `_encode` gives, as `Input` takes them."""
        raise NotImplementedError

    def _is_encoded(self, value: Any) -> bool:
        """Whether the value goes to `forward` as it is."""
        return is_numeric(value)

    def _samples(self, raw: Any) -> Sequence[Any] | None:
        """The separate samples, if training should encode a list of them for each batch.

        None means that the whole input is encoded once.
        """
        return None

    def _as_json(self, raw: Any) -> Any:
        """The raw input as JSON values, for a file's examples. With None they are kept encoded."""
        return None

    def _raw_columns(self) -> list[str]:
        """The names of the columns that the layer reads, if it takes a table."""
        return []


def is_numeric(value: Any) -> bool:
    """Whether the value is a tensor or an array of numbers."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    library = type(value).__module__.partition(".")[0]
    return isinstance(value, Tensor) or (library in ("torch", "cupy") and hasattr(value, "dtype"))


def encode(reader: RawInput, raw: Any) -> NDArray[Any]:
    """Encode raw input, and name the layer in any error."""
    try:
        return reader._encode(raw)
    except MindLayersError as error:
        error._passed_through(reader)
        raise


class RawRows:
    """The samples of one raw input, which can be counted and taken in batches."""

    def __init__(self, reader: RawInput, raw: Any) -> None:
        self._reader = reader
        samples = reader._samples(raw)
        self.samples: Sequence[Any] = () if samples is None else samples
        # All the rows, or None if each batch is encoded from `samples` when it is taken.
        self.encoded = encode(reader, raw) if samples is None else None

    def __len__(self) -> int:
        return len(self.samples if self.encoded is None else self.encoded)

    def take(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The encoded samples at these positions. The model takes them in place of raw input."""
        if self.encoded is not None:
            return self.encoded.take(rows, 0)
        return encode(self._reader, [self.samples[row] for row in rows.tolist()])
