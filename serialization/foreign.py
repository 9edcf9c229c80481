"""Recognising the kind of a file that is not a mindlayers model, from how it begins."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from mindlayers.serialization.errors import ForeignFileError
from mindlayers.serialization.field_types import show

SNIFFED_BYTES = 4096  # `identify` needs no more of a file than this

NPY_START = b"\x93NUMPY"
ZIP_STARTS = b"PK\x03\x04", b"PK\x05\x06"  # the second is that of an empty archive


class Kind(NamedTuple):
    """A kind of file. As text, it is the name followed by the advice."""

    holds: Literal["model", "data", "nothing"]  # what would be lost if the file were replaced
    name: str
    advice: str = ""  # for someone who tried to load it as a model

    def __str__(self) -> str:
        return f"{self.name}; {self.advice}" if self.advice else self.name


GZIP = Kind("data", "a gzip file")
HDF5 = Kind("model", "an HDF5 file", "if it is from Keras, use ml.interop.from_keras")
ONNX = Kind("model", "an ONNX model", "use ml.interop.from_onnx")
SAFETENSORS = Kind(
    "model", "a safetensors file", "it has no layers, so use ml.interop.load_safetensors"
)

_ZIP = rb"PK\x03\x04.*"
_BAD_DOWNLOAD = "the download may have failed"
_FROM_TORCH = "load it with PyTorch and use ml.interop.from_torch"
_BY_START = {  # the first pattern that matches counts
    rb"\s*\Z": Kind("nothing", "an empty file"),
    rb"version https://git-lfs": Kind(
        "nothing", "a Git LFS pointer", "run `git lfs pull` to fetch the model"
    ),
    rb"/annex/objects/": Kind(
        "nothing", "a git-annex pointer", "run `git annex get` to fetch the model"
    ),
    rb"(?i)\s*<(!doctype html|html|head|body)": Kind("nothing", "an HTML page", _BAD_DOWNLOAD),
    rb"\s*<\?xml": Kind("nothing", "an XML document", _BAD_DOWNLOAD),
    rb"\0{16}": Kind("nothing", "a file that begins with zero bytes, as a crash can leave"),
    rb"\x1f\x8b": GZIP,
    rb".{4}\0{4}\{": SAFETENSORS,
    rb"\x80[\x02-\x05]": Kind("model", "a Python pickle", "mindlayers never opens those"),
    _ZIP + rb"data\.pkl": Kind("model", "a PyTorch checkpoint (a zip of pickles)", _FROM_TORCH),
    _ZIP + rb"(configuration\.json|coefficients\.bin)": Kind(
        "model", "a DL4J model", "use ml.interop.from_dl4j"
    ),
    _ZIP + rb"(keras_version|metadata\.json)": Kind(
        "model", "a Keras model", "use ml.interop.from_keras"
    ),
    _ZIP + rb"model\.json": Kind(
        "model", "a zip archive", "if it is MindsEye's, use ml.interop.from_mindseye"
    ),
    rb"\x89HDF": HDF5,
    rb"GGUF": Kind("model", "a GGUF model"),
    rb".{4}TFL3": Kind("model", "a TensorFlow Lite model"),
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": ONNX,  # an IR version, then another field
    _ZIP + rb"\.npy": Kind("data", "a NumPy .npz archive (a zip of arrays)"),
    _ZIP: Kind("data", "a zip archive"),
    rb".?\0.(HEAP|DIRECT|JAVACPP|LONG_SHAPE|MIXED_DATA_TYPES)": Kind(
        "data", "an ND4J array", "use ml.interop.nd4j.read"
    ),
    NPY_START: Kind("data", "a NumPy .npy array"),
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": Kind(
        "data", "a file compressed with something other than gzip"
    ),
    rb"\x89PNG|\xff\xd8\xff": Kind("data", "an image"),
}

_ONNX_JSON = Kind("model", "an ONNX model as JSON", ONNX.advice)
_DL4J_JSON = Kind("model", "a DL4J configuration", "use ml.interop.from_dl4j on the whole zip")
_BY_KEYS = {
    ("class_name", "config"): Kind(
        "model", "a Keras model's JSON", "use ml.interop.from_keras on the whole .keras file"
    ),
    ("modelTopology",): Kind("model", "a TensorFlow.js model"),
    ("irVersion",): _ONNX_JSON,
    ("ir_version",): _ONNX_JSON,
    ("class", "id"): Kind("model", "a MindsEye layer", "use ml.interop.from_mindseye"),
    ("confs",): _DL4J_JSON,
    ("vertices", "networkInputs"): _DL4J_JSON,
    ("model_type",): Kind("model", "a Hugging Face configuration", "it has no weights"),
    ("cells", "nbformat"): Kind("model", "a Jupyter notebook"),
}


def not_a_model(found: Kind | str) -> ForeignFileError:
    return ForeignFileError(f"expected a mindlayers model, found {found}")


def identify(start: bytes) -> Kind | None:
    """The kind of file that begins with these bytes, if it is one that we know."""
    return next(
        (kind for mark, kind in _BY_START.items() if re.match(mark, start, re.DOTALL)), None
    )


def identify_keys(keys: Iterable[str]) -> Kind | None:
    """The kind of JSON object that has these keys, if it is one that we know."""
    found = set(keys)
    return next((kind for marks, kind in _BY_KEYS.items() if found.issuperset(marks)), None)


def name_json(document: Any) -> str:
    """Describe a parsed JSON document that is not a model, for an error message."""
    if type(document) is not dict:
        return f"the JSON value {show(document)}"
    keys = list(document)
    unknown = f'JSON without "format": "mindlayers", whose keys are {show(keys)}'
    return str(identify_keys(keys) or unknown)
