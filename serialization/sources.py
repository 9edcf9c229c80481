"""Paths, file objects and strings as one thing: a stream of UTF-8."""

import errno
import io
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from mindlayers._errors import IntegrityError, SettingError
from mindlayers.serialization import limits
from mindlayers.serialization.field_types import show
from mindlayers.serialization.foreign import GZIP, SNIFFED_BYTES, identify, not_a_model
from mindlayers.serialization.windows import SECONDS_FOR_RENAMING, when_free

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Read: TypeAlias = Callable[[int], bytes]

_seeking = threading.Lock()


@dataclass
class Source:
    read: Read  # gives b"" only at the end
    path: str | None = None  # a sidecar lies beside it
    # Set if `read` gives a regular file's own bytes, so that parts can be skipped and read later.
    file: io.FileIO | None = None
    start: bytes = b""  # taken from the stream already
    compressed: bool = False
    name: str = "JSON text"
    close: Callable[[], None] = lambda: None  # closes the file, if it was opened from a path


def path_of(file: object) -> str | None:
    """The path as a string, or None for a file object."""
    if isinstance(file, str) and re.match(r'\s*\{\s*"', file):
        raise SettingError("expected a path, found JSON text; read that with from_json")
    if isinstance(file, str | os.PathLike):
        path = os.fsdecode(file)
        if not path or "\0" in path:
            raise SettingError(f"expected a path, found {show(path)}")
        return path
    if hasattr(file, "read") or hasattr(file, "write"):
        if getattr(file, "closed", False) is True:
            raise SettingError("expected an open file, found a closed one")
        return None
    raise SettingError(f"expected a path or a binary file object, found {show(file)}")


def name_of(file: object) -> str:
    name = path_of(file)
    if name is None:
        name = getattr(file, "name", None)
    return name if isinstance(name, str) else "the file object"


@contextmanager
def open_source(file: File) -> Iterator[Source]:
    path = path_of(file)
    if path is None:
        name = getattr(file, "name", None)
        has_path = isinstance(name, str) and os.path.isfile(name)
        yield _unwrap(Source(_reader(file), name if has_path else None))
        return
    with open_to_read(path) as opened:
        can_skip = stat.S_ISREG(os.fstat(opened.fileno()).st_mode)
        source = _unwrap(Source(opened.read, path, opened if can_skip else None))
        source.close = opened.close
        yield source


def open_to_read(path: str) -> io.FileIO:
    """Open a file that a save may be replacing at this moment."""
    if os.path.isdir(path):  # Windows would say that permission is denied
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    return when_free(lambda: io.FileIO(path), SECONDS_FOR_RENAMING)


def read_at(file: io.FileIO, piece: memoryview | bytearray, offset: int) -> int:
    """Fill `piece` from this place in the file, and give the number of bytes read.

    The file's position stays as it is, and several threads may call this at once.
    """
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [piece], offset)
    with _seeking:  # Windows
        position = file.tell()
        try:
            file.seek(offset)
            return file.readinto(piece)
        finally:
            file.seek(position)


def text_source(text: str | bytes | bytearray | memoryview) -> Source:
    if not isinstance(text, str | bytes | bytearray | memoryview):
        raise SettingError(f"expected JSON text, found {show(text)}")
    if isinstance(text, str) and re.fullmatch(r'[^{"\n]+\.json(\.gz)?', text):
        raise SettingError(f"expected JSON text, found the path {show(text)}; read that with load")
    position = 0

    def read(size: int) -> bytes:
        nonlocal position
        piece = text[position : position + size]
        position += size
        return _as_bytes(piece)

    return _unwrap(Source(read))


def _as_bytes(piece: Any) -> bytes:
    # The parser refuses a lone surrogate, and says where it is.
    return piece.encode(errors="surrogatepass") if isinstance(piece, str) else bytes(piece)


def _reader(file: Any) -> Read:
    def read(size: int) -> bytes:
        try:
            return _as_bytes(file.read(size))
        except UnicodeError as error:
            raise IntegrityError(f"the file is not valid Unicode text: {error}") from None

    return read


def _unwrap(source: Source) -> Source:
    """Undo gzip and wide encodings, and refuse what cannot be a model."""
    while len(source.start) < SNIFFED_BYTES and (more := source.read(SNIFFED_BYTES)):
        source.start += more
    if source.start.startswith(b'{"format"'):
        return source
    kind = identify(source.start)
    if kind is GZIP and not source.compressed:
        return _unwrap(Source(_gunzip(_Stream(source)), source.path, compressed=True))
    if kind is not None:
        raise not_a_model("a file compressed twice with gzip" if kind is GZIP else kind)
    from json import detect_encoding

    encoding = detect_encoding(source.start)
    if encoding == "utf-8-sig":
        source.start = source.start[3:]
    elif encoding != "utf-8":
        read = _reader(io.TextIOWrapper(io.BufferedReader(_Stream(source)), encoding, newline=""))
        source = Source(read, source.path, None, read(SNIFFED_BYTES), source.compressed)
    if source.start.lstrip()[:1] not in (b"{", b""):
        begins = source.start[:40].decode(errors="replace")
        raise not_a_model(identify(source.start) or f"no JSON object: it begins {begins!r}")
    return source


class _Stream(io.RawIOBase):
    """A source from its first byte, as the file object that gzip and codecs want."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._waiting = source.start
        self.consumed = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        waiting = self._waiting or self._source.read(len(buffer))
        piece, self._waiting = waiting[: len(buffer)], waiting[len(buffer) :]
        buffer[: len(piece)] = piece
        self.consumed += len(piece)
        return len(piece)


def _gunzip(compressed: _Stream) -> Read:
    import gzip
    import zlib

    expanded = gzip.GzipFile(fileobj=io.BufferedReader(compressed), mode="rb")

    def read(size: int) -> bytes:
        try:
            piece = expanded.read(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise IntegrityError(f"the gzip data is damaged or cut short: {error}") from None
        limits.check_expansion(compressed.consumed, expanded.tell())
        return piece

    return read
