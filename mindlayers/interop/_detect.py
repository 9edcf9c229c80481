"""Choosing the importer for another framework's file, for `mindlayers convert`.

`serialization.foreign` knows how files begin. Zip archives and JSON also need a look inside.
"""

import os
import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.archive import Archive, is_zip
from mindlayers.interop._common.cursor import Cursor, open_source
from mindlayers.interop._common.records import looks_like_json
from mindlayers.interop._dl4j import from_dl4j
from mindlayers.interop._mindseye import from_mindseye
from mindlayers.interop._mindseye.spec import Era
from mindlayers.interop.nd4j._from_json import find_arrays, parse_document
from mindlayers.interop.nd4j._read import is_binary_array, read
from mindlayers.serialization import foreign

Path: TypeAlias = str | os.PathLike[str]
Format: TypeAlias = Literal["MindsEye", "DL4J", "ND4J", "ONNX", "Keras"]

_OURS = re.compile(rb'"format"\s*:\s*"mindlayers"')


def detect(path: Path, max_bytes: int | None = None) -> Format | None:
    """The format of a file, or None for one of ours and for any that cannot be imported."""
    with open_source(path, max_bytes) as file:
        head = file.peek(foreign.SNIFFED_BYTES)
        if is_zip(file):
            archive = Archive(file)
            if "configuration.json" in archive:
                return "DL4J"
            if "model.weights.h5" in archive:
                return "Keras"
            return "MindsEye" if "model.json" in archive else None
        if looks_like_json(head):
            return None if _OURS.search(head) else _detect_json(file)
    if foreign.identify(head) is foreign.HDF5:
        return "Keras"
    if is_binary_array(head):
        return "ND4J"
    return "ONNX" if foreign.identify(head) is foreign.ONNX else None


def _detect_json(file: Cursor) -> Format | None:
    head = file.peek(foreign.SNIFFED_BYTES)
    try:
        document = parse_document(file)
    except FormatError:
        # Let the right reader say what is wrong with a damaged file.
        return "MindsEye" if b"simiacryptus" in head else "ND4J" if b'"filefrom' in head else None
    if isinstance(document, dict):
        if document.get("format") == "mindlayers" or document.keys() & {"confs", "vertices"}:
            return None
        if isinstance(document.get("class"), str):
            return "MindsEye"
    found = find_arrays(document)
    # Any JSON may hold lists of numbers, so those count only in a document that Jackson typed.
    is_typed = isinstance(document, dict) and "@class" in document
    is_marked = "" in found or any(isinstance(value, dict) for value in found.values())
    return "ND4J" if found and (is_typed or is_marked) else None


def import_foreign(
    path: Path,
    *,
    dense_order: Era = "auto",
    pooling: Era = "auto",
    normalize: bool | None = None,
    trainable: Mapping[str, bool] | None = None,
    tied: bool | None = None,
    dropout: Literal["training"] | None = None,
    key: str | None = None,
    max_bytes: int | None = None,
) -> Layer | Tensor | None:
    """The model or array in another framework's file, or None if `detect` does not know it."""
    kind = detect(path, max_bytes)
    for option, is_given, owner in (
        ("--dense-order", dense_order != "auto", "MindsEye"),
        ("--pooling", pooling != "auto", "MindsEye"),
        ("--normalize", normalize is not None, "DL4J"),
        ("--dropout", dropout is not None, "ONNX"),
        ("--trainable", bool(trainable), "ONNX"),
        ("--tied", tied is not None, "ONNX"),
        ("--key", key is not None, "ND4J"),
    ):
        if is_given and kind != owner:
            raise SettingError(
                f"{option} is for {owner} files, and {str(path)!r} is not one; leave it out"
            )
    if kind == "MindsEye":
        return from_mindseye(path, dense_order, pooling=pooling, max_bytes=max_bytes)
    if kind == "DL4J":
        return from_dl4j(path, normalize=normalize, max_bytes=max_bytes)
    if kind == "Keras":
        from mindlayers.interop._keras import from_keras

        return from_keras(path, max_bytes=max_bytes)
    if kind == "ND4J":
        return Tensor(read(path, key, max_bytes=max_bytes))
    if kind == "ONNX":
        from mindlayers.interop._onnx_import import from_onnx

        return from_onnx(path, trainable=trainable, tied=tied, dropout=dropout)
    return None
