"""Walking nested lists, tuples and dicts."""

from collections.abc import Callable, Iterator
from typing import Any

_CONTAINERS = (tuple, list, dict)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same containers, holding `function` of each leaf."""
    if isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def named_leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path."""
    if isinstance(value, _CONTAINERS):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_leaves(item, join(path, key))
    else:
        yield path, value


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
