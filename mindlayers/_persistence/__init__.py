"""Joins the file's records to the registries of layers and ops."""

from mindlayers._persistence.loading import from_json, load, load_with_extra
from mindlayers._persistence.saving import save, to_json

__all__ = ["from_json", "load", "load_with_extra", "save", "to_json"]
