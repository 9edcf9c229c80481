"""Layer classes by the type name that files record. Loading looks here, and never imports."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from mindlayers._errors import MindLayersWarning, SettingError

if TYPE_CHECKING:
    from mindlayers._core.layer import Layer

LAYER_TYPES: dict[str, type[Layer]] = {}


def is_built_in(cls: Callable[..., object]) -> bool:
    """Whether a layer's class, or an op's function, comes with mindlayers."""
    # An example in a docstring lives in our module, but has a user's dotted type.
    return cls.__module__.startswith("mindlayers.") and "." not in (vars(cls).get("_type") or "")


def register(cls: type[Layer], name: str) -> None:
    valid = isinstance(name, str) and name.isprintable() and all(name.split("."))
    if not valid or ("." not in name and not is_built_in(cls)):
        raise SettingError(
            f"{cls.__name__}: expected a dotted type such as 'myproject.{cls.__name__}', "
            f"found {name!r}; names without a dot are kept for built-in layers"
        )
    earlier = LAYER_TYPES.get(name)
    # A notebook or a reload defines the same class again, and that is no clash.
    if earlier is not None and earlier.__name__ != cls.__name__:
        message = f"the type {name!r} now loads as {cls.__name__}, not as {earlier.__name__}"
        warnings.warn(message, MindLayersWarning, stacklevel=3)
    LAYER_TYPES[name] = cls
