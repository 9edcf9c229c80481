"""Fourier transforms from cuFFT, where it is installed."""

import cupy

from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import reductions


@overrides(reductions.fourier)
def fourier(k: Context, x: Array, length: int, axis: int, inverse: bool) -> Array:
    if not x.size:
        return NotImplemented
    recording.refuse("a Fourier transform, whose plan CuPy may drop")
    try:
        return (cupy.fft.ifft if inverse else cupy.fft.fft)(widen(x), length, axis)
    except ImportError:
        return NotImplemented
