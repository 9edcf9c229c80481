"""Exporting a model to ONNX: it is traced to ops, and each op has a rule that writes its nodes."""

import os
import warnings
from typing import Any

from mindlayers._core.layer import Layer
from mindlayers._errors import FormatError, MindLayersWarning, SettingError, TraceError
from mindlayers.serialization.errors import naming_file

__all__ = ["to_onnx"]


def to_onnx(model: Layer, path: str | os.PathLike[str], example_inputs: Any = None) -> None:
    """Write a model's inference as an ONNX file, atomically.

    `example_inputs` is an array or an `Input`, a tuple of them, or a dict by keyword. An array's
    first axis is left free if the model allows. A `Graph` needs none, and neither does a model
    whose first layers tell the shape. One `FormatError` lists all that cannot be exported.
    """
    if not isinstance(model, Layer):
        raise SettingError(f"to_onnx: expected a layer, found {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"to_onnx: expected a path, found {type(path).__name__}")
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise FormatError(
            'writing ONNX needs the onnx package: pip install "mindlayers[onnx]"'
        ) from None
    from mindlayers.interop._onnx_export.inputs import signatures
    from mindlayers.interop._onnx_export.lowering import lower
    from mindlayers.interop._onnx_export.writing import write

    with naming_file(os.fspath(path), "written"):
        for signature in signatures(model, example_inputs):
            try:
                graph = lower(model, signature)
                break
            except TraceError as error:
                failure = FormatError(
                    f"cannot be exported, as tracing failed: {error}. If the model needs fixed "
                    "sizes, give them in example_inputs"
                )
            except FormatError as error:
                failure = error
        else:
            raise failure
        if graph.narrowed:
            warnings.warn(
                f"{', '.join(sorted(graph.narrowed))} will compute in float32, since ONNX Runtime "
                "has nothing wider for them",
                MindLayersWarning,
                stacklevel=2,
            )
        write(graph, model, os.fspath(path))
