"""Finds the formulas of an `.xls` file that no spreadsheet has calculated.

That format must hold a result for every formula. A library that writes such files cannot calculate,
so it puts an empty text or a zero there, which would pass for a gap or a real value.
"""

import struct
from collections.abc import Iterator
from typing import IO

import olefile

from mindlayers._errors import FormatError

# The types of records, from Microsoft's specification [MS-XLS].
_FORMULA, _END, _UNCALCULATED, _SHEET, _CALCULATED_BY = 0x06, 0x0A, 0x5E, 0x85, 0x1C1
_ZERO = bytes(8)
_EMPTY_TEXT = b"\x03\xff\xff"  # the first byte and the last two of a result


def uncalculated_formulas(file: IO[bytes], sheet: int) -> list[tuple[int, int]]:
    """The row and the column of each, in the sheet at this position. All count from 0."""
    try:
        with olefile.OleFileIO(file) as parts:
            content = parts.openstream("Workbook" if parts.exists("Workbook") else "Book").read()
        book = list(_records(content, 0))
        start = [data[:4] for kind, data in book if kind == _SHEET][sheet]
        records = list(_records(content, int.from_bytes(start, "little")))
        results = {struct.unpack_from("<HH", d): d[6:14] for kind, d in records if kind == _FORMULA}
    except (OSError, LookupError, ValueError, struct.error) as error:
        raise FormatError(f"expected a workbook: {error}") from None
    # Excel and LibreOffice record the version that calculated the file.
    is_calculated = any(kind == _CALCULATED_BY and any(data[4:]) for kind, data in book)
    if is_calculated and not any(kind == _UNCALCULATED for kind, _ in records):
        return []
    are_placeholders = all(r == _ZERO or r[:1] + r[6:] == _EMPTY_TEXT for r in results.values())
    return list(results) if are_placeholders else []


def _records(content: bytes, start: int) -> Iterator[tuple[int, bytes]]:
    """The type and the data of each record, up to the end of the part that begins at `start`."""
    while start + 4 <= len(content):
        kind, size = struct.unpack_from("<HH", content, start)
        if kind == _END:
            return
        yield kind, content[start + 4 : start + 4 + size]
        start += 4 + size
