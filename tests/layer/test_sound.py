"""Reading and preparing sound. tests/interop/pretrained compares the arrays with transformers'."""

import sys

import numpy as np
import pytest
import soundfile

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main


def tone(rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 4) / rate)


def values(raw):
    return L.Waveform().predict(raw)["input_values"]


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("coding", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_plain_wav_files_need_no_library(tmp_path, monkeypatch, container, coding):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.c_[tone(16000), tone(16000, 99)], 16000, coding, format=container)
    wanted = soundfile.read(path)[0].mean(1)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    np.testing.assert_allclose(values(path)[0], wanted, atol=1e-7)


@pytest.mark.parametrize(("name", "coding"), [("a.flac", None), ("a.wav", "ULAW")])
def test_compressed_files_need_the_extra(tmp_path, monkeypatch, name, coding):
    soundfile.write(path := tmp_path / name, tone(16000), 16000, coding)
    np.testing.assert_allclose(values([str(path)])[0], tone(16000), atol=0.02)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ml.FormatError, match="'audio' extra"):
        values(path)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_resampling_keeps_a_tone_and_drops_what_is_too_high(rate):
    sound = tone(rate) + (tone(rate, 10_000) if rate > 20_000 else 0)
    (found,) = values({"array": sound, "sampling_rate": rate})
    np.testing.assert_allclose(found[200:-200], tone(16000)[200:-200], atol=2e-3)


def test_every_form_of_a_waveform():
    clip = tone(16000)
    forms = clip, clip[None], clip.tolist(), [clip], (clip * 2**15).astype(np.int16)
    for form in forms:
        np.testing.assert_allclose(values(form), clip[None], atol=1e-4)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (np.zeros((900, 2)), "average the channels"),
        ([np.zeros(9), np.zeros((9, 2))], "row 1: expected one channel"),
        ([np.zeros(9), None], "row 1: expected one channel"),
        ([np.zeros(9), np.array([0, np.nan])], "row 1: sample 1 is not finite"),
        (np.arange(9), "float or int16"),
        ({"array": np.zeros(9)}, "expected a sampling_rate"),
        (np.zeros(1601), r"at most 0\.1 seconds"),
    ],
)
def test_bad_clips(raw, message):
    with pytest.raises(ml.InputError, match=message):
        L.LogMelSpectrogram(samples=1600).predict(raw)


def test_a_damaged_file_is_named(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    whole = path.read_bytes()
    for damaged in whole[:-100], whole[:30], whole[:22] + b"\0" + whole[23:], b"", b"text":
        path.write_bytes(damaged)
        with pytest.raises(ml.FormatError, match=r"a\.wav"):
            values(path)


def test_the_command_takes_sound_files(tmp_path):
    sound = L.LogMelSpectrogram(mels=4, samples=4000)
    model = ml.Graph(x := sound.input(), sound(x)["input_features"].mean(2))
    model.save(tmp_path / "model.json")
    paths = [str(tmp_path / f"{hertz}.wav") for hertz in (200, 3000)]
    for path, hertz in zip(paths, (200, 3000)):
        soundfile.write(path, tone(8000, hertz), 8000)
    assert (
        main(["predict", str(tmp_path / "model.json"), *paths, "-o", str(tmp_path / "y.npy")]) == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model.predict(paths), atol=1e-6)
