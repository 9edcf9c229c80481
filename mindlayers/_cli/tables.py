"""Reads the numbers of a CSV file or a sheet, a block of lines at a time."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli import cells, doubts
from mindlayers._cli.cells import BOOLEANS, Row, is_number, name_key, read_rows, split
from mindlayers._cli.choice import Kept, TableOptions, Wanted
from mindlayers._cli.layout import Layout, find_layout
from mindlayers._cli.spool import BLOCK, Spool, spooled
from mindlayers._errors import FormatError


def read_head(
    lines: Iterator[str], options: TableOptions
) -> tuple[list[str], Iterator[str], TableOptions]:
    """The first lines, the others, and the options with any separator that line 1 declares."""
    lines = skipping(lines, options.skip) if options.skip else lines
    head = list(islice(lines, 20))
    head += islice(lines, 180 if sum(map(len, head)) < 20_000 else 0)
    if declared := re.match(r'"?sep=([^"])', "".join(head[:1])):
        head[0], delimiter = "#", options.delimiter or declared[1]
        options = replace(options, delimiter=delimiter, skip=options.skip | {1})
    return head, lines, options


def read_table(
    lines: Iterator[str], options: TableOptions, wanted: Wanted
) -> tuple[Spool, list[str]]:
    """The file's samples, and the names of their columns. Whole numbers alone give int64."""
    head, lines, options = read_head(lines, options)
    layout = find_layout(head, options, wanted)
    refuse_faults(options, layout, wanted.kept)
    known = [*map(name_key, layout.names if layout.header else wanted.names or ())]
    head, ends = head[layout.start - 1 :], list[Row]()
    samples = spooled(_blocks(chain(head, lines), layout, options, known, ends, wanted.kept))
    for row in ends if options.find_totals else ():
        if doubts.is_summary(row, head) or (row is ends[-1] and doubts.ends_with_sum(samples)):
            raise total_at(row.line)
    return samples, [layout.names[c] for c in layout.columns]


def refuse_faults(options: TableOptions, layout: Layout, kept: Kept) -> None:
    """Raise at the first faulty cell that is read. Those in titles or other columns do no harm."""
    read = {*layout.columns, *kept.positions(layout.names)}
    first = layout.start if layout.header else 1
    for (row, column), problem in sorted(options.faults.items()):
        if column in read and row + 1 >= first and row + 1 not in options.skip:
            named = f" ({layout.names[column]!r:.40})" * bool(layout.names[column])
            raise FormatError(
                f"line {row + 1}, column {column + 1}{named}: {problem}, or say --skip {row + 1} "
                "if the row is not a sample"
            )


def skipping(lines: Iterable[str], skipped: frozenset[int]) -> Iterator[str]:
    """The lines, with an empty comment in place of each that is skipped."""
    number = 0
    for number, text in enumerate(lines, 1):
        yield "#" if number in skipped else text
    if max(skipped) > number:
        raise FormatError(f"--skip {max(skipped)} names no line, as the file has {number} line(s)")


