"""Naming a file that is not a mindlayers model."""

import re
from collections.abc import Iterable
from typing import Any

from mindlayers.serialization.errors import ForeignFileError
from mindlayers.serialization.field_types import show

_FROM_TORCH = "load it with PyTorch and use ml.interop.from_torch"
_DL4J_CONFIGURATION = "a DL4J configuration; use ml.interop.from_dl4j on the whole zip"
# What may be found where a model should be, and is no loss if a model replaces it.
_PLACEHOLDERS = (
    (rb"\s*\Z", "an empty file"),
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to fetch the model"),
    (rb"/annex/objects/", "a git-annex pointer; run `git annex get` to fetch the model"),
    (rb"(?i)\s*<(!doctype html|html|head|body)", "an HTML page; the download may have failed"),
    (rb"\s*<\?xml", "an XML document; the download may have failed"),
    (rb"\0{16}", "a file that begins with zero bytes, as a crash can leave"),
)
MODELS = (
    (rb".{4}\0{4}\{", "a safetensors file, which has no layers; use ml.interop.load_safetensors"),
    (rb"\x80[\x02-\x05]", "a Python pickle, which mindlayers never opens"),
    (rb"PK\x03\x04.*data\.pkl", f"a PyTorch checkpoint (a zip of pickles); {_FROM_TORCH}"),
    (
        rb"PK\x03\x04.*(configuration\.json|coefficients\.bin)",
        "a DL4J model; use ml.interop.from_dl4j",
    ),
    (rb"PK\x03\x04.*(keras_version|metadata\.json)", "a Keras model; export it to ONNX first"),
    (
        rb"PK\x03\x04.*model\.json",
        "a zip archive; if it is MindsEye's, use ml.interop.from_mindseye",
    ),
    (rb"\x89HDF", "an HDF5 file, perhaps from Keras; export the model to ONNX first"),
    (rb"GGUF", "a GGUF model"),
    (rb".{4}TFL3", "a TensorFlow Lite model"),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a\x42]", "an ONNX model; use ml.interop.from_onnx"),
)
DATA = (
    (rb"PK\x03\x04.*\.npy", "a NumPy .npz archive (a zip of arrays)"),
    (rb"PK\x03\x04", "a zip archive"),
    (
        rb".?\0.(HEAP|DIRECT|JAVACPP|LONG_SHAPE|MIXED_DATA_TYPES)",
        "an ND4J array; use ml.interop.nd4j.read",
    ),
    (rb"\x93NUMPY", "a NumPy .npy array"),
    (rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd", "a file compressed with something other than gzip"),
    (rb"\x1f\x8b", "a file compressed twice with gzip"),
    (rb"\x89PNG|\xff\xd8\xff", "an image"),
)
_JSON_KEYS = (
    ({"class_name", "config"}, "a Keras model's JSON; export the model to ONNX first"),
    ({"modelTopology"}, "a TensorFlow.js model"),
    ({"irVersion"}, "an ONNX model as JSON; use ml.interop.from_onnx"),
    ({"ir_version"}, "an ONNX model as JSON; use ml.interop.from_onnx"),
    ({"class", "id"}, "a MindsEye layer; use ml.interop.from_mindseye"),
    ({"confs"}, _DL4J_CONFIGURATION),
    ({"vertices", "networkInputs"}, _DL4J_CONFIGURATION),
    ({"model_type"}, "a Hugging Face configuration, which has no weights"),
    ({"cells", "nbformat"}, "a Jupyter notebook"),
)


def not_a_model(found: str) -> ForeignFileError:
    return ForeignFileError(f"expected a mindlayers model, found {found}")


def name_bytes(
    start: bytes, signatures: Iterable[tuple[bytes, str]] = (*_PLACEHOLDERS, *MODELS, *DATA)
) -> str | None:
    """What a file is, from its first bytes."""
    return next((name for mark, name in signatures if re.match(mark, start, re.DOTALL)), None)


def name_keys(keys: Iterable[str]) -> str | None:
    """What a JSON object is, from its keys."""
    found = set(keys)
    return next((name for marks, name in _JSON_KEYS if marks <= found), None)


def name_json(document: Any) -> str:
    if type(document) is not dict:
        return f"the JSON value {show(document)}"
    keys = list(document)
    return name_keys(keys) or f'JSON without "format": "mindlayers", whose keys are {show(keys)}'
