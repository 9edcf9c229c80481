"""A model's inputs from files, in the shapes that it takes."""

import codecs
import inspect
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

from mindlayers import Graph, Layer
from mindlayers._cli import arrays, workbooks
from mindlayers._cli.cells import read_lines
from mindlayers._cli.choice import Kept, TableOptions, Wanted
from mindlayers._cli.containers import opened, parquet_parts
from mindlayers._cli.pictures import Pictures
from mindlayers._cli.raw_samples import RawSamples, Rows, Texts
from mindlayers._cli.spool import blocks, spooled
from mindlayers._cli.tables import read_table
from mindlayers._cli.typed_tables import (
    PARQUET_START,
    Parts,
    keep_named,
    parquet_blocks,
    read_parquet,
)
from mindlayers._core.frames import comparable_name
from mindlayers._errors import FormatError, InputError, SettingError
from mindlayers._ir.dims import Shape, known
from mindlayers._layer.sequential import entry_of
from mindlayers._module.columns import (
    column_inputs,
    expected_columns,
    input_name,
    refuse_other_order,
)
from mindlayers._module.module import Place
from mindlayers._module.picture_files import is_picture
from mindlayers._module.raw_routes import raw_reader
from mindlayers.layers import Columns
from mindlayers.serialization.errors import naming_file

_CHUNK = 1 << 16


def _declared_shapes(model: Layer) -> dict[str, Shape | None]:
    """The inputs that the model needs, with their shapes where it tells them."""
    entry = entry_of(model)
    if isinstance(entry, Graph):
        return {name: shape for name, shape, _ in entry.program.inputs}
    named = inspect.signature(entry.forward).parameters.values()
    return {
        p.name: None for p in named if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    }