def _blocks(
    lines: Iterator[str],
    layout: Layout,
    options: TableOptions,
    known: list[str],
    ends: list[Row],
    kept: Kept,
) -> Iterator[NDArray[Any]]:
    """Yield the samples in blocks, and put the first and the last sample into `ends`."""
    line, mark = layout.start, options.decimal  # a cell may settle the mark later
    kept_columns = kept.positions(layout.names)
    while texts := list(islice(lines, max(min(BLOCK // len(layout.names), 4096), 1))):
        _refuse_strays(texts, line, layout, options.find_totals)
        if (values := _load(texts, layout, mark)) is not None:
            first, last = (next(i for i in range(len(texts))[::s] if texts[i]) for s in (1, -1))
            rows = [
                Row(line + i, texts[i], split(texts[i], layout.delimiter)) for i in (first, last)
            ]
            if kept_columns:
                rows = [row for row in read_rows(texts, layout.delimiter, line, False) if row.text]
            line += len(texts)
            mark = mark or ("." if values.dtype.kind == "f" and "." in "".join(texts) else None)
        else:
            more = read_rows(chain(texts, lines), layout.delimiter, line, True)
            rows, line = _samples(more, line + len(texts), layout, options.skip_empty, known)
            values, mark = _parse(rows, layout, mark)
        if kept_columns:
            padding = [""] * len(layout.names)
            typed = (cells.as_typed(row, layout.delimiter) + padding for row in rows)
            kept.add([found[c] for c in kept_columns] for found in typed)
        if rows:
            ends[:] = (ends or rows)[0], rows[-1]
            yield values
    if not ends:
        raise FormatError(
            f"expected rows of numbers from line {layout.start}, found none; if it has some, name "
            "the character between them with --delimiter"
        )


def _refuse_strays(texts: list[str], line: int, layout: Layout, find_totals: bool) -> None:
    """Raise at a total, or at a header of numbers that appending to the file has repeated."""
    has_labels = find_totals and len({*layout.columns}) < layout.end
    if has_labels and (at := doubts.find_total(texts, layout.delimiter)) is not None:
        raise total_at(line + at)
    if (header := layout.header) and is_number(layout.names[layout.columns[0]]):
        names = sorted(header.text.split(layout.delimiter))
        for at, text in enumerate(texts, line):
            if len(text) == len(header.text) and sorted(text.split(layout.delimiter)) == names:
                raise FormatError(
                    f"line {at} repeats the header; say --skip {at} to leave it out, or "
                    f"--skip {header.line} --no-header if it is a sample"
                )


def open_quote_at(line: int) -> FormatError:
    return FormatError(
        f"line {line}: a quote opens a cell that swallows the samples below it; close or remove "
        "the quote"
    )


def total_at(line: int) -> FormatError:
    return FormatError(
        f"line {line} looks like a total or a summary of other rows; say --skip {line} to leave "
        "it out, or --no-totals if it is a sample"
    )


def _load(texts: list[str], layout: Layout, mark: str | None) -> NDArray[Any] | None:
    """The block as numpy.loadtxt reads it, if each line is blank or is plainly written numbers."""
    text, delimiter, width = "\n".join(texts), layout.delimiter, len(layout.names)
    inner, used = f"[^\n{re.escape(delimiter)}]", {*layout.columns}
    # loadtxt would let a quote inside a cell pass, and one that is not closed.
    if '"' in text and (text.count('"') % 2 or re.search(f'"(?<={inner}"){inner}', text)):
        return None
    count, is_full = len(texts) - texts.count("") * (width > 1), len(used) == width
    texts = text.replace(".", "?").replace(",", ".").split("\n") if mark == "," else texts
    typical = dict(enumerate(layout.pattern.cells))
    booleans: Any = {c: BOOLEANS.__getitem__ for c in used if typical.get(c) in BOOLEANS}
    for dtype in [np.int64, np.float64] if mark or delimiter != ";" else [np.int64]:
        # With a field for every cell, loadtxt checks each row's length. `usecols` would not.
        fields = [(str(c), dtype if c in used else "U1") for c in range(width) if not is_full]
        # Older NumPy only warns of int("1.5").
        with suppress(ValueError, Warning), warnings.catch_warnings(action="error"):
            found = np.loadtxt(
                texts,
                fields or dtype,
                comments=None,
                delimiter=None if delimiter == " " else delimiter,
                converters=booleans or None,
                ndmin=2,
                quotechar='"',
            )
            if found.shape != (count, width if is_full else 1) or mark == delimiter:
                return None
            if is_full:
                return found.take(layout.columns, 1)
            if all((found[str(c)] == "").all() for c in range(layout.end, width)):
                return np.hstack([found[str(c)] for c in layout.columns])
    return None


def _samples(
    rows: Iterator[Row], end: int, layout: Layout, skip_empty: bool, known: list[str]
) -> tuple[list[Row], int]:
    """The samples above line `end`, and the number of the next line to read.

    After an empty row it reads past `end`, to learn whether more samples follow.
    """
    width, samples, empty = len(layout.names), list[Row](), list[Row]()
    for row in rows:
        if "\n" in row.text and all(_could_be_sample(t, layout) for t in row.text.split("\n")):
            raise open_quote_at(row.line)
        if not any(row.cells):
            if (len(row.cells) == width or row.text == '""') and not skip_empty:
                empty = [*empty[:1], row]
        elif row.is_comment and (0 in layout.columns or not _fills_columns(row, width)):
            names = doubts.names_in_comment(row, layout.delimiter, width, known)
            if names and [*map(name_key, names.cells)] != known:
                raise FormatError(
                    f"line {row.line} may be a sample, or name the columns in another way; put "
                    f"the rows below it in a file of their own, or say --skip {row.line}"
                )
        elif empty:
            break
        else:
            _check_width(row, layout)
            samples.append(row)
        if row.after >= end and not empty:
            return samples, row.after
    else:
        if layout.ignores_last_empty_rows or not any(row.text.strip(" \x1a") for row in empty):
            return samples, end
    raise FormatError(
        f"line {empty[0].line} could be a sample without values, as pandas writes one, or an "
        "empty row, as spreadsheets leave; fill it in, or say --skip empty"
    )


def _fills_columns(row: Row, width: int) -> bool:
    """Whether a row that starts with "# " may be a sample with such a label."""
    return len(row.cells) == width or any(map(is_number, row.cells[1:]))


def _could_be_sample(text: str, layout: Layout) -> bool:
    found = split(text.replace('"', "'"), layout.delimiter)
    fits = len(found) == len(layout.names)
    return not text or (fits and all(is_number(found[c]) for c in layout.columns))


def _check_width(row: Row, layout: Layout) -> None:
    """Raise if a cell may be out of its place."""
    found, end = row.cells, layout.end
    # Separators at the end of a row shift nothing if the last column must hold a number.
    fits = len(found) == len(layout.names) or (len(found) >= end and end - 1 in layout.columns)
    if not fits or any(found[end:]):
        like = layout.header or layout.pattern
        raise FormatError(
            f"line {row.line}: expected {end} cell(s) as on line {like.line}, found {len(found)} "
            f"in {row.text!r:.60}; correct the line, say --skip {row.line} if it is not a sample, "
            "or name the separator and the decimal mark with --delimiter and --decimal"
        )


def _parse(rows: list[Row], layout: Layout, mark: str | None) -> tuple[NDArray[Any], str | None]:
    """The rows' numbers, and the decimal mark. The first cell that fits only one settles it."""
    mark = mark or cells.settled_mark(row.cells[c] for row in rows for c in layout.columns)
    numbers = [[_number(row, c, layout, mark) for c in layout.columns] for row in rows]
    if mark is None and any("." in number for row in numbers for number in row):
        mark = "."
    return cells.number_array(numbers), mark


def _number(row: Row, column: int, layout: Layout, mark: str | None) -> str:
    cell, name = row.cells[column], layout.names[column]
    if (number := cells.certain_number(cell, mark, layout.delimiter)) is not None:
        return number
    place = f"line {row.line}, column {column + 1}" + f" ({name!r:.40})" * bool(name)
    if cells.marks_that_fit(cell):
        raise FormatError(f"{place}: {cells.doubt_about(cell, mark)}")
    is_first = not layout.header and row.line == layout.start
    raise FormatError(
        f"{place}: expected a number, found {f'{cell!r:.40}' if cell else 'nothing'}; correct "
        f"it, say --skip {row.line} if the line is not a sample, "
        f"{'say --header if it names the columns, ' * is_first}or pick other columns with "
        "--columns"
    )
