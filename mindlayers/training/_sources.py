"""Where rows come from: columns side by side, or a data set whose items are whole rows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mindlayers._core.frames import column_names, is_table
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers._module import masks
from mindlayers._module.columns import input_name
from mindlayers._module.module import Place
from mindlayers._module.ragged import Ragged, is_sequence, listed_sequences
from mindlayers._module.raw_input import RawInput, RawRows, encode
from mindlayers._module.raw_routes import is_one_raw_input, reaches_users_code, reader_for
from mindlayers.layers import CTCLoss
from mindlayers.training._columns import Form, length, naming, numbers, on_host, rows_of, stacked
from mindlayers.training._items import ends_in_weights
from mindlayers.training._labels import OVER_CLASSES, Labels, as_labels
from mindlayers.training._named_outputs import LossPerOutput
from mindlayers.training._tables import Tables
from mindlayers.training._tokens import scores_tokens


class Reading:
    """The model and loss that data is read for. `records` lets it store columns and classes."""

    def __init__(self, model: Layer | None, loss: Layer | None = None, records: bool = False):
        self.model, self.loss, self.records = model, loss, records
        self.tables, self.labels = Tables(model, records), Labels(model, loss, records)
        self.one_hot: set[int] = set()  # the places of integer targets that are one-hot rows
        self.expects_lengths = False  # the rows are one batch, and others may differ in length

    def form_of_inputs(self, x: Any) -> tuple[Form, list[Any]]:
        is_bundle = self.model is not None and isinstance(x, tuple | Mapping)
        return (Form(None), [x]) if is_bundle and is_one_raw_input(self.model, x) else Form.of(x)  # type: ignore[arg-type]

    def reader(self, place: Place, value: Any) -> RawInput | None:
        """The layer that encodes this input, if it is raw."""
        return None if self.model is None else reader_for(self.model, place, value)


class Source:
    """`size` rows of inputs and then targets. Each of these is known by its place in `names`."""

    size: int
    columns: list[Any]  # an array, `Ragged` or `RawRows`; or what gives `[row]` on demand

    def __init__(self, inputs: Form, targets: Form, prefix: str, reading: Reading) -> None:
        self.inputs, self.targets, self.reading = inputs, targets, reading
        self.names = inputs.names(f"{prefix}x")
        self.input_count = len(self.names)
        self.names += targets.names(f"{prefix}y")
        if isinstance(inputs.keys, tuple) and not all(isinstance(key, str) for key in inputs.keys):
            raise InputError(f"expected names as the keys of {prefix}x, found {inputs.keys!r:.60}")
        if not self.input_count:
            raise InputError(f"expected at least one array as {prefix}x, found none")
        self.readers: dict[int, RawInput] = {}  # of the raw inputs that are encoded by the batch
        self.are_tokens = False  # whether the targets label each token of a converted model
        self.sequences: list[int] = []  # the input that is padded, and the targets of its steps
        self._named: int | None = None  # the target whose labels are names
        self._flags: int | None = None  # the target of booleans that are read on demand

    def read(self, rows: Array, first: int = 0) -> list[Any]:
        """These rows of each column from `first` on, as arrays, or `Ragged` for sequences."""
        return [self._taken(place, rows) for place in range(first, len(self.names))]

    def _taken(self, place: int, rows: Array) -> Any:
        column = self.columns[place]
        if isinstance(column, np.ndarray):
            taken = rows_of(column, rows)
            return Ragged.of(taken) if place in self.sequences else taken
        if isinstance(column, Ragged):
            return column.take(rows)
        if isinstance(column, RawRows):
            with naming(self.names[place]):
                return column.take(rows)
        return self._joined(place, [self._cell(column[r], place, r) for r in rows.tolist()], rows)

    def _cell(self, value: Any, place: int, row: int) -> Any:
        """One row of one column. It is copied, as a data set may fill one buffer for every row."""
        if place in self.readers or place == self._named:
            return value
        try:
            if place < self.input_count and not isinstance(value, np.ndarray):
                where = self.inputs.places[place]
                value = self.reading.tables.row_of_inputs(value, where, self.input_count)
            return on_host(value).copy(order="K")
        except InputError as error:
            raise InputError(f"{self.names[place]}, row {row}: {error}") from None

    def _joined(self, place: int, cells: Sequence[Any], rows: Array) -> Any:
        name = self.names[place]
        if place == self._named:
            return self._numbered(place, *_end_to_end(cells, place in self.sequences), rows)
        if place in self.readers:
            with naming(name):
                return encode(self.readers[place], list(cells))
        if place in self.sequences:
            with naming(name):
                return Ragged.of(cells, rows.tolist())
        joined = stacked(cells, rows, name)
        if place == self._flags:
            return self.reading.labels.of_booleans(joined)
        return joined if place < self.input_count else self.reading.labels.of_whole_floats(joined)

    def _numbered(self, place: int, cells: Array, lengths: Array | None, rows: Array) -> Any:
        rows = rows if lengths is None else np.repeat(rows, lengths)
        found = self.reading.labels.numbers(cells, self.names[place], rows)
        return found if lengths is None else Ragged(found, lengths)

    def _learn_names(self, place: int, cells: Array) -> None:
        if self._named is not None:
            raise InputError(
                f"{self.names[self._named]} and {self.names[place]} both hold names, but a model "
                "has one list of classes: give all but one of them as numbers"
            )
        self._named = place
        self.reading.labels.learn(cells, self.names[place])

    def _row(self, row: int, places: Sequence[int]) -> list[Any]:
        """Some values of a row as the user's data gives them."""
        return [self.columns[place][row] for place in places]

    def _study_rows(self, places: Sequence[int], first: Sequence[Any]) -> None:
        """Find raw inputs and labels among the columns that are read on demand, from one row."""
        for place, value in zip(places, first):
            if place < self.input_count:
                is_numeric = not isinstance(value, str) and np.isscalar(value)
                where = self.inputs.places[place]
                reader = None if is_numeric else self.reading.reader(where, _as_batch(value))
                self.readers |= {} if reader is None else {place: reader}
            elif (cells := as_labels([value])) is not None and cells.dtype != bool:
                every = [self._row(row, [place])[0] for row in range(self.size)]
                self._learn_names(place, _end_to_end(every, is_sequence(value))[0])
            elif cells is not None and len(self.names) == self.input_count + 1:
                self._flags = place
                self.reading.labels.of_booleans(cells)

    def _find_sequences(self, listed: Sequence[int]) -> None:
        """Decide which columns are sequences. Those in `listed` were given as lists of them."""
        model, lead = self.reading.model, self._first_input()
        ragged = [place for place, column in enumerate(self.columns) if isinstance(column, Ragged)]
        if lead is not None and model is not None and lead not in self.readers:
            targets = range(self.input_count, len(self.names))
            if lead in ragged and not masks.takes_steps(model):
                with naming(self.names[lead]):
                    raise masks.would_mix_padding(masks.in_order(model)[0])
            if lead in ragged or masks.reads_sequences(model):
                self.sequences = self._sequences_among([lead, *targets], listed)
        if model is not None and not self.sequences and len(self.names) == self.input_count + 1:
            loss = self.reading.loss
            is_over_classes = isinstance(loss, OVER_CLASSES) and self._has_rows_of_labels()
            self.are_tokens = is_over_classes and scores_tokens(model)
            if self.are_tokens or isinstance(loss, CTCLoss):
                ragged = [place for place in ragged if place < self.input_count]
        for place in ragged if model is not None else ():
            if place not in self.sequences:
                self._refuse_lengths(place, lead)

    def _has_rows_of_labels(self) -> bool:
        """Whether each sample's target is a row of class numbers or names."""
        column = self.columns[self.input_count]
        row = column.steps if isinstance(column, Ragged) else self._row(0, [self.input_count])[0]
        return np.ndim(row) == 1 and (self._named is not None or on_host(row).dtype.kind in "iu")

    def _first_input(self) -> int | None:
        """The column that is the model's first input, which alone can be padded."""
        if not isinstance(self.inputs.keys, tuple) or self.reading.model is None:
            return 0
        name = input_name(self.reading.model, 0)
        return self.inputs.keys.index(name) if name in self.inputs.keys else None

    def _sequences_among(self, places: list[int], listed: Sequence[int]) -> list[int]:
        model, lead = self.reading.model, places[0]
        assert model is not None
        given = [input_name(model, place) for place in self.inputs.places]
        if {masks.MASK, masks.LENGTHS, masks.PADDING} & {*given}:
            return []  # the user has padded them
        own, *others = self._lengths(places)
        if own is None:
            return []
        matching = [p for p, n in zip(places[1:], others) if n is not None and (n == own).all()]
        if own.min() < own.max():
            return [lead, *matching]
        expects_lengths = lead in listed and self.reading.expects_lengths
        if not masks.keeps_steps(model):
            return [lead] if expects_lengths else []
        # With one length, only the model or the loss shows whether targets are for steps.
        is_built_in = not any(layer._is_custom for layer in masks.in_order(model))
        per_step = [
            place
            for place in matching
            if (expects_lengths and is_built_in and place in listed) or self._labels_steps(place)
        ]
        is_asked = masks.needs_mask(model) and (lead in listed or self.columns[lead] is None)
        return [lead, *per_step] if per_step or expects_lengths or is_asked else []

    def _labels_steps(self, place: int) -> bool:
        """Whether a target is a class for each step, which a loss would take as an image's."""
        model, labels = self.reading.model, self._row(0, [place])[0]
        assert model is not None
        is_label = place == self._named or on_host(labels).dtype.kind in "iu"
        if not isinstance(self.reading.loss, OVER_CLASSES) or not is_label or np.ndim(labels) != 1:
            return False
        last = masks.in_order(model)[-1]  # any other may put the classes on the second axis
        return not masks.is_opaque(last) or masks.needs_mask(model)

    def _lengths(self, places: Sequence[int]) -> list[Array | None]:
        """For each column, the length of every row, or None if its rows are no sequences."""
        found: dict[int, Any] = {}
        for place in places:
            if isinstance(column := self.columns[place], Ragged):
                found[place] = column.lengths
            elif isinstance(column, np.ndarray):
                found[place] = np.full(self.size, column.shape[1]) if column.ndim > 1 else None
        if unread := [place for place in places if place not in found]:
            rows = (self._row(row, unread) for row in range(self.size))
            counts = np.array([[len(v) if is_sequence(v) else -1 for v in row] for row in rows])
            found |= {p: None if c.min() < 0 else c for p, c in zip(unread, counts.T)}
        return [found[place] for place in places]

    def _refuse_lengths(self, place: int, lead: int | None) -> None:
        name, lengths = self.names[place], self.columns[place].lengths
        if place < self.input_count:
            raise InputError(
                f"{name}: its rows differ in length, but only a model's first input is padded, and "
                "only if no mask or lengths are given: pad them yourself"
            )
        steps = None if lead is None or lead in self.readers else self._lengths([lead])[0]
        if steps is None or np.array_equal(steps, lengths):
            raise InputError(
                f"{name}: its rows differ in length, but no input has sequences of those lengths"
            )
        row = int((steps != lengths).argmax())
        raise InputError(
            f"{name}, row {row}: expected a target for each of its {steps[row]} steps, "
            f"found {lengths[row]}"
        )

    def contents(self) -> Iterator[Any]:
        """What tells this data from other data, among the columns that are not plain arrays."""
        for place, column in enumerate(self.columns):
            if isinstance(column, Ragged):
                yield from (column.lengths, column.steps)
            elif isinstance(column, RawRows):
                paths = (s for s in column.samples if isinstance(s, str | os.PathLike))
                is_text = self.readers[place]._raw_kind == "text"
                yield list(map(str if is_text else os.path.basename, paths))  # folders may move


