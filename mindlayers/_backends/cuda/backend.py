"""The back end that runs kernels on one NVIDIA card."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.base import Backend, Batch, IndexRange, Locate, Replays, download
from mindlayers._backends.cuda import (
    bfloat16,
    blas,
    cards,
    faults,
    memory,
    proofs,
    recording,
    verdicts,
)
from mindlayers._backends.cuda.fusion import Fused
from mindlayers._backends.cuda.overrides import OVERRIDES
from mindlayers._backends.cuda.overrides.tables import forget_tables
from mindlayers._backends.cuda.portable import PORTABLE
from mindlayers._backends.cuda.prefetch import prefetch
from mindlayers._backends.cuda.replays import GraphReplays, forget_graphs
from mindlayers._backends.cuda.status import FORKED, SPAWN
from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers._errors import DeviceError, MindLayersWarning, printable
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.linear import matmul

# CuPy stages an upload in pinned memory and keeps that memory; for larger arrays it is too much.
_LARGEST_STAGED = 1 << 28

_warned: set[Callable[..., Any]] = set()  # the kernels that have had to run on the host
_vacated: set[int] = set()  # the cards from which arrays have just moved to another card
_process = os.getpid()  # CUDA does not survive a fork


class CudaBackend(Backend):
    name = "cuda"
    engine = "cuda"
    xp = cupy
    reads_wait = True
    shares_host_memory = False
    uses_host_threads = False
    reads_float16 = True

    def __init__(self, index: int, tf32: bool) -> None:
        self.index, self.tf32 = index, tf32
        self.select()
        self.capability = int(cupy.cuda.Device(index).compute_capability)
        model = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode(errors="replace")
        self.description = f"{printable(model)} (sm_{self.capability})"
        self._guards = {name: self._guarded(name, own) for name, own in OVERRIDES.items()}
        super().__init__()

    def _guarded(self, name: str, override: Callable[..., Any]) -> proofs.Guard:
        return proofs.Guard(name, override, PORTABLE.get(name), self.tf32)

    def _make_context(self, precision: str, taped: bool) -> Context:
        multiply = functools.partial(
            blas.multiply, float32_compute=self._float32_compute(precision)
        )
        overrides = {**self._guards, matmul.__name__: self._guarded(matmul.__name__, multiply)}
        return Context(
            cupy,
            precision,
            taped,
            overrides,
            self.reads_float16,
            self.adopt,
            self._round_trip,
            bfloat16.READERS,
        )

    def _round_trip(self, kernel: Callable[..., Any], k: Context, *args: Any, **kwargs: Any) -> Any:
        """Run a kernel on host copies of its arrays, and warn the first time that it happens."""
        if kernel not in _warned:
            _warned.add(kernel)
            message = (
                f"{kernel.__name__} has no GPU route, so its data is copied to the CPU and back"
            )
            warnings.warn(message, MindLayersWarning, stacklevel=3)
        arrays = [download(a) if isinstance(a, cupy.ndarray) else a for a in args]
        result = kernel(Context(np, k.precision, k.taped), *arrays, **kwargs)
        return tuple(map(self.adopt, result)) if isinstance(result, tuple) else self.adopt(result)

    def _float32_compute(self, precision: str) -> int:
        """How cuBLAS may multiply float32 arrays in a layer of this precision."""
        if precision == "float16":
            return blas.FAST_FLOAT16
        if self.capability < 80:
            return blas.FLOAT32
        if precision == "bfloat16":
            return blas.FAST_BFLOAT16
        return blas.FAST_TF32 if self.tf32 else blas.FLOAT32

    def select(self) -> None:
        while _vacated:
            with suppress(KeyError):  # another thread was quicker
                memory.trim(_vacated.pop())
        if cupy.cuda.runtime.getDevice() != self.index:
            cards.select(self.index)

    def adopt(self, array: Array) -> Array:
        self.select()
        if not isinstance(array, cupy.ndarray):
            return self._upload(array, staged=array.nbytes <= _LARGEST_STAGED)
        if array.data.device_id == self.index:
            return array
        moved = self.adopt(download(array))
        _vacated.add(array.data.device_id)  # trimmed later, when the caller has dropped the array
        return moved

    def adopt_weights(self, array: Array) -> Array:
        self.select()
        return self._upload(array, False) if isinstance(array, np.ndarray) else self.adopt(array)

    def unpack(self, weight: Compact) -> Array:
        if weight.kind == "bfloat16" and bfloat16.BFLOAT16 is not None:
            return weight.values.view(bfloat16.BFLOAT16)
        return weight.expanded()

    def _upload(self, array: Array, staged: bool) -> Array:
        recording.refuse("an upload")
        try:
            if staged or not array.size:
                return cupy.asarray(array, order="C")
            uploaded = cupy.empty(array.shape, array.dtype)
            uploaded.set(array)
            # CUDA reads a pinned array in place and later, and nothing keeps this one alive.
            cupy.cuda.get_current_stream().synchronize()
        except Exception as error:
            self.raise_if_out_of_memory(error)
            raise
        return uploaded

    def number(self, array: Array) -> Any:
        return array.reshape(()).astype(np.float64)

    def interconnect(self) -> Any:
        from mindlayers._backends.cuda import nccl

        return nccl

    def prefetch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self.select()
        with self.explaining_out_of_memory():
            yield from prefetch(batches)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        fused = Fused(function)

        @functools.wraps(function)
        def run(k: Context, *operands: Any) -> Any:
            result = fused(k, *operands)
            return function(k, *operands) if result is NotImplemented else result

        return run

    def replays(self, patience: int) -> Replays:
        return GraphReplays(self, self.index, patience)

    def under_check(self) -> AbstractContextManager[None]:
        self.select()
        verdicts.forget()  # the saved verdicts may be out of date
        return proofs.unguarded()

    def check_indices(
        self, indices: Array, allowed: IndexRange, locate: Locate | None = None
    ) -> None:
        if isinstance(indices, cupy.ndarray):
            with self.explaining_out_of_memory():
                k = self.contexts["float32", False]
                faults.queue_check(k, self.adopt(indices), allowed, locate)
        else:
            super().check_indices(indices, allowed)

    def fault_flag(self) -> Array | None:
        return faults.flag(self.index)

    def raise_if_out_of_memory(self, error: Exception) -> None:
        try:
            memory.raise_if_exhausted(error, self.index)
            super().raise_if_out_of_memory(error)
        except MemoryError:
            forget_graphs(self.index)  # so that the next attempt has their memory
            raise

    def trim_memory(self) -> None:
        forget_tables()
        forget_graphs(self.index)
        memory.trim(self.index)


@download.register(cupy.ndarray)
def _download(array: Array) -> np.ndarray[Any, Any]:
    """Copy an array to the host. If earlier work has met a bad index, raise that error instead."""
    if os.getpid() != _process:
        raise DeviceError(f"this array cannot be read from its GPU, because {FORKED}. {SPAWN}")
    recording.refuse("a read by the host")
    card, working = array.data.device_id, cupy.cuda.runtime.getDevice()
    if card == working:
        return _read(array, card)
    had_context = cupy.cuda.driver.ctxGetCurrent()
    cupy.cuda.runtime.setDevice(card)
    try:
        return _read(array, card)
    finally:
        if had_context:
            cupy.cuda.runtime.setDevice(working)


def _read(array: Array, card: int) -> np.ndarray[Any, Any]:
    faults.raise_flagged(card)
    try:
        host: np.ndarray[Any, Any] = array.get()  # a strided array is first packed on the card
    except Exception as error:
        memory.raise_if_exhausted(error, card)
        raise
    return host.astype(np.float32) if bfloat16.is_bfloat16(host.dtype) else host
