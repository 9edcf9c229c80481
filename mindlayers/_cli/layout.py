"""Finds the delimiter, the header and the columns of a CSV file from its first lines.

Only titles, comments and one header are passed over. Every other line counts as a sample, so a
wrong idea of the layout ends in an error that names a line.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from mindlayers._cli.cells import Row, is_name, is_number, read_rows
from mindlayers._cli.choice import Wanted
from mindlayers._core.frames import comparable_name
from mindlayers._errors import FormatError

_DELIMITERS = ",;\t| "
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold


@dataclass(frozen=True)
class TableOptions:
    """What the user says where a file is ambiguous."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None
    skip: frozenset[int] = frozenset()  # the numbers of lines that are left out
    skip_empty: bool = False
    find_totals: bool = True


@dataclass(frozen=True)
class Layout:
    delimiter: str
    start: int  # the first line below the titles and the header
    names: list[str]  # one for each cell of a row, "" where there is none
    columns: list[int]  # those that go to the model
    padding: list[int]  # those that have no name and must stay empty


class _Head:
    """The first rows of a file, as one delimiter splits them."""

    def __init__(self, lines: list[str], delimiter: str, wanted: Wanted) -> None:
        self.delimiter = delimiter
        self.rows = [row for row in read_rows(lines, delimiter, 1, False) if any(row.cells)]
        plain = [row for row in self.rows if not row.is_comment] or self.rows
        numeric = [row for row in plain if any(map(is_number, row.cells))]
        numeric = [row for row in numeric if not row.text.startswith("#")] or numeric
        votes, all_votes = (Counter(len(row.cells) for row in rows) for rows in (numeric, plain))
        # The usual number of cells, the rows that have it, and their columns of numbers.
        self.width = max(
            all_votes, key=lambda n: (votes[n], all_votes[n], n == wanted.width), default=1
        )
        self.body = [row for row in numeric or plain if len(row.cells) == self.width]
        columns = list(zip(*(row.cells for row in self.body)))
        numbers = [list(filter(is_number, column)) for column in columns]
        self.numeric = [c for c, found in enumerate(numbers) if 2 * len(found) >= len(self.body)]
        self.filled = [c for c, column in enumerate(columns) if any(column)]
        self.digits = sum(map(str.isalnum, "".join(map("".join, numbers))))
        # No header lies below the first row that is mostly numbers.
        self.first = next((i for i, row in enumerate(self.rows) if self.is_sample(row)), None)
        picked = [word for word in wanted.picked or () if not self.is_position(word)]
        self.named = self._row_that_names(picked or wanted.names or ())

    def is_position(self, word: str) -> bool:
        return word.isdecimal() and 0 < int(word) <= self.width

    def is_sample(self, row: Row) -> bool:
        if row.is_comment or len(row.cells) != self.width:
            return False
        return 2 * sum(is_number(row.cells[c]) for c in self.numeric) > len(self.numeric)

    def _row_that_names(self, names: Sequence[str]) -> Row | None:
        """The row that holds the most of these names, down to the first row of numbers."""
        sought = set(map(comparable_name, names))
        best, most = None, (0, True)
        for row in self.rows[: None if self.first is None else self.first + 1]:
            for reading in (row, self.uncommented(row)):
                found = sought & set(map(comparable_name, reading.cells))
                # A sample may hold a name by chance, as a label or as one of its numbers.
                if self.is_sample(row) and (found != sought or not any(map(is_number, found))):
                    continue
                if (merit := (len(found), not row.is_comment)) > most:
                    best, most = reading, merit
        return best

    def uncommented(self, row: Row) -> Row:
        """The names in a `# a,b` line. numpy.savetxt leaves their delimiter to the user."""
        if not row.text.startswith("#"):
            return row
        readings = [
            next(read_rows([row.text[1:]], delimiter, row.line, False))
            for delimiter in (self.delimiter, *_DELIMITERS)
        ]
        return next((r for r in readings if len(r.cells) == self.width), readings[0])