class Inputs:
    """A model's positional and named inputs. Each is an array, or is read by slices of rows.

    `options` has an entry for each path that `read` is given.
    """

    def __init__(
        self,
        model: Layer,
        options: Mapping[str, TableOptions],
        picked: Sequence[str] | None,
        sample: Shape | None,
        kept: Kept,
    ) -> None:
        self.args: list[Any] = []
        self.named: dict[str, Any] = {}
        self.has_table = False
        self.csv_files: set[str] = set()
        self.workbooks: set[str] = set()
        self.kept = kept
        self._raw: dict[str, RawSamples] = {}  # by the input's name
        self._model, self._options, self._picked, self._sample = model, options, picked, sample
        self._declared = _declared_shapes(model)
        self._column_inputs: list[str] = []  # those that one table gives, a column to each
        self._first_names: list[str] | None = None  # of the first table, where tables are joined

    def read(self, paths: Sequence[str]) -> None:
        """Read the files in order. Several files for a model of one input are joined."""
        self._column_inputs = column_inputs(self._model) if len(paths) == 1 else []
        if all(map(is_picture, paths)):
            self.args.append(Pictures(paths, self._model, self._sample))
        elif getattr(raw_reader(self._model, 0), "_raw_kind", None) == "audio":
            self.args.append(clips := self._raw_samples(0))
            assert isinstance(clips, Texts)  # the reader takes each path as a tokenizer does a text
            clips.add_lines(iter(paths), TableOptions())
        else:
            for path in paths:
                with naming_file(path, "read"):
                    self._read_input(path)
        if not all(map(len, self._raw.values())):
            raise FormatError(f"{paths[0]}: expected samples, found none")
        if self.kept.picked and not len(self.kept.rows):
            raise SettingError(f"{paths[0]}: --keep needs a table, and this file is not one")
        if self._picked and not (self.has_table or self._raw):
            raise SettingError(f"{paths[0]}: --columns needs a table, and this is a plain array")
        for x in self.args:
            if self._sample and x.shape[1:] != self._sample:
                raise InputError(
                    f"--shape: expected samples of {self._sample}, found an array of {x.shape}"
                )
        for raw in self._raw.values():
            raw.warn()
        if len(self._declared) == 1 and len(self.args) == len(paths) > 1:
            self.args = [_joined(self.args, paths, lone_rows=self._shape(0) is None)]

    def _read_input(self, path: str) -> None:
        if is_picture(path):
            raise FormatError(
                "pictures cannot be mixed with other inputs; run the command for each kind"
            )
        raw = self._raw_samples(self._next_place)
        if os.path.isdir(path):
            self._add_parquet(self._next_place, raw, parquet_parts(path))
        else:
            with opened(path) as (file, suffix):
                self._read_file(file, path, suffix)
        if raw is not None and not any(raw is x for x in [*self.args, *self.named.values()]):
            self.args.append(raw)

    def _read_file(self, file: io.BufferedIOBase, path: str, suffix: str) -> None:
        start, options, place = file.read(_CHUNK), self._options[path], self._next_place
        raw, is_csv = self._raw_samples(place), suffix in (".csv", ".tsv")
        is_lines = isinstance(raw, Texts) and not (is_csv or self._asks_for_a_table(options))
        is_lines = is_lines and (suffix == ".txt" or not arrays.starts_with_record(start))
        has_records = suffix in (".jsonl", ".ndjson")
        opens_json = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"[", b"{"))
        encoding = options.encoding or json.detect_encoding(start)
        is_text = is_csv or options.encoding or (is_lines and suffix == ".txt")
        chunks = chain([start], iter(partial(file.read, _CHUNK), b""))
        if suffix in workbooks.SUFFIXES:
            wanted = self._wanted(place) if raw is None else raw.wanted
            with workbooks.sheet_lines(_rewound(file, start), options, wanted) as (lines, options):
                self._add_lines(place, raw, lines, options)
            self.workbooks.add(path)
        elif suffix == ".parquet" or (start.startswith(PARQUET_START) and b"\0" in start):
            self._add_parquet(place, raw, [_rewound(file, start)])
        elif start.startswith(arrays.NUMPY_STARTS):
            self._add_content(arrays.load_numpy(file, start))
        elif suffix == ".json" or has_records or (opens_json and not is_csv and not is_lines):
            self._add_content(arrays.load_json(b"".join(chunks), has_records))
        elif b"\0" in start and not (is_text or encoding == "utf-16"):
            raise FormatError(
                "expected .npy, .npz, JSON, CSV, Parquet, Excel, text or a picture, found other "
                "binary data; unpack any archive but gzip first"
            )
        else:
            lines = chain.from_iterable(read_lines(chunks, encoding))
            if isinstance(raw, Texts) and is_lines:
                raw.add_lines(lines, options)
            else:
                self._add_lines(place, raw, lines, options)
            self.csv_files.add(path)

    def _asks_for_a_table(self, options: TableOptions) -> bool:
        return bool(self._picked or self.kept.picked or options.delimiter or options.header)

    def _raw_samples(self, place: Place) -> RawSamples | None:
        """The collector of the raw input at this place, or None if the model takes an array."""
        reader, name = raw_reader(self._model, place), input_name(self._model, place)
        if reader is not None and name not in self._raw:
            wanted = self._wanted(place)
            if isinstance(reader, Columns):
                date_format = next(iter(self._options.values())).date_format
                self._raw[name] = Rows(reader, wanted, date_format)
            else:
                self._raw[name] = Texts(reader, wanted, name if len(self._declared) > 1 else "text")
        return self._raw.get(name)

    def _add_lines(
        self, place: Place, raw: RawSamples | None, lines: Iterator[str], options: TableOptions
    ) -> None:
        if raw is None:
            self._add_table(place, *read_table(lines, options, self._wanted(place)))
        else:
            raw.add_table(lines, options)

    def _add_parquet(self, place: Place, raw: RawSamples | None, parts: Parts) -> None:
        if raw is None:
            self._add_table(place, *read_parquet(parts, self._wanted(place)))
        else:
            for block in parquet_blocks(parts, raw.wanted):
                raw.add(block)

    @property
    def is_raw(self) -> bool:
        """Whether the model takes a table with text, or texts."""
        return bool(self._raw)

    @property
    def _next_place(self) -> int:
        return 0 if len(self._declared) == 1 else len(self.args)

    def _add_content(self, content: Any) -> None:
        """Add what a JSON or NumPy file holds: one input, or several by name."""
        if not isinstance(content, Mapping) or self._are_columns(content):
            self._add_value(self._next_place, content, "")
            return
        in_order = all(key.startswith("arr_") for key in content)
        for key, value in content.items():
            if key in self.named:
                raise FormatError(
                    f"the input {key!r} is also in an earlier file; give each input once"
                )
            positional = in_order or len(content) == len(self._declared) == 1
            self._add_value(self._next_place if positional else key, value, f"[{key!r}]")

    def _are_columns(self, content: Mapping[str, Any]) -> bool:
        """Whether the keys name the columns of one input, rather than the model's inputs."""
        if self._raw_samples(self._next_place) is not None:
            return len(self._declared) == 1 or not self._declared.keys() <= content.keys()
        wanted = self._wanted(self._next_place)
        names = set(map(comparable_name, wanted.picked or wanted.names or wanted.kept.picked))
        if not names or all(key.startswith("arr_") for key in content):
            return False
        names_a_column = any(comparable_name(key) in names for key in content)
        names_an_input = any(key in content for key in self._model._positional_inputs())
        if len(self._declared) > 1:
            return names_a_column and not self._declared.keys() <= content.keys()
        if names_an_input and not names_a_column:
            return False
        if len(content) > 1:
            return True
        # A lone key may hold a whole table under any name, or else it holds one column.
        [value] = content.values()
        if arrays.has_named_columns(value):
            return names_a_column and isinstance(value, dict)
        return arrays.as_numbers(value, f"{list(content)}").ndim < 2

    def _add_value(self, place: Place, value: Any, where: str) -> None:
        if (raw := self._raw_samples(place)) is not None:
            raw.add_content(value)
            if isinstance(place, str):
                self.named[place] = raw
        elif arrays.has_named_columns(value):
            wanted = self._wanted(place)
            table, names = arrays.read_named(value, wanted, where)
            self._add_table(place, table, names)
            keep_named(value, wanted, names)
        else:
            self._add(place, arrays.as_numbers(value, where))

    def _add_table(self, place: Place, table: Any, names: list[str]) -> None:
        expected = self._wanted(place).names
        if expected and len(names) != len(expected):
            raise FormatError(
                f"expected the columns {expected!r:.200}, found {len(names)} columns; name them "
                "in a header, pick them with --columns, or name the separator and the decimal "
                "mark with --delimiter and --decimal"
            )
        if not expected and not self._picked and all(names):
            refuse_other_order(self._model, names)
            self._first_names = names if len(self._declared) == 1 else None
        self.has_table = True
        if place == 0 and self._column_inputs:
            self.args += map(_in_own_type, np.hsplit(np.asarray(table[:]), len(names)))
        else:
            self._add(place, table)

    def _add(self, place: Place, x: Any) -> None:
        if isinstance(place, str):
            self.named[place] = _shaped(x, self._shape(place))
        else:
            self.args.append(_shaped(x, self._shape(place)))

    def _shape(self, place: Place) -> Shape | None:
        if isinstance(place, str):
            return self._declared.get(place)
        shapes = list(self._declared.values())
        if self._sample:
            return ("batch", *self._sample)
        return shapes[place] if place < len(shapes) else None

    def _wanted(self, place: Place) -> Wanted:
        if place == 0 and (names_of_inputs := self._column_inputs):
            return replace(
                Wanted(self._picked, names_of_inputs, len(names_of_inputs)), kept=self.kept
            )
        names = expected_columns(self._model, place, only_table=len(self._declared) == 1)
        is_first = input_name(self._model, place) == input_name(self._model, 0)
        wanted = Wanted(self._picked, names or self._first_names, _width(self._shape(place)))
        wanted = replace(wanted, kept=self.kept) if is_first else wanted
        if wanted.width is None and (listed := wanted.picked or wanted.names):
            return replace(wanted, width=len(listed))
        return replace(
            wanted, width=wanted.width or getattr(entry_of(self._model), "in_features", None)
        )


