"""One input or target of a data set, as a column from which rows can be taken."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core.frames import table_as_array
from mindlayers._core.tensor import Tensor, as_array, refuse_masked
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._module.module import Place
from mindlayers._module.ragged import Ragged, differ_in_length, listed_sequences

_ARRAY_LIBRARIES = ("torch", "cupy", "pandas", "polars", "pyarrow")


class Form(NamedTuple):
    """How some arrays were given: alone (None), as a tuple of so many, or as a dict by name."""

    keys: int | tuple[str, ...] | None

    @classmethod
    def of(cls, value: Any) -> tuple["Form", list[Any]]:
        if isinstance(value, Mapping):
            return cls(tuple(value)), list(value.values())
        return (cls(len(value)), list(value)) if isinstance(value, tuple) else (cls(None), [value])

    @property
    def places(self) -> Sequence[Place]:
        """The position or the keyword of each array."""
        if self.keys is None:
            return [0]
        return range(self.keys) if isinstance(self.keys, int) else self.keys

    def names(self, stem: str) -> list[str]:
        return [stem] if self.keys is None else [f"{stem}[{key!r}]" for key in self.places]

    def build(self, arrays: Sequence[Any]) -> Any:
        if self.keys is None:
            return arrays[0]
        return tuple(arrays) if isinstance(self.keys, int) else dict(zip(self.keys, arrays))


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in which of the user's arguments the block finds a fault."""
    try:
        yield
    except InputError as error:
        joint = ", " if str(error).startswith("row ") else ": "
        raise InputError(f"{name}{joint}{error}") from None


def length(data: Any, name: str) -> int:
    try:
        size = len(data) if hasattr(data, "__getitem__") and not isinstance(data, str) else None
    except TypeError:
        size = None
    if size is None:
        raise InputError(
            f"expected {name} to be an array, or to have a length and be indexable by row, "
            f"found {type(data).__name__} {data!r:.40}"
        )
    if not size:
        raise InputError(f"expected {name} to have at least one row, found it empty")
    return size


def on_host(value: Any) -> Array:
    if isinstance(value, Tensor):
        value._refuse_to_lose_gradient("cutting it into batches")
    return value._host_view() if isinstance(value, Tensor) else to_host(as_array(value))


def numbers(data: Any, name: str) -> Any:
    """An array, sequences of different lengths, or `data` if it may read its rows on demand.

    Mapped arrays stay mapped.
    """
    length(data, name)
    library = type(data).__module__.partition(".")[0]
    with naming(name):
        if (rows := listed_sequences(data)) is not None:
            return Ragged.of(rows) if differ_in_length(rows) else on_host(rows)
        if isinstance(data, np.ndarray):
            refuse_masked(data)
            as_array(data[:1])
            return np.asarray(data)
        if library in ("pandas", "polars") and hasattr(data, "to_frame"):
            # A Series is read as a table is, since its booleans may be Python objects.
            return table_as_array(data.to_frame())[..., 0]
        whole = isinstance(data, list | range | Tensor) or library in _ARRAY_LIBRARIES
        return on_host(data) if whole else data


def rows_of(column: Array, rows: Array) -> Array:
    if (flags := column.flags).c_contiguous and flags.aligned:
        return as_array(column.take(rows, 0))  # faster, but it would copy any other array whole
    return as_array(column[rows])


def stacked(arrays: Sequence[Array], rows: Array, name: str) -> Array:
    for row, array in zip(rows, arrays):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"{name}, row {row}: expected shape {arrays[0].shape} like row {rows[0]}, "
                f"found {array.shape}"
            )
    return np.stack(arrays)
