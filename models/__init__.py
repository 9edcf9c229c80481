"""Small trained models. Each one's `metadata` gives its input, accuracy, recipe and data."""

from importlib import resources

from mindlayers._errors import SettingError
from mindlayers._layer import files
from mindlayers._layer.layer import Layer

__all__ = ["load", "names"]


def names() -> list[str]:
    """The names that `load` takes.

    >>> names()
    ['digits', 'fashion_mnist']
    """
    entries = (entry.name for entry in resources.files(__name__).iterdir())
    return sorted(name.removesuffix(".json") for name in entries if name.endswith(".json"))


def load(name: str) -> Layer:
    """A new copy of a trained model.

    >>> load("fashion_mnist").metadata["classes"][:2]
    ['T-shirt/top', 'Trouser']
    """
    if name not in names():
        raise SettingError(f"expected the name of a model ({', '.join(names())}), found {name!r}")
    with resources.as_file(resources.files(__name__) / f"{name}.json") as path:
        return files.load(path)
