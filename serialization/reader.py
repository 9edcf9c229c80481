"""Reading a document, and checking it against its checksums."""

import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mindlayers._compact import Compact, map_arrays
from mindlayers._errors import FormatError, IntegrityError, MindLayersError
from mindlayers.serialization.checksums import Hasher, header_checksum
from mindlayers.serialization.collector import LONG_HEADER_BYTES, collector_paused
from mindlayers.serialization.document import (
    CONTENT,
    DOCUMENT,
    check_format,
    check_model,
    layer_table,
    payload_lengths,
    tensor_table,
)
from mindlayers.serialization.errors import (
    AFTER_AN_EDIT,
    AFTER_NEW_WEIGHTS,
    MissingFileError,
    damaged,
    located,
    naming_file,
)
from mindlayers.serialization.field_types import show
from mindlayers.serialization.memory import allocate
from mindlayers.serialization.scanner import Scanner, Span, decode_base64
from mindlayers.serialization.sources import (
    File,
    Source,
    name_of,
    open_source,
    read_at,
    text_source,
)
from mindlayers.serialization.tensors import ON_DISK, HostArray, TensorRecord, restore
from mindlayers.serialization.workers import run_all

if TYPE_CHECKING:
    from mindlayers.serialization.sidecar import Sidecar

T = TypeVar("T")

_READ_BYTES = 1 << 19
_TINY_BYTES = 1 << 10  # a view, and the objects behind it, would outweigh a copy


