"""What a file holds, found out before a write replaces it."""

import errno
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from mindlayers._errors import FormatError
from mindlayers.serialization import foreign, limits
from mindlayers.serialization.document import DOCUMENT, FORMAT, payload_lengths
from mindlayers.serialization.errors import FileError
from mindlayers.serialization.scanner import Scanner
from mindlayers.serialization.sources import Source, open_source

SIDECAR_ENDING = r"\.[0-9a-f]{16}\.safetensors"

# A file that begins so has its members in our order, with the whole header before the weights.
_AS_WRITTEN = re.compile(rb'\{"format": "mindlayers", "version": \d+, "checksum": "\w+",\n')
_LATER_MEMBER = re.compile(rb'\n"(sidecar|extras|weights)":')
_READ_BYTES = 1 << 16
_KEY = re.compile(rb'"([^"\\]+)"\s*:')


class Held(NamedTuple):
    """The content of a file that is worth keeping."""

    kind: str  # for a message, as in "a checkpoint"
    is_ours: bool = False  # a mindlayers model, even a damaged one
    is_model: bool = False  # of any framework, or a file of weights
    extras: frozenset[str] = frozenset()
    sidecar: str | None = None


class OccupiedError(FileError, FileExistsError):
    """A write was refused, because it would have destroyed something else."""


def occupied(problem: str) -> OccupiedError:
    error = OccupiedError(problem)
    error.errno = errno.EEXIST
    return error


def held_by(path: str) -> Held | None:
    """What the file holds, judged by content. None if there is no file, or none that we know."""
    if not os.path.isfile(path):
        return None
    keys: list[str] = []
    with suppress(FormatError), open_source(path) as source:
        keys = [key.decode(errors="replace") for key in _KEY.findall(source.start)]
        if keys and keys[0] in DOCUMENT.fields and (header := _header(source)) is not None:
            return _our_model(header)
    kind: foreign.Kind | None
    if keys:
        kind = foreign.identify_keys(keys) or foreign.Kind("data", "other JSON data")
    else:
        with open(path, "rb") as file:
            kind = foreign.identify(file.read(foreign.SNIFFED_BYTES))
    if kind is None or kind.holds == "nothing":
        return None
    return Held(kind.name, is_model=kind.holds == "model")


def _header(source: Source) -> dict[str, Any] | None:
    """The members that matter here, or None if the JSON is not one of our models."""
    text: bytes | bytearray = source.start
    as_written = _AS_WRITTEN.match(text)
    try:
        if as_written and _reaches_weights_plainly(source):
            return {}
        scanner = Scanner(source, payload_lengths)
        text = scanner.text
        header = (as_written and scanner.header) or scanner.finish()[0]
        return header if header.get("format") == FORMAT else None
    except FormatError:
        pass
    # A slip in an editor may have spoilt the syntax of a file that can still be mended.
    if b'"mindlayers"' not in text:
        return None
    section = re.search(rb'"extras"\s*:\s*\{\s*"([\w.]+)"', text)
    sidecar = re.search(rb'"sidecar"\s*:\s*"([^"]+)"', text)
    return {
        "extras": {section[1].decode(): None} if section else {},
        "sidecar": sidecar and sidecar[1].decode(errors="replace"),
    }


def _reaches_weights_plainly(source: Source) -> bool:
    """Whether the weights come before any extras or sidecar. All that is read joins `start`.

    This spares an ordinary save from parsing a long header.
    """
    pieces = [source.start]
    try:
        while pieces[-1] and len(pieces) * _READ_BYTES < limits.HEADER_BYTES:
            if found := _LATER_MEMBER.search(b"".join(pieces[-2:-1])[-20:] + pieces[-1]):
                return found[1] == b"weights"
            pieces.append(source.read(_READ_BYTES))
        return False
    finally:
        source.start = b"".join(pieces)


def _our_model(header: dict[str, Any]) -> Held:
    extras, sidecar = header.get("extras"), header.get("sidecar")
    sections = frozenset(extras if type(extras) is dict else ())
    kind = "a checkpoint" if "training" in sections else "a model"
    return Held(kind, True, True, sections, sidecar if type(sidecar) is str else None)


def sidecars_named_in(paths: Collection[str]) -> set[str]:
    """The names of the sidecars that any of these files needs."""
    names = set()
    for path in paths:
        with suppress(FileNotFoundError, PermissionError):
            if (held := held_by(path)) and held.sidecar:
                names.add(held.sidecar)
    return names


def check_holds_no_model(path: str, of_any_format: bool = False) -> None:
    """Refuse to let a file of another format replace one of our models, or its sidecar.

    With `of_any_format`, other frameworks' models and files of weights are protected too.
    """
    held = held_by(path)
    if held is None or not held.is_model:
        return
    kind = "a model's weights" if _is_sidecar(path, held) else held.kind if held.is_ours else None
    if kind or of_any_format:
        raise occupied(
            f"it holds {kind or held.kind}, which would be lost; "
            "choose another name, or delete that file first"
        )


def _is_sidecar(path: str, held: Held) -> bool:
    if held.kind != foreign.SAFETENSORS.name:
        return False
    folder, name = os.path.split(os.path.realpath(path))
    if re.search(SIDECAR_ENDING + r"\Z", name):
        return True
    return name in sidecars_named_in([os.path.join(folder, n) for n in os.listdir(folder)])


def check_only_a_model_is_replaced(held: Held | None, extras: Collection[str]) -> None:
    """Refuse to let a model with the sections `extras` replace anything but an earlier model."""
    if held is None:
        return
    if not held.is_ours:
        loss = f"it holds {held.kind}, which would be lost"
    elif "training" in (lost := held.extras - set(extras)):
        loss = "it is a checkpoint, and its training run would be lost"
    elif lost:
        loss = f"it also holds the section {min(lost)!r}, which would be lost"
    else:
        return
    raise occupied(f"{loss}; save under another name, or pass overwrite=True to replace it")
