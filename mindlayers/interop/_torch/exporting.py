"""The way round for modules that are not built from what we have: PyTorch's ONNX exporter."""

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from mindlayers._core.layer import Layer
from mindlayers.interop._onnx_import import from_onnx
from mindlayers.interop._torch.example import Example, Unsupported, for_inference, tensors_in


def _free_sizes(module: Any, arguments: tuple[Any, ...]) -> Any:
    sizes = torch.export.ShapesCollection()
    for x in tensors_in(arguments):
        sizes[x] = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
    return sizes.dynamic_shapes(module, arguments)


def through_onnx(module: Any, example: Example) -> Layer:
    arguments = example.arguments()
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        path = Path(folder, "model.onnx")
        warnings.simplefilter("ignore")  # the exporter's remarks are about its own insides
        logger.setLevel(logging.ERROR)
        try:
            torch.onnx.export(
                for_inference(module),
                arguments,
                path,
                dynamo=True,
                dynamic_shapes=_free_sizes(module, arguments),
                verbose=False,
            )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Unsupported(f"PyTorch could not export it: {cause}") from error
        finally:
            logger.setLevel(level)
        return from_onnx(path)
