"""An op's settings: validated by their annotations, although sizes in them may be symbolic."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._ir.dims import Dim
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.fields import FieldType


def checked_settings(
    types: Mapping[str, FieldType], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], bool]:
    """Every setting, and whether any is symbolic."""
    settings, symbolic = {}, False
    for name, kind in types.items():
        value = given[name] if name in given else defaults[name]
        try:
            settings[name] = kind.coerce(value)
        except SettingError:
            settings[name] = _second_look(name, kind, _plain(value))
            symbolic = symbolic or any(map(is_symbolic, leaves(settings[name])))
    return settings, symbolic


def _second_look(name: str, kind: FieldType, value: Any) -> Any:
    """A free size is judged as if it were 1, and a symbolic tensor only once it has values."""
    free = [leaf for leaf in leaves(value) if is_symbolic(leaf)]
    if any(isinstance(leaf, Tensor) for leaf in free):
        return value
    try:
        checked = kind.coerce(map_leaves(lambda leaf: 1 if type(leaf) is Dim else leaf, value))
    except SettingError as error:
        raise SettingError(f"{name}: {error}") from None
    return value if free else checked


def _plain(value: Any) -> Any:
    """Arrays, lists and tensors that have values, as tuples of numbers."""
    if isinstance(value, np.ndarray | np.generic | Tensor) and not is_symbolic(value):
        if isinstance(value, Tensor):
            value._refuse_to_lose_gradient("using it as a setting")
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
