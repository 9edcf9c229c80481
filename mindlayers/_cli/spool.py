"""Arrays that are kept in a temporary file, so that only a part of each is in memory."""

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers.serialization.errors import naming_file

BLOCK = 1 << 16  # how many values are worked on at a time
_IN_MEMORY = 1 << 20  # up to this many bytes, no file is made
_VALUES_AT_ONCE = 1024


class Spool:
    """An array that grows by rows and is read by slices of rows.

    A whole input is checked before the model runs, and the whole run ends before a result is
    shown, so an error never comes after partial output.
    """

    def __init__(self, rows: NDArray[Any]) -> None:
        self.shape: tuple[int, ...] = (0, *rows.shape[1:])
        self.dtype: np.dtype[Any] = rows.dtype
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self.append(rows)

    def __del__(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, rows: NDArray[Any]) -> None:
        """Add rows. If they need a wider type, the earlier rows get it too."""
        if rows.dtype != self.dtype and (wider := np.result_type(self.dtype, rows)) != self.dtype:
            self._widen(wider)
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(rows.astype(self.dtype, copy=False).tobytes())
            self._file.flush()
        except OSError:
            with naming_file(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)", "written"):
                raise
        self.shape = (len(self) + len(rows), *self.shape[1:])

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        part = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        self._file.seek(start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        self._file.readinto(part.reshape(-1).view(np.uint8).data)
        return part

    def reshape(self, shape: tuple[int, ...]) -> "Spool":
        """Take another shape of the same size, in place."""
        self.shape = shape
        return self

    def _widen(self, dtype: np.dtype[Any]) -> None:
        wider = spooled(block.astype(dtype) for block in blocks(self))
        self._file, wider._file, self.dtype = wider._file, self._file, dtype


class Values:
    """A list of JSON values, such as texts, that is kept in temporary files like a `Spool`."""

    def __init__(self) -> None:
        self._bytes, self._ends = Spool(np.zeros(0, np.uint8)), Spool(np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def extend(self, values: Iterable[Any]) -> None:
        """Add values. Any that JSON lacks, such as a date, is kept as its text."""
        if texts := [json.dumps(value, default=str) + "," for value in values]:
            self._ends.append(len(self._bytes) + np.cumsum([*map(len, texts)], dtype=np.int64))
            self._bytes.append(np.frombuffer("".join(texts).encode(), np.uint8))

    def __getitem__(self, rows: slice) -> list[Any]:
        start, stop, _ = rows.indices(len(self))
        ends = self._ends[start : stop + 1]
        return list(json.loads(b"[%b]" % self._bytes[ends[0] : ends[-1]].tobytes()[:-1]))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _VALUES_AT_ONCE):
            yield from self[start : start + _VALUES_AT_ONCE]


def blocks(array: Any) -> Iterator[NDArray[Any]]:
    """The rows of an array or a spool, in parts of a bounded size. There is at least one part."""
    step = max(BLOCK // max(math.prod(array.shape[1:]), 1), 1)
    return (array[start : start + step] for start in range(0, len(array) or 1, step))


def spooled(parts: Iterator[NDArray[Any]]) -> Spool:
    """One spool of all the parts' rows."""
    spool = Spool(next(parts))
    for part in parts:
        spool.append(part)
    return spool
