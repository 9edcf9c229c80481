"""Importing ONNX models as graphs of ordinary layers and ops."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from mindlayers._core.graph import Graph
from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.sources import name_of

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["from_onnx"]


def from_onnx(model: str | os.PathLike[str] | ModelProto) -> Graph:
    """Import an ONNX file or a `ModelProto`. The result saves, loads and trains without onnx.

    Inputs are positional in the graph's order, or named. Several outputs come as a tuple. One
    `FormatError` lists everything in the model that is not supported.
    """
    try:
        import onnx
    except ImportError:
        raise FormatError(
            'reading ONNX needs the onnx package: pip install "mindlayers[onnx]"'
        ) from None
    from mindlayers.interop._onnx_import import reading
    from mindlayers.interop._onnx_import.conversion import Conversion

    if isinstance(model, onnx.ModelProto):
        return Conversion(reading.read_proto(model)).graph()
    if not isinstance(model, str | os.PathLike):
        raise SettingError(f"expected a path or a ModelProto, found {type(model).__name__}")
    with naming_file(name_of(model), "read"):
        return Conversion(reading.read_file(Path(model))).graph()
