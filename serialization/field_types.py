"""The types that a setting can have. Each checks a value and gives its normal form."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from mindlayers._dtypes import IN_MEMORY
from mindlayers._errors import SettingError, with_article

MAX_VALUE_DEPTH = 32


class Referenced:
    """The base of objects that a file stores once and refers to, such as layers and parameters."""

    __slots__ = ()


@dataclass(frozen=True)
class Min:
    """The smallest value that a setting allows, as in `Annotated[int, Min(1)]`."""

    limit: float


@dataclass(frozen=True)
class Max:
    """The largest value that a setting allows, as in `Annotated[float, Max(1)]`."""

    limit: float


@dataclass(frozen=True)
class Above:
    """A limit that a setting must exceed, as in `Annotated[float, Above(0)]`."""

    limit: float


Bound = Min | Max | Above


def show(value: object) -> str:
    """A value as an error message quotes it: short, and safe to print."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, Referenced):
        return with_article(type(value).__name__)
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    shortener.maxlevel = 3
    try:
        return shortener.repr(value)
    except ValueError:
        return "an integer too long to print"


class FieldType:
    description: str
    accepts: tuple[type, ...]  # the classes of the values that `coerce` may take
    may_refer = False  # whether a value can hold a `Referenced` object

    def coerce(self, value: Any) -> Any:
        """The value in its normal form, sharing no container with the one given."""
        raise NotImplementedError

    def mismatch(self, value: object) -> SettingError:
        return SettingError(f"expected {self.description}, found {show(value)}")


class Singleton(FieldType):
    def __init__(self, value: EllipsisType | None) -> None:
        self.value = value
        self.description = repr(value)
        self.accepts = (type(value),)

    def coerce(self, value: Any) -> Any:
        if value is not self.value:
            raise self.mismatch(value)
        return value


class Boolean(FieldType):
    description = "True or False"
    accepts = (bool, np.bool_)

    def coerce(self, value: Any) -> bool:
        if not isinstance(value, self.accepts):
            raise self.mismatch(value)
        return bool(value)


class Number(FieldType):
    _KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
        int: ("an integer", (int, np.integer)),
        float: ("a number", (float, int, np.floating, np.integer)),
        complex: ("a complex number", (complex, float, int, np.number)),
    }
    _WORDS = {Min: "at least", Max: "at most", Above: "above"}

    def __init__(self, kind: type, bounds: Sequence[Bound] = ()) -> None:
        self.kind = kind
        self.bounds = tuple(bounds)
        self.description, self.accepts = self._KINDS[kind]
        if bounds:
            limits = (f"{self._WORDS[type(bound)]} {bound.limit}" for bound in bounds)
            self.description += f" that is {' and '.join(limits)}"
        self._least = max((b.limit for b in bounds if isinstance(b, Min)), default=-np.inf)
        self._greatest = min((b.limit for b in bounds if isinstance(b, Max)), default=np.inf)
        self._above = max((b.limit for b in bounds if isinstance(b, Above)), default=None)

    def coerce(self, value: Any) -> Any:
        if type(value) is not self.kind:
            if isinstance(value, bool) or not isinstance(value, self.accepts):
                raise self.mismatch(value)
            try:
                value = self.kind(value)
            except OverflowError:
                raise self.mismatch(value) from None
        if self.bounds and not (
            self._least <= value <= self._greatest and (self._above is None or value > self._above)
        ):
            raise self.mismatch(value)
        return value


class Text(FieldType):
    description = "a string"
    accepts = (str,)

    def coerce(self, value: Any) -> str:
        if not isinstance(value, str):
            raise self.mismatch(value)
        if type(value) is str and value.isascii():
            return value
        try:
            return value.encode().decode()
        except UnicodeEncodeError:
            raise SettingError(f"expected valid Unicode, found {show(value)}") from None


class Choice(FieldType):
    def __init__(self, choices: Sequence[str | int | bool | None]) -> None:
        self.choices = tuple(choices)
        self.description = " or ".join(map(repr, choices))
        self.accepts = tuple({cls for choice in choices for cls in _plain_type(choice).accepts})
        self._typed = {(type(choice), choice) for choice in choices}  # True is not 1

    def coerce(self, value: Any) -> Any:
        if isinstance(value, self.accepts):
            plain = value if type(value) is str else ANYTHING.coerce(value)
            if (type(plain), plain) in self._typed:
                return plain
        raise self.mismatch(value)


class ArrayType(FieldType):
    description = "a NumPy array of numbers"
    accepts = (np.ndarray,)

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.name not in IN_MEMORY:
            raise self.mismatch(value)
        if value.flags.owndata and not value.flags.writeable and value.dtype.isnative:
            return value
        array = np.array(value, IN_MEMORY[value.dtype.name], order="C")
        array.flags.writeable = False
        return array


class Reference(FieldType):
    may_refer = True

    def __init__(self, target: type) -> None:
        self.target = target
        self.description = with_article(target.__name__)
        self.accepts = (target,)

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, self.target):
            raise self.mismatch(value)
        return value


def coerce_key(key_type: FieldType, key: object) -> Any:
    def is_plain(part: object) -> bool:
        if isinstance(part, tuple):
            return all(map(is_plain, part))
        return isinstance(part, str | int | float | NoneType)

    try:
        plain = key_type.coerce(key)
    except SettingError as error:
        raise SettingError(f"{error} as a key") from None
    if not is_plain(plain):
        raise SettingError(f"expected strings, numbers or tuples as keys, found {show(key)}")
    return plain


class Slice(FieldType):
    description = "a slice"
    accepts = (slice,)
    may_refer = True

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, slice):
            raise self.mismatch(value)
        return ANYTHING.coerce(value)


class Anything(FieldType):
    description = "a number, string, array or layer, or a list, tuple or dict of these"
    accepts = (object,)
    may_refer = True

    def coerce(self, value: Any, depth: int = 0) -> Any:
        if value is None or value is ... or isinstance(value, Referenced):
            return value
        if not isinstance(value, list | tuple | dict | slice):
            return _plain_type(value).coerce(value)
        if depth >= MAX_VALUE_DEPTH:
            raise SettingError(f"expected at most {MAX_VALUE_DEPTH} levels of nesting, found more")
        if isinstance(value, dict):
            return {coerce_key(self, k): self.coerce(v, depth + 1) for k, v in value.items()}
        if isinstance(value, slice):
            return slice(*self.coerce([value.start, value.stop, value.step], depth))
        items = [self.coerce(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)


ANYTHING = Anything()
# From narrow to wide, so that the first to accept a value is its own type.
PLAIN_TYPES: dict[object, FieldType] = {
    str: Text(),
    bool: Boolean(),
    int: Number(int),
    float: Number(float),
    complex: Number(complex),
    np.ndarray: ArrayType(),
    NoneType: Singleton(None),
    EllipsisType: Singleton(...),
    slice: Slice(),
}


def _plain_type(value: object) -> FieldType:
    if exact := PLAIN_TYPES.get(type(value)):
        return exact
    for plain in PLAIN_TYPES.values():
        if isinstance(value, plain.accepts):
            return plain
    raise ANYTHING.mismatch(value)
