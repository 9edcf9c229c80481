"""Ties a portable layer's trace to the settings that it was made with.

The trace has their values built in, so without the class an edited setting could have no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

from mindlayers._errors import FormatError
from mindlayers._module.module import COMMON_SETTINGS
from mindlayers.serialization.checksums import Hasher, canonical_json
from mindlayers.serialization.field_types import show
from mindlayers.serialization.reader import Document
from mindlayers.serialization.tensors import Payload
from mindlayers.serialization.values import tagged

SETTING_CHECKSUMS = "setting_checksums"

_FIXED_TENSORS = "$array", "$tensor", "$constant"
_REMEDY = (
    "in a program that defines its class, load the file with verify=False and save it again "
    "with portable=True"
)


def record_traced_settings(records: list[dict[str, Any]], payloads: Sequence[Payload]) -> None:
    """Add the checksums to layer records whose traces are known to fit their settings."""
    if portable := [record for record in records if "portable" in record]:
        by_name = {payload.record.name: payload for payload in payloads}
        for record in portable:
            record["portable"][SETTING_CHECKSUMS] = _checksums(record, lambda n: by_name[n].whole())


def check_trace_fits(document: Document, record: dict[str, Any]) -> None:
    """Raise unless the record's settings are those that its trace was made with."""
    traced, found = record["portable"].get(SETTING_CHECKSUMS), _checksums_in(document, record)
    if type(traced) is dict:
        if changed := [key for key in found | traced if found.get(key) != traced.get(key)]:
            raise FormatError(
                f"its setting {show(changed[0])} has changed since it was traced, and the trace "
                f"would ignore that. Undo the edit, or {_REMEDY}"
            )
    elif not _fits_without_checksums(document, record):
        raise FormatError(
            "the file was edited or has no checksums, and is too old to say which settings this "
            "layer was traced with. Run `mindlayers seal` on the unedited file and then edit it, "
            f"or {_REMEDY}"
        )


def carry_over_traced_settings(document: Document) -> None:
    """Add the checksums that an older file lacks, before sealing hides whether it was edited."""
    for record in document.layers.values():
        if "portable" in record and SETTING_CHECKSUMS not in record["portable"]:
            fits = _fits_without_checksums(document, record)
            record["portable"][SETTING_CHECKSUMS] = _checksums_in(document, record) if fits else {}


def _fits_without_checksums(document: Document, record: dict[str, Any]) -> bool:
    """Whether the file is as it was saved, or the layer has no settings but its parts."""
    settings = _own_settings(record).values()
    only_parts = all(tagged([value], "$layer", "$parameter") for value in settings)
    return only_parts or (document.sealed and not document.edited)


def _own_settings(record: dict[str, Any]) -> dict[str, Any]:
    """The record's settings, except for `name` and `precision`, which work without the class."""
    return {k: v for k, v in record.get("settings", {}).items() if k not in COMMON_SETTINGS}


def _checksums_in(document: Document, record: dict[str, Any]) -> dict[str, str]:
    def read(name: str) -> Any:
        return document.read_stored(name) if name in document.tensors else None

    return _checksums(record, read)


def _checksums(record: dict[str, Any], read: Callable[[str], Any]) -> dict[str, str]:
    checksums = {}
    for key, value in _own_settings(record).items():
        hasher = Hasher(canonical_json(value))
        for name in sorted(tagged([value], *_FIXED_TENSORS)):
            if (stored := read(name)) is not None:
                hasher.update(stored.tobytes())
        checksums[key] = hasher.hexdigest()
    return checksums
