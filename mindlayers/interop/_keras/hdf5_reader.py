"""A program that unpacks an HDF5 file, from standard input to standard output.

The HDF5 library can crash or loop for ever on a damaged file, so it runs in a process of its own.
The output is one line of JSON, followed by the bytes of the arrays that it lists. The one argument
is the most that they may add up to. To start quickly, this imports nothing of mindlayers.
"""

import faulthandler
import io
import json
import math
import signal
import sys
from typing import Any

import numpy as np

_ATTRIBUTES = ("model_config", "keras_version", "backend", "layer_names", "weight_names")
# Deflate, shuffle, Fletcher's checksum and LZF. For any other, HDF5 would look for a plug-in.
_FILTERS = (1, 2, 3, 32000)
_ELSEWHERE = "may lead to another file. Keras writes no such thing, and it is not followed"


class Refusal(Exception):
    """The file is sound, but is not to be read."""


def _limit_time(size: int) -> None:
    seconds = 3 + size / 5e6
    if hasattr(signal, "setitimer"):  # This counts work, so a busy machine does not reach it.
        signal.setitimer(signal.ITIMER_PROF, seconds)
    else:
        faulthandler.dump_traceback_later(5 * seconds, exit=True)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value.ravel().tolist()]
    return value.decode() if isinstance(value, bytes) else str(value)


def _checked_size(dataset: Any, path: str) -> int:
    """The bytes that reading an array takes. A chunk is unpacked whole, however large it is."""
    layout = dataset.id.get_create_plist()
    if layout.get_external_count() or dataset.is_virtual:
        raise Refusal(f"the array {path!r} {_ELSEWHERE}")
    for index in range(layout.get_nfilters()):
        if (code := layout.get_filter(index)[0]) not in _FILTERS:
            raise Refusal(f"the array {path!r} needs the HDF5 plug-in {code}, which is not run")
    return int(max(dataset.size or 0, math.prod(dataset.chunks or ())) * dataset.dtype.itemsize)


def _values(dataset: Any) -> Any:
    """An array, or else what is wrong with it. That matters only if a layer needs the array."""
    if dataset.size and not dataset.id.get_storage_size():
        return "was never written"
    if dataset.dtype.itemsize == 2 and _plain(dataset.attrs.get("dtype")) == "bfloat16":
        bits = np.frombuffer(dataset[...].tobytes(), "<u2").astype(np.uint32)
        return (bits << 16).view(np.float32).reshape(dataset.shape)
    if dataset.dtype.kind not in "fiu" or dataset.shape is None:
        return f"holds {dataset.dtype}, where we expected numbers"
    return np.asarray(dataset[...], dataset.dtype.newbyteorder("="), order="C")


def _unpack(data: bytes, max_bytes: int) -> tuple[dict[str, Any], list[Any]]:
    import h5py

    _limit_time(len(data))
    file = h5py.File(io.BytesIO(data), "r")
    links: list[tuple[str, int]] = []
    # This lists the links without following any that could lead out of the file.
    file.id.links.visit(lambda name, link: links.append((name.decode(), link.type)), info=True)
    for path, kind in links:
        if kind != h5py.h5l.TYPE_HARD:
            raise Refusal(f"the link {path!r} {_ELSEWHERE}")
    items = {"/": file, **{path: file[path] for path, _ in links}}
    datasets = {path: item for path, item in items.items() if isinstance(item, h5py.Dataset)}
    size = sum(_checked_size(dataset, path) for path, dataset in datasets.items())
    if size > max_bytes:
        return {"size": size}, []
    _limit_time(len(data) + size)
    attributes = {
        path: {key: _plain(item.attrs[key]) for key in item.attrs if key.startswith(_ATTRIBUTES)}
        for path, item in items.items()
    }
    found = {
        path: _values(dataset)
        for path, dataset in datasets.items()
        if not path.startswith("optimizer")
    }
    listing = {p: v if isinstance(v, str) else [v.dtype.str, v.shape] for p, v in found.items()}
    arrays = [values for values in found.values() if not isinstance(values, str)]
    return {"size": size, "attributes": attributes, "arrays": listing}, arrays


def main() -> None:
    header: dict[str, Any]
    try:
        header, arrays = _unpack(sys.stdin.buffer.read(), int(sys.argv[1]))
    except (Refusal, ImportError) as error:
        header, arrays = {"error": str(error)}, []
    except Exception as error:  # h5py has no error class of its own
        header, arrays = {"error": f"the HDF5 data is cut short or damaged: {error}"}, []
    sys.stdout.buffer.write(json.dumps(header).encode() + b"\n")
    for array in arrays:
        sys.stdout.buffer.write(array.tobytes())


if __name__ == "__main__":
    main()