class Document:
    """A file's header, and its tensors on request. Valid only inside `open_document`."""

    def __init__(
        self,
        source: Source,
        json: dict[str, Any],
        payloads: dict[str, Any],
        verify: bool,
        edited: bool,
    ) -> None:
        members = DOCUMENT.load(json)
        self.content = {key: members[key] for key in CONTENT if key in members}
        self.tensors = tensor_table(members.get("tensors", []))
        self.layers = layer_table(members.get("layers", []))
        check_model(members["model"], self.layers, self.tensors)
        self.sealed = "checksum" in members
        self.edited = edited  # whether the header differs from its checksum
        self.name = source.name
        self.compressed = source.compressed
        self.sidecar_name: str | None = members.get("sidecar")
        self._source = source
        self._verify = verify
        self._sidecar: Sidecar | None = None
        self._checksums: dict[str, Any] = members.get("weight_checksums", {})
        self._weights: dict[str, Any] = {**members.get("weights", {}), **payloads}
        if self.sidecar_name is not None and self._weights:
            raise FormatError('expected "weights" or "sidecar", found both')
        if unknown := self._weights.keys() - self.tensors.keys():
            missing = self.tensors.keys() - self._weights.keys()
            raise (IntegrityError if self.sealed else FormatError)(
                f'weights: expected only names that "tensors" lists, found {show(min(unknown))}'
                + (f", and nothing for {min(missing)!r}" if missing else "")
            )
        as_numbers = any(isinstance(value, list) for value in json.get("weights", {}).values())
        self.encoding = "sidecar" if self.sidecar_name else "numbers" if as_numbers else "base64"

    def close(self) -> None:
        """Close the file and its sidecar, once all that is needed has been read."""
        self._source.close()
        sidecar, self._sidecar = self._sidecar, None
        if sidecar is not None:
            sidecar.close()

    def _open_sidecar(self) -> "Sidecar":
        if self._sidecar is None:
            from mindlayers.serialization.sidecar import Sidecar

            self._sidecar = Sidecar(self._source.path, self.sidecar_name or "")
        return self._sidecar

    def check_whole(self, skim: bool = False, accept_weights: bool = False) -> bool:
        """Raise if any tensor is missing or damaged, and give whether the file has been edited.

        This is for a document opened without `verify`. Settings, and weights written as numbers,
        that differ from their checksums count as edits. Other weights do only with
        `accept_weights`, as nobody edits those by hand. With `skim`, a tensor that has not been
        read yet is only checked to be there at its full length.
        """
        edited = self.edited
        with naming_file(self.name, "read"):
            sidecar = None if self.sidecar_name is None else self._open_sidecar()
            for name, record in self.tensors.items():
                expected, value = self._checksums.get(name), self._weights.get(name)
                edited |= self.sealed and expected is None
                if skim and sidecar:
                    sidecar.offset_of(record)
                elif not (skim and type(value) is Span):
                    hasher = Hasher(self._read_bytes([record])[0].data)
                    if expected not in (None, hasher.hexdigest()):
                        if not (accept_weights or type(value) is list):
                            raise self._mismatch(record, hasher)
                        edited = True
        return edited

    def read(
        self,
        names: Iterable[str],
        place: Callable[[HostArray], Any] | None = None,
        parameters: Container[str] = (),
    ) -> dict[str, Any]:
        """Tensors' values by name, in writable arrays.

        `place` takes each array before the next is read, and what it gives is kept instead. Those
        of the `parameters` that stay narrow in memory come as a `Compact`, and are never widened.
        """
        records = [self.tensors[name] for name in names]
        if place is not None:
            return {
                r.name: map_arrays(place, self._restore(r, self.read_stored(r.name), parameters))
                for r in records
            }
        stored = self._read_stored(records)
        stored.reverse()  # so that each can be dropped once it has been widened
        return {r.name: self._restore(r, stored.pop(), parameters) for r in records}

    def read_one(self, name: str) -> HostArray:
        """Read one tensor. An error names this file, even while another is open."""
        with naming_file(self.name, "read"):
            values: HostArray = self.read([name])[name]
        return values

    def checksum_of(self, name: str) -> Any:
        """The checksum that the file states for a tensor, or None."""
        return self._checksums.get(name)

    def read_stored(self, name: str) -> HostArray:
        """A tensor as the file has it: still quantized, and bfloat16 as 16 bits."""
        with naming_file(self.name, "read"):
            return self._read_stored([self.tensors[name]])[0]

    def _restore(self, record: TensorRecord, stored: HostArray, parameters: Container[str]) -> Any:
        scales = None if record.scales is None else self.read_stored(record.scales)
        is_bfloat16 = record.dtype == record.stored == "bfloat16"
        if record.name in parameters and (record.compact or is_bfloat16):
            return Compact(stored, scales)
        return restore(record, stored, scales)

    def _read_stored(self, records: list[TensorRecord]) -> list[HostArray]:
        return [_typed(r, buffer) for r, buffer in zip(records, self._read_bytes(records))]

    def _read_bytes(self, records: list[TensorRecord]) -> list[HostArray]:
        if self.sidecar_name is not None:
            offsets = list(map(self._open_sidecar().offset_of, records))
            blanks = allocate([record.stored_bytes for record in records])
            jobs = list(zip(records, blanks, offsets))
            run_all(lambda job: self._copy(*job), jobs, sum(map(len, blanks)))
            return blanks
        spans = [r for r in records if type(self._weights.get(r.name)) is Span]
        blanks = allocate([record.stored_bytes for record in spans])
        run_all(lambda job: self._fill(*job), list(zip(spans, blanks)), sum(map(len, blanks)))
        filled = {record.name: buffer for record, buffer in zip(spans, blanks)}
        return [filled[r.name] if r.name in filled else self._inline(r) for r in records]

    def _copy(self, record: TensorRecord, buffer: HostArray, offset: int) -> None:
        """Read a tensor from the sidecar. Each piece is hashed while it is in cache."""
        hasher = Hasher()
        for start in range(0, len(buffer), _READ_BYTES):
            piece = buffer.data[start : start + _READ_BYTES]
            if self._open_sidecar().read_into(piece, offset + start) != len(piece):
                raise damaged(record.name, "the sidecar was cut short while it was being read")
            if self._verify:
                hasher.update(piece)
        self._compare(record, hasher)

    def _inline(self, record: TensorRecord) -> HostArray:
        if record.name not in self._weights:
            raise FormatError(f"weights: expected values for {record.name!r}, found none")
        value = self._weights[record.name]
        if type(value) is str:
            value = decode_base64(record.name, value)
        if type(value) is bytearray:
            buffer = np.frombuffer(value, np.uint8)
        else:
            from mindlayers.serialization import decimals

            try:
                buffer = decimals.from_json(record, value).view(np.uint8)
            except FormatError as error:
                if self.sealed and self._verify:
                    raise damaged(record.name, str(error)) from None
                raise located(f"tensor {record.name!r}", error) from None
        _check_size(record, len(buffer))
        if self._verify:
            self._compare(record, Hasher(buffer.data))
        return buffer

    def _fill(self, record: TensorRecord, buffer: HostArray) -> None:
        """Fill the array from base64. Each piece is decoded, hashed and copied while in cache."""
        assert self._source.file is not None
        offset, length = self._weights[record.name]
        scratch = np.empty(min(length, _READ_BYTES), np.uint8).data
        hasher = Hasher()
        filled = 0
        for start in range(0, length, _READ_BYTES):
            piece = scratch[: length - start]
            if read_at(self._source.file, piece, offset + start) != len(piece):
                raise damaged(record.name, "the file was cut short while it was being read")
            decoded = decode_base64(record.name, piece)
            if self._verify:
                hasher.update(decoded)
            if filled + len(decoded) <= len(buffer):
                buffer[filled : filled + len(decoded)] = np.frombuffer(decoded, np.uint8)
            filled += len(decoded)
        _check_size(record, filled)
        self._compare(record, hasher)

    def _compare(self, record: TensorRecord, hasher: Hasher) -> None:
        expected = self._checksums.get(record.name)
        if not self._verify or (expected is None and not self.sealed):
            return
        if expected is None:
            raise IntegrityError(f"tensor {record.name!r} has lost its checksum. {AFTER_AN_EDIT}")
        if expected != hasher.hexdigest():
            raise self._mismatch(record, hasher)

    def _mismatch(self, record: TensorRecord, hasher: Hasher) -> IntegrityError:
        expected = show(self._checksums[record.name])
        as_numbers = type(self._weights.get(record.name)) is list
        advice = AFTER_AN_EDIT if as_numbers else AFTER_NEW_WEIGHTS
        return damaged(
            record.name, f"expected checksum {expected}, found {hasher.hexdigest()!r}. {advice}"
        )


