"""Hashing, encoding and writing payloads in one pass."""

import errno
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import IO, Any, NamedTuple

import pybase64

from mindlayers._errors import SettingError
from mindlayers.serialization import limits
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.tensors import Payload
from mindlayers.serialization.workers import run_all, worth_threads


class Part(NamedTuple):
    before: bytes
    payload: Payload


def write_parts(
    file: IO[bytes], parts: Sequence[Part], as_base64: bool, ours: bool
) -> dict[str, str]:
    """Write the parts, and give each tensor's checksum.

    Only a regular file that is `ours` is written out of order.
    """
    sizes = [
        len(before) + (payload.record.base64_length if as_base64 else payload.record.stored_bytes)
        for before, payload in parts
    ]
    total = sum(sizes)
    any_thread = all(part.payload.from_any_thread for part in parts)
    if ours and any_thread and hasattr(os, "pwrite") and worth_threads(len(parts), total):
        file.flush()
        descriptor = file.fileno()
        *offsets, end = accumulate(sizes, initial=file.tell())
        _reserve(descriptor, end)
        checksums = run_all(
            lambda job: _write_part(_writer_at(descriptor, job[0]), job[1], as_base64),
            list(zip(offsets, parts)),
            total,
        )
        file.seek(end)
    else:
        checksums = [_write_part(file.write, part, as_base64) for part in parts]
    return {part.payload.record.name: checksum for part, checksum in zip(parts, checksums)}


def _write_part(write: Callable[[Any], object], part: Part, as_base64: bool) -> str:
    write(part.before)
    hasher = Hasher()
    left_over = b""  # base64 takes three bytes at a time
    for chunk in part.payload.chunks():
        data = chunk.view("u1").data
        hasher.update(data)
        if not as_base64:
            write(data)
            continue
        if left_over:
            data = memoryview(left_over + data)
        whole = len(data) // 3 * 3
        write(pybase64.b64encode(data[:whole]))
        left_over = bytes(data[whole:])
    if left_over:
        write(pybase64.b64encode(left_over))
    return hasher.hexdigest()


def _writer_at(descriptor: int, offset: int) -> Callable[[Any], None]:
    def write(data: Any) -> None:
        nonlocal offset
        rest = memoryview(data)
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            offset += written
            rest = rest[written:]

    return write


def _reserve(descriptor: int, size: int) -> None:
    """Reserve the file's space. This finds a full disk at once, and makes writing faster."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise


class _Forwarder(io.RawIOBase):
    def __init__(self, write: Callable[[bytes], int | None]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            written = self._write(bytes(data))
        except TypeError:
            raise SettingError(
                'expected a binary file, found a text one; open it with "wb"'
            ) from None
        return len(data) if written is None else written


@contextmanager
def buffered(write: Callable[[bytes], int | None]) -> Iterator[IO[bytes]]:
    """A file over any `write`, even an unbuffered one that takes only part of what it is given."""
    with io.BufferedWriter(_Forwarder(write), 1 << 16) as file:
        yield file


@contextmanager
def gzipped(file: IO[bytes], noisy: bool) -> Iterator[IO[bytes]]:
    """Compress with gzip, without a name or a time, so that equal models give equal bytes.

    `noisy` data, such as base64, has no repeats to find, and not searching is three times as fast.
    """
    import zlib

    compressor = zlib.compressobj(
        wbits=31, strategy=zlib.Z_RLE if noisy else zlib.Z_DEFAULT_STRATEGY
    )
    compressed = expanded = 0

    def write(data: bytes) -> None:
        nonlocal compressed, expanded
        compressed += file.write(compressor.compress(data))
        expanded += len(data)
        limits.check_expansion(compressed, expanded)

    with buffered(write) as plain:
        yield plain
    file.write(compressor.flush())
