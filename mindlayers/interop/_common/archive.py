"""Zip files, read within a limit and never extracted."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from mindlayers._errors import FormatError
from mindlayers.interop._common.cursor import Cursor
from mindlayers.serialization.foreign import ZIP_STARTS

_DEFLATE_RATIO = 1032  # the most that deflate can achieve
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError)


def is_zip(cursor: Cursor) -> bool:
    return cursor.peek(4) in ZIP_STARTS


class Archive:
    """The entries of a zip, by name."""

    def __init__(self, cursor: Cursor) -> None:
        self.place = cursor.place
        self._budget = cursor.budget
        self._size = cursor.size
        try:
            self._zip = zipfile.ZipFile(cursor.file)
        except (*_DAMAGE, ValueError, NotImplementedError) as error:
            raise FormatError(f"{self.place}: the zip is cut short or damaged: {error}") from None
        entries = [
            entry
            for entry in self._zip.infolist()
            if not entry.filename.endswith("/") and not entry.filename.startswith("__MACOSX/")
        ]
        self._budget.check(sum(entry.file_size for entry in entries), self.place)
        # Unpacking a model and zipping its folder again puts that folder before every name.
        self._entries = {entry.filename.rpartition("/")[2]: entry for entry in entries[::-1]}
        self._entries.update({entry.filename: entry for entry in entries})

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @contextmanager
    def open(self, name: str) -> Iterator[Cursor]:
        """Read an entry. Its checksum is checked as its last byte is read."""
        if name not in self._entries:
            found = sorted(self._entries)[:5]
            raise FormatError(f"{self.place}: expected the zip entry {name!r}, found {found}")
        entry = self._entries[name]
        place = f"{self.place}: entry {name!r}"
        # Python bounds the output of these two methods only, and Java writes no others.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{place}: expected deflate, found method {entry.compress_type}")
        if entry.file_size > _DEFLATE_RATIO * min(entry.compress_size, self._size):
            raise FormatError(f"{place}: claims {entry.file_size:,} bytes, more than it can hold")
        self._budget.spend(entry.file_size, place)
        try:
            file = self._zip.open(entry)
        except (*_DAMAGE, ValueError, RuntimeError) as error:
            raise FormatError(f"{place}: cannot be opened: {error}") from None
        try:
            with file:
                yield Cursor(file, entry.file_size, place, self._budget)
        except _DAMAGE as error:
            raise FormatError(f"{place}: is damaged: {error}") from None
