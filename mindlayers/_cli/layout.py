"""Finds the delimiter, the header and the columns of a CSV file from its first lines.

One typical sample is the pattern for all. Only titles, comments and one header are passed over.
Every other line counts as a sample, so a wrong idea of the layout ends in an error that names one.
"""

import re
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from mindlayers._cli.cells import DELIMITERS, Row, is_name, is_number, name_key, read_rows, split
from mindlayers._cli.choice import TableOptions, Wanted
from mindlayers._cli.doubts import (
    could_be_amounts,
    could_be_header,
    counts,
    header_or_sample,
    names_in_comment,
)
from mindlayers._errors import FormatError


class Layout(NamedTuple):
    delimiter: str
    header: Row | None
    pattern: Row  # a typical sample
    start: int  # the first line below the titles and the header
    names: list[str]  # one for each cell of a row, "" where there is none
    columns: list[int]  # those that go to the model
    end: int  # the cells from here on must be empty
    is_sheet: bool  # whether a title is padded with empty cells, as only spreadsheets do

    @property
    def ignores_last_empty_rows(self) -> bool:
        """Whether rows such as ",," at the end of the table cannot be samples.

        pandas writes a sample without values so, but it would keep the sample's index or label.
        """
        unread = (cell for c, cell in enumerate(self.pattern.cells) if c not in self.columns)
        return self.is_sheet or any(unread)


def find_layout(lines: list[str], options: TableOptions, wanted: Wanted) -> Layout:
    """The layout of the file that starts with these lines."""
    delimiter = options.delimiter or _find_delimiter(lines, options.decimal, wanted.width)
    rows = [row for row in read_rows(lines, delimiter, 1, False) if any(row.cells)]
    pattern = _typical_sample(rows)
    titles = list(takewhile(lambda row: row.is_comment or _is_title(row, pattern), rows[:-1]))
    first, lone = rows[len(titles)], [row for row in titles if not row.is_comment]
    header = None
    if options.header is not False:
        header = _find_header(rows, first, pattern, delimiter, options.header, wanted)
    names = aligned_names(header, pattern, delimiter) if header else [""] * len(pattern.cells)
    end = max(c + 1 for c, cell in enumerate(names if header else pattern.cells) if cell)
    columns = _choose_columns(header, names, end, wanted)
    end = len(names) if wanted.picked and not header else max(end, max(columns) + 1)
    # Comments above a table of several columns are left to the reader: they may be samples.
    top = first.line if lone or (titles and len(names) == 1) else 1
    start, is_sheet = header.after if header else top, any(row.cells[1:] for row in lone)
    return Layout(delimiter, header, pattern, start, names, columns, end, is_sheet)


