"""Reads a sheet of an Excel or OpenDocument workbook as lines, one for each row.

They are read like a CSV file's, so titles, totals and empty rows are treated in the same way.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any

from mindlayers._cli.cells import name_key
from mindlayers._cli.choice import TableOptions, Wanted
from mindlayers._cli.sheet_xml import Cell, Details, read_details
from mindlayers._errors import FormatError, SettingError

SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
NEEDS_EXTRA = 'reading it needs the tables extra: pip install "mindlayers[tables]"'
_XLS_START = b"\xd0\xcf\x11\xe0"
_TOP_ROWS = 200  # in which a header is looked for
_UNSAVED = "#UNSAVED!"  # stands for a formula without a value, and looks like no column's name


@contextmanager
def sheet_lines(
    file: IO[bytes], options: TableOptions, wanted: Wanted
) -> Iterator[tuple[Iterator[str], TableOptions]]:
    """The lines, and the options for reading them. Errors in the block name the sheet and cell."""
    try:
        import python_calamine as calamine

        from mindlayers._cli.sheet_records import uncalculated_formulas
    except ImportError:
        raise SettingError(NEEDS_EXTRA) from None
    try:
        with calamine.CalamineWorkbook.from_filelike(file) as book:
            sheet = _chosen_sheet(book, options.sheet, wanted)
            position, merged = book.sheet_names.index(sheet.name), []
            with suppress(calamine.MergedCellsNotSupported):  # as in OpenDocument
                sheet = book.get_sheet_by_name(sheet.name, load_merged_cells=True)
                merged = sheet.merged_cell_ranges
    except calamine.CalamineError as error:
        raise FormatError(f"expected a workbook: {error}") from None
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    details = read_details(file, sheet.name)
    details.merged += merged
    file.seek(0)
    if file.read(len(_XLS_START)) == _XLS_START:
        details.unsaved += uncalculated_formulas(file, position)
    for r, row in enumerate(rows):
        errors = ((c, v) for c, v in enumerate(row) if type(v) is calamine.CellError)
        details.errors.update({(r, c): error.value for c, error in errors})
    faults = _show(rows, details)
    # A text such as 1,5 must not make thousands of the number 1.234.
    has_fractions = any(type(v) is float and not v.is_integer() for row in rows for v in row)
    mark = options.decimal or ("." if has_fractions else None)
    lines = ("\t".join(_text(value, mark or ".") for value in row) for row in rows)
    try:
        yield lines, replace(options, delimiter="\t", decimal=mark, is_workbook=True, faults=faults)
    except FormatError as error:
        message = re.sub(r"^line (\d+), column (\d+)", _cell_name, str(error))
        message = re.sub(r"\bline (?=\d)", "row ", message)
        raise FormatError(f"sheet {sheet.name!r}, {message}") from None


def _show(rows: list[list[Any]], details: Details) -> dict[Cell, str]:
    """Change the rows to what the sheet shows. Returns what is wrong with each faulty cell."""
    marks = details.errors | dict.fromkeys(details.unsaved, _UNSAVED)
    rows += [[] for _ in range(len(rows), max((r + 1 for r, _ in marks), default=0))]
    width = max([0, *map(len, rows), *(c + 1 for _, c in marks)])
    for row in rows:
        row += [""] * (width - len(row))
    for (r, c), digits in details.digits.items():
        value: Any = rows[r][c] if r < len(rows) and c < width else ""
        if type(value) in (int, float) and value >= 0 and value % 1 == 0:
            rows[r][c] = f"{int(value):0{digits}}"
    for r, c in marks:
        rows[r][c] = ""
    # A row with nothing but faults stays empty, as where a formula was filled down too far.
    is_filled = [row.count("") < width for row in rows]
    faults = {}
    for (r, c), mark in marks.items():
        rows[r][c] = mark if is_filled[r] else ""
        faults[r, c] = (
            "its formula has no saved value; recalculate the workbook in a spreadsheet and save it"
            if mark == _UNSAVED
            else f"it holds the error {mark!r:.40}; correct it, or empty the cell for a gap"
        )
    for (top, left), (bottom, right) in details.merged:
        if top >= len(rows) or left >= width or rows[top][left] == "":
            continue
        for r in filter(is_filled.__getitem__, range(top, min(bottom + 1, len(rows)))):
            rows[r][left] = rows[top][left]
            if (top, left) in faults:
                faults[r, left] = faults[top, left]
            for c in range(left + 1, min(right + 1, width)):
                faults[r, c] = "it is merged with the cell to its left; give each its own value"
    return faults


def _chosen_sheet(book: Any, name: str | None, wanted: Wanted) -> Any:
    """The sheet of that name or number, or else the only visible one that could hold the table."""
    names, load = book.sheet_names, partial(book.get_sheet_by_name, load_merged_cells=False)
    if name is not None:
        numbered = {str(number): found for number, found in enumerate(names, 1)}
        if name not in names and name not in numbered:
            raise FormatError(f"--sheet {name} names none of its sheets {names!r:.200}")
        return load(name if name in names else numbered[name])
    visible = [s.name for s in book.sheets_metadata if s.visible == type(s.visible).Visible]
    filled = [sheet for sheet in map(load, visible) if sheet.height]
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
