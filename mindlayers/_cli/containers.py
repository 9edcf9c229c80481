"""Inputs that are not one plain file: a gzipped file, and a folder of Parquet files."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindlayers._cli.typed_tables import PARQUET_START
from mindlayers._errors import FormatError
from mindlayers._module.picture_files import entries_of, files_of, is_picture
from mindlayers.serialization.errors import naming_file

_GZIP_START = b"\x1f\x8b"


@contextmanager
def opened(path: str) -> Iterator[tuple[io.BufferedIOBase, str]]:
    """A file's content, unpacked as it is read, and the suffix that says what it holds."""
    with open(path, "rb") as file:
        name = path.lower()
        suffix = Path(name.removesuffix(".gz")).suffix
        if not file.peek(2).startswith(_GZIP_START):
            yield file, suffix
            return
        try:
            with gzip.GzipFile(fileobj=file) as content:
                yield content, suffix
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"the gzip data is cut short or damaged: {error}") from None


def inputs_at(path: str) -> list[str]:
    """The pictures of a folder, or else the path itself: a file, or a folder that is one table."""
    if not os.path.isdir(path):
        return [path]
    files = [str(file) for file in entries_of(path) if file.is_file()]
    if any(map(is_picture, files)):
        return files_of(path)
    if not any(map(_is_parquet, files)):
        raise FormatError(
            f"{path}: expected a folder of pictures or of Parquet files, found none in it; name "
            "other files one by one"
        )
    return [path]


def parquet_parts(folder: str) -> list[str]:
    """The files of a table that Spark, Dask or Arrow wrote in parts, with part 2 before part 10."""
    parts = []
    for entry in Path(folder).iterdir():
        if entry.name.startswith(".") or (entry.name.startswith("_") and not entry.is_dir()):
            continue  # checksums, summaries and marks such as _SUCCESS
        if entry.is_dir():
            raise FormatError(
                f"it has the subfolder {entry.name!r:.60}, and partitions and logs in subfolders "
                "are not read. Save the table as one Parquet file, or name its files one by one"
            )
        if not _is_parquet(str(entry)):
            raise FormatError(
                f"expected only Parquet files, found {entry.name!r:.60}; move it, or name the "
                "files one by one"
            )
        parts.append(str(entry))
    return sorted(parts, key=lambda part: (re.sub(r"\d+", lambda n: n[0].zfill(20), part), part))


def _is_parquet(path: str) -> bool:
    with naming_file(path, "read"), open(path, "rb") as file:
        return path.lower().endswith(".parquet") or file.read(4) == PARQUET_START
