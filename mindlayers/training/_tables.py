"""Matches tables of inputs and targets to a model by the names of their columns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mindlayers._core.frames import (
    column_names,
    comparable_name,
    find_columns,
    is_labelled_row,
    is_table,
    table_as_array,
)
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.columns import expected_columns, input_name, read_table
from mindlayers._module.module import Place


class Tables:
    """Reads tables for a model, or in their own order if there is none.

    With `records`, names that the model lacks go into its `metadata`: those of the inputs as
    "columns", and those of several targets as "target_columns".
    """

    def __init__(self, model: Layer | None, records: bool = False) -> None:
        self._model, self._records = model, records

    def inputs(self, given: Mapping[Place, Any], count: int) -> list[Any]:
        """Some of the model's `count` inputs, with each table as an array."""
        only_table = len(given) == count and sum(map(is_table, given.values())) <= 1
        return [self._input(v, place, only_table, count) for place, v in given.items()]

    def row_of_inputs(self, value: Any, place: Place, inputs: int) -> Any:
        """One input of one item of a data set, which may be a row of a pandas frame."""
        if self._model is None or not is_labelled_row(value):
            return value
        return read_table(self._model, value, place, inputs == 1)

    def _input(self, value: Any, place: Place, only_table: bool, inputs: int) -> Any:
        model = self._model
        if model is None or not is_table(value):
            return table_as_array(value) if is_table(value) else value
        array, names = read_table(model, value, place, only_table), column_names(value)
        if self._records and names and expected_columns(model, place, only_table) is None:
            find_columns(names, names)  # refuses a name that is used twice
            known = model.metadata.get("columns") or {}
            known = known if isinstance(known, Mapping) else {input_name(model, 0): known}
            by_input = {**known, input_name(model, place): names}
            model.metadata["columns"] = names if inputs == 1 else by_input
        return array

    def targets(self, given: Mapping[Place, Any]) -> list[Any]:
        """The targets, with each table as an array."""
        keys = [str(place) if len(given) > 1 else None for place in given]
        return [self._target(v, k) if is_table(v) else v for k, v in zip(keys, given.values())]

    def _target(self, table: Any, key: str | None) -> Any:
        model, names = self._model, column_names(table)
        if model is None or names is None:
            return table_as_array(table)
        recorded = model.metadata.get("target_columns")
        by_key = recorded if isinstance(recorded, Mapping) else {}
        wanted = by_key.get(key) if key is not None or by_key else recorded
        if wanted is not None and not _is_list_of_names(wanted):
            raise SettingError(
                f'expected a list of names as metadata["target_columns"], found {wanted!r:.60}'
            )
        # Targets with none of the known names are a new task, as in fine-tuning.
        if wanted is None or (self._records and not _similar(wanted) & _similar(names)):
            # An autoencoder's targets are its inputs, and one-hot targets are the classes.
            orders: Iterator[Any] = map(model.metadata.get, ("columns", "classes"))
            same = (o for o in orders if _is_list_of_names(o) and _similar(o) == _similar(names))
            wanted = list(next(same, names))
            if self._records and (len(wanted) > 1 or recorded is not None):
                model.metadata["target_columns"] = (
                    wanted if key is None else {**by_key, key: wanted}
                )
        return table_as_array(table, None if len(wanted) == len(names) == 1 else wanted)


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _similar(names: Any) -> set[str]:
    return set(map(comparable_name, names))


@contextmanager
def metadata_kept_on_failure(model: Layer) -> Iterator[None]:
    """Undo the block's changes to the model's metadata if it raises."""
    earlier = dict(model.metadata)
    try:
        yield
    except BaseException:
        model.metadata.clear()
        model.metadata.update(earlier)
        raise
