"""Binary input that checks every count against the bytes that are left."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mindlayers._errors import FormatError, SettingError, printable
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.foreign import identify
from mindlayers.serialization.sources import path_of

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

EXPANSION_FLOOR = 128 * 2**20
EXPANSION_RATIO = 100
_CHUNK = 2**18  # swapping bytes is nearly free while they are still in the cache


class Budget:
    """How many bytes the compressed parts of one file may expand to."""

    def __init__(self, file_size: int, max_bytes: int | None) -> None:
        if max_bytes is None:
            max_bytes = max(EXPANSION_FLOOR, EXPANSION_RATIO * file_size)
        elif type(max_bytes) is not int or max_bytes < 0:
            raise SettingError(f"max_bytes: expected a number of bytes, found {max_bytes!r}")
        self._limit = max_bytes
        self._spent = 0

    @property
    def left(self) -> int:
        return self._limit - self._spent

    def check(self, size: int, place: str) -> None:
        if self._spent + size > self._limit:
            raise FormatError(
                f"{place}: expands to {self._spent + size:,} bytes, past the limit of"
                f" {self._limit:,}; raise max_bytes (--max-bytes) if you trust the file"
            )

    def spend(self, size: int, place: str) -> None:
        self.check(size, place)
        self._spent += size


class Cursor:
    """Reads the next `size` bytes of a file, which errors call `place`."""

    def __init__(self, file: IO[bytes], size: int, place: str, budget: Budget) -> None:
        self.file = file
        self.size = size
        self.left = size
        self.place = place
        self.budget = budget

    def over(self, data: bytes, part: str) -> "Cursor":
        """A cursor over bytes that were unpacked from this one."""
        return Cursor(io.BytesIO(data), len(data), f"{self.place}: {part}", self.budget)

    def error(self, message: str) -> FormatError:
        return FormatError(f"{self.place}: at byte {self.size - self.left}: {message}")

    def require(self, size: int, what: str) -> None:
        if size < 0:
            raise self.error(f"{what} has a negative size, {size}")
        if size > self.left:
            raise self.error(
                f"{what} needs {size:,} bytes, but {self.left:,} are left;"
                " the file is cut short or damaged"
            )

    def peek(self, size: int) -> bytes:
        data = self.file.read(min(size, self.left))
        self.file.seek(-len(data), os.SEEK_CUR)
        return data

    def take(self, size: int, what: str) -> bytes:
        self.require(size, what)
        data = self.file.read(size)
        if len(data) != size:
            raise self.error(f"the file ends inside {what}")
        self.left -= size
        return data

    def rest(self) -> bytes:
        return self.take(self.left, "the content")

    def integer(self, layout: str, what: str) -> int:
        """One integer, laid out as NumPy would write it, such as `">i4"`."""
        dtype = np.dtype(layout)
        return int(np.frombuffer(self.take(dtype.itemsize, what), dtype)[0])

    def text(self, what: str) -> str:
        """A string as Java's `writeUTF` writes it."""
        return self.take(self.integer(">u2", what), what).decode("latin-1")

    def elements(self, layout: DTypeLike, count: int, what: str) -> NDArray[Any]:
        """A new flat array in this machine's byte order."""
        stored = np.dtype(layout)
        self.require(count * stored.itemsize, f"{what} ({count:,} elements)")
        flat = np.empty(count, stored.newbyteorder("="))
        step = _CHUNK // stored.itemsize
        for start in range(0, count, step):
            part = flat[start : start + step]
            part[:] = np.frombuffer(self.take(part.nbytes, what), stored)
        return flat

    def wrong_kind(self, expected: str) -> FormatError:
        head = self.peek(4096)
        found = identify(head) or f"a file that begins {head[:24]!r}"
        return FormatError(f"{self.place}: expected {expected}, found {found}")

    def finish(self, what: str) -> None:
        if self.left:
            raise self.error(f"expected the end after {what}, found {self.left:,} more bytes")


@contextmanager
def open_source(source: Source, max_bytes: int | None = None) -> Iterator[Cursor]:
    """Open a path, bytes or a binary file, which is read from where it stands to its end."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield _whole(io.BytesIO(source), "<bytes>", max_bytes)
        return
    if isinstance(source, str) and source.lstrip().startswith("{") and not os.path.exists(source):
        raise SettingError("expected a path, found JSON text; pass that as bytes")
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and (isinstance(source, io.TextIOBase) or not hasattr(source, "read")):
        found = type(source).__name__
        raise SettingError(f"expected a path, bytes or a binary file, found {found}")
    place = printable(path_of(source) or str(getattr(source, "name", "<file>")))
    try:
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                yield _whole(file, place, max_bytes)
        else:
            yield _whole(source, place, max_bytes)
    except OSError:
        with naming_file(place, "read"):
            raise


def _whole(file: IO[bytes], place: str, max_bytes: int | None) -> Cursor:
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    start = file.tell()
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    return Cursor(file, size, place, Budget(size, max_bytes))
