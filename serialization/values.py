"""Settings as JSON that survives any formatter.

Reading needs no types: a tag such as `{"$tuple": [...]}` marks whatever JSON would lose. Writing
leaves a tag out where the field's type restores the same value from the plain form.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mindlayers._errors import FormatError
from mindlayers.serialization import limits
from mindlayers.serialization.compound_types import Either, Fixed, Keyed, Repeated
from mindlayers.serialization.field_types import (
    ANYTHING,
    FieldType,
    Number,
    show,
)

MAX_EXACT_INTEGER = 2**53 - 1  # beyond it, JavaScript and jq round
ORDER = "$order"
TENSOR_TAGS = ("$parameter", "$tensor", "$constant", "$array")
# Python's own parsers take more, and what one release accepts every later one must.
FLOAT_PATTERN = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?|-?inf|nan(:[7f]ff(?!0{13})[0-9a-f]{13})?"
INT_PATTERN = "-?0x[0-9a-f]+"
_QUIET_NAN = "7ff8000000000000"
_UNCHANGED = frozenset({str, bool, type(None)})

# Gives the JSON that stands for anything but plain data, such as an array or a layer, or raises.
Refer = Callable[[Any], Any]
# For each further tag, a function from the tag's JSON to the object.
Resolvers = Mapping[str, Callable[[Any], Any]]


def encode(value: Any, declared: FieldType, refer: Refer) -> Any:
    """The JSON for a value that `declared.coerce` gave."""
    kind = type(value)
    if kind in _UNCHANGED:
        return value
    if kind is int:
        return value if abs(value) <= MAX_EXACT_INTEGER else {"$int": hex(_bounded(value))}
    if isinstance(declared, Either):
        candidates = declared.candidates(kind)
        if kind is float and candidates:
            candidates = declared.candidates(int)  # which is how a whole one is read
        declared = candidates[0] if len(candidates) == 1 else ANYTHING
    if kind is float:
        return _encode_float(value, isinstance(declared, Number))
    if kind is list or kind is tuple:
        if isinstance(declared, Fixed):
            return [encode(item, of, refer) for item, of in zip(value, declared.items)]
        if isinstance(declared, Repeated):
            return [encode(item, declared.item, refer) for item in value]
        items = [encode(item, ANYTHING, refer) for item in value]
        return items if kind is list else {"$tuple": items}
    if kind is dict:
        return _encode_dict(
            value, declared.item if isinstance(declared, Keyed) else ANYTHING, refer
        )
    if kind is complex:
        return {"$complex": [_encode_float(part, True) for part in (value.real, value.imag)]}
    if kind is slice:
        return {"$slice": encode([value.start, value.stop, value.step], ANYTHING, refer)}
    if value is ...:
        return {"$ellipsis": None}
    if isinstance(value, np.number | np.bool_):
        return encode(ANYTHING.coerce(value), ANYTHING, refer)
    return refer(value)


def _bounded(value: int) -> int:
    limits.check_limit(value.bit_length(), limits.INTEGER_BITS, "bits in an integer")
    return value


def _encode_float(value: float, declared: bool) -> Any:
    if math.isnan(value):
        bits = struct.pack(">d", value).hex()
        return {"$float": "nan" if bits == _QUIET_NAN else f"nan:{bits}"}
    lost_as_a_number = math.isinf(value) or (value == 0 and math.copysign(1, value) < 0)
    if lost_as_a_number or (not declared and type(by_content(value)) is int):
        return {"$float": repr(value)}
    return value


def _encode_dict(value: dict[Any, Any], item_type: FieldType, refer: Refer) -> Any:
    items = {key: encode(item, item_type, refer) for key, item in value.items()}
    if not all(type(key) is str and not key.startswith("$") for key in items):
        return {"$dict": [[encode(key, ANYTHING, refer), item] for key, item in items.items()]}
    keys = list(items)
    if keys != sorted(keys):
        items[ORDER] = keys
    return items


def by_content(number: float) -> float:
    """A JSON number whatever its spelling: an int if it is whole and exact, otherwise a float."""
    if abs(number) > MAX_EXACT_INTEGER:
        return float(number)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def decode(value: Any, resolvers: Resolvers) -> Any:
    """The object that parsed JSON stands for. Its depth must have been checked."""
    kind = type(value)
    if kind in _UNCHANGED:
        return value
    if kind is list:
        return [decode(item, resolvers) for item in value]
    if kind is not dict:
        return by_content(value)
    if len(value) == 1:
        ((tag, content),) = value.items()
        if tag in resolvers:
            return resolvers[tag](content)
        if tag in _TAGS:
            return _decode_tag(tag, decode(content, resolvers))
    return {key: decode(value[key], resolvers) for key in _checked_keys(value)}


def _checked_keys(value: dict[str, Any]) -> list[str]:
    for key in value:
        if key.startswith("$") and key != ORDER:
            raise FormatError(f"expected a known tag alone in its object, found {show(key)}")
    order = value.get(ORDER, [])
    if type(order) is not list or not all(type(key) is str for key in order):
        raise FormatError(f"expected a list of keys in {ORDER!r}, found {show(order)}")
    return _ordered_keys(value)


def _ordered_keys(value: dict[str, Any]) -> list[str]:
    order = value.get(ORDER)
    first = [key for key in order if type(key) is str] if type(order) is list else []
    return [key for key in dict.fromkeys(first + sorted(value)) if key in value and key != ORDER]


def _decode_tag(tag: str, content: Any) -> Any:
    content_type, build = _TAGS[tag]
    try:
        if type(content) is content_type:
            return build(content)
    except (ValueError, TypeError, OverflowError):
        pass
    raise FormatError(f"expected a valid {tag!r}, found {show(content)}")


def _parse_float(text: str) -> float:
    if not re.fullmatch(FLOAT_PATTERN, text):
        raise ValueError
    if not text.startswith("nan"):
        return float(text)
    value: float = struct.unpack(">d", bytes.fromhex(text[4:] or _QUIET_NAN))[0]
    return value


def _parse_int(text: str) -> int:
    if not re.fullmatch(INT_PATTERN, text):
        raise ValueError
    return _bounded(int(text, 16))


def _parse_complex(parts: list[Any]) -> complex:
    real, imaginary = parts
    if not {type(real), type(imaginary)} <= {int, float}:
        raise TypeError
    return complex(real, imaginary)


def _parse_dict(pairs: list[Any]) -> dict[Any, Any]:
    items = dict(pairs)
    if len(items) < len(pairs) or not all(type(pair) is list for pair in pairs):
        raise ValueError
    return items


def _parse_slice(parts: list[Any]) -> slice:
    start, stop, step = parts
    return slice(start, stop, step)


_TAGS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "$float": (str, _parse_float),
    "$int": (str, _parse_int),
    "$complex": (list, _parse_complex),
    "$tuple": (list, tuple),
    "$dict": (list, _parse_dict),
    "$slice": (list, _parse_slice),
    "$ellipsis": (type(None), lambda _: ...),
}


def find_tags(value: Any, found: Mapping[str, list[Any]]) -> None:
    """Append the content of each tag in parsed JSON to that tag's list in `found`."""
    if type(value) is dict:
        for key, item in value.items():
            if key in found:
                found[key].append(item)
            elif type(item) is dict or type(item) is list:
                find_tags(item, found)
    elif type(value) is list:
        for item in value:
            if type(item) is dict or type(item) is list:
                find_tags(item, found)


def readable(value: Any) -> Any:
    """Parsed JSON for a report: dicts in order, and no tags that only keep Python's types."""
    if type(value) is list:
        return list(map(readable, value))
    if type(value) is not dict:
        return value
    match value:
        case {"$tuple": list(items)}:
            return readable(items)
        case {"$float": str(text)} if re.fullmatch(r"-?[0-9]{1,17}\.0", text):
            return float(text)
    return {key: readable(value[key]) for key in _ordered_keys(value)}


def tagged(value: Any, *tags: str) -> list[str]:
    """The names that parsed JSON holds under any of `tags`, each once."""
    found: list[Any] = []
    find_tags(value, dict.fromkeys(tags, found))
    return list(dict.fromkeys(name for name in found if type(name) is str))
