"""Reading ND4J's JSON forms and the text of `Nd4j.writeTxt`."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._dtypes import FLOATS, IN_MEMORY
from mindlayers._errors import FormatError
from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import (
    Record,
    brief,
    decode,
    flatten,
    from_base64,
    is_whole,
    numbers,
    parse,
)
from mindlayers.interop.nd4j._layout import TYPES, Layout
from mindlayers.interop.nd4j._stream import read_stream

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_OLD_TXT_KEY = re.compile(r'"(filefrom|ordering|shape|data):"')
_DTYPES = {name: element.dtype for name, element in TYPES.items()} | {"UTF8": "str"}


def parse_document(cursor: Cursor) -> Any:
    text = decode(cursor.rest(), cursor.place)
    if '"filefrom' in text[:64]:  # writeTxt is only nearly JSON
        text = _OLD_TXT_KEY.sub(r'"\1":', text).replace("∞", "Infinity")
    return parse(text, cursor.place)


def is_array(value: Any) -> bool:
    """Whether a JSON value looks like one of the forms."""
    if isinstance(value, list):
        return not value or type(value[0]) in (int, float) or value[0] in _NOT_FINITE
    return isinstance(value, dict) and (
        isinstance(value.get("array"), str)
        or "dataBuffer" in value
        or "filefrom" in value
        or {"dataType", "data"} <= value.keys()
    )


def find_arrays(document: Any) -> dict[str, Any]:
    """The arrays that Jackson embedded in a larger document, by dotted path."""
    found = {}
    pending: list[tuple[str, Any]] = [("", document)]
    while pending:
        path, value = pending.pop()
        if is_array(value):
            found[path] = value
        elif isinstance(value, dict | list):
            children = list(value.items() if isinstance(value, dict) else enumerate(value))
            prefix = f"{path}." if path else ""
            pending += [
                (f"{prefix}{key}", child)
                for key, child in reversed(children)
                if isinstance(child, dict | list)
            ]
    return found


def read_value(value: Any, cursor: Cursor, path: str) -> NDArray[Any]:
    """Decode one of the forms. `cursor` is the document's, and `path` leads to the value."""
    place = f"{cursor.place}: {brief(path)}" if path else cursor.place
    if isinstance(value, list):
        return numbers(value, place)
    record = Record(value, place)
    if "array" in record:
        data = from_base64(record.text("array"), record.at("array"))
        inner = cursor.over(data, brief(f"{path}.array".lstrip(".")))
        array = read_stream(inner)
        inner.finish("the array")
        return array
    if "dataBuffer" in record:
        record.choice("typeField", {"real": None}, "real")
        shape = record.dimensions("shapeField")
        strides = record.integers("strideField", len(shape))
        flat = numbers(record.items("dataBuffer"), record.at("dataBuffer")).ravel()
        return Layout(shape, strides, record.integer("offsetField", 0)).arrange(flat, place)
    shape = record.dimensions("shape")
    dtype = "float64" if "filefrom" in record else record.choice("dataType", _DTYPES)
    flat = _elements(record.get("data"), dtype, record.at("data"))
    if not shape and not flat.size:
        return flat
    if flat.size != math.prod(shape):
        raise record.error(f"the shape {shape} needs {math.prod(shape)} values, found {flat.size}")
    return flat.reshape(shape)


def _elements(data: Any, dtype: str, place: str) -> NDArray[Any]:
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            return numbers(data, place).ravel().astype(IN_MEMORY[dtype], copy=False)
    leaves, _ = flatten(data, place)
    if dtype == "str":
        wrong = [leaf for leaf in leaves if type(leaf) is not str]
    elif dtype == "bool":
        wrong = [leaf for leaf in leaves if leaf not in (0, 1)]
    else:
        limits = np.iinfo(dtype)
        wrong = [leaf for leaf in leaves if not is_whole(leaf, limits.min, limits.max)]
    if wrong:
        raise FormatError(f"{place}: expected a value of type {dtype}, found {brief(wrong[0])}")
    return np.array(leaves, object if dtype == "str" else dtype)
