"""Narrower types for the file alone, with an account of what they cost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mindlayers._compact import Compact, expanded
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization.names import Names
from mindlayers.serialization.tensors import (
    CHUNK_BYTES,
    ON_DISK,
    QUANTIZED,
    HostArray,
    Payload,
    TensorRecord,
    host_chunks,
    narrow,
    pack,
    restore,
)

_MOST_RELATIVE_ERROR = 2.0**-7  # twice the worst that rounding to bfloat16 can cause


@dataclass(frozen=True)
class TensorError:
    """What quantizing did to one tensor."""

    max_error: float  # the largest change of any value
    relative_error: float  # the norm of the change over the norm of the tensor
    vanished: int  # values that became zero


@dataclass(frozen=True)
class QuantizationReport:
    """The error introduced by `quantize=`, for each tensor by name."""

    dtype: str
    tensors: dict[str, TensorError]

    @property
    def max_error(self) -> float:
        """The largest change of any value in any tensor."""
        return max((error.max_error for error in self.tensors.values()), default=0.0)

    @property
    def vanished(self) -> int:
        """How many values became zero."""
        return sum(error.vanished for error in self.tensors.values())

    def __str__(self) -> str:
        if not self.tensors:
            return f"No tensor could be made smaller as {self.dtype}"
        name, worst = max(self.tensors.items(), key=lambda item: item[1].relative_error)
        return (
            f"Quantized {len(self.tensors):,} tensor(s) to {self.dtype}: largest error "
            f"{self.max_error:.3g}, largest relative error {worst.relative_error:.3g} "
            f"(in {name!r}), {self.vanished:,} value(s) became zero"
        )


def _applies_to(record: TensorRecord, dtype: str) -> bool:
    """Only weights shrink, never buffers or constants. int8 needs rows to scale."""
    return (
        record.is_parameter
        and not record.buffer
        and record.dtype in FLOATS
        and record.size > 0
        and ON_DISK[dtype].itemsize < ON_DISK[record.stored].itemsize
        and (dtype != "int8" or len(record.shape) > 1)
    )


def is_vector(shape: Sequence[int]) -> bool:
    """Whether at most one axis is longer than 1, as in a bias, a scale or an epsilon."""
    return sum(size > 1 for size in shape) <= 1


def _is_too_coarse(array: Array, error: TensorError, dtype: str) -> bool:
    """Whether a weight must keep its own type, because `dtype` would lose what matters in it.

    A vector without zeros, or a matrix of positive values, may be a divisor, so none of its values
    may become zero. A vector between 0 and 1 may be a decay, so none may become 1. Otherwise
    small values matter only if there are no larger ones.
    """
    vector = is_vector(array.shape)
    if error.vanished and bool(((array != 0) if vector else (array > 0)).all()):
        return True
    if dtype == "int8":
        return vector
    is_positive = vector and array.size > 0 and float(array.min()) > 0
    is_decay = is_positive and 1 - _MOST_RELATIVE_ERROR < float(array.max()) < 1
    return is_decay or error.relative_error > _MOST_RELATIVE_ERROR


def loses_small_values(before: HostArray, after: HostArray) -> bool:
    """Apply the rule of `_is_too_coarse` to a weight that has been rounded to a float type."""
    finite = np.isfinite(before)
    old, new = before[finite].astype(np.float64), after[finite].astype(np.float64)
    relative = float(np.linalg.norm(new - old) / (np.linalg.norm(old) or 1))
    vanished = int(np.count_nonzero((new == 0) & (old != 0)))
    return _is_too_coarse(before, TensorError(0.0, relative, vanished), "float")


def _quantize(
    record: TensorRecord, array: Array, dtype: str, scales_name: str
) -> tuple[list[Payload], TensorError]:
    """The payloads that stand for the array. Raises before any is written if a value cannot fit."""
    scales = _channel_scales(record, array) if dtype == "int8" else None
    record = replace(record, quantized=dtype, scales=None if scales is None else scales_name)

    def blocks() -> Iterator[tuple[HostArray, HostArray, HostArray | None]]:
        for rows, values in _blocks(array):
            if scales is None:
                yield values, pack(narrow(values, dtype), dtype), None
            else:
                yield values, _in_steps(values, scales[rows]), scales[rows]

    largest = change = total = 0.0
    vanished = 0
    for values, stored, block_scales in blocks():
        finite = np.isfinite(values)
        before = values[finite].astype(np.float64)
        after = restore(record, stored, block_scales)[finite]
        if not np.isfinite(after).all():
            raise _overflow(record, dtype, before[~np.isfinite(after)][0])
        difference = after - before
        largest = max(largest, float(np.abs(difference).max(initial=0)))
        change += float(difference @ difference)
        total += float(before @ before)
        vanished += int(np.count_nonzero((after == 0) & (before != 0)))

    from_any_thread = isinstance(array, np.ndarray)
    payloads = [
        Payload(record, lambda: (stored.ravel() for _, stored, _ in blocks()), from_any_thread)
    ]
    if scales is not None:
        payloads.append(Payload.of(TensorRecord(scales_name, "float32", scales.shape), scales))
    return payloads, TensorError(largest, (change / total) ** 0.5 if total else 0.0, vanished)


def _in_steps(values: HostArray, scales: HostArray) -> HostArray:
    steps: HostArray = np.rint(values / scales[:, None].astype(np.float64))
    return steps.clip(-127, 127).astype(np.int8)


def to_int8(array: HostArray) -> Compact | None:
    """A weight as int8, rounded as `quantize="int8"` does, or None if a value is not finite."""
    try:
        scales = _channel_scales(TensorRecord("", "float32", array.shape), array)
    except FormatError:
        return None
    blocks = [_in_steps(values, scales[rows]).ravel() for rows, values in _blocks(array)]
    return Compact(np.concatenate(blocks).reshape(array.shape), scales)


def is_too_coarse_as_int8(array: HostArray, compact: Compact) -> bool:
    vanished = np.count_nonzero(array) - np.count_nonzero(compact.values)
    return _is_too_coarse(array, TensorError(0.0, 0.0, int(vanished)), "int8")


def _blocks(array: Array) -> Iterator[tuple[slice, HostArray]]:
    """Matrices of whole channels, or of a part of one long channel, with the channels they hold."""
    array = array.reshape(1, -1) if array.ndim < 2 else array
    rows = CHUNK_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        block = array[start : start + (rows or 1)]
        for chunk in host_chunks(block):
            yield slice(start, start + len(block)), chunk.reshape(len(block), -1)


def _channel_scales(record: TensorRecord, array: Array) -> HostArray:
    peaks = np.zeros(len(array))
    for rows, values in _blocks(array):
        peaks[rows] = np.maximum(peaks[rows], np.abs(values).max(axis=1))
    scales = narrow(peaks / 127, "float32")
    if not np.isfinite(scales).all():
        raise _overflow(record, "int8", peaks[~np.isfinite(scales)][0])
    scales[scales == 0] = 1
    return scales


def _overflow(record: TensorRecord, dtype: str, value: float) -> FormatError:
    return FormatError(
        f"tensor {record.name!r} would overflow: expected values that {dtype} can hold, "
        f"found {value:g}; choose a wider type for quantize, or none"
    )


def quantize_all(
    tensors: Iterable[tuple[TensorRecord, Array]], dtype: str, names: Names
) -> tuple[list[Payload], QuantizationReport]:
    """Payloads for all the tensors, each narrowed to `dtype` where that applies."""
    if not isinstance(dtype, str) or dtype not in QUANTIZED:
        raise SettingError(f"expected quantize to be one of {QUANTIZED} or None, found {dtype!r}")
    payloads = []
    report = QuantizationReport(dtype, {})
    for record, array in tensors:
        if _applies_to(record, dtype):
            scales_name = names.take(f"{record.name}:scales")
            narrowed, error = _quantize(record, wide := expanded(array), dtype, scales_name)
            if not _is_too_coarse(wide, error, dtype):
                report.tensors[record.name] = error
                payloads += narrowed
                continue
        payloads.append(Payload.of(record, array))
    return payloads, report


def as_loaded(payloads: Sequence[Payload]) -> dict[str, HostArray]:
    """The values that a reader will get for each quantized tensor."""
    by_name = {payload.record.name: payload for payload in payloads}
    return {
        name: restore(
            payload.record,
            payload.whole().reshape(payload.record.shape),
            by_name[payload.record.scales].whole() if payload.record.scales else None,
        )
        for name, payload in by_name.items()
        if payload.record.quantized and not payload.record.compact
    }
