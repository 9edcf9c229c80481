"""Loads the C library, and tests that it reads NumPy's arrays rightly."""

import ctypes
import os
from functools import cache
from typing import NamedTuple

import numpy as np

from mindlayers._backends.native import files
from mindlayers._errors import InputError, SettingError

# How a run ends. engine.h has the same numbers.
DONE, DONE_IN_OTHER_ORDER, PAUSED, DECLINED, NO_MEMORY = range(5)
MOST_AXES = 8

_INSTRUCTION_SETS = "baseline", "avx2", "avx512", "avx512vnni"
_REINSTALL = "Install GCC or Clang, and then install mindlayers again with pip's --no-cache-dir"
_REBUILD = "Run: python -m mindlayers._backends.native.build"


class Declined(InputError):
    """The engine does not take this call, so NumPy has to. Users never see this error."""


class Unavailable(NamedTuple):
    reason: str
    remedy: str


class Library:
    """The library's functions. ctypes lets go of Python's lock while any of them runs."""

    def __init__(self, loaded: ctypes.CDLL, widest: int) -> None:
        word, memory = ctypes.c_int64, ctypes.c_void_p
        loaded.ml_instructions.restype = loaded.ml_choose.restype = ctypes.c_char_p
        loaded.ml_axis_order.restype = word
        loaded.ml_release_prepared.argtypes = [memory]
        loaded.ml_start(*map(word, (object.__basicsize__, id(None), id(np.ndarray))))
        self.instruction_set: str = loaded.ml_choose(widest).decode()
        names = loaded.ml_instructions().decode().split()
        self.codes = {name: code for code, name in enumerate(names)}
        self.call, self.run, self.abandon = loaded.ml_call, loaded.ml_run, loaded.ml_abandon
        self.axis_order, self.trim = loaded.ml_axis_order, loaded.ml_trim
        self.release_prepared, self._describe = loaded.ml_release_prepared, loaded.ml_describe

    def reads_arrays(self) -> bool:
        """Whether it finds an array's fields where this NumPy keeps them."""
        array, words = np.zeros((4, 6), np.int16)[1:, ::-2], (ctypes.c_int64 * 32)()
        wanted = [array.ctypes.data, type_code(array.dtype), 2, 3, 6, 3, -2]
        return self._describe(ctypes.c_int64(id(array)), words) == DONE and words[:7] == wanted


def type_code(dtype: np.dtype[np.generic]) -> int:
    return ord(dtype.kind) << 8 | dtype.itemsize


def failure(status: int) -> Exception:
    return MemoryError("the CPU engine ran out of memory") if status == NO_MEMORY else Declined("")


@cache
def load() -> Library | Unavailable:
    """The library, or why there is none."""
    widest = os.environ.get("MINDLAYERS_INSTRUCTIONS", "").strip().lower() or _INSTRUCTION_SETS[-1]
    if widest not in _INSTRUCTION_SETS:
        raise SettingError(
            f"MINDLAYERS_INSTRUCTIONS: expected one of {_INSTRUCTION_SETS}, found {widest!r}"
        )
    path = os.environ.get("MINDLAYERS_ENGINE_LIBRARY") or files.LIBRARY
    is_checkout = os.path.isdir(files.SOURCES)
    remedy = _REBUILD if is_checkout else _REINSTALL
    if not os.path.exists(path):
        return Unavailable(
            "the compiled engine was not built when mindlayers was installed", remedy
        )
    try:
        loaded = ctypes.CDLL(path)
        loaded.ml_fingerprint.restype = ctypes.c_int64
    except (OSError, AttributeError) as error:
        return Unavailable(f"the compiled engine does not load: {error}", remedy)
    if is_checkout and loaded.ml_fingerprint() != files.fingerprint():
        return Unavailable("the compiled engine is older than its sources", remedy)
    library = Library(loaded, _INSTRUCTION_SETS.index(widest))
    if not library.reads_arrays():
        reason = f"the compiled engine cannot read the arrays of NumPy {np.__version__}"
        return Unavailable(reason, "Install a later mindlayers, or NumPy 2")
    return library
