"""Exchange models and arrays with other frameworks. Each format loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mindlayers.interop import nd4j
    from mindlayers.interop._dl4j import from_dl4j
    from mindlayers.interop._keras import from_keras
    from mindlayers.interop._mindseye import from_mindseye
    from mindlayers.interop._onnx_export import to_onnx
    from mindlayers.interop._onnx_import import from_onnx
    from mindlayers.interop._pretrained import from_pretrained
    from mindlayers.interop._safetensors import load_safetensors, save_safetensors
    from mindlayers.interop._torch import from_torch

__all__ = [
    "from_dl4j",
    "from_keras",
    "from_mindseye",
    "from_onnx",
    "from_pretrained",
    "from_torch",
    "load_safetensors",
    "nd4j",
    "save_safetensors",
    "to_onnx",
]

_MODULES = {
    "from_dl4j": "_dl4j",
    "from_keras": "_keras",
    "from_mindseye": "_mindseye",
    "from_onnx": "_onnx_import",
    "from_pretrained": "_pretrained",
    "from_torch": "_torch",
    "load_safetensors": "_safetensors",
    "save_safetensors": "_safetensors",
    "to_onnx": "_onnx_export",
}

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name):
        if name == "nd4j":
            return import_module(f"{__name__}.nd4j")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
