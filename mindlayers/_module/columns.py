"""Matches the columns of a table to those that a model records in `metadata["columns"]`.

The entry is a list of names for a model that takes one table. For a model that takes several, it
is a dict from the name of each input to such a list.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mindlayers._core.frames import (
    column_names,
    find_columns,
    is_labelled_row,
    is_table,
    table_as_array,
)
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._module.module import Module, Place
from mindlayers._module.walk import layers_in


def input_name(layer: Module, place: Place) -> str:
    """The name under which `metadata["columns"]` lists the layer's input at this place."""
    if isinstance(place, str):
        return place
    names = layer._positional_inputs()
    return names[place] if place < len(names) else str(place)


def expected_columns(layer: Module, place: Place = 0, only_table: bool = True) -> list[str] | None:
    """The columns that this input must have, as recorded by the layer or by a child that gets it.

    A plain list in the metadata describes the only table of a call, or else its first input.
    """
    recorded = layer._metadata.get("columns")
    if isinstance(recorded, Mapping):
        recorded = recorded.get(input_name(layer, place))
    elif not only_table and input_name(layer, place) != input_name(layer, 0):
        recorded = None
    if recorded is not None:
        return _checked_names(recorded)
    inner = (expected_columns(part, where, False) for part, where in layer._layers_fed(place))
    choices = {tuple(names) for names in inner if names is not None}
    if len(choices) > 1:
        first, second, *_ = sorted(choices)
        raise InputError(
            f"its parts read one input as the columns {list(first)!r:.100} and as "
            f"{list(second)!r:.100}: give each part an input of its own"
        )
    return list(choices.pop()) if choices else None


def _checked_names(recorded: Any) -> list[str]:
    names = recorded.tolist() if hasattr(recorded, "tolist") else recorded
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | int) for n in names):
        raise SettingError(
            f'expected a list of names as metadata["columns"], found {recorded!r:.60}'
        )
    return [str(name) for name in names]


def column_inputs(layer: Module) -> list[str]:
    """The names of a model's inputs, if it has several and each is one column of a table."""
    declared = layer._declared_inputs() or ()
    is_column = (x._shape is not None and x._shape[1:] == (1,) for x in declared)
    if len(declared) < 2 or not all(is_column) or "columns" in layer._metadata:
        return []
    return list(layer._positional_inputs())


def with_tables_read(
    layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call, with each table turned into an array in the layer's order."""
    if len(args) == 1 and not kwargs and isinstance(args[0], tuple | dict):
        bundle = args[0]  # a Graph also takes all its inputs as one tuple or dict
        if isinstance(bundle, dict) and any(map(_has_labels, bundle.values())):
            return (with_tables_read(layer, (), bundle)[1],), kwargs
        if isinstance(bundle, tuple) and any(map(_has_labels, bundle)):
            return (with_tables_read(layer, bundle, {})[0],), kwargs
    is_one_table = len(args) == 1 and not kwargs and _has_labels(args[0]) and column_names(args[0])
    if is_one_table and (names := column_inputs(layer)):
        return tuple(table_as_array(args[0], [name]) for name in names), kwargs
    given: dict[Place, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    tables = [place for place, value in given.items() if _has_labels(value)]
    if not tables:
        return args, kwargs
    only_table = sum(is_table(given[place]) for place in tables) <= 1
    for place in tables:
        alone = only_table and (not is_labelled_row(given[place]) or len(given) == 1)
        given[place] = read_table(layer, given[place], place, alone)
    return tuple(given[i] for i in range(len(args))), {name: given[name] for name in kwargs}


def _has_labels(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.names is not None
    if type(value) is list and value and type(value[0]) is not list and is_table(value[0]):
        return True
    return not isinstance(value, Tensor) and (is_table(value) or is_labelled_row(value))


def read_table(layer: Module, table: Any, place: Place = 0, only_table: bool = True) -> Any:
    """A table, or one labelled row, as the array that the layer takes at this place."""
    if type(table) is list and not is_table(table):  # a batch whose samples are tables
        return np.stack([read_table(layer, sample, place, only_table) for sample in table])
    wanted = expected_columns(layer, place, only_table)
    if is_labelled_row(table):
        return table if wanted is None else table_as_array(table.to_frame().T, wanted)[0]
    if wanted is None and (names := column_names(table)) is not None:
        refuse_other_order(layer, names)
    return table_as_array(table, wanted)


def refuse_other_order(layer: Module, names: list[str]) -> None:
    """Refuse a table if a layer inside the model records its columns in another order.

    The code in between may use the columns by position, so they cannot be reordered for it.
    """
    for part, known in _inner_columns(layer):
        positions: list[int] = []
        with suppress(InputError):
            positions = find_columns(known, names)
        if positions != sorted(positions):
            raise InputError(
                f"{part._describe()} inside it takes the columns in the order {known!r:.200}, "
                f"and the table has {names!r:.200}: list the columns that the whole model takes "
                'in its metadata["columns"]'
            )


def _inner_columns(layer: Module) -> Iterator[tuple[Module, list[str]]]:
    for part in layers_in(layer)[1:]:
        recorded = part._metadata.get("columns")
        for names in recorded.values() if isinstance(recorded, Mapping) else [recorded]:
            if names is not None:
                yield part, _checked_names(names)
