"""Reads what the workbook library does not report: unsaved formulas, errors, merges and formats.

Rows and columns count from 0. The binary formats, `.xls` and `.xlsb`, have no XML.
"""

import io
import posixpath
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import IO, TypeAlias
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import BadZipFile, ZipFile

from mindlayers._errors import FormatError

Cell: TypeAlias = tuple[int, int]

_MOST_ROWS, _MOST_COLUMNS = 1 << 20, 1 << 14  # in a sheet
_MOST_REPEATS = 1 << 22  # of one cell


@dataclass
class Details:
    unsaved: list[Cell] = field(default_factory=list)  # formulas without a saved value
    errors: dict[Cell, str] = field(default_factory=dict)
    digits: dict[Cell, int] = field(default_factory=dict)  # 3 where a format shows 7 as 007
    merged: list[tuple[Cell, Cell]] = field(default_factory=list)  # first and last cells


def read_details(file: IO[bytes], sheet: str) -> Details:
    file.seek(0)
    if file.read(2) != b"PK":  # `is_zipfile` would find the zipped theme inside an .xls file.
        return Details()
    try:
        with ZipFile(file) as archive:
            if "content.xml" in archive.namelist():
                return _open_document(archive, sheet)
            return _excel(archive, sheet)
    except (BadZipFile, ParseError, zlib.error, LookupError, ValueError, RuntimeError) as error:
        raise FormatError(f"expected a workbook: {error}") from None


def _name(qualified: str) -> str:
    return qualified.rpartition("}")[2]


def _attributes(element: Element) -> dict[str, str]:
    return {_name(key): value for key, value in element.items()}


def _checked(row: int, column: int) -> Cell:
    if not (0 <= row < _MOST_ROWS and 0 <= column < _MOST_COLUMNS):
        raise ValueError(f"row {row + 1}, column {column + 1} is outside any sheet")
    return row, column


def _read(archive: ZipFile, path: str) -> bytes:
    """A part of the file. Some programs name parts with backslashes, or in another case."""
    names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
    return archive.read(names.get(path.lower(), path))


def _links(archive: ZipFile, part: str) -> dict[str, str]:
    """The paths of the parts that this one refers to, by their ids and by their types."""
    folder, name = posixpath.split(part)
    links = {}
    for link in fromstring(_read(archive, posixpath.join(folder, "_rels", f"{name}.rels"))):
        path = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
        links[link.attrib["Id"]] = links[posixpath.basename(link.get("Type", ""))] = path
    return links


def _excel(archive: ZipFile, sheet: str) -> Details:
    details, main = Details(), _links(archive, "")["officeDocument"]
    if main.endswith(".bin"):
        return details
    book, links = fromstring(_read(archive, main)), _links(archive, main)
    paths = {s.get("name"): links.get(_attributes(s)["id"]) for s in book.iterfind(".//{*}sheet")}
    content = _read(archive, paths[sheet] or sheet)
    padded = _padded_styles(_read(archive, links["styles"])) if "styles" in links else {}
    if not padded and not re.search(rb"[<:]f[\s>/]", content):
        return details
    saved = {}
    for place, cell in _excel_cells(content):
        if cell.get("s") in padded:
            details.digits[place] = padded[cell.attrib["s"]]
        if cell.find("{*}f") is not None:
            value = cell.findtext("{*}v")
            if value or (value == "" and cell.get("t") == "str") or cell.find("{*}is") is not None:
                saved[place] = value
            else:
                details.unsaved.append(place)
    # XlsxWriter saves 0 for every formula, and asks the program that opens the file to calculate.
    is_stale = any(c.get("fullCalcOnLoad") in ("1", "true") for c in book.iterfind("{*}calcPr"))
    if is_stale and set(saved.values()) == {"0"}:
        details.unsaved += saved
    return details


def _padded_styles(content: bytes) -> dict[str, int]:
    """The number of digits for each style whose format is all zeros."""
    styles = fromstring(content)
    digits = {
        found.get("numFmtId"): len(code)
        for found in styles.iterfind("{*}numFmts/*")
        if re.fullmatch("0{2,255}", code := found.get("formatCode", ""))
    }
    formats = (style.get("numFmtId") for style in styles.iterfind("{*}cellXfs/*"))
    return {str(style): digits[found] for style, found in enumerate(formats) if found in digits}


def _excel_cells(content: bytes) -> Iterator[tuple[Cell, Element]]:
    """Each cell with its place. A row or a cell that names no place follows the one before it."""
    row = -1
    for _, element in iterparse(io.BytesIO(content)):
        if _name(element.tag) == "row":
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                column += 1
                if named := re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", "").upper()):
                    letters = enumerate(reversed(named[1]))
                    column = sum((ord(letter) - ord("@")) * 26**n for n, letter in letters) - 1
                    row = int(named[2]) - 1
                yield _checked(row, column), cell
            element.clear()


def _open_document(archive: ZipFile, sheet: str) -> Details:
    details, is_wanted, row = Details(), False, 0
    with archive.open("content.xml") as content:
        for event, element in iterparse(content, ("start", "end")):
            if event == "start" and _name(element.tag) == "table":
                is_wanted, row = _attributes(element).get("name") == sheet, 0
            elif event == "end" and _name(element.tag) == "table-row":
                rows = range(row, row + int(_attributes(element).get("number-rows-repeated", 1)))
                row, column = rows.stop, 0
                for cell in element if is_wanted else ():
                    repeats = int(_attributes(cell).get("number-columns-repeated", 1))
                    _note_cell(details, cell, rows, range(column, column + repeats))
                    column += repeats
                element.clear()
    return details


def _note_cell(details: Details, cell: Element, rows: range, columns: range) -> None:
    """Note what is special about an OpenDocument cell, which stands for all these places."""

    def places() -> Iterator[Cell]:
        if len(rows) * len(columns) > _MOST_REPEATS:
            raise ValueError(f"a cell in row {rows.start + 1} is repeated too often")
        return (_checked(*place) for place in product(rows, columns))

    said, shown = _attributes(cell), "".join("".join(p.itertext()) for p in cell.iterfind("{*}p"))
    types = {value for key, value in cell.items() if _name(key) == "value-type"}
    is_error = "formula" in said and re.fullmatch(r"#[A-Z/0]+[!?]?|Err:\d+", shown)
    if "error" in types or is_error:
        details.errors.update(dict.fromkeys(places(), shown or "#ERROR!"))
    elif "formula" in said and not types and cell.find("{*}p") is None:
        details.unsaved += places()
    elif re.fullmatch(r"0\d+", shown):
        details.digits.update(dict.fromkeys(places(), len(shown)))
    down, across = (int(said.get(f"number-{axis}-spanned", 1)) - 1 for axis in ("rows", "columns"))
    if down or across:
        details.merged += [((r, c), _checked(r + down, c + across)) for r, c in places()]