def _check_size(record: TensorRecord, found: int) -> None:
    if found != record.stored_bytes:
        raise damaged(
            record.name,
            f"expected {record.stored_bytes:,} bytes for {record.stored} with shape "
            f"{record.shape}, found {found:,}",
        )


def _typed(record: TensorRecord, buffer: HostArray) -> HostArray:
    if record.stored == "bool":
        return (buffer != 0).reshape(record.shape) if buffer.size else np.empty(record.shape, bool)
    array = buffer.view(ON_DISK[record.stored]).reshape(record.shape)
    return array if len(buffer) > _TINY_BYTES and array.flags.aligned else array.copy()


@contextmanager
def open_document(file: File, verify: bool = True, header_only: bool = False) -> Iterator[Document]:
    """Open and check a document. With `header_only`, the weights are skipped and cannot be read."""
    name = name_of(file)
    with naming_file(name, "read"), open_source(file) as source:
        source.name = name
        with _checked(source, verify, header_only) as document:
            yield document


def read_document(file: File, verify: bool, use: Callable[[Document], T]) -> T:
    """Call `use(document)`, and start again if a save replaces the JSON and its sidecar."""
    while True:
        before = _identity(file)
        try:
            with open_document(file, verify) as document:
                return use(document)
        except MissingFileError:
            if _identity(file) == before:
                raise


def _identity(file: File) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        if isinstance(file, str | os.PathLike):
            status = os.stat(file)
            return status.st_ino, status.st_mtime_ns
    return None


@contextmanager
def parse_document(text: str | bytes, verify: bool = True) -> Iterator[Document]:
    with naming_file("JSON text", "read"), _checked(text_source(text), verify, False) as document:
        yield document


@contextmanager
def _checked(source: Source, verify: bool, header_only: bool) -> Iterator[Document]:
    scanner = Scanner(source, payload_lengths)
    with collector_paused(when=len(scanner.text) >= LONG_HEADER_BYTES):
        json, payloads = _parse(scanner, header_only)
        del scanner
        check_format(json)
        found = header_checksum(json)
        edited = json.get("checksum", found) != found
        if not (verify and edited):
            with closing(Document(source, json, payloads, verify, edited)) as document:
                yield document
            return
        # The caller runs first, because its errors are more specific than a wrong checksum.
        changed = "the settings have changed since the file was saved"
        try:
            with closing(Document(source, json, payloads, verify=False, edited=True)) as document:
                yield document
        except MindLayersError as error:
            raise IntegrityError(f"{error}. Also, {changed}. {AFTER_AN_EDIT}") from None
        raise IntegrityError(
            f"{changed}: expected checksum {show(json['checksum'])}, found {found!r}. "
            f"{AFTER_AN_EDIT}"
        )


def _parse(scanner: Scanner, header_only: bool) -> tuple[Any, dict[str, Any]]:
    """The document's JSON, and the base64 payloads that were set aside while reading it."""
    json = scanner.header if header_only else None
    # A matching checksum shows that no member of the header comes after the weights.
    if (
        type(json) is not dict
        or json.get("checksum") != header_checksum(json)
        or scanner.looks_cut()
    ):
        return scanner.finish()
    json["weights"] = scanner.peek_at_weights()
    return json, {}
