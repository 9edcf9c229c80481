"""Layers that turn sound into a network's input.

Each takes one clip, or a list or column of clips. A clip is the path of a sound file, a waveform at
the layer's `sample_rate`, or a dict of an `"array"` and its `"sampling_rate"`.
"""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import differ
from mindlayers._layer.layer import Layer
from mindlayers._module.raw_input import RawInput, is_numeric
from mindlayers.layers._audio_clips import Samples, listed, name_of, waveform
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import Max, Min, Size

__all__ = ["LogMelSpectrogram", "Waveform"]


class _Sound(RawInput, Layer):
    sample_rate: Annotated[int, Min(1000), Max(1_000_000)] = 16000

    _raw_kind = "audio"

    def _is_encoded(self, value: Any) -> bool:
        return is_numeric(value) and value.ndim == 3

    def _samples(self, raw: Any) -> list[Any]:
        clips = listed(raw)
        for path in (clip for clip in clips if isinstance(clip, str | os.PathLike)):
            with naming_file(os.fsdecode(path), "read"):
                os.stat(path)
        return clips

    def _check_encoded(self, audio: Tensor) -> None:
        shape, rows = audio._shape, self._encoded_form()[0][1]
        if audio.dtype not in FLOATS or (shape and (len(shape) != 3 or differ(shape[1], rows))):
            raise InputError(
                f"expected sound as paths or NumPy arrays, found a tensor of {audio.dtype} {shape}"
            )


class Waveform(_Sound, type="Waveform"):
    """Turns sound into `{"input_values"}` of shape `(batch, samples)`, as wav2vec2 takes it.

    Pass paths of sound files, which are resampled, or arrays of samples at `sample_rate`. Shorter
    clips are padded with zeros. `normalize` gives each row a mean of 0 and a variance of 1. With
    `gives_mask`, the normalising ignores the padding, and the result also has an
    `"attention_mask"`.

    >>> Waveform(gives_mask=True).predict([[0.5, -0.5], [0.25]])["attention_mask"]
    array([[1, 1],
           [1, 0]])
    """

    normalize: bool = False
    gives_mask: bool = False

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        self._check_encoded(audio)
        mask = {"attention_mask": ops.astype(audio[:, 1], "int64")} if self.gives_mask else {}
        return {"input_values": audio[:, 0], **mask}

    def _encode(self, raw: Any) -> NDArray[Any]:
        clips = [waveform(clip, row, self.sample_rate) for row, clip in enumerate(listed(raw))]
        encoded = np.zeros((len(clips), 2, max(map(len, clips), default=1)), np.float32)
        for (values, mask), clip in zip(encoded, clips):
            values[: len(clip)], mask[: len(clip)] = clip, 1
            if self.normalize:
                part = values[: len(clip)] if self.gives_mask else values
                part[:] = (part - part.mean()) / np.sqrt(part.var() + 1e-7)
        return encoded

    def _encoded_form(self) -> tuple[Sequence[int | str | None], str]:
        return ("batch", 2, "samples"), "float32"  # the values, and ones where they are real


class LogMelSpectrogram(_Sound, type="LogMelSpectrogram"):
    """Turns sound into `{"input_features"}` of shape `(batch, mels, frames)`, as Whisper takes it.

    It takes the same inputs as `Waveform`. Each clip is padded with silence to `samples` samples,
    and a longer clip is refused. A new frame starts every `hop` samples and covers `window`
    samples. It holds the logarithm of the power in `mels` frequency bands, on Slaney's mel scale.
    Anything over 80 dB below the clip's peak is raised to that level. Values lie in about -1..1.

    >>> LogMelSpectrogram(samples=1600).predict(np.zeros(500))["input_features"].shape
    (1, 80, 10)
    """

    mels: Annotated[Size, Max(1024)] = 80
    window: Annotated[int, Min(2), Max(2**14)] = 400
    hop: Size = 160
    samples: Annotated[Size, Max(2**27)] = 480_000

    def validate(self) -> None:
        if self.samples < max(self.window, self.hop):
            raise SettingError(
                f"samples: expected at least the larger of window and hop, which is "
                f"{max(self.window, self.hop)}, found {self.samples}"
            )

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        self._check_encoded(audio)
        return {"input_features": audio}

    def _encode(self, raw: Any) -> NDArray[Any]:
        clips, rate = listed(raw), self.sample_rate
        encoded = np.empty((len(clips), self.mels, self.samples // self.hop), np.float32)
        for row, clip in enumerate(clips):
            if len(values := waveform(clip, row, rate)) > self.samples:
                raise InputError(
                    f"{name_of(clip, row)}: expected at most {self.samples / rate:g} seconds of "
                    f"sound, found {len(values) / rate:.6g}; cut it into shorter clips"
                )
            encoded[row] = self._features(np.pad(values, (0, self.samples - len(values))))
        return encoded

    def _features(self, values: Samples) -> Any:
        centred = np.pad(values, self.window // 2, "reflect")
        frames = sliding_window_view(centred, self.window)[:: self.hop][: self.samples // self.hop]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(np.einsum("mf,tf->mt", self._bands(), power), 1e-10))
        return np.maximum(levels, levels.max() - 8) / 4 + 1

    def _bands(self) -> Any:
        """Triangles of equal area, evenly spaced up to 1000 Hz and by equal ratios from there."""
        top, growth = self.sample_rate / 2, np.log(6.4) / 27
        steps = np.linspace(
            0, min(top * 0.015, 15) + max(np.log(top / 1e3), 0) / growth, self.mels + 2
        )
        edges = np.where(steps < 15, steps / 0.015, 1e3 * np.exp((steps - 15) * growth))[:, None]
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.fft.rfftfreq(self.window, 1 / self.sample_rate)
        slopes = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        return np.maximum(slopes, 0) * 2 / (high - low)

    def _encoded_form(self) -> tuple[Sequence[int | str | None], str]:
        return ("batch", self.mels, self.samples // self.hop), "float32"
