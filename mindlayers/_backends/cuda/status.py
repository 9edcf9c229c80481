"""Reading the status codes of CUDA's errors, without importing CuPy."""

_OUT_OF_MEMORY = {"CUDARuntimeError": 2, "CUDADriverError": 2, "CUBLASError": 3}


def lacks_memory(error: Exception) -> bool:
    """Whether CUDA or cuBLAS failed for want of memory. Each has a status of its own for that."""
    return _OUT_OF_MEMORY.get(type(error).__name__, -1) == getattr(error, "status", None)
