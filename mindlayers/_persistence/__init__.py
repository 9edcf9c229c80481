"""Joins the file's records to the registries of layers and ops."""

from importlib import import_module
from typing import TYPE_CHECKING

from mindlayers._persistence.loading import from_json, load, load_with_extra

if TYPE_CHECKING:
    from mindlayers._persistence.saving import save, to_json
else:

    def __getattr__(name):
        """A program that only loads starts sooner without the writer."""
        if name in ("save", "to_json"):
            return getattr(import_module(f"{__name__}.saving"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["from_json", "load", "load_with_extra", "save", "to_json"]
