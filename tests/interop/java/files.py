"""Small files in the Java formats, built from their descriptions and not by our writers."""

import io
import json
import random
import struct
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mindlayers._errors import MindLayersError, MindLayersWarning

SHARED = Path(__file__).parents[4] / "shared"
MINDSEYE_FILES = SHARED / "mindseye" / "files"
ND4J_FILES = SHARED / "nd4j" / "files"


def real_files(folder, names):
    """Parameters for a test over real files, or one that is skipped where they are absent."""
    if folder.is_dir():
        return names()
    return [pytest.param(None, marks=pytest.mark.skip(reason=f"{folder} is absent"))]


def nd4j_expectations(section):
    return json.loads((ND4J_FILES / "expected.json").read_text())[section]


def utf(text):
    return struct.pack(">H", len(text)) + text.encode()


def header(mode, count, type_name):
    width = ">q" if mode in ("MIXED_DATA_TYPES", "LONG_SHAPE") else ">i"
    return utf(mode) + struct.pack(width, count) + utf(type_name)


def shape_record(shape, strides, mode="MIXED_DATA_TYPES", flags=0):
    info = [len(shape), *shape, *strides, flags, 1, 99]
    name, code = ("LONG", "q") if mode in ("MIXED_DATA_TYPES", "LONG_SHAPE") else ("INT", "i")
    return header(mode, len(info), name) + struct.pack(f">{len(info)}{code}", *info)


def stream(flat, shape, strides, type_name="DOUBLE", code="f8", mode="MIXED_DATA_TYPES", flags=0):
    data = np.asarray(flat, ">" + code)
    info = shape_record(shape, strides, mode, flags)
    return info + header(mode, data.size, type_name) + data.tobytes()


def zipped(entries, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in entries.items():
            data = content if isinstance(content, bytes) else json.dumps(content)
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def damaged_bytes(data, count, seed=0):
    """Cut, flipped, overwritten and shortened copies."""
    rng = random.Random(seed)
    for _ in range(count):
        at = rng.randrange(len(data))
        patch = rng.choice([b"\xff" * 8, bytes(4), b"\x7f\xff\xff\xff", b"\x80", rng.randbytes(2)])
        yield rng.choice(
            [
                data[:at],
                data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
                data[:at] + patch + data[at + len(patch) :],
                data[:at] + data[at + rng.randint(1, 8) :],
            ]
        )


ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 3, 0.5, 2**31 - 1, 2**70, 1e308, float("nan"), float("inf")),
    *(
        "",
        "x",
        "\x1b[2J",
        "\ud800",
        [],
        [[]],
        [0],
        [0, 0],
        [1, "x"],
        [2**31 - 1] * 3,
        {},
        {"a": {}},
    ),
]


def damaged_documents(document, count, seed=0):
    """Copies with one value removed, or replaced by an odd one or by another of the document."""
    rng = random.Random(seed)
    for _ in range(count):
        copy = json.loads(json.dumps(document))
        slots, pending = [], [copy]
        while pending:
            parent = pending.pop()
            for key in parent if isinstance(parent, dict) else range(min(len(parent), 3)):
                slots.append((parent, key))
                if isinstance(parent[key], dict | list):
                    pending.append(parent[key])
        (parent, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
        roll = rng.random()
        if roll < 0.2:
            del parent[key]
        else:
            value = other[other_key] if roll < 0.4 else rng.choice(ODD_VALUES)
            parent[key] = json.loads(json.dumps(value))
        yield copy


def count_refusals(read, sources):
    """Any exception but a MindLayersError, and any stray warning, fails the test."""
    refused = 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", MindLayersWarning)
        for source in sources:
            try:
                read(source)
            except MindLayersError as error:
                assert "\x1b" not in str(error)
                refused += 1
    return refused


def resaved(text):
    """One JSON text as editors and other tools save it."""
    indented = json.dumps(json.loads(text), indent=2, sort_keys=True)
    return [
        text.encode("utf-8-sig"),
        indented.replace("\n", "\r\n").encode(),
        ("\r\n" + indented + "\r\n").encode("utf-16"),
    ]
