"""The layers for sound, on clips that are encoded already, and the loss for speech."""

import numpy as np

from mindlayers import layers as L
from tests.cases import floats, layer_case


def waveform():
    return L.Waveform(8000, normalize=True)


def spectrogram():
    return L.LogMelSpectrogram(8000, mels=3, window=8, hop=4, samples=16)


CLIPS = [floats(9), floats(6)]
CASES = [
    layer_case("Waveform", waveform, waveform()._encode(CLIPS)),
    layer_case("LogMelSpectrogram", spectrogram, spectrogram()._encode(CLIPS)),
    layer_case(
        "CTCLoss", L.CTCLoss, floats(2, 4, 3), np.array([[1, 1], [2, 0]]), batch_independent=False
    ),
]
