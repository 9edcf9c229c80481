"""Converting PyTorch modules."""

from collections.abc import Mapping
from typing import Any

from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer

__all__ = ["from_torch"]


def from_torch(module: Any, example_inputs: tuple[Any, ...] | Mapping[str, Any]) -> Layer:
    """Convert a `torch.nn.Module`. The result saves, loads and trains without PyTorch.

    `example_inputs` is a tuple of arguments for the module, or a dict of them by name. The result
    keeps the module's structure, parameter names, tied and frozen weights, buffers and training
    behaviour. The weights are copied, and the module is left as it was.

    Outputs, gradients and a training pass are checked against PyTorch's, for the example and for
    other sizes. If only training would differ, the model predicts, but it refuses to train until
    you call `accept_training_differences()`.
    """
    try:
        import torch  # noqa: F401
    except ImportError:
        raise FormatError(
            'from_torch needs the torch package: pip install "mindlayers[torch]"'
        ) from None
    from mindlayers.interop._torch.conversion import convert

    return convert(module, example_inputs)