def find_layout(lines: list[str], options: TableOptions, wanted: Wanted) -> Layout:
    """The layout of the file that starts with these lines."""
    if declared := re.match(r'"?sep=([^"])', lines[0] if lines else ""):
        lines = ["#", *lines[1:]]
    if delimiter := options.delimiter or (declared and declared[1]):
        head = _Head(lines, delimiter, wanted)
    else:
        head = _best_split(lines, options, wanted)
    if not head.rows:
        raise FormatError("expected rows of numbers, found none")
    header, start = _find_header(head, options.header, wanted)
    body = [row for row in head.body if row.line >= start]
    filled = {c for row in body for c, cell in enumerate(row.cells) if cell}
    names = _aligned(header, head, body) if header else [""] * head.width
    try:
        columns = wanted.positions(names if wanted.picked or _are_names(names, wanted) else [])
    except FormatError as error:
        if header is None:
            raise FormatError(f"{error}, and --header says that the file names them") from None
        raise FormatError(
            f"line {header.line}: {error}, and --skip {header.line} leaves out a line that is "
            "no header"
        ) from None

    # An empty column is padding if it is at the edge, or if the header has a gap there too.
    inside = range(min(filled, default=0), max(filled, default=0) + 1)
    padding = [
        c
        for c, name in enumerate(names)
        if not name and c not in filled and (header or c not in inside)
    ]
    if columns is None:
        # pandas and R write the names of the rows in a first column that has no name.
        has_index = any(names[1:]) and names[0] in ("", "Unnamed: 0")
        columns = [c for c in range(has_index, len(names)) if c not in padding]
    else:
        padding = [c for c in padding if header and c >= len(header.cells) and c not in columns]
    if header is None and options.header is None and _could_be_header(head, body, columns):
        raise FormatError(
            f"line {body[0].line} could name the columns or be a sample; "
            "say --header or --no-header"
        )
    if not columns:
        raise FormatError("expected rows of numbers, found none")
    return Layout(head.delimiter, start, names, columns, padding)


def _best_split(lines: list[str], options: TableOptions, wanted: Wanted) -> _Head:
    """The split that shows the wanted names, or else the one that makes the most text numbers."""

    def merit(head: _Head) -> tuple[int, ...]:
        named = head.named is not None and len(head.named.cells) > 1
        # Spaces also part the words of a note, so they come last where the rows show another mark.
        words = (cell for row in head.body for cell in row.cells if not is_number(cell))
        comes_last = head.delimiter == " " and (
            all("\t" in row.text for row in head.body) or any(re.search("[,;|]", w) for w in words)
        )
        return head.digits > 0, not comes_last, named, head.digits

    heads = []
    for delimiter in filter("".join(lines).__contains__, _DELIMITERS):
        with suppress(FormatError):  # under a wrong delimiter, a long line is too much for a cell
            heads.append(_Head(lines, delimiter, wanted))
    heads = [head for head in heads if head.width > 1 or head.delimiter == ","]
    best = max(heads, key=merit, default=None) or _Head(lines, ",", wanted)
    if wanted.width in (1, None) and len(max(lines, key=len, default="")) < 1000:
        single = _Head(lines, _ONE_COLUMN, wanted)
        if single.digits >= best.digits and _is_one_column(single, best, options, wanted):
            return single
    return best


def _is_one_column(single: _Head, split: _Head, options: TableOptions, wanted: Wanted) -> bool:
    """Whether "1,5" or "1 300" is one number. It takes --decimal, or a header of one name."""
    above = [row for row in single.rows[: single.first] if not row.is_comment]
    if above and split.delimiter in above[-1].text:
        return False
    if options.decimal == split.delimiter:
        return True
    by_number = any(map(split.is_position, wanted.picked or ()))
    return wanted.width == 1 and not by_number and bool(above or options.decimal)


def _find_header(head: _Head, said: bool | None, wanted: Wanted) -> tuple[Row | None, int]:
    """The header, if there is one, and the line on which the samples start."""
    top = next((i for i, r in enumerate(head.rows) if not _is_title(r, head, wanted)), None)
    rows = head.rows[-1:] if top is None else head.rows[top:]
    header = None
    if said is not False:
        header = head.named or _row_of_names(head, rows)
        if header is None and top and head.rows[top - 1].is_comment:
            names = head.uncommented(head.rows[top - 1])
            fits = len(names.cells) == head.width and all(map(is_name, names.cells))
            fits = fits and (head.width > 1 or names.line + 1 == rows[0].line)
            if fits and not (said and _could_be_header(head, head.body, head.numeric)):
                header = names
        pandas_default = ["", *map(str, range(head.width - 1))]
        if header is None and (said or rows[0].cells == pandas_default):
            header = rows[0]
    if header is None:
        return None, rows[0].line if top else 1
    return header, header.line + header.text.count("\n") + 1


