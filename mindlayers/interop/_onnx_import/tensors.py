"""Decoding stored tensors, whether inside the model or in files beside it."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, helper

from mindlayers._dtypes import IN_MEMORY, stored_size
from mindlayers._errors import FormatError
from mindlayers.interop._onnx_import.model import NIBBLES, Known, dtype_named

_FIELD_TYPES = {
    "float_data": "<f4",
    "double_data": "<f8",
    "int32_data": "<i4",
    "int64_data": "<i8",
    "uint64_data": "<u8",
}


def decode(
    tensor: TensorProto | SparseTensorProto,
    model_path: Path | None,
    raw: NDArray[Any] | None = None,
) -> Known:
    """`raw` is the tensor's raw data, where that was lifted out of it."""
    if isinstance(tensor, SparseTensorProto):
        return _densified(tensor, model_path)
    has_4_bits, shape = tensor.data_type in NIBBLES, tuple(tensor.dims)
    dtype, count = NIBBLES.get(tensor.data_type) or dtype_named(tensor.data_type), math.prod(shape)
    size = (count + 1) // 2 if has_4_bits else count * stored_size(dtype)
    try:
        if min(shape, default=0) < 0:
            raise FormatError(f"expected sizes from 0, found the shape {shape}")
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = _external_bytes(tensor, size, model_path)
        elif raw is None and tensor.HasField("raw_data"):
            raw = np.frombuffer(tensor.raw_data, np.uint8)
        elif raw is None:
            raw = _listed_bytes(tensor, dtype)
        values = _from_bytes(raw, size, dtype)
        if has_4_bits:  # shifting a signed byte to the right keeps its sign
            values = np.stack([values << 4 >> 4, values >> 4], -1).reshape(-1)[:count]
        return Known(values.reshape(shape), dtype, str(tensor.name), has_4_bits=has_4_bits)
    except ValueError as error:
        raise FormatError(f"tensor {tensor.name!r}: {error}") from None


def _listed_bytes(tensor: TensorProto, dtype: str) -> NDArray[Any]:
    """Values that are stored one by one. onnx 1.17 itself misreads bfloat16 and complex ones."""
    field = helper.tensor_dtype_to_field(tensor.data_type)
    values = np.array(getattr(tensor, field), _FIELD_TYPES[field])
    if values.dtype.kind != "f":  # narrow integers, and the bits of 16-bit floats
        values = values.astype(f"<u{stored_size(dtype)}", copy=False)
    return values.view(np.uint8)


def _from_bytes(data: NDArray[Any], size: int, dtype: str) -> NDArray[Any]:
    if len(data) != size:
        raise FormatError(f"expected {size:,} bytes for its shape, found {len(data):,}")
    if dtype == "bfloat16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype == "bool":
        return data.astype(bool)
    return data.view(IN_MEMORY[dtype].newbyteorder("<")).astype(IN_MEMORY[dtype], copy=False)


def _external_bytes(tensor: TensorProto, size: int, model_path: Path | None) -> NDArray[Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    if model_path is None:
        raise FormatError(
            f"its data is in the external file {location!r}, and a ModelProto has no folder; "
            "pass the model's path instead"
        )
    offset, length = entries.get("offset") or "0", entries.get("length") or str(size)
    if not re.fullmatch(r"[0-9]{1,20}", str(offset)) or length != str(size):
        raise FormatError(
            f"expected an offset from 0 and a length of {size} in the external file "
            f"{location!r}, found {offset!r} and {length!r}"
        )
    path = _beside(model_path, location)
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"expected the external data {location!r} to be a regular file")
        end, found = int(offset) + size, path.stat().st_size
        if found < end:
            raise FormatError(
                f"the external file {location!r} is cut short: "
                f"expected {end:,} bytes or more, found {found:,}"
            )
        return np.fromfile(path, np.uint8, size, offset=int(offset))
    except FileNotFoundError:
        raise FormatError(
            f"the external file {location!r} is missing; it belongs in the model's folder"
        ) from None
    except OSError as error:
        raise FormatError(f"cannot read the external file {location!r}: {error.strerror}") from None


def _beside(model_path: Path, location: str) -> Path:
    """The file that `location` names, which has to lie in the model's folder.

    A model hub's cache links both files into one other folder, so the folder that the model really
    lies in counts too, for links only.
    """
    folder = Path(os.path.realpath(model_path.parent))
    written = Path(os.path.normpath(folder / location.replace("\\", "/")))
    real = Path(os.path.realpath(written))
    homes = folder, Path(os.path.realpath(model_path)).parent
    if not written.is_relative_to(folder) or not any(map(real.is_relative_to, homes)):
        raise FormatError(f"the external file {location!r} lies outside the model's folder")
    return real


def _densified(sparse: SparseTensorProto, model_path: Path | None) -> Known:
    values, places = decode(sparse.values, model_path), decode(sparse.indices, model_path).array
    try:
        dense = np.zeros(tuple(sparse.dims), values.array.dtype)
        if places.ndim == 1:
            dense.reshape(-1)[places] = values.array
        else:
            dense[tuple(places.T)] = values.array
    except (IndexError, MemoryError, ValueError) as error:
        raise FormatError(f"sparse tensor {values.name!r}: {error}") from None
    return Known(dense, values.dtype, values.name)
