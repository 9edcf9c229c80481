"""How two documents differ, worked out from their records alone."""

import math
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from mindlayers.serialization.checksums import canonical_json
from mindlayers.serialization.errors import MissingFileError
from mindlayers.serialization.reader import Document
from mindlayers.serialization.tensors import HostArray, host_chunks
from mindlayers.serialization.values import ORDER, TENSOR_TAGS, readable, tagged

Change = dict[str, Any]
ABSENT = "(absent)"


def differences(old: Document | None, new: Document | None) -> dict[str, list[Change]]:
    """Describe the differences as plain JSON. A document is None if its file does not exist."""
    old_layers, new_layers = (document.layers if document else {} for document in (old, new))
    old_tensors, new_tensors = (document.tensors if document else {} for document in (old, new))
    layers, tensors = counterparts(old, new)

    def unpaired(table: dict[str, Any], paired: Any) -> list[str]:
        return sorted(table.keys() - set(paired))

    report: dict[str, list[Change]] = {
        "layers_removed": [
            {"id": name, "type": old_layers[name]["type"]} for name in unpaired(old_layers, layers)
        ],
        "layers_added": [
            {"id": name, "type": new_layers[name]["type"]}
            for name in unpaired(new_layers, layers.values())
        ],
        "settings_changed": [],
        "tensors_removed": [old_tensors[n].to_json() for n in unpaired(old_tensors, tensors)],
        "tensors_added": [
            new_tensors[n].to_json() for n in unpaired(new_tensors, tensors.values())
        ],
        "tensors_changed": [],
    }
    if old is None or new is None:
        return report
    renames = {"$layer": layers, **dict.fromkeys(TENSOR_TAGS, tensors)}
    pairs = [(b, _flat(old_layers[a]), _flat(new_layers[b])) for a, b in layers.items()]
    for section in ("model", "examples", "extras"):
        before, after = (document.content.get(section, ABSENT) for document in (old, new))
        pairs.append(("(file)", {section: before}, {section: after}))
    for name, before, after in pairs:
        for path, was, now in _changes("", _renamed(before, renames), after):
            change = {"layer": name, "setting": path, "old": readable(was), "new": readable(now)}
            report["settings_changed"].append(change)
    for before_name, after_name in tensors.items():
        if change := _tensor_change(old, before_name, new, after_name):
            report["tensors_changed"].append({"name": after_name, **change})
    return report


def counterparts(
    old: Document | None, new: Document | None
) -> tuple[dict[str, str], dict[str, str]]:
    """The new name of each old layer, and of each old tensor, that is still there."""
    old_layers, new_layers = (document.layers if document else {} for document in (old, new))
    old_tensors, new_tensors = (document.tensors if document else {} for document in (old, new))
    layers = _pair_layers(old_layers, new_layers)
    tensors = _pair_tensors(old_layers, new_layers, layers)
    tensors = {a: b for a, b in tensors.items() if a in old_tensors and b in new_tensors}
    taken = set(tensors.values())
    tensors |= {
        n: n for n in old_tensors if n in new_tensors and n not in tensors and n not in taken
    }
    return layers, tensors


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    # A trace's checksums only repeat the settings, and older files have none.
    portable = {k: v for k, v in record.get("portable", {}).items() if k != "setting_checksums"}
    rest = {"metadata": record.get("metadata", {}), "portable": portable}
    return {**record.get("settings", {}), **rest, "(version)": record.get("version", 1)}


