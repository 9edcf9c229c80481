"""Writing a document: a header with one record to a line, the weights, then their checksums."""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import IO, Any

import orjson

from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization import decimals, limits
from mindlayers.serialization.atomic import Draft, folder_lock, replacing
from mindlayers.serialization.backups import tidying_sidecars
from mindlayers.serialization.checksums import Hasher, header_checksum
from mindlayers.serialization.document import CONTENT, ENCODINGS, FORMAT, VERSION
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.field_types import show
from mindlayers.serialization.replacing import check_only_a_model_is_replaced, held_by
from mindlayers.serialization.sidecar import sidecar_access, write_sidecar
from mindlayers.serialization.sinks import Part, buffered, gzipped, write_parts
from mindlayers.serialization.sources import File, name_of, path_of
from mindlayers.serialization.tensors import Payload

_LONGEST_LINE = 1000  # a longer record gives each item of its lists a line


def write_document(
    target: File,
    content: dict[str, Any],
    payloads: Sequence[Payload],
    weights: str = "base64",
    durable: bool = True,
    compress: bool | None = None,
    overwrite: bool = False,
) -> None:
    """A path is replaced atomically, and by default compressed if it ends in ".gz".

    Without `overwrite`, a file that holds more than an earlier model is refused.
    """
    path = path_of(target)
    if weights not in ENCODINGS:
        raise SettingError(f"expected weights to be one of {ENCODINGS}, found {show(weights)}")
    if weights == "sidecar" and path is None:
        raise SettingError('weights="sidecar" makes two files, so it needs a path to save to')
    with naming_file(name_of(target), "written"):
        header = _Header(content, payloads)
        if path is None:
            with buffered(target.write) as stream:  # type: ignore[union-attr]
                _write_inline(stream, header, payloads, weights, ours=False)
            return
        held = held_by(path)
        if not overwrite:
            check_only_a_model_is_replaced(held, content.get("extras", ()))
        compress = path.lower().endswith(".gz") if compress is None else compress
        encoded = sum(p.record.base64_length for p in payloads) if weights == "base64" else 0
        real_path = os.path.realpath(path)
        # The locks last until the JSON that needs the sidecar is in place.
        with tidying_sidecars(real_path), ExitStack() as locks, ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(replacing(path, durable))
            if compress:
                file = stack.enter_context(gzipped(file, noisy=encoded > 100 * header.size))
            if weights == "sidecar":
                locks.enter_context(folder_lock(os.path.dirname(real_path), exclusive=False))
                access = sidecar_access(real_path, held.sidecar if held else None)
                draft = locks.enter_context(Draft(real_path, durable, access))
                name, checksums = write_sidecar(draft, payloads)
                file.write(header.text(name) + _ending(checksums))
            else:
                _write_inline(file, header, payloads, weights, not compress and file.seekable())


def document_text(content: dict[str, Any], payloads: Sequence[Payload], weights: str) -> str:
    if weights not in ("base64", "numbers"):
        raise SettingError(f'expected weights to be "base64" or "numbers", found {show(weights)}')
    file = io.BytesIO()
    _write_inline(file, _Header(content, payloads), payloads, weights, ours=False)
    return str(file.getbuffer(), "utf-8")


class _Header:
    def __init__(self, content: dict[str, Any], payloads: Sequence[Payload]) -> None:
        limits.check_limit(len(payloads), limits.TENSORS, "tensors")
        members = {key: content[key] for key in CONTENT if key in content}
        members["tensors"] = [payload.record.to_json() for payload in payloads]
        self._checksum = header_checksum({"format": FORMAT, "version": VERSION, **members})
        self._members = b",\n".join(
            b'"%b": %b' % (key.encode(), _lines(value) if type(value) is list else _record(value))
            for key, value in members.items()
        )
        self.size = len(self._members) + sum(2 * len(p.record.name) + 32 for p in payloads)
        limits.check_limit(self.size, limits.HEADER_BYTES, "bytes of header")

    def text(self, sidecar: str | None = None) -> bytes:
        first = f'{{"format": "{FORMAT}", "version": {VERSION}, "checksum": "{self._checksum}",\n'
        second = b'"sidecar": %b,\n' % orjson.dumps(sidecar) if sidecar else b""
        return first.encode() + second + self._members


def _lines(items: Iterable[Any], indent: bytes = b"") -> bytes:
    lines = [indent + b" " + (orjson.dumps(item) if indent else _record(item)) for item in items]
    return b"[\n%b\n%b]" % (b",\n".join(lines), indent) if lines else b"[]"


def _record(value: Any) -> bytes:
    text = orjson.dumps(value)
    if type(value) is dict and (len(text) > _LONGEST_LINE or b'"steps":[' in text):
        return b"{%b}" % b",".join(orjson.dumps(k) + b":" + _record(v) for k, v in value.items())
    if type(value) is list and len(value) > 1 and all(type(item) is dict for item in value):
        return _lines(value, b" ")
    return text


def _write_inline(
    file: IO[bytes], header: _Header, payloads: Sequence[Payload], weights: str, ours: bool
) -> None:
    file.write(header.text() + b',\n"weights": {')
    if weights == "numbers":
        checksums = _write_numbers(file, payloads, header.size)
    else:
        parts = [
            Part(b'%b\n %b: "' % (b'",' if index else b"", orjson.dumps(p.record.name)), p)
            for index, p in enumerate(payloads)
        ]
        checksums = write_parts(file, parts, as_base64=True, ours=ours)
        file.write(b'"' if parts else b"")
    file.write(b"\n}" + _ending(checksums))


def _write_numbers(file: IO[bytes], payloads: Sequence[Payload], size: int) -> dict[str, str]:
    def check_size(found: int) -> None:
        if found > limits.TEXT_BYTES:
            raise FormatError(
                f"expected at most {limits.TEXT_BYTES // limits.MIB} MiB of weights as numbers "
                '(a limit of the format), found more; use weights="base64" or "sidecar"'
            )

    check_size(8 * sum(payload.record.size for payload in payloads))
    checksums: dict[str, str] = {}
    for payload in payloads:
        stored = payload.whole()
        name = orjson.dumps(payload.record.name)
        numbers = decimals.to_text(payload.record, stored)
        size += len(numbers)
        check_size(size)
        space = b"" if numbers.startswith(b"\n") else b" "
        file.write(b"%b\n %b:%b%b" % (b"," if checksums else b"", name, space, numbers))
        checksums[payload.record.name] = Hasher(stored.view("u1").data).hexdigest()
    return checksums


def _ending(checksums: dict[str, str]) -> bytes:
    lines = (b'\n %b: "%b"' % (orjson.dumps(k), v.encode()) for k, v in checksums.items())
    return b',\n"weight_checksums": {%b\n}}\n' % b",".join(lines)
