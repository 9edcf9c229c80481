"""MindsEye's tensors. Dimensions are listed fastest first, so the shape is their reverse."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers.interop._common.archive import Archive
from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import Record, brief, from_base64, numbers

_ELEMENTS: dict[str, np.dtype[Any]] = {
    "Double": np.dtype(">f8"),
    "Float": np.dtype(">f4"),
    "Uniform32": np.dtype(">i4"),
    "Uniform16": np.dtype(">i2"),
    "Uniform8": np.dtype("i1"),
}


class TensorReader:
    def __init__(self, file: Cursor, archive: Archive | None) -> None:
        self._file = file
        self._archive = archive

    def read(self, value: object, place: str) -> NDArray[np.float64]:
        if not isinstance(value, dict):
            return np.atleast_1d(numbers(value, place))
        record = Record(value, place)
        if "dimensions" in record:
            shape = record.dimensions("dimensions")[::-1]
            flat = numbers(record.items("data"), record.at("data"))
            if flat.size != math.prod(shape):
                raise record.error(f"expected {math.prod(shape):,} values, found {flat.size:,}")
            return flat.reshape(shape)
        if "base64" in record or "resource" not in record:
            data = from_base64(record.text("base64"), record.at("base64"))
            return _decode(self._file.over(data, "base64"), record)
        name = record.text("resource")
        if self._archive is None:
            raise record.error(f"refers to the zip entry {brief(name)}; open the whole zip")
        if name not in self._archive:
            raise record.error(f"refers to the entry {brief(name)}, which the zip does not have")
        with self._archive.open(name) as entry:
            return _decode(entry, record)


def _decode(cursor: Cursor, record: Record) -> NDArray[np.float64]:
    shape = record.dimensions(record.spelling("length", "dim"))[::-1]
    element = record.choice("precision", _ELEMENTS)
    is_quantized = element.kind == "i"
    size = 8 * is_quantized + math.prod(shape) * element.itemsize
    if cursor.left != size:
        raise record.error(
            f"expected {size:,} bytes for the dimensions {list(shape[::-1])} as"
            f" {record.text('precision')}, found {cursor.left:,}"
        )
    limits = cursor.elements(">f4", 2 * is_quantized, "the range").tolist()
    stored = cursor.elements(element, math.prod(shape), "the values").reshape(shape)
    with np.errstate(all="ignore"):
        values = stored.astype(np.float64, copy=False)
        if is_quantized:
            low, high = limits
            values *= (high - low) / 2
            values /= np.iinfo(element).max
            values += (high + low) / 2
    return values