def _is_title(row: Row, head: _Head, wanted: Wanted) -> bool:
    """Whether the row is a comment, or a lone text where the rows below have several cells."""
    if row.is_comment:
        return is_note(row, head.width, 0 in head.numeric)
    # Above two columns, a lone name may be the header of one of them.
    could_be_header = len(row.cells) == 1 and head.width == 2 != wanted.width
    lone = is_name(row.cells[0]) and not any(row.cells[1:])
    return lone and 0 in head.numeric and len(head.filled) > 1 and not could_be_header


def is_note(row: Row, width: int, starts_with_number: bool) -> bool:
    """Whether the row is a comment that cannot be a sample, as `# Al,2` could."""
    return row.is_comment and (len(row.cells) != width or starts_with_number)


def _row_of_names(head: _Head, rows: list[Row]) -> Row | None:
    """The fullest row of names above the first row of values. Those above it are titles."""
    candidates, lines = [], {row.line for row in head.rows}
    for row in rows:
        cells = [cell for cell in row.cells if cell]
        whole = len(row.cells) == head.width and len(cells) >= min(len(head.filled), 2)
        if head.is_sample(row) or (whole and not any(map(is_name, cells))):
            break
        over = [cell for c, cell in enumerate(row.cells) if cell and c in head.numeric]
        # A row with nothing above the numbers may be a sample that lacks them. R's header is the
        # exception, because it is shifted.
        if not over and (not head.numeric or _quoted(head)):
            over = cells
        worded = 2 * sum(map(is_name, over)) >= len(over) > 0 and not any(map(is_number, over))
        if worded and not row.is_comment:
            opens_table = row.line > 1 and row.line - 1 not in lines and row.line + 1 in lines
            candidates.append(((len(cells) <= head.width, len(over), opens_table), row))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _quoted(head: _Head) -> bool:
    """Whether each row starts with a quoted cell and has bare ones, as R writes named rows."""
    return all(row.text[0] == '"' and row.text.count('"') < 2 * head.width for row in head.body)


def _aligned(header: Row, head: _Head, body: list[Row]) -> list[str]:
    """The name above each cell of a row."""
    names = list(header.cells)
    longer = [row for row in body if any(row.cells[len(names) :])]
    if not longer:
        while len(names) > head.width and not names[-1]:
            names.pop()
        return names + [""] * (head.width - len(names))
    if len(names) == head.width - 1:
        # R's write.table gives the rows names, and leaves them out of the header. Between commas,
        # a decimal comma would also make the rows longer, so more evidence is needed there.
        counted = len(body) > 1 and any(_counts([r.cells[0] for r in body], n) for n in (0, 1))
        indented = head.delimiter == header.text[0] == " "  # as pandas prints a frame
        if indented or _quoted(head) + counted > (head.delimiter == ","):
            return ["", *names]
    raise FormatError(
        f"line {longer[0].line} has {head.width} cells, and the header on line {header.line} has "
        f"{len(names)}; say --skip {header.line} to do without that line, and pick columns by "
        "number with --columns, or name the file's marks with --delimiter and --decimal"
    )


def _counts(cells: list[str], start: int = 0) -> bool:
    """Whether the cells count up by one from `start`."""
    return cells == list(map(str, range(start, start + len(cells))))


def _are_names(names: list[str], wanted: Wanted) -> bool:
    """pandas' default labels 0, 1, 2... are not names, unless the model has such names too."""
    given = list(filter(None, names))
    return not _counts(given) or bool(set(given) & set(wanted.names or ()))


def _could_be_header(head: _Head, body: list[Row], columns: list[int]) -> bool:
    """Whether the first row holds numbers that look more like names than like the rows below."""
    if len(body) < 2 or not all(is_number(body[0].cells[c]) for c in columns):
        return False
    top, *below = ([row.cells[c] for c in columns] for row in body)
    worded = any(
        is_name(body[0].cells[c]) and all(is_number(row.cells[c]) for row in body[1:])
        for c in head.numeric
    )
    default_labels = _counts(top) and not _counts(top + below[0])
    return worded or default_labels or _stands_apart(top, [cell for row in below for cell in row])


def _stands_apart(top: list[str], below: list[str]) -> bool:
    """Whether distinct whole numbers, such as years or wavelengths, have no like below them."""
    labels = {int(cell) for cell in top if re.fullmatch("[0-9]{1,4}", cell)}
    if not top or len(labels) < len(top):
        return False
    whole = [int(cell) for cell in below if re.fullmatch("-?[0-9]{1,18}", cell)]
    if min(labels) >= 100:
        return not any(min(labels) / 2 <= number <= max(labels) * 2 for number in whole)
    return not whole and len(top) > 1 and len(below) >= 3 * len(top)
