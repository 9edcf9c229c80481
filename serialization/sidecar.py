"""Weights in a safetensors file beside the JSON.

Its name holds a hash of its content. So a new sidecar never replaces the one that the old JSON
needs, and renaming the JSON into place switches both at once.
"""

import mmap
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, BinaryIO

import orjson

from mindlayers._errors import FormatError, IntegrityError
from mindlayers.serialization import limits
from mindlayers.serialization.atomic import Draft, folder_lock, sweep
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.errors import MissingFileError, damaged
from mindlayers.serialization.field_types import show
from mindlayers.serialization.foreign import name_bytes
from mindlayers.serialization.memory import part_of
from mindlayers.serialization.sinks import Part, write_parts
from mindlayers.serialization.tensors import ON_DISK, HostArray, Payload, TensorRecord

DTYPE_CODES = {
    **{name: name[0].upper() + str(8 * dtype.itemsize) for name, dtype in ON_DISK.items()},
    "bfloat16": "BF16",
    "bool": "BOOL",
}
_SEARCHED_BYTES = 4 * limits.MIB


def _entry(record: TensorRecord) -> dict[str, Any]:
    if record.stored == "complex128":  # safetensors has no such type
        return {"dtype": "F64", "shape": [*record.shape, 2]}
    return {"dtype": DTYPE_CODES[record.stored], "shape": list(record.shape)}


def write_sidecar(draft: Draft, payloads: Sequence[Payload]) -> tuple[str, dict[str, str]]:
    """Write and publish the sidecar of `draft.path`. Gives its name and the tensors' checksums."""
    # Wide types first, so that every tensor is aligned though the format allows no gaps.
    ordered = sorted(payloads, key=lambda payload: -ON_DISK[payload.record.stored].itemsize)
    entries = {}
    offset = 0
    for record in (payload.record for payload in ordered):
        end = offset + record.stored_bytes
        entries[record.name] = {**_entry(record), "data_offsets": [offset, end]}
        offset = end
    header = orjson.dumps(entries)
    header += b" " * (-(len(header) + 8) % 64)
    draft.file.write(len(header).to_bytes(8, "little") + header)
    checksums = write_parts(draft.file, [Part(b"", p) for p in ordered], as_base64=False, ours=True)
    digest = Hasher(header + orjson.dumps(checksums)).hexdigest()
    name = f"{_stem(draft.path)}.{digest}.safetensors"
    draft.publish(os.path.join(os.path.dirname(draft.path), name))
    return name, checksums


def _stem(path: str) -> str:
    """JSON must be able to hold the name, which the file system may not have in UTF-8."""
    return os.path.basename(path).encode(errors="ignore").decode()


def remove_unused_sidecars(path: str) -> None:
    """Spares any that a model file in the folder names, such as a renamed copy of the model."""
    folder, own_name = os.path.split(path)
    suffix = os.path.splitext(own_name)[1]

    def may_be_a_model(name: str) -> bool:
        """Opening every file would be slow in a folder of data."""
        is_alike = name.startswith(own_name) or os.path.splitext(name)[1] == suffix
        return (is_alike or ".json" in name.lower()) and not name.endswith(".safetensors")

    def is_needed(sidecar: str) -> bool:
        return any(
            _mentions(os.path.join(folder, name), sidecar)
            for name in os.listdir(folder)
            if may_be_a_model(name)
        )

    # A running save shares this lock, as no JSON names its sidecar yet.
    with folder_lock(folder, exclusive=True) as alone:
        if alone:
            sweep(path, re.escape(_stem(path)) + r"\.[0-9a-f]{16}\.safetensors", is_needed)


def _mentions(path: str, sidecar: str) -> bool:
    if not os.path.isfile(path):
        return False
    with suppress(FileNotFoundError, PermissionError, zlib.error), open(path, "rb") as file:
        text = file.read(4096)
        if not text.startswith(b'{"format": "mindlayers", "version"'):
            text += file.read(_SEARCHED_BYTES)  # a formatter may have moved the name down
        if text.startswith(b"\x1f\x8b"):
            text = zlib.decompressobj(wbits=31).decompress(text, _SEARCHED_BYTES)
        ending = sidecar[-len("0123456789abcdef.safetensors") :]
        return ending.encode() in text.replace(b"\0", b"")
    return False


class Sidecar:
    """A copy-on-write mapping, which lasts as long as any tensor read from it."""

    def __init__(self, model_path: str | None, name: str) -> None:
        with open(_locate(model_path, name), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            header_size = int.from_bytes(file.read(8), "little")
            self._start = 8 + header_size
            self._entries: Any = None
            if header_size <= limits.HEADER_BYTES and self._start <= size:
                with suppress(orjson.JSONDecodeError):
                    self._entries = orjson.loads(file.read(header_size))
            if type(self._entries) is not dict:
                raise IntegrityError(
                    f"the sidecar {name!r} is damaged or cut short: expected a safetensors header"
                    + _what_it_is(file)
                )
            self._region = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        self._check_no_overlap()

    def read(self, record: TensorRecord) -> HostArray:
        """The tensor's bytes."""
        entry = self._entries.get(record.name)
        expected = _entry(record)
        if type(entry) is not dict or any(entry.get(key) != expected[key] for key in expected):
            raise damaged(record.name, f"expected {expected} in the sidecar, found {show(entry)}")
        size = record.stored_bytes
        match entry.get("data_offsets"):
            case [int(start), int(end)] if start >= 0 and end - start == size:
                pass
            case offsets:
                raise damaged(record.name, f"expected {size} bytes, found offsets {show(offsets)}")
        if self._start + end > len(self._region):
            raise damaged(record.name, "the sidecar is cut short")
        return part_of(self._region, self._start + start, size)

    def _check_no_overlap(self) -> None:
        """Tensors that shared bytes would change together, and could multiply the file's size."""
        spans = []
        for name, entry in self._entries.items():
            match entry:
                case {"data_offsets": [int(start), int(end)]} if start < end:
                    spans.append((start, end, name))
        spans.sort()
        for (_, end, other), (start, _, name) in pairwise(spans):
            if start < end:
                raise damaged(name, f"in the sidecar it overlaps {other!r}")


def _what_it_is(file: BinaryIO) -> str:
    file.seek(0)
    found = name_bytes(file.read(4096))
    return f", found {found}" if found and "safetensors" not in found else ""


def _locate(model_path: str | None, name: str) -> str:
    if re.search(r"[/\\\0]", name) or name != os.path.basename(name) or not name.strip("."):
        raise FormatError(f"expected the sidecar to be a bare file name, found {show(name)}")
    if model_path is None:
        raise FormatError(f"its weights are in the sidecar {name!r}, so load it from its path")
    # The model may itself be a link, as in a download cache; then either folder is its own.
    folders = [
        os.path.dirname(os.path.realpath(model_path)),
        os.path.realpath(os.path.dirname(model_path)),
    ]
    for folder in folders:
        path = os.path.realpath(os.path.join(folder, name))
        if os.path.dirname(path) not in folders:
            raise FormatError(f"the sidecar {name!r} is a link that leaves the model's folder")
        if os.path.isfile(path):
            return path
    raise MissingFileError(f"expected its weights in the sidecar {name!r} beside it, found no file")
