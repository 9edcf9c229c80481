"""Samples for a layer that takes raw input: the rows of a table for `Columns`, or texts."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli import arrays
from mindlayers._cli.choice import TableOptions, Wanted
from mindlayers._cli.dates import Dates
from mindlayers._cli.raw_layout import Column
from mindlayers._cli.raw_tables import raw_blocks
from mindlayers._cli.spool import Spool, Values
from mindlayers._cli.tables import skipping
from mindlayers._cli.typed_tables import Block, named_block
from mindlayers._core.cells import CellError, cells_of
from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError, MindLayersWarning
from mindlayers._module.raw_input import RawInput, encode
from mindlayers.layers import Columns
from mindlayers.layers._columns_values import ISO_DATE, is_gap_word

_AT_ONCE = 1024  # lines of text


class RawSamples:
    """One raw input of a model, gathered from files. A slice gives the rows in encoded form."""

    def __init__(self, reader: RawInput, wanted: Wanted, expected: list[Column]) -> None:
        self._reader, self._expected = reader, expected
        self.wanted = replace(wanted, width=len(expected))
        self.dtype = np.dtype(reader._encoded_form()[1])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of all samples. Texts differ in length, so the first one's length is given."""
        return len(self), *self[:1].shape[1:]

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, rows: slice) -> Tensor:
        raise NotImplementedError

    def add(self, block: Block) -> None:
        raise NotImplementedError

    def warn(self) -> None:
        """Warn of cells that may not mean what the user thinks. Call it after the last file."""

    def add_table(self, lines: Iterator[str], options: TableOptions) -> None:
        for block in raw_blocks(lines, options, self.wanted, self._expected):
            self.add(block)

    def add_content(self, content: Any) -> None:
        """Add what a JSON or NumPy file holds."""
        if arrays.has_named_columns(content):
            self.add(named_block(content, self.wanted))
            return
        rows = content.tolist() if isinstance(content, np.ndarray) else content
        if not isinstance(rows, list) or (self.wanted.names and len(self._expected) > 1):
            example = json.dumps([dict.fromkeys(self.wanted.names or ["text"])])
            raise FormatError(f"expected a list of rows such as {example:.200}")
        rows = [row if isinstance(row, list) else [row] for row in rows]
        for number, row in enumerate(rows, 1):
            if len(row) != len(self._expected):
                raise FormatError(
                    f"row {number}: expected {len(self._expected)} value(s), found {len(row)}"
                )
        names = [str(c) for c in range(1, len(self._expected) + 1)]
        if rows:
            self.add(Block([*map(list, zip(*rows))], names, range(1, len(rows) + 1)))

    def _check_width(self, block: Block) -> None:
        if len(block.columns) != len(self._expected):
            raise FormatError(
                f"expected {len(self._expected)} column(s) for the model, found "
                f"{list(block.names)!r:.200}; pick them with --columns"
            )