def _find_delimiter(lines: list[str], decimal: str | None, width: int | None) -> str:
    """The delimiter under which the most digits of a few typical lines belong to numbers."""
    lines = [line[:1000].strip(" ") for line in lines if not re.match(r"\s*(# |#?$)", line)]
    numbered = [line for line in lines if re.search(r"\d|true|false|nan", line, re.I)]
    typical = numbered[len(numbered) * 2 // 3 :][:3]
    text = "".join(typical)
    words = "".join(line for line in lines if not re.search(r"\b\d", line))  # titles and header

    def digits(delimiter: str) -> float:
        cells = [cell for line in typical if delimiter in line for cell in split(line, delimiter)]
        count = sum(map(str.isalnum, "".join(filter(is_number, cells))))
        has_other = re.search("[\t,;|]", words or text)
        if delimiter == " " and has_other and not all(map(is_number, cells)):
            return min(count, 0.5)  # the spaces are probably those of a text, as in "Day 1,20"
        return count

    delimiter = max(filter(text.__contains__, DELIMITERS), key=digits, default=",")
    # "1,5" or "1 300" is one number if --decimal says so, or under a header for one wanted column.
    could_be_one = lines and all(is_number(line) for line in lines if delimiter in line)
    if could_be_one and (decimal == delimiter or (width == 1 and (decimal or is_name(lines[0])))):
        return "\t"
    return delimiter


def _typical_sample(rows: list[Row]) -> Row:
    """A row with a number and the usual count of cells, far enough down to be no title."""
    numbered = [row for row in rows if any(map(is_number, row.cells))] or rows
    if not (samples := [row for row in numbered if not row.is_comment] or numbered):
        raise FormatError("expected rows of numbers, found none")
    widths = [len(row.cells) for row in rows if not row.is_comment]
    width = max((len(row.cells) for row in samples), key=widths.count)
    samples = [row for row in samples if len(row.cells) == width]
    return samples[len(samples) * 2 // 3]


def _is_title(row: Row, pattern: Row) -> bool:
    """Whether the row has only one text, in a table whose samples have a number and more cells."""
    is_lone = is_name(row.cells[0]) and not row.cells[0][0].isdigit() and not any(row.cells[1:])
    return is_lone and is_number(pattern.cells[0]) and any(pattern.cells[1:])


def _find_header(
    rows: list[Row], first: Row, pattern: Row, delimiter: str, said: bool | None, wanted: Wanted
) -> Row | None:
    """The header, by the first rule that finds one. `first` is the row below the titles."""
    sought, width = wanted.sought(len(pattern.cells)), len(pattern.cells)
    numeric = [c for c, cell in enumerate(pattern.cells) if is_number(cell)]

    def has_values(row: Row) -> bool:
        numbers = sum(is_number(row.cells[c]) for c in numeric) if len(row.cells) == width else 0
        return is_number(row.cells[0]) or (2 * numbers > len(numeric) and not row.is_comment)

    def has_words(row: Row) -> bool:
        names = aligned_names(row, pattern, delimiter)
        over = [names[c] for c in numeric or range(width) if names[c] or c]
        has_gaps = any(cell and not name for name, cell in zip(names[1:], pattern.cells[1:]))
        are_words = not any(map(is_number, over)) and 2 * sum(map(is_name, over)) >= len(over) > 0
        return are_words and not has_gaps

    def found(row: Row) -> int:
        return len({*sought} & {*map(name_key, row.cells)})

    above = list(takewhile(lambda row: not has_values(row), rows))
    comments = [row for row in above if re.match(r" *#(?![,;|\t])", row.text)]
    # 1. The first row with a word above each value. A later one wins if it has more of the names
    # that are sought, or if it follows an empty line.
    if worded := [row for row in above if row not in comments and has_words(row)]:
        ends = {row.after for row in rows}
        best = max(worded, key=lambda row: (found(row), 0 if row.line in ends else row.line))
        under = [row for row in rows if row.line > best.line and len(row.cells) == width]
        names = aligned_names(best, pattern, delimiter)
        top, *values = ([cells[c] for c in numeric] for cells in (names, *(r.cells for r in under)))
        if not (said or found(best)) and could_be_amounts(top, values):
            raise header_or_sample(best.line)
        return best
    # 2. A row with all the names that are sought. They may be numbers, but not a sample's label.
    for row in rows[: len(above) + 1]:
        is_label = has_values(row) and not any(map(is_number, sought))
        if found(row) == len({*sought}) > 0 and not is_label and row not in comments:
            return row
    # 3. A comment that lists names, as numpy.savetxt writes a header, or a title that does.
    below = [row.cells for row in rows if row.line > first.line and len(row.cells) == width]
    doubtful = len(first.cells) == width and could_be_header(first.cells, below, numeric)
    notes = [row for row in above[::-1] if row in comments or (sought and _is_title(row, pattern))]
    listed = [names_in_comment(row, delimiter, width, sought or None) for row in notes]
    comment = max(filter(None, listed), key=found, default=None)
    if comment and (sought or "," in comment.text or not doubtful):
        return comment
    # 4. The first row, if the user says so, or if it has pandas' gap above an index.
    has_gap = not first.cells[0] and all(first.cells[1:]) and below
    if said or (has_gap and (counts(first.cells[1:]) or counts([cells[0] for cells in below]))):
        return first
    if doubtful or (sought and not wanted.picked and all(map(is_number, sought))):
        raise header_or_sample(first.line)
    return None


def aligned_names(header: Row, pattern: Row, delimiter: str) -> list[str]:
    """The name above each cell. R's write.table and pandas' to_string have none for an index."""
    names, cells = header.cells, pattern.cells
    is_quoted = pattern.text[0] == '"' and pattern.text.count('"') < 2 * len(cells)
    is_counted = delimiter != "," and cells[0] == str(pattern.line - header.line)
    is_index = is_quoted or is_counted or header.text[0] == delimiter == " "
    if len(names) == len(cells) - 1 and cells[-1] and is_index and "," not in cells[0]:
        return ["", *names]
    return names + [""] * (len(cells) - len(names))


def _choose_columns(header: Row | None, names: list[str], end: int, wanted: Wanted) -> list[int]:
    """The wanted columns, or else all that have a name, which leaves out an unnamed index."""
    given = list(filter(None, names))
    # pandas' default labels 0, 1, 2... are not names, unless the model has such names too.
    unnamed = counts(given) and not wanted.picked and {*given}.isdisjoint(wanted.names or ())
    try:
        columns = wanted.positions([] if unnamed else names)
    except FormatError as error:
        if header is None:
            raise FormatError(f"{error}, and --header says that the file names them") from None
        advice = f"--skip {header.line} leaves out a line that is not a header"
        raise FormatError(f"line {header.line}: {error}, and {advice}") from None
    usual = [c for c in range(end) if names[c] not in ("", "Unnamed: 0")] or range(end)
    return columns or replace(wanted, names=None).chosen(names, usual)
