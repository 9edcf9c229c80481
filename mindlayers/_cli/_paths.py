"""Checks on the paths that a command is given."""

import os
from collections.abc import Iterable

from mindlayers._errors import SettingError


def check_not_an_input(path: str, read: Iterable[str]) -> None:
    if os.path.exists(path) and any(os.path.exists(p) and os.path.samefile(path, p) for p in read):
        raise SettingError(f"{path}: writing there would replace one of the inputs")
