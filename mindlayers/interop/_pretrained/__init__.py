"""Converting published models of the transformers library."""

import os
from importlib.util import find_spec
from typing import Literal

from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.layer import Layer

__all__ = ["from_pretrained"]


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    too_long: Literal["cut", "refuse"] | None = None,
) -> Layer:
    """Convert a transformers model, given its name on the Hugging Face hub or its folder.

    The result takes texts, pictures or sound, and holds the head, the names of the classes and the
    settings for generation. Its part `"network"` takes the original's arrays by name, and gives its
    outputs by name. It saves, loads and trains without PyTorch and transformers.

    Weights are read from safetensors files only, and no code that a model comes with is run.
    `revision` is a branch, a tag or a commit on the hub.

    `too_long` says what the model does with a text that has more tokens than it can take. By
    default it refuses the text, but a model of sentence-transformers cuts it, as that library does.
    """
    if too_long not in (None, "cut", "refuse"):
        raise SettingError(f"too_long: expected 'cut', 'refuse' or None, found {too_long!r:.60}")
    for package in "torch", "transformers":
        if not _is_installed(package):
            raise FormatError(
                f'from_pretrained needs the {package} package: pip install "mindlayers[pretrained]"'
            )
    from mindlayers.interop._pretrained.assembly import convert

    return convert(source, revision, too_long)


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except (ImportError, ValueError):
        return False