def _rewound(file: io.BufferedIOBase, start: bytes) -> IO[bytes]:
    """The whole file, for a reader that seeks in it. `start` has been read already."""
    if not isinstance(file, io.BufferedReader) or not file.seekable():
        return io.BytesIO(start + file.read())
    file.seek(0)
    return file


def _joined(parts: list[Any], paths: Sequence[str], lone_rows: bool) -> Any:
    """The samples of all files in order. With `lone_rows`, a flat array is one sample."""
    parts = [x[:][None] if lone_rows and x.ndim == 1 else x for x in parts]
    for x, path in zip(parts, paths):
        if not x.ndim or x.shape[1:] != parts[0].shape[1:]:
            raise InputError(
                f"{path}: expected samples of one shape in every file, found an array of "
                f"{x.shape} here and of {parts[0].shape} in {paths[0]}"
            )
    return spooled(np.asarray(block) for x in parts for block in blocks(x))


def _in_own_type(column: Any) -> Any:
    """A column of whole numbers as integers, although others in its table have fractions."""
    is_float = column.dtype.kind == "f"
    is_exact = is_float and (np.abs(column) < 2 ** (np.finfo(column.dtype).nmant + 1)).all()
    return column.astype(np.int64) if is_exact and (column == np.trunc(column)).all() else column


def _width(shape: Shape | None) -> int | None:
    return math.prod(shape[1:]) if shape and known(*shape[1:]) else None


def _shaped(x: Any, shape: Shape | None) -> Any:
    """Reshape flat rows to the shape of a sample, or add the batch axis to a lone sample."""
    if shape and x.ndim == 2 and x.shape[1] == _width(shape):
        return x.reshape((len(x), *shape[1:]))
    if shape and x.ndim == len(shape) - 1:
        if _width(shape) in (None, math.prod(x.shape)):
            return x.reshape((1, *x.shape))
        if shape[1] == 1:  # samples that lack their one channel or column
            return x.reshape((len(x), 1, *x.shape[1:]))
    return x
