"""A converter for each ONNX operator, a family to a file. Importing this registers them all."""

from mindlayers.interop._onnx_import.operators import (
    activations,
    arithmetic,
    attention,
    constants,
    control,
    convolution,
    images,
    indexing,
    losses,
    norms,
    products,
    quantization,
    recurrent,
    reductions,
    shaping,
    signals,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "constants",
    "control",
    "convolution",
    "images",
    "indexing",
    "losses",
    "norms",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "shaping",
    "signals",
]
