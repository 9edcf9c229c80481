"""From an annotation to the type that checks, saves and describes a setting."""

from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import numpy as np

from mindlayers._errors import SettingError
from mindlayers.serialization.compound_types import Either, Fixed, Keyed, Repeated
from mindlayers.serialization.field_types import (
    ANYTHING,
    PLAIN_TYPES,
    Above,
    Bound,
    Choice,
    FieldType,
    Max,
    Min,
    Number,
    Reference,
    Referenced,
)

__all__ = [
    "Above",
    "Count",
    "FieldType",
    "Max",
    "Min",
    "Probability",
    "Referenced",
    "Size",
    "checked_argument",
    "field_type",
]

Size: TypeAlias = Annotated[int, Min(1)]
Count: TypeAlias = Annotated[int, Min(0)]
Probability: TypeAlias = Annotated[float, Min(0), Max(1)]


def field_type(annotation: Any) -> FieldType:
    """The type for a resolved annotation. Raises `SettingError` if it cannot be saved."""
    return _build(annotation, ())


def checked_argument(name: str, value: Any, annotation: Any) -> Any:
    """The value as this type holds it. An error names the argument."""
    try:
        return field_type(annotation).coerce(value)
    except SettingError as error:
        raise SettingError(f"{name}: {error}") from None


def _build(annotation: Any, bounds: tuple[Bound, ...]) -> FieldType:
    """Build the type for an annotation. Bounds also apply inside unions and containers."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _build(arguments[0], (*bounds, *(a for a in arguments if isinstance(a, Bound))))
    if annotation is Any or annotation is object:
        return ANYTHING
    if annotation is None:
        return PLAIN_TYPES[NoneType]
    if origin is Union or origin is UnionType:
        return _union([_build(member, bounds) for member in arguments])
    if origin is Literal and all(type(a) in (str, int, bool, NoneType) for a in arguments):
        return Choice(arguments)
    if bounds and origin in (int, float):
        return Number(origin, bounds)
    if origin is np.ndarray or (isinstance(annotation, type) and annotation in PLAIN_TYPES):
        return PLAIN_TYPES[origin]
    if origin is tuple and hasattr(annotation, "__args__") and ... not in arguments:
        return Fixed([_build(item, bounds) for item in arguments])
    if origin in (list, tuple, Sequence):
        item = _build(arguments[0], bounds) if arguments else ANYTHING
        return Repeated(list if origin is list else tuple, item)
    if origin in (dict, Mapping):
        key, value = arguments or (Any, Any)
        return Keyed(_build(key, ()), _build(value, bounds))
    if isinstance(origin, type) and issubclass(origin, Referenced):
        return Reference(origin)
    for alias_attribute in ("__value__", "__supertype__"):  # a `type` statement, a `NewType`
        if hasattr(origin, alias_attribute):
            return _build(getattr(origin, alias_attribute), bounds)
    raise SettingError(
        "expected a type that can be saved (bool, int, float, complex, str, None, Literal, "
        "np.ndarray, a layer, or a union, list, tuple or dict of these), "
        f"found {getattr(annotation, '__name__', annotation)}"
    )


def _union(members: list[FieldType]) -> FieldType:
    if ANYTHING in members:
        return ANYTHING
    return Either(
        [m for one in members for m in (one.members if isinstance(one, Either) else [one])]
    )
