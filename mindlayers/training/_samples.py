"""Users' data, in any of its forms, as rows that can be taken in batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core.frames import is_table, table_as_array
from mindlayers._core.tensor import Tensor, as_array, refuse_masked
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._module.module import Place
from mindlayers.training._tables import Tables

Columns = tuple[Array, ...]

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


def apply(function: Any, inputs: Any) -> Any:
    """Call a model on one input, a tuple of them, or a dict of them."""
    if isinstance(inputs, dict):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple) else function(inputs)


class Samples:
    """`size` rows. A batch is a flat tuple of columns: the inputs, and then the targets."""

    size: int
    names: list[str]
    input_count: int
    arrays: list[Array | None]  # each whole column, or None where rows are read on demand

    def _describe(self, inputs: Form, targets: Form, prefix: str, tables: Tables) -> None:
        self._inputs, self._targets, self._tables = inputs, targets, tables
        self._is_pair = inputs.keys is None and targets.keys is None
        self.names = inputs.names(f"{prefix}x")
        self.input_count = len(self.names)
        self.names += targets.names(f"{prefix}y")
        if isinstance(inputs.keys, tuple) and not all(isinstance(key, str) for key in inputs.keys):
            raise InputError(f"expected names as the keys of {prefix}x, found {inputs.keys!r:.60}")
        if not self.input_count:
            raise InputError(f"expected at least one array as {prefix}x, found none")

    def take(self, rows: Array) -> Columns:
        raise NotImplementedError

    def _read(self, value: Any, column: int, row: int) -> Array:
        """One row of one column. It is copied, as a data set may fill one buffer for every row."""
        try:
            if column < self.input_count and not isinstance(value, np.ndarray):
                place = self._inputs.places[column]
                value = self._tables.row_of_inputs(value, place, self.input_count)
            return _on_host(value).copy(order="K")
        except InputError as error:
            raise InputError(f"{self.names[column]}, row {row}: {error}") from None

    def find_not_finite(self, rows: Array) -> str | None:
        """The first of these rows that holds NaN or infinity, as in "row 3 of x"."""
        for name, column in zip(self.names, self.take(rows)):
            finite = np.isfinite(column).reshape(len(rows), -1).all(axis=1)
            if not finite.all():
                return f"row {rows[finite.argmin()]} of {name}"
        return None

    def take_targets(self, rows: Array) -> Columns:
        return self.take(rows)[self.input_count :]

    def split(self, columns: Sequence[Any]) -> tuple[Any, Any]:
        """Inputs and targets in the forms in which they were given."""
        count = self.input_count
        if self._is_pair:
            return columns[0], columns[1]
        return self._inputs.build(columns[:count]), self._targets.build(columns[count:])

    def weights_in(self, columns: Sequence[Any]) -> Any:
        """The weights of a batch's rows, or None if they have none."""
        return None

    def in_order(self, start: int, stop: int, batch_size: int) -> Iterator[Array]:
        for first in range(start, stop, batch_size):
            yield np.arange(first, min(first + batch_size, stop))


class _Parallel(Samples):
    """Inputs and targets that are each indexed by row."""

    def __init__(self, x: Any, y: Any, prefix: str, tables: Tables) -> None:
        targets, target_parts = (Form(0), []) if y is None else Form.of(y)
        if isinstance(x, list) and target_parts and _is_list_of_inputs(x, target_parts[0]):
            x = tuple(x)
        inputs, parts = Form.of(x)
        self._describe(inputs, targets, prefix, tables)
        with _naming(f"{prefix}x"):
            parts = tables.inputs(dict(zip(inputs.places, parts)))
        with _naming(f"{prefix}y"):
            target_parts = tables.targets(dict(zip(targets.places, target_parts)))
        self._columns = list(map(_column, parts + target_parts, self.names))
        self.size = len(self._columns[0])
        self.arrays = [c if isinstance(c, np.ndarray) else None for c in self._columns]
        for name, column in zip(self.names, self._columns):
            if len(column) != self.size:
                raise InputError(
                    f"expected {name} to have {self.size:,} rows like {self.names[0]}, "
                    f"found {len(column):,}"
                )

    def take(self, rows: Array) -> Columns:
        return self._take(rows, 0)

    def take_targets(self, rows: Array) -> Columns:
        return self._take(rows, self.input_count)

    def _take(self, rows: Array, first: int) -> Columns:
        batch = []
        for place, column in enumerate(self._columns[first:], first):
            if not isinstance(column, np.ndarray):
                read = [self._read(column[row], place, row) for row in rows.tolist()]
                batch.append(_stacked(read, rows, self.names[place]))
            elif (flags := column.flags).c_contiguous and flags.aligned:
                batch.append(as_array(column.take(rows, 0)))  # faster, but it would copy any other
            else:
                batch.append(as_array(column[rows]))
        return tuple(batch)


