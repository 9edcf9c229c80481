"""Importing ONNX models as graphs of ordinary layers and ops."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.graph import Graph
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.sources import name_of

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["from_onnx"]


def from_onnx(
    model: str | os.PathLike[str] | ModelProto,
    *,
    trainable: Mapping[str, bool] | None = None,
    tied: bool | None = None,
    dropout: Literal["training"] | None = None,
) -> Graph:
    """Import an ONNX file or a `ModelProto`. The result saves, loads and trains without onnx.

    Inputs are positional in the graph's order, or named. Several outputs come as a tuple. One
    `FormatError` lists everything in the model that is not supported.

    The keywords answer what a file may leave open, and an error asks for one where it matters.
    `trainable` says of stored tensors, by name, whether each is a weight or a constant. `tied` says
    whether layers with equal weights share them. `dropout="training"` confines to training the
    dropout that a file also applies in inference.
    """
    flags = trainable.values() if isinstance(trainable, Mapping) else [None]
    if trainable is not None and not all(isinstance(flag, bool) for flag in flags):
        raise SettingError(f"trainable: expected names with True or False, found {trainable!r:.60}")
    if not isinstance(tied, bool | None):
        raise SettingError(f"tied: expected True or False, found {tied!r:.60}")
    if dropout not in (None, "training"):
        raise SettingError(f"dropout: expected 'training', found {dropout!r:.60}")
    try:
        import onnx
    except ImportError:
        raise FormatError(
            'reading ONNX needs the onnx package: pip install "mindlayers[onnx]"'
        ) from None
    from mindlayers.interop._onnx_import import reading
    from mindlayers.interop._onnx_import.conversion import Conversion
    from mindlayers.interop._onnx_import.training import Answers

    answers = Answers(trainable or {}, tied, dropout)
    if isinstance(model, onnx.ModelProto):
        return Conversion(reading.read_proto(model), answers).graph()
    if not isinstance(model, str | os.PathLike):
        raise SettingError(f"expected a path or a ModelProto, found {type(model).__name__}")
    with naming_file(name_of(model), "read"):
        return Conversion(reading.read_file(Path(model)), answers).graph()
