"""Reads the numbers of a CSV file, a block of lines at a time."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli import cells
from mindlayers._cli.cells import BOOLEANS, Row, read_lines, read_rows
from mindlayers._cli.choice import Wanted
from mindlayers._cli.layout import Layout, TableOptions, find_layout, is_note
from mindlayers._cli.spool import BLOCK, Spool, spooled
from mindlayers._cli.totals import Totals
from mindlayers._errors import FormatError

_HEAD_LINES = 200
_HEAD_CHARACTERS = 100_000  # a head that holds this much ends early, but not before 20 lines


class _Block(NamedTuple):
    """Samples, with the number and the text of the line of each."""

    values: NDArray[Any]
    lines: Sequence[int]
    texts: list[str]


def read_table(
    chunks: Iterable[bytes], encoding: str, options: TableOptions, wanted: Wanted
) -> tuple[Spool, list[str]]:
    """The file's samples, and the names of their columns. Whole numbers alone give int64."""
    lines: Iterator[str] = chain.from_iterable(read_lines(chunks, encoding))
    if options.skip:
        lines = ("#" if n in options.skip else text for n, text in enumerate(lines, 1))
    head = list(islice(lines, 20))
    while len(head) < _HEAD_LINES and sum(map(len, head)) < _HEAD_CHARACTERS:
        head += (more := list(islice(lines, 20)))
        if not more:
            break
    layout = find_layout(head, options, wanted)
    reader = _Reader(layout, options, head[layout.start - 1 :])
    samples = spooled(reader.read(chain(head[layout.start - 1 :], lines)))
    return samples, [layout.names[c] for c in layout.columns]