class Parallel(Source):
    """Inputs and targets that are each indexed by row."""

    def __init__(self, x: Any, y: Any, prefix: str, reading: Reading) -> None:
        if isinstance(reading.loss, LossPerOutput) and is_table(y):
            y = _by_output(y, list(reading.loss.losses))
        targets, target_parts = (Form(0), []) if y is None else Form.of(y)
        if isinstance(y, tuple) and y and isinstance(y[0], str):
            targets, target_parts = Form(None), [list(y)]
        if isinstance(x, list) and target_parts and _is_list_of_inputs(x, target_parts[0]):
            x = tuple(x)
        inputs, parts = reading.form_of_inputs(x)
        super().__init__(inputs, targets, prefix, reading)
        given = parts + target_parts
        self.columns = self._input_columns(parts, prefix) + self._target_columns(
            target_parts, prefix
        )
        self.size = len(self.columns[0])
        for name, column in zip(self.names, self.columns):
            if len(column) != self.size or not self.size:
                raise InputError(
                    f"expected {name} to have {self.size:,} rows like {self.names[0]}, "
                    f"found {len(column):,}"
                    if self.size
                    else f"expected {name} to have at least one row, found it empty"
                )
        held = np.ndarray | Ragged | RawRows
        unread = [place for place, c in enumerate(self.columns) if not isinstance(c, held)]
        self._study_rows(unread, self._row(0, unread))
        self._find_sequences([p for p, part in enumerate(given) if listed_sequences(part)])

    def _input_columns(self, parts: list[Any], prefix: str) -> list[Any]:
        reading, raw, plain = self.reading, {}, {}
        for place, (where, part) in enumerate(zip(self.inputs.places, parts)):
            if (reader := reading.reader(where, part)) is None or _is_read_on_demand(part):
                plain[where] = part
                continue
            with naming(self.names[place]):
                rows = RawRows(reader, part)
            raw[where] = rows if rows.encoded is None else rows.encoded
            self.readers |= {place: reader} if rows.encoded is None else {}
        try:
            with naming(f"{prefix}x"):
                plain = dict(zip(plain, reading.tables.inputs(plain, len(parts))))
            places = zip(self.inputs.places, self.names)
            return [raw[at] if at in raw else numbers(plain[at], name) for at, name in places]
        except InputError as error:
            if reading.model is None or not any(
                reaches_users_code(reading.model, p) for p in plain
            ):
                raise
            raise InputError(
                f"{error}. For training, a forward must pass raw input on unchanged to one layer: "
                "give each such layer an input of its own"
            ) from None

    def _target_columns(self, parts: list[Any], prefix: str) -> list[Any]:
        labelled = [self._labels(part, place) for place, part in enumerate(parts, self.input_count)]
        parts = [part if found is None else found for part, found in zip(parts, labelled)]
        with naming(f"{prefix}y"):
            parts = self.reading.tables.targets(dict(zip(self.targets.places, parts)))
        names = self.names[self.input_count :]
        found = [p if isinstance(p, Ragged) else numbers(p, name) for p, name in zip(parts, names)]
        return list(map(self.reading.labels.of_whole_floats, found))

    def _labels(self, part: Any, place: int) -> Any:
        """A column of names or booleans as numbers. None for any other column."""
        lengths, rows = None, listed_sequences(part)
        if rows is not None and len({*map(len, rows)}) > 1:
            if not any(len(row) and isinstance(row[0], str) for row in rows):
                return None
            cells, lengths = _end_to_end(rows, True)
        elif (found := as_labels(part if rows is None else rows)) is None:
            return None
        else:
            cells = found
        if cells.dtype == bool:
            is_alone = len(self.names) == self.input_count + 1 and len(cells)
            flags = self.reading.labels.of_booleans(cells) if is_alone else cells
            keeps_axis = is_table(part) and not isinstance(self.reading.loss, OVER_CLASSES)
            return flags[:, None] if keeps_axis and flags.ndim == 1 else flags
        cells = cells[:, 0] if cells.shape[1:] == (1,) and rows is None else cells
        self._learn_names(place, cells)
        count = len(cells if lengths is None else lengths)
        return self._numbered(place, cells, lengths, np.arange(count))


