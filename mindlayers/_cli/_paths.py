"""Checks on the paths that a command is given."""

import os
from collections.abc import Iterable

from mindlayers._errors import SettingError
from mindlayers.serialization.reader import Document


def check_output(path: str, read: Iterable[str] = ()) -> None:
    """Before the work, refuse a path that cannot be written or that is one of those `read`."""
    if not path:
        raise SettingError("expected a name for the output, found ''")
    if os.path.isdir(path):
        raise SettingError(f"{path}: expected a file's name, found a folder")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise SettingError(f"{path}: its folder does not exist")
    if os.path.exists(path) and any(os.path.exists(p) and os.path.samefile(path, p) for p in read):
        raise SettingError(f"{path}: writing there would replace one of the inputs")


def files_of(document: Document) -> list[str]:
    """The JSON, and its sidecar if it has one."""
    if not document.sidecar_name:
        return [document.name]
    folder = os.path.dirname(os.path.realpath(document.name))
    return [document.name, os.path.join(folder, document.sidecar_name)]