class _Reader:
    """Reads a block with numpy.loadtxt if it is plain, and otherwise cell by cell."""

    def __init__(self, layout: Layout, options: TableOptions, head: list[str]) -> None:
        self.layout, self.options = layout, options
        self.width = len(layout.names)
        beyond = range(max(layout.columns) + 1, self.width)
        self.ends_with_number = all(
            c in layout.padding or (any(layout.names) and not layout.names[c]) for c in beyond
        )
        self.line = layout.start  # the next line to be read
        self.whole = True  # whether all numbers so far were whole
        self.count = 0
        self.gap: int | None = None  # an empty row, which is an error if a sample follows
        self.mark = options.decimal  # None until a cell settles it
        rows = read_rows(head, layout.delimiter, self.line, False)
        samples = [row for row in rows if len(row.cells) == self.width and not row.is_comment]
        self._look_for_mark(samples)
        self.booleans: dict[int | str, Any] = {
            c: BOOLEANS.__getitem__
            for c in layout.columns
            if samples and samples[0].cells[c] in BOOLEANS
        }

    def read(self, lines: Iterator[str]) -> Iterator[NDArray[Any]]:
        totals = Totals(has_labels=len({*self.layout.columns, *self.layout.padding}) < self.width)
        while texts := list(islice(lines, max(min(BLOCK // self.width, 4096), 1))):
            block = self._read_plain(texts) or self._read_carefully(texts, lines)
            if block is not None:
                if self.options.find_totals:
                    totals.see(*block)
                self.count += len(block.values)
                yield block.values
        if not self.count:
            below = f" below line {self.layout.start - 1}" * (self.layout.start > 1)
            raise FormatError(f"expected rows of numbers{below}, found none")
        totals.finish()

    def _read_plain(self, texts: list[str]) -> _Block | None:
        """The block, if each line is blank or is one row of plainly written numbers."""
        delimiter, after = self.layout.delimiter, self.line + len(texts)
        lines: Sequence[int] = range(self.line, after)
        if self.width > 1 and "" in texts:
            lines, texts = [n for n, t in zip(lines, texts) if t], list(filter(None, texts))
        text = "\n".join(texts)
        if self.gap or not texts or self.mark == delimiter:
            return None
        if '"' in text:  # loadtxt lets a quote inside a cell pass, and one that is not closed
            inner = "[^\n" + re.escape(delimiter) + "]"
            if texts[-1].count('"') % 2 or re.search(f'"(?<={inner}"){inner}', text):
                return None
        plain = text.replace(".", "?").replace(",", ".").split("\n") if self.mark == "," else texts
        values = self._load(plain, np.int64) if self.whole else None
        if values is None and (self.mark or delimiter != ";"):
            values = self._load(plain, np.float64)
        if values is None or len(values) != len(texts):
            return None
        self.line, self.whole = after, values.dtype.kind == "i"
        return _Block(values, lines, texts)

    def _load(self, texts: list[str], dtype: type) -> NDArray[Any] | None:
        layout = self.layout
        used = set(layout.columns)
        # With a field for every cell, loadtxt checks the length of each row. `usecols` would not.
        fields = [(str(c), dtype if c in used else "U1") for c in range(self.width)]
        try:
            with warnings.catch_warnings(action="error"):  # older NumPy only warns of int("1.5")
                found = np.loadtxt(
                    texts,
                    dtype if len(used) == self.width else fields,
                    comments=None,
                    delimiter=None if layout.delimiter == " " else layout.delimiter,
                    converters=self.booleans or None,
                    ndmin=2,
                    quotechar='"',
                )
        except (ValueError, Warning):
            return None
        if len(used) == self.width:
            return np.take(found, layout.columns, 1) if found.shape[1] == self.width else None
        if any((found[str(c)] != "").any() for c in layout.padding):
            return None
        return np.concatenate([found[str(c)] for c in layout.columns], axis=1)

    def _read_carefully(self, texts: list[str], more: Iterator[str]) -> _Block | None:
        """The block's samples, if it has any. A quoted cell may go on into `more`."""
        rows, after = [], self.line + len(texts)
        for row in read_rows(chain(texts, more), self.layout.delimiter, self.line, True):
            if self._is_sample(row):
                rows.append(row)
            self.line = row.line + row.text.count("\n") + 1
            if self.line >= after:
                break
        if not rows:
            return None
        self._look_for_mark(rows)
        numbers = [self._number(row, c) for row in rows for c in self.layout.columns]
        try:
            values = np.array(numbers, np.int64 if self.whole else np.float64)
        except (ValueError, OverflowError):
            values, self.whole = np.array(numbers, np.float64), False
        lines, texts = [row.line for row in rows], [row.text for row in rows]
        return _Block(values.reshape(len(rows), -1), lines, texts)

    def _is_sample(self, row: Row) -> bool:
        """False for a comment or an empty row. Raises if a cell may be out of its place."""
        layout, found = self.layout, row.cells
        if not any(found):
            # pandas writes a sample that lacks all its values as ",,", or as "" in one column.
            if (len(found) == self.width or row.text == '""') and not self.options.skip_empty:
                self.gap = self.gap or row.line
            if not (self.gap and row.text == '""'):
                return False
        elif is_note(row, self.width, 0 in layout.columns):
            return False
        if self.gap:
            raise FormatError(
                f"line {self.gap} could be a sample without values or an empty row; fill it in, "
                "or say --skip empty"
            )
        end = max(layout.columns) + 1
        # Separators at the end of a row shift nothing if the last column holds a number.
        trailing = len(found) >= end and not any(found[end:]) and self.ends_with_number
        if len(found) != self.width and not trailing:
            raise FormatError(
                f"line {row.line}: expected {self.width} cell(s), found {len(found)} in "
                f"{row.text!r:.60}; correct the line, say --skip {row.line} if it is no sample, "
                "or name the file's marks with --delimiter and --decimal"
            )
        for c in layout.padding:
            if c < len(found) and found[c]:
                raise FormatError(
                    f"line {row.line}, column {c + 1}: expected nothing, as in the first rows, "
                    f"found {found[c]!r:.40}; correct the line, or pick columns with --columns"
                )
        if "\n" in row.text and all(map(self._could_be_sample, row.text.split("\n"))):
            raise FormatError(
                f"line {row.line}: a quote opens a cell that swallows the samples below it; "
                "close or remove the quote"
            )
        return True

    def _could_be_sample(self, text: str) -> bool:
        found = next(read_rows([text.replace('"', "'")], self.layout.delimiter, 0, False)).cells
        return not text or (
            len(found) == self.width and all(cells.is_number(found[c]) for c in self.layout.columns)
        )

    def _look_for_mark(self, rows: list[Row]) -> None:
        """Settle the decimal mark by the first cell that only one of the two marks explains."""
        if self.mark:
            return
        committed = not self.whole  # to the point, by reading 1.234 as a fraction
        for cell in (row.cells[c] for row in rows for c in self.layout.columns):
            fitting = cells.marks_that_fit(cell)
            if len(fitting) == 1 and not (committed and fitting == [","]):
                self.mark = fitting[0]
                return
            committed = committed or ("." in cell and self.layout.delimiter != ";")

    def _number(self, row: Row, column: int) -> str:
        cell = row.cells[column]
        number = cells.plain_number(cell, self.mark or ".")
        # Until a cell settles the mark, 1,234 is doubtful. So is 1.234 between semicolons.
        doubtful = not self.mark and ("," in cell or ("." in cell and self.layout.delimiter == ";"))
        if number is not None and not doubtful:
            return number
        name = self.layout.names[column]
        place = f"line {row.line}, column {column + 1}" + f" ({name!r:.40})" * bool(name)
        if fitting := cells.marks_that_fit(cell):
            both = len(fitting) == 2
            problem = "could be a fraction or thousands" if both else "has another decimal mark"
            raise FormatError(
                f"{place}: {cell} {problem}{' than the numbers above' * (not both)}; "
                "say --decimal . or --decimal , and write all numbers in that way"
            )
        remedies = ["correct it", f"say --skip {row.line} if the line is no sample"]
        if row.line == self.layout.start and not any(self.layout.names):
            remedies.append("say --header if it names the columns")
        remedies.append("or pick other columns with --columns")
        found = f"{cell!r:.40}" if cell else "nothing"
        raise FormatError(f"{place}: expected a number, found {found}; {', '.join(remedies)}")