def _by_output(table: Any, outputs: list[str]) -> Any:
    """A table of targets as a dict of its columns, if they are named after the outputs."""
    if isinstance(table, list) or {*(column_names(table) or ())} != {*outputs}:
        return table
    return {name: table[name] for name in outputs}


class Items(Source):
    """A data set whose items are `(x, y)`, `(x, y, weight)` or `(x1, x2, ..., y)`.

    A batch reads each item once.
    """

    def __init__(self, items: Any, prefix: str, reading: Reading) -> None:
        self._items, self._prefix, self.reading = items, prefix, reading
        self.size = length(items, f"{prefix}data")
        self.has_weights: bool | None = None  # the first item tells
        inputs, targets, first = self._item(0)
        super().__init__(inputs, targets, prefix, reading)
        self.columns = [None] * len(self.names)
        self._study_rows(range(len(first)), first)
        self._find_sequences([])

    def _item(self, row: int) -> tuple[Form, Form, list[Any]]:
        item = self._items[row]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(
                f"expected {self._prefix}targets as y, or data whose items are (input, target), "
                f"found {type(item).__name__} as item {row}"
            )
        if self.has_weights is None:
            self.has_weights = ends_in_weights(item, self.reading.model, is_batch=False)
        if self.has_weights and len(item) != 3:
            raise InputError(f"expected item {row} to be (input, target, weight) like the first")
        item = item[:2] if self.has_weights else item
        x = item[0] if len(item) == 2 else tuple(item[:-1])
        inputs, parts = self.reading.form_of_inputs(x)
        targets, target_parts = Form.of(item[-1])
        return inputs, targets, parts + target_parts

    def weights(self) -> Array:
        """The weight of every item."""
        rows, name = np.arange(self.size), f"{self._prefix}sample_weight"
        with naming(name):
            cells = [on_host(self._items[row][-1]).copy() for row in rows.tolist()]
        return stacked(cells, rows, name)

    def _row(self, row: int, places: Sequence[int]) -> list[Any]:
        inputs, targets, parts = self._item(row)
        if (inputs, targets) != (self.inputs, self.targets):
            found = inputs.names("x") + targets.names("y")
            raise InputError(f"expected item {row} to hold {self.names}, found {found}")
        return [parts[place] for place in places]

    def read(self, rows: Array, first: int = 0) -> list[Any]:
        # Inputs of numbers are read in any case, so a scan of the labels checks their shapes too.
        places = [p for p in range(len(self.names)) if p >= first or p not in self.readers]
        items = [
            [self._cell(value, place, row) for place, value in zip(places, self._row(row, places))]
            for row in rows.tolist()
        ]
        joined = [self._joined(place, cells, rows) for place, cells in zip(places, zip(*items))]
        return joined[first - len(self.names) :]


