"""Lifts the base64 strings out of a stream, so that the JSON parser never sees them.

It relies on no layout. All else passes through to the parser, which alone judges the syntax.
"""

import binascii
import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import orjson
import pybase64

from mindlayers._errors import FormatError, IntegrityError
from mindlayers.serialization import limits
from mindlayers.serialization.errors import damaged
from mindlayers.serialization.sources import Source, read_at

_WEIGHTS = re.compile(rb'"weights"\s{0,64}:\s{0,64}\{')
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_ENTRY = re.compile(rb'\s*+,?\s*+(%b)\s*+:\s*+"' % _STRING)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_LOOKAHEAD = 4096
_SHORT_READ = 1 << 16
_LONG_READ = 1 << 19


class Span(NamedTuple):
    """Where in the file a tensor's base64 lies, still unread."""

    offset: int
    length: int


def _bytes_at(file: io.FileIO, offset: int, most: int) -> bytes:
    piece = bytearray(most)
    return bytes(piece[: read_at(file, piece, offset)])


class Scanner:
    def __init__(self, source: Source, expected_lengths: Callable[[Any], dict[str, int]]) -> None:
        """Reads up to the weights. `expected_lengths` maps a header to each payload's length."""
        self._source = source
        self._expected_lengths = expected_lengths
        self.text = bytearray(source.start)  # all that has been read, less the base64
        self._buffer = b""
        self._position = 0
        self._weights_start = self._read_to_weights()

    @cached_property
    def header(self) -> Any:
        """The members that come before the weights, or None if they cannot be parsed alone."""
        if self._weights_start is not None:
            with suppress(orjson.JSONDecodeError):
                return orjson.loads(self.text[: self._weights_start] + b"}}")
        return None

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return self._expected_lengths(self.header)

    def looks_cut(self) -> bool:
        """Whether the file seems cut short, as it does not end by closing two objects.

        A stream's end cannot be seen yet, so a stream is assumed to be whole.
        """
        if self._source.file is None:
            return False
        size = os.fstat(self._source.file.fileno()).st_size
        end = _bytes_at(self._source.file, max(0, size - _LOOKAHEAD), _LOOKAHEAD)
        return not b"".join(end.split()).endswith(b"}}")

    def peek_at_weights(self) -> dict[str, Any]:
        """A stand-in for the unread weights, which shows whether they begin as numbers."""
        self._look_ahead()
        match = re.match(rb"\s*(%b)\s*:\s*\[" % _STRING, self._buffer)
        with suppress(orjson.JSONDecodeError):
            return {orjson.loads(match[1]): []} if match else {}
        return {}

    def finish(self) -> tuple[Any, dict[str, Span | bytearray]]:
        """The parsed document, in which each payload is "", and the payloads by name."""
        payloads: dict[str, Span | bytearray] = {}
        while self._weights_start is not None and (name := self._next_name()) is not None:
            if name in payloads:
                raise FormatError(f"expected the weights of {name!r} once, found them twice")
            payloads[name] = self._payload(name)
            self.text += b'"'
            self._check_text_size()
        self.text += self._buffer[self._position :]
        while more := self._source.read(_LONG_READ):
            self.text += more
            self._check_text_size()
        try:
            return orjson.loads(self.text), payloads
        except orjson.JSONDecodeError as error:
            raise self._explain(error) from None

    def _check_text_size(self) -> None:
        limits.check_limit(len(self.text), limits.TEXT_BYTES, "bytes of header and numbers")

    def _read_to_weights(self) -> int | None:
        text = self.text
        searched = counted = depth = 0
        while True:
            for match in list(_WEIGHTS.finditer(text, max(searched, counted))):
                depth += _depth_change(bytes(text[counted : match.end()]))
                counted = match.end()
                if depth == 2:
                    self._buffer = bytes(text[counted:])
                    del text[counted:]
                    return counted
            limits.check_limit(len(text), limits.HEADER_BYTES, "bytes of header")
            searched = max(0, len(text) - _LOOKAHEAD)
            more = self._source.read(_SHORT_READ)
            if not more:
                return None
            text += more

    def _fill(self, size: int) -> bool:
        more = self._source.read(size)
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return bool(more)

    def _look_ahead(self) -> None:
        while len(self._buffer) - self._position < _LOOKAHEAD and self._fill(_SHORT_READ):
            pass

    def _next_name(self) -> str | None:
        """Move into the next entry's string, if its value is one."""
        self._look_ahead()
        match = _ENTRY.match(self._buffer, self._position)
        if match is None:
            return None
        try:
            name: str = orjson.loads(match[1])
        except orjson.JSONDecodeError:
            return None
        self.text += match[0]
        self._position = match.end()
        return name

    def _payload(self, name: str) -> Span | bytearray:
        end = self._buffer.find(b'"', self._position)
        if end < 0 and self._fill(_SHORT_READ):
            end = self._buffer.find(b'"')
        if end < 0:
            return self._skip(name) or self._stream(name)
        encoded, self._position = self._buffer[self._position : end], end + 1
        return decode_base64(name, _unescape(name, encoded))

    def _skip(self, name: str) -> Span | None:
        """Jump over a payload, if it ends where the header says that it should."""
        file = self._source.file
        length = self._lengths.get(name, 0)
        if file is None or length < _SHORT_READ:
            return None
        start = file.tell() - (len(self._buffer) - self._position)
        if start + length >= os.fstat(file.fileno()).st_size:
            return None
        after = _bytes_at(file, start + length, 2 * _LOOKAHEAD)
        if not re.match(rb'"\s*[,}]', after):
            return None
        file.seek(start + length + len(after))
        self._buffer, self._position = after, 1
        return Span(start, length)

    def _stream(self, name: str) -> bytearray:
        """Read a payload in pieces, so that a false length in the header cannot waste memory."""
        decoded = bytearray()
        left_over = b""
        expected = self._lengths.get(name)
        while True:
            end = self._buffer.find(b'"', self._position)
            stop = end
            if end < 0:
                size = len(self._buffer)
                escape = self._buffer.find(b"\\", max(self._position, size - 5))
                stop = size if escape < 0 else escape
            encoded = left_over + _unescape(name, self._buffer[self._position : stop])
            whole = len(encoded) if end >= 0 else len(encoded) // 4 * 4
            decoded += decode_base64(name, memoryview(encoded)[:whole])
            left_over = encoded[whole:]
            self._position = stop + (end >= 0)
            if end >= 0:
                return decoded
            if expected is not None and len(decoded) > expected + _LONG_READ:
                raise damaged(name, "it has more data than its shape and dtype call for")
            if not self._fill(_LONG_READ):
                raise damaged(name, "the file is cut short in the middle of it")

    def _explain(self, error: orjson.JSONDecodeError) -> FormatError:
        if "memory" in error.msg:
            return FormatError("there is not enough memory to parse it; the file may be undamaged")
        text = self.text
        try:
            offset = len(text.decode()[: error.pos].encode())
            fault = f"{error.msg} at line {error.lineno}, column {error.colno}"
            if nearby := text[offset : offset + 12].decode(errors="replace").split("\n")[0]:
                fault += f", where it reads {nearby!r}"
        except UnicodeDecodeError as invalid:
            offset = invalid.start
            line = text.count(b"\n", 0, offset) + 1
            fault = f"a byte that is not UTF-8 at line {line}"
        if self._weights_start is not None and offset >= self._weights_start:
            key_end = text.rfind(b'":', self._weights_start, offset)
            if key_end >= 0:
                key = text[text.rfind(b'"', 0, key_end) + 1 : key_end][:200]
                fault += f", in or after {key.decode(errors='replace')!r}"
        if b'"checksum"' not in text and text.rstrip().endswith(b"}"):
            return FormatError(f"it is not valid JSON ({fault})")
        return IntegrityError(f"the file is damaged or cut short: it is not valid JSON ({fault})")


def _depth_change(json: bytes) -> int:
    """Brackets opened less brackets closed, outside strings."""
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return 2 * (brackets.count(b"{") + brackets.count(b"[")) - len(brackets)


def _unescape(name: str, encoded: bytes) -> bytes:
    """Undo JSON escapes in base64, as some writers escape "/", "+" or "="."""
    if b"\\" not in encoded:
        return encoded
    try:
        text: str = orjson.loads(b'"%b"' % encoded)
    except orjson.JSONDecodeError:
        raise damaged(name, "its data is not base64") from None
    return text.encode()


def decode_base64(name: str, encoded: bytes | memoryview | str) -> bytearray:
    try:
        return pybase64.b64decode_as_bytearray(encoded, validate=True)
    except (binascii.Error, ValueError):
        raise damaged(name, "its data is not base64") from None
