"""Reads a sheet of an Excel or OpenDocument workbook as lines, one for each row.

They are read like a CSV file's, so titles, totals and empty rows are treated in the same way.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

from mindlayers._cli.cells import name_key
from mindlayers._cli.choice import TableOptions, Wanted
from mindlayers._errors import FormatError, SettingError

SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
NEEDS_EXTRA = 'reading it needs the tables extra: pip install "mindlayers[tables]"'
_TOP_ROWS = 200  # in which a header is looked for


@contextmanager
def sheet_lines(
    file: IO[bytes], options: TableOptions, wanted: Wanted
) -> Iterator[tuple[Iterator[str], TableOptions]]:
    """The lines, and the options for reading them. Errors in the block name the sheet and cell."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise SettingError(NEEDS_EXTRA) from None
    try:
        with calamine.CalamineWorkbook.from_filelike(file) as book:
            sheet = _chosen_sheet(book, options.sheet, wanted)
    except calamine.CalamineError as error:
        raise FormatError(f"expected a workbook: {error}") from None
    mark, rows = options.decimal or ".", sheet.to_python(skip_empty_area=False)
    lines = ("\t".join(_text(value, mark) for value in row) for row in rows)
    try:
        yield lines, replace(options, delimiter="\t", is_workbook=True)
    except FormatError as error:
        message = re.sub(r"^line (\d+), column (\d+)", _cell_name, str(error))
        message = re.sub(r"\bline (?=\d)", "row ", message)
        raise FormatError(f"sheet {sheet.name!r}, {message}") from None


def _chosen_sheet(book: Any, name: str | None, wanted: Wanted) -> Any:
    """The sheet of that name or number, or else the only visible one that could hold the table."""
    names = book.sheet_names
    if name is not None:
        numbered = {str(number): found for number, found in enumerate(names, 1)}
        if name not in names and name not in numbered:
            raise FormatError(f"--sheet {name} names none of its sheets {names!r:.200}")
        return book.get_sheet_by_name(name if name in names else numbered[name])
    visible = [s.name for s in book.sheets_metadata if s.visible == type(s.visible).Visible]
    filled = [sheet for sheet in map(book.get_sheet_by_name, visible) if sheet.height]
    filled = [sheet for sheet in filled if _has_names(sheet, wanted)] or filled
    if len(filled) != 1:
        raise FormatError(
            f"expected one sheet with data, found {len(filled)} among {names!r:.200}; "
            "choose one with --sheet"
        )
    return filled[0]


def _has_names(sheet: Any, wanted: Wanted) -> bool:
    top = {name_key(str(value)) for row in sheet.to_python(nrows=_TOP_ROWS) for value in row}
    return top.issuperset(wanted.sought(sheet.width))


def _text(value: Any, mark: str) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", mark)
    text = str(value)
    return '"' + text.replace('"', '""') + '"' if re.search('^[ #]|["\t\r\n]', text) else text


def _cell_name(found: re.Match[str]) -> str:
    letters, column = "", int(found[2])
    while column:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"cell {letters}{found[1]}"
