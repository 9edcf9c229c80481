"""The way round for modules that are not built from what we have: PyTorch's ONNX exporter."""

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from mindlayers._core.layer import Layer
from mindlayers._core.structure import map_leaves
from mindlayers.interop._onnx import from_onnx
from mindlayers.interop._torch.example import Example, Unsupported, for_inference


def _free_sizes(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return None
    return dict.fromkeys(range(leaf.ndim), torch.export.Dim.AUTO)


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
                dynamic_shapes=map_leaves(_free_sizes, arguments),
                verbose=False,
            )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Unsupported(f"PyTorch could not export it: {cause}") from error
        finally:
            logger.setLevel(level)
        return from_onnx(path)
