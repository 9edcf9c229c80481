"""A table of numbers from CSV, as spreadsheets save it."""

import csv
import io
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError

_DELIMITERS = ",;\t| "
_SPACES = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "}
)
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# What stands in a row of data and is no number: a gap, an error, a truth, a share or a price.
_STANDS_FOR_NUMBER = re.compile(
    r"n/?a|null|none|true|false|\?|#[A-Z/0]+[!?]?|[-+$€£ ]*[\d.,]+ ?[%$€£]?", re.I
)


def _number_pattern(point: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+|\d+)"
    return re.compile(
        rf"[+-]?(?:(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d+)?|nan|inf(?:inity)?)",
        re.I | re.A,
    )


_GROUPING = {".": ", '", ",": ". '"}
_NUMBERS = {point: _number_pattern(point, grouping) for point, grouping in _GROUPING.items()}


@dataclass(frozen=True)
class TableOptions:
    """What the user says where a file is ambiguous."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    columns: tuple[str, ...] | None = None
    trained_on: tuple[str, ...] | None = None  # stands for `columns` where there is a header


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(data: bytes, options: TableOptions, width: int | None = None) -> NDArray[Any]:
    """The numbers, a sample to a row. `width` is how many columns the model takes, if known."""
    text = data.decode(json.detect_encoding(data), "replace").translate(_SPACES)
    delimiter = options.delimiter or _find_delimiter(text, width)
    rows = _rows(text, delimiter)
    names, rows = _split_header(rows, options.header)
    columns = _choose_columns(
        names, rows, options.columns or (options.trained_on if names else None)
    )
    cells = [
        (row.line, c, row.cells[c] if c < len(row.cells) else "") for row in rows for c in columns
    ]
    point = options.decimal or _find_point([(line, cell) for line, _, cell in cells], delimiter)
    plain = str.maketrans(point, ".", _GROUPING[point])
    values = []
    for line, column, cell in cells:
        if not _NUMBERS[point].fullmatch(cell):
            name = f" ({names[column]!r})" if column < len(names) and names[column] else ""
            hint = "" if options.columns or not cell else "; --columns picks the columns to use"
            if not names and line == rows[0].line and options.header is None:
                hint += "; say --header if this line names the columns"
            found = f"{cell!r:.40}" if cell else "nothing"
            raise FormatError(
                f"line {line}, column {column + 1}{name}: expected a number, found {found}{hint}"
            )
        values.append(cell.translate(plain))
    whole = all(len(value) < 19 and value.lstrip("+-").isdecimal() for value in values)
    return np.array(values, np.int64 if whole else np.float64).reshape(len(rows), len(columns))


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def _rows(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            _Row(reader.line_num, [cell.strip(" \t\x1a") for cell in cells]) for cells in reader
        ]
    except csv.Error as error:
        raise FormatError(f"line {reader.line_num}: {error}") from None
    # "# note" is a comment, but "#DIV/0!" is a cell.
    return [row for row in rows if any(row.cells) and row.cells[0].split(" ")[0] != "#"]


def _find_delimiter(text: str, width: int | None) -> str:
    """The one under which the most text is numbers. "1,5" is one number only if one is wanted."""
    if declared := re.match(r'"?sep=(.)', text):
        return declared[1]
    sample = "\n".join(text.splitlines()[:200])

    def merit(delimiter: str) -> tuple[float, bool]:
        rows = [[cell for cell in row.cells if cell] for row in _rows(sample, delimiter)]
        digits = sum(
            sum(map(str.isdigit, cell)) for row in rows for cell in row if _is_number(cell)
        )
        return digits, bool(rows) and len(rows[-1]) == width

    return max(_DELIMITERS, key=merit)


def _split_header(rows: list[_Row], header: bool | None) -> tuple[list[str], list[_Row]]:
    """The columns' names, if any, and the rows of data. Titles above the header are dropped."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    numbers = [sum(map(_is_number, row.cells)) for row in rows]
    if not any(numbers):
        raise FormatError("expected rows of numbers, found none")
    usual = sorted(filled)[len(filled) // 2]
    # A title may hold a year, but is narrower than the table.
    first = next(i for i, n in enumerate(numbers) if n and (n == filled[i] or filled[i] >= usual))
    first = _first_flawed_row(rows[:first], usual)
    counts_up = [cell for cell in rows[first].cells if cell] == list(map(str, range(filled[first])))
    fractions = any(re.search("[.,]", cell) for row in rows[first + 1 :] for cell in row.cells)
    if header is None and first == 0 and counts_up and filled[0] > 1 and fractions:
        if rows[0].cells[0]:
            raise FormatError(
                f"line {rows[0].line} could be column numbers or data; say --header or --no-header"
            )
        header = True
    if header and (first == 0 or filled[first - 1] < usual - 1):
        first += 1
    if first == len(rows):
        raise FormatError("expected rows of numbers below the header, found none")
    if header is False:
        return [], rows[next(i for i, count in enumerate(filled) if count >= usual or i == first) :]
    # A lone cell above a wider table is a title.
    titled = first == 0 or filled[first - 1] == 1 < usual - 1
    return [] if titled else rows[first - 1].cells, rows[first:]


def _first_flawed_row(above: list[_Row], usual: int) -> int:
    """Where the data starts, so that a sample with gaps is never dropped as a title or header."""
    below_header = False
    for index, row in enumerate(above):
        cells = [cell for cell in row.cells if cell]
        values = [_is_number(cell) or _STANDS_FOR_NUMBER.fullmatch(cell) for cell in cells]
        # A title such as "Made on,2024" is followed by the header, and a sample is not.
        if all(values) or (below_header and any(values) and index == len(above) - 1):
            return index
        below_header = below_header or (len(cells) >= usual > 1 and not any(values))
    return len(above)


def _choose_columns(
    names: list[str], rows: list[_Row], wanted: tuple[str, ...] | None
) -> list[int]:
    widest = max(len(row.cells) for row in rows)
    if wanted is not None:
        return _named_columns(names, widest, wanted)
    used = [c for c in range(widest) if any(c < len(row.cells) and row.cells[c] for row in rows)]
    if empty := [name for name in names[:widest] if name and names.index(name) not in used]:
        raise FormatError(f"column {empty[0]!r} is empty; --columns picks the columns to use")
    # pandas and R write row numbers in a first column that has no name.
    numbered = [row.cells[0] for row in rows] in (
        [str(start + i) for i in range(len(rows))] for start in (0, 1)
    )
    return used[1:] if numbered and len(used) > 1 and names[:1] == [""] else used


def _named_columns(names: list[str], widest: int, wanted: tuple[str, ...]) -> list[int]:
    """By exact name, else whatever its case and spacing, else by number."""

    def loose(name: str) -> str:
        return " ".join(name.casefold().split())

    exact, alike = defaultdict(list), defaultdict(list)
    for column, name in enumerate(names):
        exact[name].append(column)
        alike[loose(name)].append(column)
    numbered = {str(column + 1): [column] for column in range(widest)}
    columns = []
    for name in wanted:
        found = exact.get(name) or alike.get(loose(name)) or numbered.get(name)
        if not found:
            choices = f"1 to {widest}" + (f" or {names}" if names else "")
            raise FormatError(f"it has no column {name!r}; --columns picks from {choices}")
        if len(found) > 1:
            raise FormatError(
                f"{name!r} could be column {found[0] + 1} or {found[1] + 1}; "
                "--columns picks them by number"
            )
        columns += found
    return columns


def _find_point(cells: list[tuple[int, str]], delimiter: str) -> str:
    """The decimal mark, from the first cell that only one of the two marks can explain."""
    doubtful = None
    for line, cell in cells:
        if _COULD_BE_THOUSANDS.fullmatch(cell):
            if "," in cell or delimiter == ";":
                doubtful = doubtful or (line, cell)
        elif len(fits := [p for p, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]) == 1:
            return fits[0]
    if doubtful is not None:
        line, cell = doubtful
        raise FormatError(
            f"line {line}: {cell} could be a fraction or thousands; say --decimal . or --decimal ,"
        )
    return "."
