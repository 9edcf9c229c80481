"""A published model's feature extractor for sound, as a layer."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer
from mindlayers.interop._torch import from_torch
from mindlayers.layers import LogMelSpectrogram, Waveform


def sound_layer(folder: Path) -> Waveform | LogMelSpectrogram:
    """The layer, after checking that it gives the arrays that the extractor gives."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    layer: Waveform | LogMelSpectrogram
    rate = extractor.sampling_rate
    options: dict[str, Any] = {}
    if isinstance(extractor, transformers.WhisperFeatureExtractor):
        sizes = extractor.feature_size, extractor.n_fft, extractor.hop_length, extractor.n_samples
        layer = LogMelSpectrogram(rate, *sizes)
    else:
        normalize = bool(getattr(extractor, "do_normalize", False))
        layer = Waveform(rate, normalize, gives_mask=bool(extractor.return_attention_mask))
        options["padding"] = True
    noise = np.random.default_rng(0).uniform(-0.2, 0.3, getattr(layer, "samples", rate) // 2)
    clips = [noise.astype(np.float32), noise[::2].astype(np.float32)]
    wanted = extractor(clips, sampling_rate=rate, return_tensors="np", **options)
    for name, found in layer.predict(clips).items():
        theirs = np.asarray(wanted.get(name, ()))
        if theirs.shape != found.shape or not np.allclose(theirs, found, 1e-3, 1e-3):
            raise FormatError(
                f"its {type(extractor).__name__} gives neither a waveform nor Whisper's "
                "spectrogram. Convert the network alone with from_torch, and give it the "
                "extractor's arrays"
            )
    return layer


def frame_counter(module: Any) -> Layer:
    """A layer that takes the mask of a batch of clips, and gives each clip's number of frames."""

    class Counter(torch.nn.Module):  # type: ignore[misc]
        def forward(self, attention_mask: Any) -> Any:
            return module._get_feat_extract_output_lengths(attention_mask.sum(1))

    return from_torch(Counter(), (torch.ones(2, 4000).long(),))
