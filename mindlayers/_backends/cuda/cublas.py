"""The few functions of cuBLAS that products need.

CuPy's wrappers refuse to run while a graph is recorded, and cannot be given a workspace. Plain
launches come through here too: cuBLAS picks its kernels by the size of the workspace, and a replay
has to give the same bits as they do.
"""

import ctypes
import functools
import threading
from collections import defaultdict
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import cupy

from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.memory import from_own_pool

_HEAD = [c_void_p, *[c_int] * 5, c_void_p]  # the handle, two transposes, three sizes and alpha
_MATRIX = [c_void_p, c_int, c_int]  # its address, type and leading dimension
_BATCH = [*_MATRIX, c_longlong]
_PARAMETERS = {
    "cublasCreate_v2": [ctypes.POINTER(c_void_p)],
    "cublasGetVersion_v2": [c_void_p, ctypes.POINTER(c_int)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_HEAD, *_MATRIX * 2, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_HEAD, *_BATCH * 2, c_void_p, *_BATCH, c_int, c_int, c_int],
}


class CUBLASError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(f"cuBLAS failed with status {status}")
        self.status = status


@functools.cache
def _library() -> Any:
    from cuda import pathfinder  # CuPy depends on it, and finds the same library with it

    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    for name, parameters in _PARAMETERS.items():
        getattr(library, name).argtypes = parameters
    return library


def _check(status: int) -> None:
    if status:
        raise CUBLASError(status)


def _new_workspace(card: int) -> Any:
    """Memory of the size that NVIDIA recommends for the card's generation."""
    with from_own_pool():
        return cupy.cuda.alloc(32 << 20 if _generation(card) >= 9 else 4 << 20)


@functools.cache
def _generation(card: int) -> int:
    return int(cupy.cuda.Device(card).compute_capability) // 10


# Graphs run one after another on the default stream, so those of a card can share one workspace.
_workspace_of_graphs = functools.cache(_new_workspace)
_spare: defaultdict[int, list[tuple[c_void_p, Any]]] = defaultdict(list)  # from ended threads


class _Session:
    """One thread's handle on one card, with its workspace for the default stream."""

    def __init__(self, card: int) -> None:
        self._spare = _spare[card]
        try:
            self.handle, self.workspace = self._spare.pop()
        except IndexError:
            handle, workspace = c_void_p(), _new_workspace(card)
            _check(_library().cublasCreate_v2(ctypes.byref(handle)))
            self.handle, self.workspace = handle, workspace

    def __del__(self) -> None:
        if hasattr(self, "handle"):  # destroying it would wait for the whole card
            self._spare.append((self.handle, self.workspace))


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.sessions: dict[int, _Session] = {}


_thread = _PerThread()


def _session(card: int) -> _Session:
    return _thread.sessions.get(card) or _thread.sessions.setdefault(card, _Session(card))


def version() -> int:
    number, session = c_int(), _session(cupy.cuda.runtime.getDevice())
    _check(_library().cublasGetVersion_v2(session.handle, ctypes.byref(number)))
    return number.value


def queue(function: str, *arguments: Any) -> None:
    """Call a product on the current stream. `arguments` are those that follow the handle."""
    library, card = _library(), cupy.cuda.runtime.getDevice()
    session, stream = _session(card), cupy.cuda.get_current_stream().ptr
    if recording.current() is not None:
        workspace = _workspace_of_graphs(card)
    else:
        workspace = _new_workspace(card) if stream else session.workspace
    _check(library.cublasSetStream_v2(session.handle, stream))  # which forgets the workspace
    _check(library.cublasSetWorkspace_v2(session.handle, workspace.ptr, workspace.mem.size))
    _check(getattr(library, function)(session.handle, *arguments))
