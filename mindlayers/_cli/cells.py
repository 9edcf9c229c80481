"""The lines, rows and cells of a CSV file, and the numbers that cells hold."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.frames import comparable_name
from mindlayers._errors import FormatError

DELIMITERS = "\t;|, "  # where several fit equally well, the first is taken
BOOLEANS = {
    spelling: value
    for value, word in enumerate(["false", "true"])
    for spelling in (word, word.title(), word.upper())
}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_PADDING = _SPACES + "\t\x1a"
_MINUS = "\N{MINUS SIGN}"
# For each decimal mark, the marks that may separate thousands.
_GROUPING = {".": f",'{_SPACES}", ",": f".'{_SPACES}"}
_NUMBERS = {
    mark: re.compile(
        rf"[-+{_MINUS}]?(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)",
        re.I | re.A,
    )
    for mark, grouping in _GROUPING.items()
}
_TO_PLAIN = {
    mark: str.maketrans(mark + _MINUS, ".-", grouping) for mark, grouping in _GROUPING.items()
}
# What stands where a number is missing or spoilt: "-", "<5", "12%", "3 kg", "#DIV/0!" or "NA".
_NO_NAME = re.compile(
    r"\W*(\d[\d.,]*( \w+)?|n[./]?[advm]|null|none|nil|missing|unknown|err(or)?)?\W*|#[\w/]+[!?]",
    re.I,
)


class Row(NamedTuple):
    line: int  # where it starts, from 1
    text: str  # several lines, if a quoted cell holds a line break
    cells: list[str]

    @property
    def after(self) -> int:
        """The line on which the next row starts."""
        return self.line + self.text.count("\n") + 1

    @property
    def is_comment(self) -> bool:
        return re.match(" *#( |$)", self.text) is not None


def read_lines(chunks: Iterable[bytes], encoding: str) -> Iterator[list[str]]:
    """The lines of a file, a list for each chunk, without their line ends."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    count, rest = 0, ""
    try:
        for chunk in chunks:
            *lines, rest = (rest + decoder.decode(chunk)).split("\n")
            count += len(lines)
            yield lines
        if last := rest + decoder.decode(b"", True):
            yield [last.removesuffix("\n")]
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(encoding, "replace")
            count += len(re.findall(r"\r\n?|\n", before))
        raise FormatError(
            f"line {count + 1}: the text is not {encoding.upper().removesuffix('-SIG')}; save it "
            "as UTF-8, or name its encoding, such as --encoding cp1252"
        ) from None


def read_rows(lines: Iterable[str], delimiter: str, line: int, strict: bool) -> Iterator[Row]:
    """Split lines into cells. `line` is the number of the first."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield (text.replace("\t", " ").strip() if delimiter == " " else text) + "\n"

    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=strict):
            yield Row(line, "\n".join(taken), [cell.strip(_PADDING) for cell in cells] or [""])
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise FormatError(
            f"line {line}: a quote is not closed where its cell ends ({error})"
        ) from None


def split(text: str, delimiter: str) -> list[str]:
    return next(read_rows([text], delimiter, 0, False)).cells


def as_typed(row: Row, delimiter: str) -> list[str]:
    """The row's cells with the spaces around them, unless those stand beside a quote."""
    if delimiter == " " or not any(space in row.text for space in _PADDING):
        return row.cells
    with suppress(csv.Error):
        typed = next(csv.reader([row.text], delimiter=delimiter))
        if [cell.strip(_PADDING) for cell in typed] == row.cells:
            return typed
    return row.cells


def marks_that_fit(cell: str) -> list[str]:
    """The decimal marks under which the cell is a number."""
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]


def plain_number(cell: str, mark: str) -> str | None:
    """The number as Python writes numbers, or None if the cell holds none."""
    if _NUMBERS[mark].fullmatch(cell):
        return cell.translate(_TO_PLAIN[mark])
    return str(BOOLEANS[cell]) if cell in BOOLEANS else None


def settled_mark(found: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that fits only one."""
    return next((marks[0] for marks in map(marks_that_fit, found) if len(marks) == 1), None)


def certain_number(cell: str, mark: str | None, delimiter: str) -> str | None:
    """As `plain_number`, but also None if the value depends on a decimal mark that is unknown."""
    # While the mark is unknown, 1,234 is doubtful. So is 1.234 between semicolons.
    doubtful = not mark and ("," in cell or ("." in cell and delimiter == ";"))
    return None if doubtful else plain_number(cell, mark or ".")


def number_array(numbers: list[Any]) -> NDArray[Any]:
    """Results of `plain_number` as an array: int64 if all are whole, and otherwise float64."""
    try:
        return np.array(numbers, np.int64)
    except (ValueError, OverflowError):
        return np.array(numbers, np.float64)


def doubt_about(cell: str, mark: str | None) -> str:
    """Why `certain_number` did not take a cell that looks like a number."""
    problem = "has another decimal mark" if mark else "could be a fraction or thousands"
    return f"{cell} {problem}; say --decimal . or --decimal , and use that mark in every number"


def is_number(cell: str) -> bool:
    return cell in BOOLEANS or bool(marks_that_fit(cell))


def value_of(cell: str) -> float:
    """The number under either decimal mark, or NaN."""
    return float(plain_number(cell, ".") or plain_number(cell, ",") or "nan")


def is_name(cell: str) -> bool:
    return not (_NO_NAME.fullmatch(cell) or is_number(cell))


def name_key(name: str) -> str:
    """The same text for each spelling of a name, such as "Age" and "age", or "400" and "400.0"."""
    return repr(value_of(name)) if marks_that_fit(name) else comparable_name(name)