def _end_to_end(cells: Sequence[Any], are_sequences: bool) -> tuple[Array, Array | None]:
    """Labels as one array. If each row has several, their numbers come too."""
    if not are_sequences:
        return np.array(cells, object), None
    lengths = np.array(list(map(len, cells)), np.int64)
    return np.array([label for row in cells for label in row], object), lengths


def _as_batch(value: Any) -> Any:
    """One sample as a batch of one. An array of numbers stays one, which shows it is encoded."""
    return value if hasattr(value, "shape") and not hasattr(value, "index") else [value]


def _is_read_on_demand(part: Any) -> bool:
    """Whether a column is the user's own object, which gives one sample at a time."""
    is_plain = isinstance(part, Sequence | Mapping | np.ndarray) or hasattr(part, "shape")
    library = type(part).__module__.partition(".")[0]
    return not is_plain and library != "pyarrow" and hasattr(part, "__getitem__")


def _is_list_of_inputs(x: list[Any], target: Any) -> bool:
    """Whether a list holds whole arrays, as in `fit([images, sizes], y)`, and not samples."""
    rows = (
        len(target) if hasattr(target, "__len__") and getattr(target, "shape", None) != () else None
    )
    return 0 < len(x) != rows and all(getattr(a, "shape", ())[:1] == (rows,) for a in x)
