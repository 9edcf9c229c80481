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

    Pass the model its inputs in the graph's order, or by name. Several outputs come as a tuple. If
    anything in the file is not supported, one `FormatError` lists all of it.

    An ONNX file does not always say how its model trains. You need the keywords only when an error
    asks for one. `trainable` maps a stored tensor's name to True if it is a weight, or to False if
    it is a constant. `tied` says whether layers with equal weights share them. If the file also
    drops values in inference, `dropout="training"` makes the model drop them only in training.
    """
    flags = trainable.values() if isinstance(trainable, Mapping) else [None]
    if trainable is not None and not all(isinstance(flag, bool) for flag in flags):
        raise SettingError(
            f"trainable: expected a dict of True or False by name, found {trainable!r:.60}"
        )
    if not isinstance(tied, bool | None):
        raise SettingError(f"tied: expected True or False, found {tied!r:.60}")
    if dropout not in (None, "training"):
        raise SettingError(f"dropout: expected 'training' or None, found {dropout!r:.60}")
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
