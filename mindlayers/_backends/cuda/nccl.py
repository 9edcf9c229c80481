"""Sums between cards through NCCL, which is optional."""

import warnings
from typing import Any

import cupy

from mindlayers._backends.cuda import cards
from mindlayers._dtypes import Array


def card_count() -> int:
    return int(cupy.cuda.runtime.getDeviceCount())


def card_address(index: int) -> str:
    """The card's PCI address, which does not depend on `CUDA_VISIBLE_DEVICES`."""
    runtime = cupy.cuda.runtime
    parts = (
        runtime.cudaDevAttrPciDomainId,
        runtime.cudaDevAttrPciBusId,
        runtime.cudaDevAttrPciDeviceId,
    )
    return ":".join(str(runtime.deviceGetAttribute(part, index)) for part in parts)


def _library() -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # CuPy warns where NCCL is absent
            from cupy.cuda import nccl
    except ImportError:
        return None
    return nccl if nccl.available else None


def available() -> bool:
    return _library() is not None


def new_token() -> object:
    """Make the id of a new ring. One rank calls this, and sends the result to the others."""
    return _library().get_unique_id()


class Ring:
    def __init__(self, index: int, count: int, token: object, rank: int) -> None:
        self._nccl = _library()
        cards.select(index)
        self._communicator = self._nccl.NcclCommunicator(count, token, rank)

    def add_in_place(self, flat: Array) -> None:
        """Queue the sum of a contiguous float32 or float64 array on the current stream."""
        kind = self._nccl.NCCL_FLOAT64 if flat.dtype == "float64" else self._nccl.NCCL_FLOAT32
        stream = cupy.cuda.get_current_stream().ptr
        address = flat.data.ptr
        self._communicator.allReduce(address, address, flat.size, kind, self._nccl.NCCL_SUM, stream)
