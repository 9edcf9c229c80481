"""Converting PyTorch modules."""

from collections.abc import Mapping
from typing import Any

from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer

__all__ = ["from_torch"]


def from_torch(module: Any, example_inputs: tuple[Any, ...] | Mapping[str, Any]) -> Layer:
    """Convert a `torch.nn.Module`. The result saves, loads and trains without PyTorch.

    It keeps the module's structure, parameter names, tied and frozen weights, buffers and training
    behaviour. Outputs, gradients and a training pass are checked against PyTorch's, for
    `example_inputs`, a tuple of arguments or a dict of them by name, and for other sizes. Where
    only training would differ, the model predicts but refuses to train until
    `accept_training_differences()` is called. The weights
    are copied, and the module is left as it was.
    """
    try:
        import torch  # noqa: F401
    except ImportError:
        raise FormatError(
            'from_torch needs the torch package: pip install "mindlayers[torch]"'
        ) from None
    from mindlayers.interop._torch.conversion import convert

    return convert(module, example_inputs)
