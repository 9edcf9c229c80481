"""What a document holds, worked out from its records alone, so that no class is needed."""

from collections import Counter
from typing import Any

import numpy as np

from mindlayers._dtypes import COMPLEXES, FLOATS
from mindlayers.serialization.document import VERSION
from mindlayers.serialization.reader import Document
from mindlayers.serialization.tensors import host_chunks
from mindlayers.serialization.values import readable, tagged


def outline(document: Document, edited: bool = False) -> dict[str, Any]:
    """Describe a document as plain JSON. Layers are listed depth first, and shared ones once."""
    layers = _layers(document)
    used = tagged(document.content["model"], "$parameter")
    used += [name for layer in layers for name in layer["parameters"]]
    parameters = [document.tensors[n] for n in dict.fromkeys(used) if n in document.tensors]
    root = document.layers[layers[0]["id"]] if layers else {}
    return {
        "version": VERSION,
        "weights": document.encoding,
        "compressed": document.compressed,
        "sidecar": document.sidecar_name,
        "checksums": "stale"
        if edited or document.edited
        else "present"
        if document.sealed
        else "none",
        "parameters": sum(record.size for record in parameters),
        "trainable": sum(
            record.size
            for record in parameters
            if not (record.frozen or record.buffer) and record.dtype in FLOATS
        ),
        "bytes": sum(record.stored_bytes for record in document.tensors.values()),
        "examples": "examples" in document.content,
        "extras": sorted(document.content.get("extras", {})),
        "metadata": readable(root.get("metadata", {})),
        "layers": layers,
        "tensors": [
            {**record.to_json(), "bytes": record.stored_bytes}
            for record in document.tensors.values()
        ],
    }


def _layers(document: Document) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    owners: Counter[str] = Counter()
    pending = [(name, 0) for name in tagged(document.content["model"], "$layer")]
    while pending:
        name, depth = pending.pop()
        owners[name] += 1
        if name in found or name not in document.layers:
            continue
        record = document.layers[name]
        settings = {key: readable(value) for key, value in record.get("settings", {}).items()}
        children = tagged(settings, "$layer")
        found[name] = {
            "id": name,
            "type": record["type"],
            "version": record.get("version", 1),
            "depth": depth,
            "portable": "portable" in record,
            "settings": settings,
            "children": children,
            "parameters": tagged(settings, "$parameter"),
        }
        pending += [(child, depth + 1) for child in reversed(children)]
    return [{**layer, "shared": owners[name] > 1} for name, layer in found.items()]


def count_non_finite(document: Document, name: str) -> dict[str, int]:
    counts = {"nan": 0, "inf": 0}
    if document.tensors[name].dtype in (*FLOATS, *COMPLEXES):
        for chunk in host_chunks(document.read_one(name)):
            counts["nan"] += int(np.count_nonzero(np.isnan(chunk)))
            counts["inf"] += int(np.count_nonzero(np.isinf(chunk)))
    return counts
