"""Weights in a safetensors file beside the JSON.

Its name holds a hash of its content. So a new sidecar never replaces the one that the old JSON
needs, and renaming the JSON into place switches both at once.
"""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, BinaryIO

import orjson

from mindlayers._errors import FormatError, IntegrityError
from mindlayers.serialization import limits
from mindlayers.serialization.access import Access, access_of
from mindlayers.serialization.atomic import Draft
from mindlayers.serialization.backups import note_sidecar, sidecar_stem
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.errors import MissingFileError, damaged
from mindlayers.serialization.field_types import show
from mindlayers.serialization.foreign import name_bytes
from mindlayers.serialization.sinks import Part, write_parts
from mindlayers.serialization.tensors import ON_DISK, Payload, TensorRecord

DTYPE_CODES = {
    **{name: name[0].upper() + str(8 * dtype.itemsize) for name, dtype in ON_DISK.items()},
    "bfloat16": "BF16",
    "bool": "BOOL",
}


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
    name = f"{sidecar_stem(draft.path)}.{digest}.safetensors"
    note_sidecar(draft.path, name, os.fstat(draft.file.fileno()).st_mtime_ns)
    draft.publish(os.path.join(os.path.dirname(draft.path), name))
    return name, checksums


def sidecar_access(path: str, old_sidecar: str | None) -> Access | None:
    """A sidecar keeps the permissions of the one before, unless those reach beyond its model's."""
    model = access_of(path)
    if model is None or old_sidecar is None:
        return model
    old = access_of(os.path.join(os.path.dirname(path), os.path.basename(old_sidecar)))
    return model if old is None or old.has_readers_beyond(model) else old


class Sidecar:
    """An open sidecar.

    It is read and never mapped: mapped weights would change if a program rewrote the file.
    """

    def __init__(self, model_path: str | None, name: str) -> None:
        self._name = name
        self._file = open(_locate(model_path, name), "rb")  # noqa: SIM115
        self._turn = threading.Lock()
        try:
            self._size = os.fstat(self._file.fileno()).st_size
            header_size = int.from_bytes(self._file.read(8), "little")
            self._start = 8 + header_size
            self._entries: Any = None
            if header_size <= limits.HEADER_BYTES and self._start <= self._size:
                with suppress(orjson.JSONDecodeError):
                    self._entries = orjson.loads(self._file.read(header_size))
            if type(self._entries) is not dict:
                raise IntegrityError(
                    f"the sidecar {name!r} is damaged or cut short: expected a safetensors header"
                    + _what_it_is(self._file)
                )
            self._check_layout()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read_into(self, piece: memoryview, offset: int) -> int:
        """Gives the number of bytes read. Several threads may call it at once."""
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [piece], offset)
        with self._turn:
            self._file.seek(offset)
            return self._file.readinto(piece)

    def offset_of(self, record: TensorRecord) -> int:
        """Where the tensor's bytes begin, once it is known that they are all there."""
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
        if self._start + end > self._size:
            raise damaged(record.name, "the sidecar is cut short")
        return self._start + start

    def _check_layout(self) -> None:
        """The tensors must fill the file. Any that shared bytes could multiply its size."""
        spans = []
        for name, entry in self._entries.items():
            match entry:
                case {"data_offsets": [int(start), int(end)]} if start < end:
                    spans.append((start, end, name))
        spans.sort()
        for (_, end, other), (start, _, name) in pairwise(spans):
            if start < end:
                raise damaged(name, f"in the sidecar it overlaps {other!r}")
        for _, end, name in spans:
            if self._start + end > self._size:
                raise damaged(name, f"the sidecar {self._name!r} is cut short")
        if extra := self._size - self._start - (spans[-1][1] if spans else 0):
            raise IntegrityError(
                f"the sidecar {self._name!r} is damaged: {extra:,} bytes follow its last tensor"
            )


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
