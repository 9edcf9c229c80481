"""Reading models. The reader is imported on first use, so that a program starts quickly."""

from __future__ import annotations

import os
from typing import IO, Any, cast

from mindlayers._layer.layer import Layer


def load(path: str | os.PathLike[str] | IO[bytes], verify: bool = True) -> Layer:
    """Read the model that `Layer.save` wrote, from a path or a binary file object.

    Loading never imports or runs code that the file names, so define any custom layers first.
    `verify=False` skips the checksums, for a file that was edited on purpose.
    """
    from mindlayers._persistence import loading

    return cast(Layer, loading.load(path, verify))


def load_with_extra(
    path: str | os.PathLike[str] | IO[bytes], name: str, verify: bool = True
) -> tuple[Layer, Any]:
    """Read a model, and the section that was saved with it under this name."""
    from mindlayers._persistence import loading

    model, section = loading.load_with_extra(path, name, verify)
    return cast(Layer, model), section


def from_json(text: str | bytes, verify: bool = True) -> Layer | Any:
    """Read the layer or tensor that `to_json` wrote.

    Type checkers take the result for a layer. `Tensor.from_json` is typed for tensors.
    """
    from mindlayers._persistence import loading

    return loading.from_json(text, verify)