class Rows(RawSamples):
    """The rows of tables. They are encoded as they are read, so an error can name its cell."""

    def __init__(self, reader: Columns, wanted: Wanted, date_format: str | None) -> None:
        self._names = list(reader.columns) if reader.by_position else reader._raw_columns()
        expected = [_column(reader.columns[name]) for name in self._names]
        names = None if reader.by_position else self._names
        super().__init__(reader, replace(wanted, names=names), expected)
        self._layout = reader._layout
        self._dates = {c: Dates(date_format) for c, e in enumerate(expected) if e.kind == "date"}
        self._encoded: Spool | None = None
        self._unseen: dict[str, tuple[int, str]] = {}  # for each column, a count and an example

    def __len__(self) -> int:
        return 0 if self._encoded is None else len(self._encoded)

    def __getitem__(self, rows: slice) -> Tensor:
        assert self._encoded is not None
        return Tensor(self._encoded[rows])

    def add(self, block: Block) -> None:
        self._check_width(block)
        columns = [self._with_dates(block, c) for c in range(len(self._names))]
        try:
            encoded = self._reader._encode(dict(zip(self._names, columns)))
        except CellError as error:
            place = block.place(error.row, self._names.index(error.column))
            raise FormatError(f"{place}: {error.problem}") from None
        if self._encoded is None:
            self._encoded = Spool(encoded[:0])
        self._encoded.append(encoded)
        self._note_unseen(block, encoded[:, 0, self._layout.finished :])

    def _with_dates(self, block: Block, column: int) -> Any:
        """A column's cells. Dates that JSON or Parquet holds as text are read as in a CSV file."""
        cells, dates = block.columns[column], self._dates.get(column)
        if dates is None or not (isinstance(cells, list) or "string" in str(cells.type)):
            return cells
        cells = cells if isinstance(cells, list) else cells.to_pylist()
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        rows = [r for r, v in enumerate(cells) if isinstance(v, str) and v and not is_gap_word(v)]
        dates.study(cells[row] for row in rows)
        for row in rows:
            try:
                cells[row] = dates.read(cells[row])
            except FormatError as error:
                if not ISO_DATE.fullmatch(cells[row]):  # The layer knows more ISO forms.
                    raise FormatError(f"{block.place(row, column)}: {error}") from None
        return cells

    def _note_unseen(self, block: Block, codes: NDArray[Any]) -> None:
        """Count the cells that the model takes as no category, such as "OSLO" beside "Oslo"."""
        for name, found in zip(reversed(self._layout.columns), codes.T[::-1]):
            if found.all():
                continue
            column = self._names.index(name)
            cells = cells_of(name, block.columns[column]).distinct()
            is_value = np.array([not is_gap_word(value) for value in cells.values], bool)
            if len(rows := np.flatnonzero(cells.by_row(is_value, False) & (found == 0))):
                value = cells.values[cells.places[rows[0]]]
                example = f"{value!r:.40} at {block.place(rows[0], column)}"
                count, example = self._unseen.get(name, (0, example))
                self._unseen[name] = count + len(rows), example

    def warn(self) -> None:
        for count, example in self._unseen.values():
            message = f"{count:,} cell(s) hold a category that the model has not seen: {example}"
            warnings.warn(message + ", ..." * (count > 1), MindLayersWarning, stacklevel=1)


class Texts(RawSamples):
    """Texts, which are encoded a batch at a time. `name` is their likeliest column in a table."""

    def __init__(self, reader: RawInput, wanted: Wanted, name: str) -> None:
        wanted = wanted if wanted.names else replace(wanted, names=[name], is_guess=True)
        super().__init__(reader, wanted, [Column("text")])
        self._texts, self._blank_lines = Values(), 0

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, rows: slice) -> Tensor:
        return Tensor(encode(self._reader, self._texts[rows]))

    def add(self, block: Block) -> None:
        self._check_width(block)
        [cells] = block.columns
        texts = cells if isinstance(cells, list) else cells.to_pylist()
        for row, text in enumerate(texts):
            if not isinstance(text, str | None):
                raise FormatError(f"{block.place(row, 0)}: expected a text, found {text!r:.40}")
        self._texts.extend(text or "" for text in texts)

    def add_lines(self, lines: Iterator[str], options: TableOptions) -> None:
        """Each line is a text, an empty one too, so that the answers line up with the file."""
        numbered = enumerate(skipping(lines, options.skip) if options.skip else lines, 1)
        texts = (text for number, text in numbered if number not in options.skip)
        texts = (text for text in texts if text.strip() or not options.skip_empty)
        while some := list(islice(texts, _AT_ONCE)):
            self._texts.extend(some)
            self._blank_lines += sum(not text.strip() for text in some)

    def warn(self) -> None:
        if self._blank_lines:
            message = (
                f"{self._blank_lines:,} blank line(s) get an answer; --skip empty leaves them out"
            )
            warnings.warn(message, MindLayersWarning, stacklevel=1)


def _column(described: dict[str, Any]) -> Column:
    kind = "category" if described["kind"] == "embedding" else described["kind"]
    return Column(kind, frozenset(map(str, described.get("categories", ()))))
