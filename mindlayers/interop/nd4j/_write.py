"""Checking what is to be written, and choosing its form."""

import os
from collections.abc import Iterable
from typing import IO, Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindlayers._dtypes import FLOATS, dtype_of
from mindlayers._errors import InputError, SettingError
from mindlayers.interop._common.records import MAX_RANK
from mindlayers.interop.nd4j import _to_json
from mindlayers.interop.nd4j._buffer import buffer_chunks
from mindlayers.interop.nd4j._codecs import Codec
from mindlayers.interop.nd4j._layout import BY_DTYPE, OLD_ORDINALS, ORDINALS, Mode, Order, Stored
from mindlayers.interop.nd4j._stream import stream_chunks
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.sinks import buffered
from mindlayers.serialization.sources import name_of, path_of

Form: TypeAlias = Literal["stream", "buffer", "base64", "text", "list", "dump", "txt"]

_DECIMAL_FORMS = {
    "text": _to_json.text_form,
    "list": _to_json.list_form,
    "dump": _to_json.dump_form,
    "txt": _to_json.txt_form,
}


def write(
    array: ArrayLike,
    path: str | os.PathLike[str] | IO[bytes],
    *,
    form: Form = "stream",
    order: Order | None = None,
    codec: Codec | None = None,
    mode: Mode | None = None,
) -> None:
    """Write an array for ND4J, to a path or a binary file. A failure leaves any old file whole.

    `form` is the `"stream"` of `Nd4j.write`, the `"buffer"` of `BinarySerde`, one of the JSON
    forms `"base64"`, `"text"`, `"list"` and `"dump"`, or the `"txt"` of `Nd4j.writeTxt`.

    `order` is `"c"` for row-major or `"f"` for column-major. By default an array keeps its own
    order, and a view gets `"c"`. `codec` compresses the values with `"gzip"` or `"float16"`. `mode`
    chooses which generation of ND4J to write for; the default is the newest that has the codec.

    >>> import io
    >>> file = io.BytesIO()
    >>> write(np.array([[1, 2]], np.float32), file, form="text")
    >>> file.getvalue()
    b'{"dataType": "FLOAT", "shape": [1, 2], "data": [1.0, 2.0]}'
    """
    _check_choice("form", form, get_args(Form))
    _check_choice("order", order, (None, *get_args(Order)))
    _check_choice("codec", codec, (None, *get_args(Codec)))
    _check_choice("mode", mode, (None, *get_args(Mode)))
    stored = _stored(array, order)
    name = stored.element.name
    chunks: Iterable[bytes]
    if form in _DECIMAL_FORMS:
        if codec or mode:
            raise SettingError(f"the {form!r} form has no codec or mode; 'base64' has both")
        if form == "text" and ORDINALS.index(name) > ORDINALS.index("COMPRESSED"):
            raise InputError(f"ND4J's text form cannot hold {name}; use form='base64'")
        if form != "text" and not _fits_doubles(stored.flat):
            raise InputError(
                f"the {form!r} form holds doubles, which would round some of these integers; "
                "use form='base64'"
            )
        chunks = [_DECIMAL_FORMS[form](stored).encode()]
    else:
        mode = mode or ("LONG_SHAPE" if codec == "float16" else "MIXED_DATA_TYPES")
        if codec == "float16" and stored.element.dtype not in FLOATS:
            raise InputError(f"the float16 codec takes floats, found {stored.element.dtype}")
        if mode != "MIXED_DATA_TYPES" and name not in OLD_ORDINALS:
            raise InputError(f"the releases of ND4J that wrote {mode} have no type {name}")
        chunks = (buffer_chunks if form == "buffer" else stream_chunks)(stored, mode, codec)
        if form == "base64":
            chunks = [_to_json.base64_form(chunks).encode()]
    _write_chunks(chunks, path)


def _fits_doubles(flat: NDArray[Any]) -> bool:
    if flat.dtype.kind not in "iu":
        return True
    large = flat[np.abs(flat.astype(np.float64)) >= 2**53]
    return all(float(value) == value for value in large.tolist())


def _write_chunks(chunks: Iterable[bytes], path: str | os.PathLike[str] | IO[bytes]) -> None:
    name = path_of(path)
    opened = atomic_write(name) if name else buffered(path.write)  # type: ignore[union-attr]
    with naming_file(name_of(path), "written"), opened as file:
        file.writelines(chunks)


def _check_choice(name: str, value: object, options: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in options:
        expected = ", ".join(map(repr, options))
        raise SettingError(f"{name}: expected one of {expected}, found {value!r}")


def _stored(value: ArrayLike, order: Order | None) -> Stored:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected an array: {error}") from None
    dtype = dtype_of(array)
    if dtype not in BY_DTYPE:
        raise InputError(f"expected an array of real numbers, found {dtype}")
    if array.ndim > MAX_RANK:
        raise InputError(f"expected at most {MAX_RANK} axes, found {array.ndim}")
    order = order or ("f" if array.flags.fnc and array.base is None else "c")
    flat = array.ravel("C" if order == "c" else "F")
    return Stored(flat, BY_DTYPE[dtype], array.shape, order)
