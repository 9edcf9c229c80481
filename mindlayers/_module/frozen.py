"""Lists, dicts and arrays that refuse changes, so that a layer's fields stay as checked."""

from typing import Any, NoReturn

import numpy as np

from mindlayers._errors import SettingError


class FrozenError(SettingError, AttributeError):
    """A change to a layer's field."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise FrozenError("a layer's fields cannot be changed: use replace() for a changed copy")


class _FrozenList(list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _FrozenDict(dict[Any, Any]):
    clear = pop = popitem = setdefault = update = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def frozen(value: Any) -> Any:
    """The value, with each list, dict and array in it made read-only."""
    return _rebuilt(value, _FrozenList, _FrozenDict)


def thawed(value: Any) -> Any:
    """The value with ordinary lists and dicts again. Arrays stay read-only."""
    return _rebuilt(value, list, dict)


def _rebuilt(value: Any, as_list: type, as_dict: type) -> Any:
    if isinstance(value, dict):
        return as_dict({key: _rebuilt(item, as_list, as_dict) for key, item in value.items()})
    if isinstance(value, list) or type(value) is tuple:
        kind = as_list if isinstance(value, list) else tuple
        return kind([_rebuilt(item, as_list, as_dict) for item in value])
    if isinstance(value, np.ndarray) and value.flags.writeable:  # after pickling or deep copying
        value = value.view()
        value.flags.writeable = False
    return value
