"""JSON as Gson and Jackson write it, with checked access to its values."""

import json
import math
import reprlib
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, printable
from mindlayers.interop._common.cursor import Cursor

T = TypeVar("T")

MAX_RANK = 32
INT_MAX = 2**31 - 1
_SPELLED_NUMBERS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_brief = reprlib.Repr()
_brief.maxstring = 120
_brief.maxlevel = 2
brief = _brief.repr


def looks_like_json(head: bytes) -> bool:
    return head.decode(json.detect_encoding(head), "replace").lstrip().startswith(("{", "["))


def decode(data: bytes, place: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise FormatError(f"{place}: expected JSON in UTF-8 or UTF-16: {error}") from None


def parse(text: str, place: str) -> Any:
    """Parse JSON with the standard library, which unlike orjson takes `NaN` and `Infinity`."""
    try:
        return json.loads(text)
    except RecursionError:
        raise FormatError(f"{place}: the JSON is nested too deeply") from None
    except ValueError as error:
        start = brief(text[:40])
        raise FormatError(f"{place}: not valid JSON: {error}; the text begins {start}") from None


def flatten(value: Any, place: str) -> tuple[list[Any], tuple[int, ...]]:
    """The leaves of regularly nested lists, and their shape."""
    leaves = [value]
    shape: list[int] = []
    while leaves and type(leaves[0]) is list:
        size = len(leaves[0])
        if len(shape) == MAX_RANK:
            raise FormatError(f"{place}: expected at most {MAX_RANK} levels of lists")
        for row in leaves:
            if type(row) is not list or len(row) != size:
                raise FormatError(f"{place}: expected a list of {size} values, found {brief(row)}")
        shape.append(size)
        leaves = list(chain.from_iterable(leaves))
    return leaves, tuple(shape)


def numbers(value: Any, place: str) -> NDArray[np.float64]:
    """Nested lists of numbers as an array."""
    leaves, shape = flatten(value, place)
    if not set(map(type, leaves)) <= {int, float}:
        leaves = [_number(leaf, place) for leaf in leaves]
    try:
        return np.array(leaves, np.float64).reshape(shape)
    except OverflowError:
        raise FormatError(f"{place}: holds an integer too large for float64") from None


def from_base64(text: str, place: str) -> bytes:
    import pybase64

    try:
        return pybase64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise FormatError(f"{place}: not valid base64: {error}") from None


def _number(value: Any, place: str) -> float:
    if type(value) is str and value in _SPELLED_NUMBERS:
        return _SPELLED_NUMBERS[value]
    if type(value) is float or (type(value) is int and value.bit_length() < 1024):
        return float(value)
    raise FormatError(f"{place}: expected a number, found {brief(value)}")


def is_whole(value: Any, low: int, high: int) -> bool:
    return type(value) in (int, float) and low <= value <= high and value == int(value)


class Record:
    """A JSON object with checked getters. `null` is absent, and a key with no default is needed."""

    def __init__(self, value: Any, place: str) -> None:
        if not isinstance(value, dict):
            raise FormatError(f"{place}: expected an object, found {brief(value)}")
        self.values: dict[str, Any] = value
        self.place = place

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def at(self, key: str) -> str:
        return f"{self.place}: {printable(key[:120])}"

    def error(self, message: str) -> FormatError:
        return FormatError(f"{self.place}: {message}")

    def unexpected(self, key: str, expected: str) -> FormatError:
        found = brief(self.values.get(key))
        return FormatError(f"{self.at(key)}: expected {expected}, found {found}")

    def spelling(self, *keys: str) -> str:
        """Whichever of a key's spellings is present; else the first, for the error."""
        return next((key for key in keys if key in self), keys[0])

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise self.error(f"the key {brief(key)} is missing")
        return default if value is None else value

    def _typed(self, key: str, default: T | None, kind: type[T], expected: str) -> T:
        value = self.get(key, default)
        if not isinstance(value, kind):
            raise self.unexpected(key, expected)
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "a string")

    def items(self, key: str) -> list[Any]:
        return self._typed(key, None, list, "a list")

    def child(self, key: str, default: dict[str, Any] | None = None) -> "Record":
        return Record(self.get(key, default), self.at(key))

    def texts(self, key: str) -> list[str]:
        values = self.items(key)
        if not all(isinstance(value, str) for value in values):
            raise self.unexpected(key, "a list of strings")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        return _number(self.get(key, default), self.at(key))

    def integer(self, key: str, default: int | None = None, low: int = -INT_MAX) -> int:
        value = self.get(key, default)
        if not is_whole(value, low, INT_MAX):
            raise self.unexpected(key, f"an integer from {low} to {INT_MAX}")
        return int(value)

    def integers(
        self, key: str, length: int | None = None, default: list[int] | None = None, low: int = 0
    ) -> tuple[int, ...]:
        values = self.get(key, default)
        if not (
            isinstance(values, list)
            and length in (None, len(values))
            and all(is_whole(value, low, INT_MAX) for value in values)
        ):
            count = "" if length is None else f"{length} "
            raise self.unexpected(key, f"a list of {count}integers from {low} to {INT_MAX}")
        return tuple(map(int, values))

    def dimensions(self, key: str, low: int = 0) -> tuple[int, ...]:
        sizes = self.integers(key, low=low)
        if len(sizes) > MAX_RANK or math.prod(filter(None, sizes)) >= 2**56:
            raise self.unexpected(key, "the dimensions of an array")
        return sizes

    def choice(self, key: str, options: Mapping[Any, T], default: Any = None) -> T:
        value = self.get(key, default)
        if type(value) not in (str, int, float) or value not in options:
            raise self.unexpected(key, f"one of {', '.join(map(repr, options))}")
        return options[value]


def read_record(cursor: Cursor, expected: str, *keys: str) -> Record:
    """A whole file as a JSON object that has one of `keys`."""
    if not looks_like_json(cursor.peek(4096)):
        raise cursor.wrong_kind(expected)
    document = parse(decode(cursor.rest(), cursor.place), cursor.place)
    if not isinstance(document, dict) or not any(key in document for key in keys):
        found = brief(list(document) if isinstance(document, dict) else document)
        raise FormatError(
            f"{cursor.place}: expected {expected}, a JSON object with the key"
            f" {' or '.join(map(repr, keys))}, found {found}"
        )
    return Record(document, cursor.place)
