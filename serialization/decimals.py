"""Weights as nested lists of numbers, bit for bit. Strings stand for what a number cannot."""

import re
from itertools import chain
from typing import Any

import numpy as np
import orjson

from mindlayers._dtypes import COMPLEXES, FLOATS
from mindlayers._errors import FormatError
from mindlayers.serialization.field_types import show
from mindlayers.serialization.tensors import ON_DISK, HostArray, TensorRecord, narrow, pack, unpack
from mindlayers.serialization.values import MAX_EXACT_INTEGER

_PARTS = dict(zip(COMPLEXES, ("float32", "float64")))
_NAMED = {"nan": np.nan, "inf": np.inf, "-inf": -np.inf, "-0.0": -0.0}


def _layout(record: TensorRecord) -> tuple[str, tuple[int, ...]]:
    """A complex number is written as a pair, and a scalar in a list, as a string means base64."""
    if record.stored in _PARTS:
        return _PARTS[record.stored], (*record.shape, 2)
    return record.stored, record.shape or (1,)


def to_text(record: TensorRecord, stored: HostArray) -> bytes:
    """JSON for a flat array of stored values, one row to a line."""
    dtype, shape = _layout(record)
    if not stored.size:
        return b"[]"
    words = _words(stored.view(ON_DISK[dtype]), dtype)
    for depth, length in reversed(list(enumerate(shape))):
        separator = b", " if depth == len(shape) - 1 else b",\n" + b" " * (depth + 3)
        words = [
            b"[%b]" % separator.join(words[i : i + length]) for i in range(0, len(words), length)
        ]
    return (b"\n  " if len(shape) > 1 else b"") + words[0]


def _words(stored: HostArray, dtype: str) -> list[bytes]:
    values = unpack(stored, dtype)
    if dtype not in FLOATS:
        whole = [v if abs(v) <= MAX_EXACT_INTEGER else str(v) for v in values.tolist()]
        return orjson.dumps(whole)[1:-1].split(b",")
    special = ~np.isfinite(values) | ((values == 0) & np.signbit(values))
    plain = np.where(special, 0, values).astype("f8" if dtype == "float64" else "f4")
    text = orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
    words = text[1:-1].split(b",")
    # Readers round twice, through a double, and that moves a very few short decimals.
    for index in np.flatnonzero(narrow(np.array(orjson.loads(text)), dtype) != plain):
        words[index] = repr(float(plain[index])).encode()
    names = {_bits(name, dtype): name for name in _NAMED}
    bits = stored.view(f"<u{stored.itemsize}")
    for index in np.flatnonzero(special):
        pattern = int(bits[index])
        words[index] = orjson.dumps(names.get(pattern) or f"nan:{pattern:x}")
    return words


def _bits(word: str, dtype: str) -> int:
    size = ON_DISK[dtype].itemsize
    if word in _NAMED:
        return int(pack(narrow(np.array([_NAMED[word]]), dtype), dtype).view(f"<u{size}")[0])
    if re.fullmatch(f"nan:[0-9a-f]{{{2 * size}}}", word):
        bits = int(word[4:], 16)
        if bits % 2 ** (8 * size - 1) > _bits("inf", dtype):
            return bits
    raise FormatError(f'expected a number, "nan", "inf", "-inf" or "-0.0", found {show(word)}')


def from_json(record: TensorRecord, json: Any) -> HostArray:
    """The flat array of stored values."""
    dtype, shape = _layout(record)
    items = [json]
    for axis, length in enumerate(shape if record.size else (0,)):
        for item in items:
            if type(item) is not list or len(item) != length:
                found = f"{len(item)} items" if type(item) is list else show(item)
                raise FormatError(
                    f"expected {length} items along axis {axis} of shape {shape}, found {found}"
                )
        items = list(chain.from_iterable(items))
    allowed = {bool} if dtype == "bool" else {int, float, str}
    if not set(map(type, items)) <= allowed:
        wrong = next(item for item in items if type(item) not in allowed)
        raise FormatError(f"expected values of type {dtype}, found {show(wrong)}")
    if dtype == "bool":
        return np.array(items, bool)
    stored = _floats(items, dtype) if dtype in FLOATS else _integers(items, dtype)
    return stored.view(ON_DISK[record.stored])


def _floats(items: list[Any], dtype: str) -> HostArray:
    words = {index: item for index, item in enumerate(items) if type(item) is str}
    for index in words:
        items[index] = 0
    # The parser keeps the sign of -0.0 but not of -0, which are one number. Adding 0 drops it.
    values = narrow(np.array(items, np.float64) + 0.0, dtype)
    if np.isinf(values).any():
        raise FormatError(
            f"expected values that {dtype} can hold, found {items[np.isinf(values).argmax()]}"
        )
    stored = pack(values, dtype)
    patterns = {word: _bits(word, dtype) for word in set(words.values())}
    stored.view(f"<u{stored.itemsize}")[list(words)] = [patterns[word] for word in words.values()]
    return stored


def _integers(items: list[Any], dtype: str) -> HostArray:
    bounds = np.iinfo(dtype)
    least, greatest = bounds.min, bounds.max
    for index, item in enumerate(items):
        if (type(item) is str and re.fullmatch("-?[0-9]{1,20}", item)) or (
            type(item) is float and item.is_integer() and abs(item) <= MAX_EXACT_INTEGER
        ):
            items[index] = item = int(item)
        if type(item) is not int or not least <= item <= greatest:
            raise FormatError(f"expected integers that {dtype} can hold, found {show(item)}")
    return np.array(items, ON_DISK[dtype])
