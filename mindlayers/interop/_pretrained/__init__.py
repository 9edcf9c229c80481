"""Converting published models of the transformers library."""

import os
from importlib.util import find_spec

from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer

__all__ = ["from_pretrained"]


def from_pretrained(source: str | os.PathLike[str], *, revision: str | None = None) -> Layer:
    """Convert a transformers model, given its name on the Hugging Face hub or its folder.

    The result takes texts, pictures or sound, and holds the head, the names of the classes and the
    settings for generation. Its part `"network"` takes the original's arrays by name, and gives its
    outputs by name. It saves, loads and trains without PyTorch and transformers.

    Weights are read from safetensors files only, and no code that a model comes with is run.
    `revision` is a branch, a tag or a commit on the hub.
    """
    for package in "torch", "transformers":
        if not _is_installed(package):
            raise FormatError(
                f"from_pretrained needs the {package} package: install the 'pretrained' extra"
            )
    from mindlayers.interop._pretrained.assembly import convert

    return convert(source, revision)


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except (ImportError, ValueError):
        return False
