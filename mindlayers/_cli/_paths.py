"""Checks on the paths that a command is given."""

import os
from collections.abc import Iterable

from mindlayers._errors import SettingError
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.replacing import check_holds_no_model, sidecars_named_in


def check_output(path: str, read: Iterable[str] = ()) -> None:
    """Refuse an output path before the work starts, if writing there would fail or lose work.

    Every command calls this for an output that is not itself a model, such as results or a page.
    It refuses a folder, a path in no folder, any of the files that the command will `read`, and a
    file that holds a model, a checkpoint or weights of any framework, a sidecar included. Files
    are told by their content, so neither a link nor an odd name hides one. Earlier results may be
    replaced, so that a command can be run again.
    """
    check_writable(path, read)
    with naming_file(path, "written"):
        check_holds_no_model(path, of_any_format=True)


def check_writable(path: str, read: Iterable[str] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of those `read` or their sidecars."""
    if not path:
        raise SettingError("the name of the output is empty; give a file's name")
    if os.path.isdir(path):
        raise SettingError(f"{path}: expected a file's name, found a folder; name a file inside it")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise SettingError(f"{path}: its folder does not exist")
    if os.path.isfile(path) and any(is_same_file(path, f) for p in read for f in _files_of(p)):
        raise SettingError(
            f"{path}: writing there would replace one of the inputs; choose another name"
        )


def _files_of(path: str) -> list[str]:
    """The file, and its sidecar if it has one."""
    folder = os.path.dirname(os.path.realpath(path))
    return [path, *(os.path.join(folder, name) for name in sidecars_named_in([path]))]


def is_same_file(path: str, other: str) -> bool:
    return os.path.isfile(path) and os.path.isfile(other) and os.path.samefile(path, other)