def _pair_layers(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """Inserting a layer renumbers those after it, so layers are aligned as lines of text are."""

    def kind(record: dict[str, Any]) -> tuple[str, str]:
        return record["type"], re.sub(r"(^|[._])[0-9]+", "", record["id"])

    def likeness(record: dict[str, Any]) -> tuple[Any, ...]:
        settings = record.get("settings", {})
        own = {k: v for k, v in settings.items() if not tagged([v], "$layer", *TENSOR_TAGS)}
        return kind(record), canonical_json(own)

    def same_id(name: str) -> bool:
        return name in new and old[name]["type"] == new[name]["type"]

    if len(old) == len(new) and all(map(same_id, old)):
        return {name: name for name in old}
    pairs: dict[str, str] = {}
    for key in (likeness, kind):
        taken = set(pairs.values())
        left, right = [n for n in old if n not in pairs], [n for n in new if n not in taken]
        # The matcher takes quadratic time over many equal items unless it may skip them.
        keys = [key(old[n]) for n in left], [key(new[n]) for n in right]
        for i, j, size in SequenceMatcher(None, *keys, len(left) > 2000).get_matching_blocks():
            pairs.update(zip(left[i : i + size], right[j : j + size]))
    taken = set(pairs.values())
    pairs |= {n: n for n in old if n not in pairs and n not in taken and same_id(n)}
    return {name: pairs[name] for name in old if name in pairs}


def _pair_tensors(
    old: dict[str, Any], new: dict[str, Any], layers: dict[str, str]
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    taken = set()
    for before, after in layers.items():
        for key, value in old[before].get("settings", {}).items():
            ours = tagged([value], *TENSOR_TAGS)
            theirs = tagged([new[after].get("settings", {}).get(key)], *TENSOR_TAGS)
            if len(ours) != len(theirs) or set(ours) == set(theirs):
                ours = theirs = sorted(set(ours) & set(theirs))
            for a, b in zip(ours, theirs):
                if a not in pairs and b not in taken:
                    pairs[a] = b
                    taken.add(b)
    return pairs


def _renamed(value: Any, renames: dict[str, dict[str, str]]) -> Any:
    if type(value) is list:
        return [_renamed(item, renames) for item in value]
    if type(value) is not dict:
        return value
    return {
        key: renames[key].get(item, item)
        if key in renames and type(item) is str
        else _renamed(item, renames)
        for key, item in value.items()
    }


def _changes(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if canonical_json(old) == canonical_json(new):
        return
    if type(old) is type(new) is dict and (_is_open(old) and _is_open(new)):
        for key in dict.fromkeys([*old, *new]):
            if key != ORDER or old.keys() - {ORDER} == new.keys() - {ORDER}:
                inner = path if key == "$program" else f"{path}.{key}".lstrip(".")
                yield from _changes(inner, old.get(key, ABSENT), new.get(key, ABSENT))
    elif type(old) is type(new) is list and any(type(item) is dict for item in old + new):
        lines = list(map(canonical_json, old)), list(map(canonical_json, new))
        for _, i, i_end, j, j_end in SequenceMatcher(None, *lines).get_opcodes():
            for k in range(max(i_end - i, j_end - j)):
                was = old[i + k] if i + k < i_end else ABSENT
                now = new[j + k] if j + k < j_end else ABSENT
                yield from _changes(f"{path}[{j + k if j + k < j_end else i + k}]", was, now)
    else:
        yield path, old, new


def _is_open(value: dict[str, Any]) -> bool:
    """Whether its members are worth comparing one by one, unlike those of a small tag."""
    return all(not key.startswith("$") or key in (ORDER, "$program") for key in value)


def _tensor_change(old: Document, old_name: str, new: Document, new_name: str) -> Change:
    before, after = old.tensors[old_name], new.tensors[new_name]
    change: Change = {
        key: {"old": was, "new": now}
        for key, was, now in [
            ("shape", list(before.shape), list(after.shape)),
            ("dtype", before.dtype, after.dtype),
            ("quantized", before.quantized, after.quantized),
            ("compact", before.compact, after.compact),
            ("frozen", before.frozen, after.frozen),
            ("buffer", before.buffer, after.buffer),
        ]
        if was != now
    }
    if "shape" in change:
        return change
    try:
        return change | _movement(old.read_one(old_name).ravel(), new.read_one(new_name).ravel())
    except MissingFileError:  # git hands over an old JSON file without its sidecar
        was, now = old.checksum_of(old_name), new.checksum_of(new_name)
        if was is None or now is None:
            raise
        return change if was == now else change | {"checksum": {"old": was, "new": now}}


def _movement(old: HostArray, new: HostArray) -> Change:
    changed = start = 0
    largest = squares = total = 0.0
    wide = np.result_type(old, new, np.float64)
    for chunk in host_chunks(old):
        other = new[start : start + len(chunk)]
        start += len(chunk)
        with np.errstate(all="ignore"):
            a, b = chunk.astype(wide), other.astype(wide)
            if old.dtype == new.dtype:  # bit for bit, so that -0.0 and large integers count
                moved = chunk.view(f"V{old.itemsize}") != other.view(f"V{old.itemsize}")
            else:
                moved = (a != b) & ~(np.isnan(a) & np.isnan(b))
            gaps = np.nan_to_num(np.abs(b - a)[moved], nan=np.inf, posinf=np.inf)
            sizes = np.abs(a[np.isfinite(a)])
            changed += len(gaps)
            largest = max(largest, float(gaps.max(initial=0)))
            squares += float(gaps @ gaps)
            total += float(sizes @ sizes)
    if not changed:
        return {}
    relative = math.sqrt(squares / total) if total else math.inf
    return {
        "values": old.size,
        "values_changed": changed,
        "max_change": largest if math.isfinite(largest) else None,
        "relative_change": relative if math.isfinite(relative) else None,
    }
