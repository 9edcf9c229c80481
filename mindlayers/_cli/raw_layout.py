"""Finds the delimiter, the header and the columns of a table with text, by its columns' names."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mindlayers._cli.cells import DELIMITERS, Row, is_name, is_number, name_key, read_rows
from mindlayers._cli.choice import TableOptions, Wanted
from mindlayers._cli.doubts import could_be_amounts, counts, header_or_sample
from mindlayers._cli.layout import Layout, aligned_names
from mindlayers._errors import FormatError


class Column(NamedTuple):
    """What the model expects in one of its columns."""

    kind: str  # "number", "boolean", "category", "date", "text" or "ignored"
    categories: frozenset[str] = frozenset()


def find_raw_layout(
    lines: list[str], options: TableOptions, wanted: Wanted, expected: Sequence[Column]
) -> Layout:
    """The layout of the file that starts with these lines. `wanted.width` is `len(expected)`."""
    delimiter, rows = _split(lines, options, wanted, expected)
    if not rows:
        raise FormatError("expected rows of samples, found none")
    header = None if options.header is False else _find_header(rows, options, wanted, expected)
    below = [row for row in rows if not header or row.line > header.line]
    below = [row for row in below if not row.is_comment] or below
    if not below:
        raise FormatError(f"expected samples below the header on line {rows[-1].line}, found none")
    pattern = next((row for row in below if row.cells[-1]), below[0])
    names = _names(header, pattern, below, delimiter) if header else [""] * _usual_width(below)
    end = max(c + 1 for c, name in enumerate(names) if name) if header else len(names)
    try:
        usual = [c for c in range(end) if names[c] not in ("", "Unnamed: 0")] or range(end)
        columns = wanted.chosen(names, usual)
    except FormatError as error:
        raise FormatError(f"line {(header or pattern).line}: {error}") from None
    if len(columns) != len(expected):
        raise FormatError(
            f"line {(header or pattern).line}: expected {len(expected)} column(s) for the model, "
            f"found {len(columns)} in {(header or pattern).text!r:.100}; pick them with --columns"
        )
    titles = [row for row in rows if header and row.line < header.line and not row.is_comment]
    for row in titles:
        if _could_be_sample(row, len(names), columns, expected):
            raise FormatError(
                f"line {row.line} may be a sample, but it is above the header; move it, or say "
                f"--skip {row.line}"
            )
    start = 1 if header is None else header.line + 1 if options.is_workbook else header.after
    is_sheet = options.is_workbook or any(row.cells[1:] for row in titles)
    end = max(end, max(columns) + 1)
    return Layout(delimiter, header, pattern, start, names, columns, end, is_sheet)


def _found(row: Row, wanted: Wanted) -> int:
    """How many of the names that are sought the row has."""
    cells = [row.cells[0].removeprefix("#"), *row.cells]  # numpy.savetxt starts a header with #
    kept = [name_key(name) for name in wanted.kept.picked if not name.isdecimal()]
    return len({*wanted.sought(len(row.cells)), *kept} & {*map(name_key, cells)})


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _split(
    lines: list[str], options: TableOptions, wanted: Wanted, expected: Sequence[Column]
) -> tuple[str, list[Row]]:
    """The delimiter that reveals the most names, or else gives the evenest rows, and the rows."""

    def rows_by(delimiter: str) -> list[Row]:
        rows = read_rows(lines, delimiter, 1, False)
        return [row for row in rows if any(row.cells) and row.line not in options.skip]

    def merit(delimiter: str) -> tuple[int, bool, float]:
        rows = rows_by(delimiter) or [Row(1, "", [""])]
        best = max(rows, key=lambda row: _found(row, wanted))
        width = len(best.cells) if _found(best, wanted) else _usual_width(rows)
        regular = sum(len(row.cells) == width for row in rows) / len(rows)
        is_split = width > 1 and delimiter != " " and (regular > 0.5 or _found(best, wanted) > 0)
        return _found(best, wanted), is_split, regular

    if options.delimiter:
        return options.delimiter, rows_by(options.delimiter)
    delimiter = max(DELIMITERS, key=merit)
    if delimiter == "\t" and not merit(delimiter)[1] and expected[0].kind == "category":
        delimiter = ","  # In a lone column, a comma is part of a text or a number, but of no code.
    return delimiter, rows_by(delimiter)


def _find_header(
    rows: list[Row], options: TableOptions, wanted: Wanted, expected: Sequence[Column]
) -> Row | None:
    """The first row with the most of the names. Where none are sought, the first row of words."""
    width = _usual_width(rows)
    best = max(rows, key=lambda row: (_found(row, wanted), len(row.cells) == width))
    if _found(best, wanted):
        is_marked = name_key(best.cells[0]) not in wanted.sought(len(best.cells))
        first = best.cells[0].removeprefix("#").strip() if is_marked else best.cells[0]
        return best._replace(cells=[first, *best.cells[1:]]) if best.is_comment else best
    first_row = next((row for row in rows if not row.is_comment), rows[0])
    if options.header or (wanted.picked and wanted.sought(len(first_row.cells))):
        return first_row
    if wanted.names and not wanted.picked and not (wanted.is_guess and width == 1):
        raise FormatError(
            f"expected a header with the columns {list(wanted.names)!r:.200}, found "
            f"{best.text!r:.80} on line {best.line}; pick others with --columns, or say "
            "--no-header if the file has just these columns, in this order"
        )
    cells = first_row.cells
    if len(cells) == len(expected) and not wanted.picked and not counts(cells):
        numeric = [c for c, column in enumerate(expected) if column.kind == "number"]
        whole = (r for r in rows if r.line >= first_row.line and len(r.cells) == len(cells))
        numbers, *below = ([row.cells[c] for c in numeric] for row in whole)
        if numbers and all(map(is_name, numbers)) and not could_be_amounts(numbers, below):
            return first_row
        if any(is_number(cell) and not cell.isdecimal() for cell in numbers):
            return None
    raise header_or_sample(first_row.line)


def _names(header: Row, pattern: Row, below: list[Row], delimiter: str) -> list[str]:
    """A name for each cell. The rows may have another width than the header only if all agree."""
    agree = len(below) > 1 and all(len(row.cells) == len(pattern.cells) for row in below)
    if agree and not any(header.cells[len(pattern.cells) :]):
        return aligned_names(header, pattern, delimiter)[: len(pattern.cells)]
    return header.cells


def _could_be_sample(row: Row, width: int, columns: list[int], expected: Sequence[Column]) -> bool:
    """Whether the row is whole, and most of the cells that can be judged fit their columns."""
    if len(row.cells) != width:
        return False
    fits = [
        is_number(row.cells[c]) if column.kind == "number" else row.cells[c] in column.categories
        for c, column in zip(columns, expected)
        if column.kind in ("number", "category")
    ]
    return 2 * sum(fits) > len(fits) or (width > 1 and all(row.cells) and not fits)
