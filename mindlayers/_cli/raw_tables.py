"""Reads a CSV file or a sheet with text, dates and gaps, a block of rows at a time.

Every row below the header is a sample, or an error that names it. A cell is read as the model's
column asks, so "007" is a number in one column and stays text in another.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from mindlayers._cli import cells, doubts
from mindlayers._cli.cells import Row, is_number, read_rows
from mindlayers._cli.choice import TableOptions, Wanted
from mindlayers._cli.dates import Dates
from mindlayers._cli.layout import Layout
from mindlayers._cli.raw_layout import Column, find_raw_layout
from mindlayers._cli.spool import BLOCK, Spool
from mindlayers._cli.tables import open_quote_at, read_head, refuse_faults, total_at
from mindlayers._cli.typed_tables import Block
from mindlayers._errors import FormatError
from mindlayers.layers._columns_values import BOOLEAN_WORDS, ISO_DATE, duration_of, is_gap_word

_SHEET_ERROR = re.compile(r"#(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|#NAME\?")
_TEXT_AFTER_QUOTES = re.compile(r' *"(?:[^"]|"")*+" *\S')


def raw_blocks(
    lines: Iterator[str], options: TableOptions, wanted: Wanted, expected: Sequence[Column]
) -> Iterator[Block]:
    """Yield the model's columns in blocks. Numbers and dates are parsed, and a gap is None."""
    head, lines, options = read_head(lines, options)
    layout = find_raw_layout(head, options, wanted, expected)
    refuse_faults(options, layout, wanted.kept)
    head, kept = head[layout.start - 1 :], wanted.kept.positions(layout.names)
    lines = chain(head, lines)
    if layout.delimiter == "\t" and expected[0].kind == "text" and not options.is_workbook:
        lines = _with_quotes_as_text(lines, head, len(layout.names))
    rows = read_rows(lines, layout.delimiter, layout.start, True)
    samples, reader = _samples(rows, layout, options), _CellReader(layout, options, expected)
    totals = _Totals(layout, expected, head)
    while some := list(islice(samples, max(min(BLOCK // len(layout.names), 4096), 1))):
        typed = [cells.as_typed(row, layout.delimiter) for row in some]
        wanted.kept.add([found[c] for c in kept] for found in typed)
        if options.find_totals:
            totals.check_labels(some)
        block = reader.read(some, typed)
        totals.add_numbers(block)
        yield block
    if options.find_totals:
        totals.check_ends()


def _with_quotes_as_text(lines: Iterator[str], head: list[str], width: int) -> Iterator[str]:
    """Quote the cells of a tab-separated table of texts, if its writer did not.

    The quotes in its texts then stay part of them. A complete row with a cell such as
    `"Jaws" is fun` shows that the writer did not quote.
    """

    def judged(texts: Iterable[str]) -> Iterator[tuple[str, bool]]:
        is_open = is_unquoted = False
        for text in texts:
            if '"' in text and not is_unquoted:
                found = text.split("\t")
                is_whole = not is_open and len(found) == width
                is_unquoted = is_whole and any(map(_TEXT_AFTER_QUOTES.match, found))
                quotes = sum(cell.count('"') for cell in found if is_open or cell.startswith('"'))
                is_open ^= quotes % 2 == 1
            yield text, is_unquoted

    from_the_start = any(is_unquoted for _, is_unquoted in judged(head))
    for text, is_unquoted in judged(lines):
        if '"' in text and (from_the_start or is_unquoted):
            text = "\t".join('"' + cell.replace('"', '""') + '"' for cell in text.split("\t"))
        yield text


def _samples(rows: Iterator[Row], layout: Layout, options: TableOptions) -> Iterator[Row]:
    """The rows that are samples, each with a cell for every column."""
    width, first_empty, has_marks = len(layout.names), 0, False
    header = sorted(map(str.casefold, layout.header.cells)) if layout.header else None
    for row in rows:
        if row.line in options.skip:
            continue
        if not any(row.cells):
            if not (len(row.cells) == width or row.text == '""') or options.skip_empty:
                continue
            if options.empty_samples:
                yield row._replace(cells=[""] * width)
            else:
                first_empty, has_marks = first_empty or row.line, bool(row.text.strip(" \x1a"))
        elif row.is_comment and len(row.cells) != width and not _has_values(row):
            continue
        elif first_empty:
            raise _empty_at(first_empty)
        else:
            _check_row(row, layout, header, options.is_workbook)
            if not options.empty_samples and _is_note(row, layout):
                raise FormatError(
                    f"line {row.line} could be a note, or a sample without values; say "
                    f"--skip {row.line} or --empty-samples"
                )
            yield row
    if has_marks and not layout.ignores_last_empty_rows:
        raise _empty_at(first_empty)


def _is_note(row: Row, layout: Layout) -> bool:
    """Whether the row has only a few words, in an unread column where others have an id."""
    if len(layout.columns) < 2 or row.cells.count("") != len(row.cells) - 1:
        return False
    [c] = (c for c, cell in enumerate(row.cells) if cell)
    usual = "".join(layout.pattern.cells[c : c + 1])
    return c not in layout.columns and " " in row.cells[c] and " " not in usual


def _has_values(row: Row) -> bool:
    return any(map(is_number, row.cells[1:]))


def _empty_at(line: int) -> FormatError:
    return FormatError(
        f"line {line} could be a sample without values, as pandas writes one, or an empty row, as "
        "spreadsheets leave; say --empty-samples or --skip empty"
    )


def _check_row(row: Row, layout: Layout, header: list[str] | None, is_workbook: bool) -> None:
    """Raise unless the row is one sample with each cell in its place."""
    # Any cell may be empty, so a row that is too short or too long may have shifted.
    if len(row.cells) != len(layout.names) or any(row.cells[layout.end :]):
        like = layout.header or layout.pattern
        raise FormatError(
            f"line {row.line}: expected {len(like.cells)} cell(s) as on line {like.line}, found "
            f"{len(row.cells)} in {row.text!r:.60}; correct the line, quote any cell that holds "
            f"the separator, or say --skip {row.line} if it is not a sample"
        )
    if header and sorted(cell.lstrip("\ufeff").casefold() for cell in row.cells) == header:
        raise FormatError(
            f"line {row.line} repeats the header; say --skip {row.line} to leave it out"
        )
    if "\n" in row.text and not is_workbook and _are_rows(row.text.split("\n"), layout):
        raise open_quote_at(row.line)


def _are_rows(texts: list[str], layout: Layout) -> bool:
    """Whether each line, without its quotes, has the cells and the numbers of a typical row."""
    numeric = [c for c, cell in enumerate(layout.pattern.cells) if is_number(cell)]
    rows = [cells.split(text.replace('"', "'"), layout.delimiter) for text in texts if text]
    return all(
        len(found) == len(layout.names) and (len(found) > 2 or numeric) for found in rows
    ) and all(not found[c] or is_number(found[c]) for found in rows for c in numeric)


class _CellReader:
    """Parses cells. Once a cell shows the decimal mark or the order of dates, that is kept."""

    def __init__(self, layout: Layout, options: TableOptions, expected: Sequence[Column]) -> None:
        self._layout, self._expected, self._mark = layout, expected, options.decimal
        self._dates = [Dates(options.date_format) for _ in expected]
        self._kinds = [*map(_read_as, expected)]

    def read(self, rows: list[Row], typed: list[list[str]]) -> Block:
        positions, names = self._layout.columns, self._layout.names
        texts = [[found[c] for found in typed] for c in positions]
        numeric = [c for c, kind in zip(positions, self._kinds) if kind in ("number", "code")]
        distinct = dict.fromkeys(row.cells[c] for row in rows for c in numeric)
        self._mark = self._mark or cells.settled_mark(distinct)
        columns: list[list[Any]] = []
        block = Block(columns, [names[c] for c in positions], [r.line for r in rows], positions)
        for index, (kind, found) in enumerate(zip(self._kinds, texts)):
            values = dict.fromkeys(found)
            if kind == "date":
                self._dates[index].study(text.strip() for text in values)
            for text in values:
                try:
                    values[text] = self._value(text, index)
                except FormatError as error:
                    raise FormatError(f"{block.place(found.index(text), index)}: {error}") from None
            columns.append([values[text] for text in found])
        return block

    def _value(self, text: str, index: int) -> Any:
        kind, bare = self._kinds[index], text.strip()
        if kind == "text" or bare in self._expected[index].categories:
            return text
        if not bare or is_gap_word(bare):
            return None
        if _SHEET_ERROR.fullmatch(bare):
            raise FormatError(f"it holds the error {bare}; correct it, or empty the cell for a gap")
        if kind == "date":
            return self._dates[index].read(bare)
        is_local = "," in bare or ("." in bare and self._mark == ",")
        if kind == "number" or (kind == "code" and is_local and cells.marks_that_fit(bare)):
            return self._number(bare)
        return bare

    def _number(self, text: str) -> float | str:
        if (number := cells.certain_number(text, self._mark, self._layout.delimiter)) is None:
            if cells.marks_that_fit(text):
                raise FormatError(cells.doubt_about(text, self._mark))
            if text.lower() in BOOLEAN_WORDS or duration_of(text) is not None:
                return text  # the layer knows whether this column may hold such a word
            raise FormatError(
                f"expected a number or an empty cell, found {text!r:.40}; correct it, or leave "
                "the line out with --skip if it is not a sample"
            )
        if "." in number:
            self._mark = self._mark or "."
        return float(number)


def _read_as(column: Column) -> str:
    """How to parse a column's cells. Categories may be spelt as numbers, such as 1.5, or dates."""
    if column.categories and all(map(ISO_DATE.fullmatch, column.categories)):
        return "date"
    is_numeric = column.categories and all(map(cells.marks_that_fit, column.categories))
    return "code" if is_numeric else column.kind


class _Totals:
    """Refuses rows of totals. A word in free text or among the categories does not mark one."""

    def __init__(self, layout: Layout, expected: Sequence[Column], head: list[str]) -> None:
        self._by_position, self._head = dict(zip(layout.columns, expected)), head
        self._numeric = [c for c, column in enumerate(expected) if column.kind == "number"]
        self._numbers, self._ends = Spool(np.zeros((0, len(self._numeric)))), list[Row]()

    def _labels(self, row: Row) -> Row:
        """The row with only the cells that could label it."""
        labels = [
            cell
            for c, cell in enumerate(row.cells)
            if (column := self._by_position.get(c)) is None
            or (column.kind != "text" and cell not in column.categories)
        ]
        return row._replace(cells=labels)

    def check_labels(self, rows: list[Row]) -> None:
        if not self._numeric:
            return
        self._ends = [(self._ends or rows)[0], rows[-1]]
        if doubts.mentions_a_total("\n".join(row.text for row in rows)):
            for row in rows:
                if doubts.find_total(self._labels(row).cells, "\t") is not None:
                    raise total_at(row.line)

    def add_numbers(self, block: Block) -> None:
        if self._numeric:
            columns = (block.columns[c] for c in self._numeric)
            numbers = [[v if type(v) is float else 0.0 for v in column] for column in columns]
            self._numbers.append(np.array(numbers).T)

    def check_ends(self) -> None:
        for row in self._ends:
            adds_up = row is self._ends[-1] and doubts.ends_with_sum(self._numbers)
            if adds_up or doubts.is_summary(self._labels(row), self._head):
                raise total_at(row.line)
