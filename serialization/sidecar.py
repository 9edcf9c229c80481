"""Weights in a safetensors file beside the JSON.

Its name holds a hash of its content. So a new sidecar never replaces the one that the old JSON
needs, and renaming the JSON into place switches both at once.
"""

import os
import re
from collections.abc import Sequence

import orjson

from mindlayers._errors import FormatError, IntegrityError
from mindlayers.serialization.access import Access, access_of
from mindlayers.serialization.atomic import Draft
from mindlayers.serialization.backups import note_sidecar, sidecar_stem
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.errors import MissingFileError, damaged
from mindlayers.serialization.field_types import show
from mindlayers.serialization.safetensors_format import read_entries, stored_form, write_tensors
from mindlayers.serialization.sources import open_to_read, read_at
from mindlayers.serialization.tensors import Payload, TensorRecord


def write_sidecar(draft: Draft, payloads: Sequence[Payload]) -> tuple[str, dict[str, str]]:
    """Write and publish the sidecar of `draft.path`. Gives its name and the tensors' checksums."""
    header, checksums = write_tensors(draft.file, payloads, out_of_order=True)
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

    It is read and never mapped. Mapped weights would change if a program rewrote the file, and
    would crash the process if it were cut short.
    """

    def __init__(self, model_path: str | None, name: str) -> None:
        self._file = open_to_read(_locate(model_path, name))
        try:
            self._entries = read_entries(self._file)
        except FormatError as error:
            self.close()
            raise IntegrityError(f"the sidecar {name!r} cannot be used: {error}") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read_into(self, piece: memoryview, offset: int) -> int:
        """Fill `piece` and return the number of bytes read. Several threads may call it at once."""
        return read_at(self._file, piece, offset)

    def offset_of(self, record: TensorRecord) -> int:
        """Where the tensor's bytes begin. The sidecar must agree about its type and shape."""
        entry, (dtype, shape) = self._entries.get(record.name), stored_form(record)
        if entry is None or entry.dtype != dtype or entry.shape != shape:
            found = "nothing" if entry is None else f"{show(entry.dtype)} of shape {entry.shape}"
            raise damaged(
                record.name, f"expected {dtype!r} of shape {shape} in the sidecar, found {found}"
            )
        return entry.start


def _locate(model_path: str | None, name: str) -> str:
    if re.search(r"[/\\\0]", name) or name != os.path.basename(name) or not name.strip("."):
        raise FormatError(f"expected the sidecar to be a bare file name, found {show(name)}")
    if model_path is None:
        raise FormatError(
            f"its weights are in the sidecar {name!r}, so load it by its path, not as text"
        )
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