class _Pairs(Samples):
    """A data set whose items are `(x, y)`, or `(x1, x2, ..., y)`."""

    def __init__(self, items: Any, prefix: str, tables: Tables) -> None:
        self._items, self._prefix = items, prefix
        self.size = _length(items, f"{prefix}data")
        self._forms = self._item(0)[:2]
        self._describe(*self._forms, prefix, tables)
        self.arrays = [None] * len(self.names)

    def _item(self, row: int) -> tuple[Form, Form, list[Any]]:
        item = self._items[row]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(
                f"expected {self._prefix}targets as y, or data whose items are (input, target), "
                f"found {type(item).__name__} as item {row}"
            )
        inputs, parts = Form.of(item[0] if len(item) == 2 else tuple(item[:-1]))
        targets, target_parts = Form.of(item[-1])
        return inputs, targets, parts + target_parts

    def take(self, rows: Array) -> Columns:
        items = []
        for row in rows.tolist():
            inputs, targets, parts = self._item(row)
            if (inputs, targets) != self._forms:
                found = inputs.names("x") + targets.names("y")
                raise InputError(f"expected item {row} to hold {self.names}, found {found}")
            items.append([self._read(part, column, row) for column, part in enumerate(parts)])
        return tuple(_stacked(parts, rows, name) for name, parts in zip(self.names, zip(*items)))


def labelled(x: Any, y: Any, tables: Tables, prefix: str = "") -> Samples:
    """Inputs with targets: `y`, or else the last part of each item of `x`."""
    if y is not None:
        return _Parallel(x, y, prefix, tables)
    if (
        isinstance(x, Mapping | np.ndarray)
        or is_table(x)
        or (isinstance(x, tuple) and not all(isinstance(item, tuple | list) for item in x))
    ):
        raise InputError(
            f"expected {prefix}targets as y, or data whose items are (input, target), "
            "found only inputs"
        )
    return _Pairs(x, prefix, tables)


def unlabelled(x: Any, tables: Tables) -> Samples:
    return _Parallel(x, None, "", tables)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _is_list_of_inputs(x: list[Any], target: Any) -> bool:
    """Whether a list holds whole arrays, as in `fit([images, sizes], y)`, and not samples."""
    rows = (
        len(target) if hasattr(target, "__len__") and getattr(target, "shape", None) != () else None
    )
    return 0 < len(x) != rows and all(getattr(a, "shape", ())[:1] == (rows,) for a in x)


def _length(data: Any, name: str) -> int:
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


def _on_host(value: Any) -> Array:
    if isinstance(value, Tensor):
        value._refuse_to_lose_gradient("cutting it into batches")
    return value._host_view() if isinstance(value, Tensor) else to_host(as_array(value))


def _column(data: Any, name: str) -> Any:
    """A NumPy array, unless `data` may read its rows on demand. Mapped arrays stay mapped."""
    _length(data, name)
    library = type(data).__module__.partition(".")[0]
    with _naming(name):
        if isinstance(data, np.ndarray):
            refuse_masked(data)
            as_array(data[:1])
            return np.asarray(data)
        if library in ("pandas", "polars") and hasattr(data, "to_frame"):
            # A Series is read as a table is, since its booleans may be Python objects.
            return table_as_array(data.to_frame())[..., 0]
        whole = isinstance(data, list | range | Tensor) or library in _ARRAY_LIBRARIES
        return _on_host(data) if whole else data


def _stacked(arrays: Sequence[Array], rows: Array, name: str) -> Array:
    for row, array in zip(rows, arrays):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"{name}, row {row}: expected shape {arrays[0].shape} like row {rows[0]}, "
                f"found {array.shape}"
            )
    return np.stack(arrays)
