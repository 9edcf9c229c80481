"""Small tables that the host works out from shapes, kept on the card for the next call."""

import functools
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.memory import from_own_pool
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import resampling

_LARGEST_KEPT = 1 << 17  # bytes
_MOST_KEPT = 256


@overrides(resampling.resident)
def resident(k: Context, table: Array) -> Array:
    if table.nbytes > _LARGEST_KEPT:
        return NotImplemented
    card = cupy.cuda.runtime.getDevice()
    return recording.keep(_uploaded(card, table.tobytes(), table.dtype, table.shape))


def forget_tables() -> None:
    _uploaded.cache_clear()


@functools.lru_cache(_MOST_KEPT)
def _uploaded(card: int, data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    with from_own_pool():
        return cupy.asarray(np.frombuffer(data, dtype).reshape(shape))
