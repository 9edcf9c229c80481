"""Turns labels that are names into the numbers of a model's classes."""

from typing import Any

import numpy as np

from mindlayers import layers
from mindlayers._core.frames import is_table
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.labels import classes_of, plain_names
from mindlayers._layer.layer import Layer

OVER_CLASSES = (layers.CrossEntropyLoss, layers.NLLLoss)
YES_OR_NO = (layers.BCEWithLogitsLoss, layers.BCELoss)
OF_AMOUNTS = (layers.MSELoss, layers.L1Loss, layers.HuberLoss)


def as_labels(column: Any) -> Array | None:
    """A column that holds text or booleans, as an array of its cells. None for any other."""
    library = type(column).__module__.partition(".")[0]
    if is_table(column) and not isinstance(column, list | np.ndarray):
        if column.shape[1] != 1:
            return None
        only = column.iloc[:, 0] if library == "pandas" else column.columns[0]
        return as_labels(column[only] if isinstance(only, str) else only)
    if library not in ("pandas", "polars", "pyarrow") and not isinstance(column, list | np.ndarray):
        return None
    try:
        values = np.asarray(column)
    except (ValueError, TypeError, RuntimeError):  # it is refused when it is read as numbers
        return None
    if values.dtype.kind not in "OUSTb" or not values.ndim or np.ma.is_masked(column):
        return None
    if values.dtype.kind == "b":
        return values
    cells = np.array(column.to_pylist() if library == "pyarrow" else column, object)
    if not any(isinstance(cell, str | bytes | bool | np.bool_) for cell in cells.flat):
        return None
    return cells.astype(bool) if all(isinstance(c, bool | np.bool_) for c in cells.flat) else cells


def _name_of(cell: Any) -> str | bool | None:
    """The label in a cell, or None if there is none."""
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    cell = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell
    return str(cell) if isinstance(cell, str) and cell.strip() else None


class Labels:
    """Matches labels to a model's classes. With `records`, it sets any that are missing."""

    def __init__(self, model: Layer | None, loss: object, records: bool) -> None:
        self._model, self._loss, self._records = model, loss, records
        self._classes: list[Any] | None = None
        self._are_flags = False  # the labels are booleans
        self._are_new = False  # this call has set the classes
        self.are_names = False  # some labels have been matched to the classes

    @property
    def classes(self) -> list[Any] | None:
        if self._classes is None and self._model is not None:
            self._classes = plain_names(classes_of(self._model))
            if not isinstance(self._classes, list | None):
                found = f"{self._classes!r:.60}"
                raise SettingError(f'expected a list as metadata["classes"], found {found}')
        return self._classes

    def learn(self, cells: Array, name: str) -> None:
        """Take the sorted labels as the classes, unless the model has some."""
        if isinstance(self._loss, OF_AMOUNTS):
            raise InputError(
                f"{name}: {self._loss._describe()} takes numbers, found {cells.flat[0]!r:.40}. For "
                "classes use CrossEntropyLoss; for numbers that are written as text, convert them"
            )
        self.are_names = True
        if self.classes is not None:
            return
        if not self._records:
            raise InputError(
                f"{name}: the labels are names, such as {cells.flat[0]!r:.40}, but the model has "
                'no metadata["classes"]. Set that to the names, in the order of its outputs'
            )
        names = {_name_of(cell) for cell in cells.flat} - {None}
        self._record([False, True] if names <= {False, True} else sorted(names, key=str))

    def _record(self, classes: list[Any]) -> None:
        self._classes, self._are_new = classes, True
        if self._model is not None:
            self._model.metadata["classes"] = list(classes)

    def of_booleans(self, flags: Array) -> Array:
        """Read boolean labels. If each row has one, they are the classes False and True."""
        if flags.size != len(flags) or not isinstance(self._loss, OVER_CLASSES + YES_OR_NO):
            return flags
        if self.classes is None and self._records:
            self._record([False, True])
        names = [str(name).lower() for name in self.classes or ()]
        if sorted(names) == ["false", "true"]:
            self.are_names = self._are_flags = True
        return ~flags if names == ["true", "false"] else flags

    def of_whole_floats(self, column: Any) -> Any:
        """Class numbers such as 2.0, which readers of text files give, as integers."""
        if not isinstance(self._loss, OVER_CLASSES) or not isinstance(column, np.ndarray):
            return column
        if column.ndim != 1 or column.dtype.kind != "f":
            return column
        with np.errstate(invalid="ignore"):
            whole = column.astype(np.int64)
        return whole if np.array_equal(whole, column) else column

    def numbers(self, cells: Array, name: str, rows: Array) -> Array:
        """The number of each label's class. `rows` says which row each label belongs to."""
        known = {str(label): number for number, label in enumerate(self.classes or ())}
        names = list(map(_name_of, cells.flat))
        found = np.array([-1 if n is None else known.get(str(n), -1) for n in names], np.int64)
        if found.size and found.min() < 0:
            index = int(found.argmin())
            where = f"{name}, row {rows[index * len(rows) // found.size]}"
            if names[index] is None:
                raise InputError(
                    f"{where}: expected the name of a class, found {cells.flat[index]!r:.40}. Fill "
                    "in the missing label, or leave the row out"
                )
            raise InputError(
                f"{where}: the label {names[index]!r:.60} is not among the model's classes, "
                f'{self.classes!r:.200}. Correct it, or set metadata["classes"] and give the '
                "model a head with an output for each"
            )
        dtype = np.float32 if isinstance(self._loss, YES_OR_NO) else np.int64
        return found.reshape(cells.shape).astype(dtype, copy=False)

    def check_head(self, outputs: Any, targets: Any) -> None:
        """Refuse a model whose outputs are not one for each class, or one for two classes."""
        if not self.are_names or not isinstance(outputs, Tensor) or not hasattr(targets, "ndim"):
            return
        count, widths = len(self.classes or ()), outputs.shape[1:] or (1,)
        if count < 2:
            raise InputError(
                f"expected labels of two classes or more, found only {self.classes}. If other "
                'rows have more, list them all in the model\'s metadata["classes"]'
            )
        is_single = count == 2 and outputs.size == targets.size
        if self._are_flags and not is_single and count not in (widths[0], widths[-1]):
            if self._are_new and self._model is not None:  # they are just the numbers 0 and 1
                self._model.metadata.pop("classes", None)
            return
        if isinstance(self._loss, YES_OR_NO) and not is_single:
            raise InputError(
                f"{self._loss._describe()} takes one output for two classes, found {widths[-1]} "
                f"for {self.classes!r:.200}. Use CrossEntropyLoss, with an output for each class"
            )
        if not is_single and count not in (widths[0], widths[-1]):
            raise InputError(
                f"expected an output for each of the {count} classes {self.classes!r:.200}, but "
                f"the model gives {widths[-1]}. End it with a layer such as Linear(..., {count})"
            )
