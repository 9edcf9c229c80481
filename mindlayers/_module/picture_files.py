"""Finds the pictures among files and in folders."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from mindlayers._errors import FormatError, MindLayersWarning
from mindlayers.serialization.errors import naming_file

# Formats that Pillow cannot read are listed too, so that they end in an error.
_SUFFIXES = (
    r"\.(a?png|jp(e?g|e|2|x)|jfif|j2k|jxl|gif|bmp|dib|tiff?|webp|avif|hei[cf]|hif|p[bgpnf]m|tga|pcx"
    r"|psd|qoi|svg|exr|hdr|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)"
)
_STARTS = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei[cx]|mif1|avif)"


def is_picture(path: str) -> bool:
    """Whether a file is named like a picture, or starts like one."""
    if re.fullmatch(_SUFFIXES, Path(path).suffix, re.I):
        return True
    if not os.path.isfile(path):  # a pipe can be read only once
        return False
    with naming_file(path, "read"), open(path, "rb") as file:
        return bool(re.match(_STARTS, file.read(12), re.S))


def files_of(path: str) -> list[str]:
    """The file itself, or the pictures of a folder at any depth. What is left out is named."""
    if not os.path.isdir(path):
        return [path]
    pictures, others = pictures_and_others(path)
    if others:
        warnings.warn(
            f"left out as hidden or not pictures: {', '.join(others)}", MindLayersWarning, 2
        )
    return pictures


def pictures_and_others(folder: str) -> tuple[list[str], list[str]]:
    """The pictures of a folder at any depth, of which there must be one, and its other files."""
    pictures: list[str] = []
    others: list[str] = []
    for file in entries_of(folder):
        is_sample = not file.name.startswith(".") and not file.is_dir() and is_picture(str(file))
        (pictures if is_sample else others).append(str(file))
    if not pictures:
        raise FormatError(f"{folder}: expected a folder of pictures, found none in it")
    return pictures, others


def entries_of(folder: str) -> Iterator[Path]:
    """The files of a folder at any depth, in order of name."""
    return _entries(Path(folder), set())


def _entries(folder: Path, above: set[Path]) -> Iterator[Path]:
    """All files in order of name. A hidden folder, or a link to one above it, is not entered."""
    above = above | {folder.resolve()}
    with naming_file(str(folder), "read"):
        entries = sorted(folder.iterdir())
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith(".") and entry.resolve() not in above:
            yield from _entries(entry, above)
        else:
            yield entry
