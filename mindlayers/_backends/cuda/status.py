"""What CUDA's errors mean. This imports no CuPy."""

import sys

FORKED = "CUDA cannot start in a process that was forked after its parent used the GPU"
SPAWN = 'Start workers with multiprocessing\'s "spawn" method, or fork before using the GPU.'

_OUT_OF_MEMORY = {"CUDARuntimeError": 2, "CUDADriverError": 2, "CUBLASError": 3}
# On a full card cuBLAS also gives NOT_INITIALIZED, EXECUTION_FAILED or INTERNAL_ERROR.
_VAGUE_IN_CUBLAS = (1, 13, 14)
_ROOM_FOR_CUBLAS = 512 << 20  # bytes; with more than this free, those have another cause


def lacks_memory(error: Exception) -> bool:
    """Whether CUDA or cuBLAS failed for want of memory."""
    kind, status = type(error).__name__, getattr(error, "status", None)
    if kind == "CUBLASError" and status in _VAGUE_IN_CUBLAS:
        try:
            return bool(sys.modules["cupy"].cuda.runtime.memGetInfo()[0] < _ROOM_FOR_CUBLAS)
        except RuntimeError as deeper:
            return lacks_memory(deeper)
    return _OUT_OF_MEMORY.get(kind, -1) == status
