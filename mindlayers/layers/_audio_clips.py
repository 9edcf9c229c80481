"""Turns files and arrays of sound into mono waveforms at one sample rate."""

import math
import os
import struct
from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.tensor import as_array
from mindlayers._errors import FormatError, InputError
from mindlayers._module.raw_input import is_numeric
from mindlayers.serialization.errors import naming_file

Samples = NDArray[np.float32]

_RATES = range(1000, 1_000_001)
_MOST_CHANNELS = 8
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE  # the codings of a WAV file
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe gives at least this size


def listed(raw: Any) -> list[Any]:
    """One clip, or any list or column of them, as a list."""
    if isinstance(raw, str | os.PathLike | Mapping):
        return [raw]
    if is_numeric(raw):
        array = as_array(raw)
        if array.ndim not in (1, 2) or (array.shape[1:] and array.shape[1] <= _MOST_CHANNELS):
            raise InputError(
                f"expected sound of shape (samples,) or (batch, samples), found {array.shape}; "
                "average the channels of a stereo recording"
            )
        return list(np.atleast_2d(array))
    if isinstance(raw, bytes | Set) or not isinstance(raw, Iterable):
        raise InputError(f"expected a waveform, a path, or a list of them, found {raw!r:.60}")
    clips = raw.to_pylist() if hasattr(raw, "to_pylist") else list(raw)
    return [clips] if clips and isinstance(clips[0], Number) else clips


def name_of(clip: Any, row: int) -> str:
    return os.fsdecode(clip) if isinstance(clip, str | os.PathLike) else f"row {row}"


def waveform(clip: Any, row: int, rate: int) -> Samples:
    """The samples of a path, an array, or a dict of an "array" and its "sampling_rate"."""
    own_rate, name = rate, name_of(clip, row)
    if isinstance(clip, str | os.PathLike):
        with naming_file(name, "read"):
            clip, own_rate = _read(name)
    elif isinstance(clip, Mapping):
        clip, own_rate = clip.get("array"), clip.get("sampling_rate")
    if not isinstance(own_rate, Integral) or int(own_rate) not in _RATES:
        raise InputError(f"{name}: expected a sampling_rate in hertz, found {own_rate!r:.60}")
    try:
        samples = as_array(clip) if is_numeric(clip) else np.asarray(clip)
    except ValueError:
        samples = np.asarray(None)
    if samples.dtype == np.int16:
        samples = samples / 2**15
    if samples.dtype.kind != "f" or samples.ndim != 1 or not samples.size:
        found = f"{samples.dtype} of shape {samples.shape}" if samples.ndim else f"{clip!r:.60}"
        raise InputError(f"{name}: expected one channel of float or int16 samples, found {found}")
    if not np.isfinite(samples).all():
        raise InputError(f"{name}: sample {np.argmin(np.isfinite(samples))} is not finite")
    return _resampled(samples, int(own_rate), rate).astype(np.float32)


def _resampled(samples: NDArray[Any], old: int, new: int) -> NDArray[Any]:
    """The same sound at another rate, without the frequencies that either rate cannot hold."""
    if old == new:
        return samples
    # Silence keeps the two ends apart, and makes the new length a whole number.
    unit = old // math.gcd(old, new)
    length = unit * 2 ** math.ceil(math.log2(max((len(samples) + old / 10) / unit, 1)))
    result = np.fft.irfft(np.fft.rfft(samples, length), length * new // old) * (new / old)
    return result[: -(-len(samples) * new // old)]


def _read(path: str) -> tuple[NDArray[Any], int]:
    """A file's sound with its channels averaged, and its rate."""
    with open(path, "rb") as file:
        header = file.read(12)
        is_wav = header[:4] == b"RIFF" and header[8:] == b"WAVE"
        found = _plain_wav(memoryview(file.read())) if is_wav else None
    if found is None:
        try:
            import soundfile
        except ImportError:
            raise FormatError(
                "expected a plain WAV file; for FLAC, MP3 and Ogg, install the 'audio' extra"
            ) from None
        try:
            found = soundfile.read(path, dtype="float32", always_2d=True)
        except (soundfile.SoundFileError, TypeError, ValueError):
            raise FormatError("expected sound, as WAV, FLAC, MP3 or Ogg") from None
    return found[0].mean(axis=1), found[1]


def _plain_wav(body: memoryview) -> tuple[NDArray[Any], int] | None:
    """The (samples, channels) after a WAV file's header, or None if they are compressed."""
    layout = None
    while len(body) >= 8:
        kind, size = struct.unpack_from("<4sI", body)
        chunk, body = body[8 : 8 + size], body[8 + size + size % 2 :]
        if len(chunk) < size < _UNKNOWN_SIZE:
            raise FormatError(f"it is cut short: expected {size} bytes, found {len(chunk)}")
        if kind == b"fmt " and len(chunk) >= 16:
            layout = chunk
        elif kind == b"data" and layout is not None:
            coding, channels, rate, _, frame, bits = struct.unpack_from("<HHIIHH", layout)
            coding = int.from_bytes(layout[24:26], "little") if coding == _EXTENSIBLE else coding
            width = (bits + 7) // 8
            if width not in {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}.get(coding, ()):
                return None
            if not frame or frame != width * channels:
                raise FormatError(f"{channels} channels of {bits} bits do not take {frame} bytes")
            data = np.frombuffer(chunk, np.uint8, len(chunk) // frame * frame)
            values = data.view(f"<f{width}") if coding == _FLOAT else _from_integers(data, width)
            return values.reshape(-1, channels), rate
    raise FormatError("expected the format and then the samples of a WAV file, found no such parts")


def _from_integers(data: NDArray[np.uint8], width: int) -> NDArray[Any]:
    if width == 1:  # only these have no sign
        return data / np.float32(128) - 1
    wide = np.zeros((len(data) // width, 4), np.uint8)
    wide[:, 4 - width :] = data.reshape(-1, width)
    return wide.view("<i4").astype(np.float32) / np.float32(2**31)
