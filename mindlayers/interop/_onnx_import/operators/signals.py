"""Fourier transforms. ONNX holds a complex number as a last axis of size 2."""

from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Unsupported
from mindlayers.interop._onnx_import.operators.axes import fixed, positions
from mindlayers.ops._axes import along


def _complex(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise Unsupported(f"expected a last axis of size 1 or 2, found shape {x.shape}")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + x[..., 1] * 1j


def _parts(spectrum: Tensor, axis: int, onesided: bool, length: Any) -> Tensor:
    if onesided:
        spectrum = spectrum[along(axis, slice(length // 2 + 1))]
    return ops.stack([ops.real(spectrum), ops.imag(spectrum)], -1)


@operator("DFT")
def _fourier(call: Call) -> Any:
    x, axis = call.tensor(), call.number(2, "axis", -2)
    if not fixed(axis):
        raise Unsupported("an axis that the model computes is not supported")
    axis, signal = checked_axis(axis, x.shape), _complex(x)
    if call["inverse"] and call["onesided"]:
        length = call.number(1, default=2 * (x.shape[axis] - 1))
        # Each missing frequency is the conjugate of a given one, which therefore counts twice.
        bins = positions(x.shape[axis], axis, signal.ndim) * 2
        counts = ops.less(bins, length) * 1 + ops.less_equal(bins, length) - ops.equal(bins, 0)
        return cast(ops.real(ops.ifft(signal * counts, length, axis)), x.dtype)[..., None]
    length = call.number(1, default=x.shape[axis])
    spectrum = (ops.ifft if call["inverse"] else ops.fft)(signal, length, axis)
    return cast(_parts(spectrum, axis, call["onesided"], length), x.dtype)


@operator("STFT")
def _short_time_fourier(call: Call) -> Any:
    x, step = call.tensor(), call.number(1)
    # PyTorch leaves out the last axis of a real signal.
    signal = _complex(x) if x.ndim == 3 else x
    length = call.number(3, default=call.input(2).shape[0] if call.has(2) else x.shape[1])
    starts = ops.arange(0, x.shape[1] - length + 1, step)
    frames = ops.take(signal, starts[:, None] + ops.arange(length), 1)
    if call.has(2):
        frames = frames * call.as_tensor(call.input(2), trainable=False)
    return cast(_parts(ops.fft(frames), 2, call["onesided"], length), x.dtype)
