"""HDF5 files, opened only if they are whole in themselves and of a bounded size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers.interop._java.cursor import Budget

SIGNATURE = b"\x89HDF\r\n\x1a\n"

# Deflate, shuffle, Fletcher's checksum and LZF. For any other, HDF5 would look for a plug-in.
_FILTERS = (1, 2, 3, 32000)
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)


class Hdf5:
    """The arrays and attributes of a file, by path."""

    def __init__(self, file: Any, place: str) -> None:
        self._file = file
        self.place = place
        self.datasets: dict[str, Any] = {}

    def attribute(self, group: str, name: str) -> Any:
        """An attribute with its bytes decoded, or None if it or its group is missing."""
        with _reading(f"{self.place}: the attribute {name!r}"):
            if group not in self._file or name not in self._file[group].attrs:
                return None
            value = self._file[group].attrs[name]
            if isinstance(value, np.ndarray):
                return [_text(item) for item in value.ravel().tolist()]
            return _text(value)

    def names(self, group: str, name: str) -> list[str]:
        """A list of names. Keras spreads a long one over attributes with numbers."""
        names = list(self.attribute(group, name) or ())
        number = 0
        while more := self.attribute(group, f"{name}{number}"):
            names += more
            number += 1
        return names

    def array(self, path: str) -> NDArray[Any]:
        place = f"{self.place}: the array {path!r}"
        if path not in self.datasets:
            raise FormatError(f"{place} is missing")
        with _reading(place):
            dataset = self.datasets[path]
            if dataset.size and not dataset.id.get_storage_size():
                raise FormatError(f"{place} was never written")
            if dataset.dtype.itemsize == 2 and self.attribute(path, "dtype") == "bfloat16":
                bits = np.frombuffer(dataset[...].tobytes(), "<u2").astype(np.uint32)
                return (bits << 16).view(np.float32).reshape(dataset.shape)
            if dataset.dtype.kind not in "fiu" or dataset.shape is None:
                raise FormatError(f"{place}: expected numbers, found {dataset.dtype}")
            return np.asarray(dataset[...], dataset.dtype.newbyteorder("="))


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except MindLayersError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{place}: the HDF5 data is cut short or damaged: {error}") from None


@contextmanager
def open_hdf5(stream: IO[bytes], place: str, budget: Budget) -> Iterator[Hdf5]:
    try:
        import h5py
    except ImportError:
        raise SettingError(
            'reading Keras files needs the h5py package: pip install "mindlayers[keras]"'
        ) from None
    with _reading(place):
        file = h5py.File(stream, "r")
    with file:
        opened = Hdf5(file, place)
        links: list[tuple[bytes, int]] = []
        with _reading(place):
            # This lists the links without following any that could lead out of the file.
            file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
            for name, kind in links:
                if kind != h5py.h5l.TYPE_HARD:
                    raise _leads_elsewhere(place, name.decode(), "a link")
            for name, _ in links:
                if isinstance(item := file[name], h5py.Dataset):
                    _check_dataset(item, name.decode(), place, budget)
                    opened.datasets[name.decode()] = item
        yield opened


def _check_dataset(dataset: Any, path: str, place: str, budget: Budget) -> None:
    layout = dataset.id.get_create_plist()
    if layout.get_external_count() or dataset.is_virtual:
        raise _leads_elsewhere(place, path, "a reference to data")
    for index in range(layout.get_nfilters()):
        if (code := layout.get_filter(index)[0]) not in _FILTERS:
            raise FormatError(f"{place}: {path!r} needs the HDF5 plug-in {code}, which is not run")
    # A chunk is unpacked whole, even if it is larger than its array.
    elements = max(dataset.size or 0, int(np.prod(dataset.chunks or (), dtype=object)))
    budget.spend(elements * dataset.dtype.itemsize, f"{place}: the array {path!r}")


def _leads_elsewhere(place: str, path: str, what: str) -> FormatError:
    return FormatError(
        f"{place}: {path!r} is {what} that may lie in another file. Keras writes none, "
        "and none is followed"
    )
