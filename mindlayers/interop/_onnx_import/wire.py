"""Reading a model's weights straight from its file into arrays.

A protocol buffer parser would hold them three times over: in the file's bytes, in the message and
in what it hands out. So they are lifted out first, and the parser gets the small remainder.
"""

from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, load_model_from_string

from mindlayers._errors import FormatError
from mindlayers.interop._protobuf import SIZED, field_start, fields

_PATH = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def parse(file: BinaryIO, size: int) -> tuple[ModelProto, list[NDArray[Any] | None]]:
    """The model without its initializers' raw data, and that data for each one that has any."""
    weights: list[NDArray[Any] | None] = []

    def remainder(start: int, end: int, depth: int) -> bytes:
        kept = []
        for field in fields(file, start, end):
            if field.key != _PATH[depth] << 3 | SIZED:
                file.seek(field.start)
                kept.append(file.read(field.end - field.start))
            elif depth == len(_PATH) - 1:
                weights[-1] = np.fromfile(file, np.uint8, field.end - field.content)
            else:
                weights.extend([None] * depth)
                inner = remainder(field.content, field.end, depth + 1)
                kept += [field_start(_PATH[depth], len(inner)), inner]
        return b"".join(kept)

    try:
        return load_model_from_string(remainder(0, size, 0)), weights
    except DecodeError as error:
        raise FormatError(
            "expected an ONNX model, found a file that is cut short, damaged or of another kind: "
            f"{error}"
        ) from None
