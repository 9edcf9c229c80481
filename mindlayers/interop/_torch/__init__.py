"""Converting PyTorch modules."""

from typing import Any

from mindlayers._core.layer import Layer
from mindlayers._errors import FormatError

__all__ = ["from_torch"]


def from_torch(module: Any, example_inputs: tuple[Any, ...]) -> Layer:
    """Convert a `torch.nn.Module`. The result saves, loads and trains without PyTorch.

    It keeps the module's structure, parameter names, tied and frozen weights, and the training
    behaviour of dropout and batch norm. A module that uses something else goes through an exported
    ONNX graph, with a warning. Either way the outputs for `example_inputs`, a tuple of arguments,
    are checked against PyTorch's. The weights are copied, and the module is left as it was.
    """
    try:
        import torch  # noqa: F401
    except ImportError:
        raise FormatError(
            'from_torch needs the torch package: pip install "mindlayers[torch]"'
        ) from None
    from mindlayers.interop._torch.conversion import convert

    return convert(module, example_inputs)
