"""Writing ND4J's JSON forms and the text of `Nd4j.writeTxt`, with numbers as Java prints them."""

import base64
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers.interop.nd4j._layout import Stored


def base64_form(stream: Iterable[bytes]) -> str:
    lines = base64.encodebytes(b"".join(stream)).decode("ascii").replace("\n", "\r\n")
    return json.dumps({"array": lines})


def text_form(stored: Stored) -> str:
    flat = stored.array.ravel()
    if flat.dtype.kind == "f":
        data = _java_list(flat.astype(np.promote_types(flat.dtype, np.float32)))
    else:
        data = str([int(value) for value in flat.tolist()])
    return f'{{"dataType": "{stored.element.name}", "shape": {list(stored.shape)}, "data": {data}}}'


def list_form(stored: Stored) -> str:
    return _java_list(stored.flat.astype(np.float64))


def dump_form(stored: Stored) -> str:
    fields = {
        "shapeField": stored.shape,
        "strideField": stored.strides,
        "offsetField": 0,
        "typeField": "real",
        "rankField": len(stored.shape),
        "numElements": stored.flat.size,
        "orderingField": stored.order,
    }
    return f'{{"dataBuffer": {list_form(stored)}, {json.dumps(fields)[1:]}'


def txt_form(stored: Stored) -> str:
    body = _txt_block(stored.array.astype(np.float64), depth=1)
    return (
        f'{{\n"filefrom": "dl4j",\n"ordering": "{stored.order}",\n'
        f'"shape":\t{list(stored.shape)},\n"data":\n{body}\n}}\n'
    )


def _java_list(flat: NDArray[Any]) -> str:
    return f"[{', '.join(map(_java_number, flat))}]"


def _java_number(value: np.floating[Any]) -> str:
    if not math.isfinite(value):
        return f'"{json.dumps(float(value))}"'
    if value == 0 or 1e-3 <= abs(value) < 1e7:
        return np.format_float_positional(value, trim="0")
    digits, exponent = np.format_float_scientific(value, trim="0").split("e")
    return f"{digits}E{int(exponent)}"


def _txt_block(block: NDArray[np.float64], depth: int) -> str:
    if block.ndim == 0:
        return _txt_number(float(block))
    if block.ndim == 1:
        width = 25 if block.size > 1 else 0
        return f"[{','.join(_txt_number(value).rjust(width) for value in block.tolist())}]"
    if not block.size:
        return "[]"
    joint = ", " + "\n" * (block.ndim - 1) + " " * depth
    return f"[{joint.join(_txt_block(part, depth + 1) for part in block)}]"


def _txt_number(value: float) -> str:
    if not math.isfinite(value):
        return json.dumps(value).replace("Infinity", "∞")
    if value == 0:
        return "0"
    digits, exponent = np.format_float_scientific(abs(value), trim="0").split("e")
    return f"{'-' if value < 0 else ''}{digits.ljust(20, '0')}E{int(exponent)}"
