"""The arrays and attributes of an HDF5 file, as `hdf5_reader.py` unpacks them."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, SettingError, printable
from mindlayers.interop._common.cursor import Budget
from mindlayers.interop._keras import hdf5_reader

SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass
class Hdf5:
    place: str
    attributes: dict[str, dict[str, Any]]  # by path, those that Keras's files are read by
    datasets: dict[str, NDArray[Any] | str]  # by path: an array, or what is wrong with it

    def attribute(self, group: str, name: str) -> Any:
        return self.attributes.get(group, {}).get(name)

    def names(self, group: str, name: str) -> list[str]:
        """A list of names. Keras spreads a long one over attributes with numbers."""
        names = list(self.attribute(group, name) or ())
        number = 0
        while more := self.attribute(group, f"{name}{number}"):
            names += more
            number += 1
        return names

    def array(self, path: str) -> NDArray[Any]:
        found = self.datasets.get(path, "is missing")
        if isinstance(found, str):
            raise FormatError(f"{self.place}: the array {path!r} {printable(found)}")
        return found


def read_hdf5(data: bytes, place: str, budget: Budget) -> Hdf5:
    if importlib.util.find_spec("h5py") is None:
        raise SettingError(
            'reading Keras files needs the h5py package: pip install "mindlayers[keras]"'
        )
    done = subprocess.run(
        [sys.executable, "-P", hdf5_reader.__file__, str(budget.left)],
        input=data,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
    )
    if done.returncode:
        raise FormatError(
            f"{place}: the HDF5 data is damaged: the library crashed on it or did not finish "
            f"(exit status {done.returncode})"
        )
    offset = done.stdout.index(b"\n") + 1
    header = json.loads(done.stdout[:offset])
    if "error" in header:
        raise FormatError(f"{place}: {printable(header['error'])}")
    budget.spend(header["size"], place)
    datasets = header["arrays"]
    for path, entry in datasets.items():
        if not isinstance(entry, str):
            dtype, shape = entry
            flat = np.frombuffer(done.stdout, dtype, math.prod(shape), offset)
            datasets[path], offset = flat.reshape(shape), offset + flat.nbytes
    return Hdf5(place, header["attributes"], datasets)
