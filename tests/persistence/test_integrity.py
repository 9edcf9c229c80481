import random

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.persistence import ENCODINGS, assert_same, large_model, small_model


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@pytest.mark.parametrize("weights", ["base64", "numbers"])
def test_no_flipped_bit_at_all_loads_as_a_different_model(weights):
    model = L.Linear(2, 1)
    text = model.to_json(weights=weights).encode()
    harmless = 0
    for bit in range(8 * len(text)):
        try:
            loaded = ml.from_json(flipped(text, bit))
        except ml.FormatError:
            continue
        assert_same(model, loaded)
        harmless += 1
    assert harmless < len(text) / 10


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["model.json", "model.json.gz"])
@pytest.mark.parametrize("weights", ENCODINGS)
def test_flips_and_cuts_in_any_file(tmp_path, weights, name, quantize):
    small_model().save(tmp_path / name, weights, quantize)
    model = ml.load(tmp_path / name)
    draw = random.Random(0).randrange
    for path in tmp_path.iterdir():
        sound = path.read_bytes()
        for _ in range(60):
            path.write_bytes(flipped(sound, draw(8 * len(sound))))
            try:
                loaded = ml.load(tmp_path / name)
            except ml.FormatError:
                continue
            assert_same(model, loaded)
        for _ in range(15):
            path.write_bytes(sound[: draw(20, len(sound) - 1)])
            with pytest.raises(ml.IntegrityError, match="cut short"):
                ml.load(tmp_path / name)
        path.write_bytes(sound)


@pytest.mark.parametrize("weights", ["base64", "sidecar"])
def test_the_damaged_tensor_is_named_in_a_large_file(tmp_path, weights):
    large_model().save(tmp_path / "model.json", weights, durable=False)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    sound = path.read_bytes()
    middle = len(sound) * 5 // 8
    for wrong in b"A", b"*", b'"', b"\\", b"\xff", b"=":
        path.write_bytes(sound[:middle] + wrong + sound[middle + 1 :])
        with pytest.raises(ml.IntegrityError, match=r"tensor 'value\.2' is damaged"):
            ml.load(tmp_path / "model.json")
    path.write_bytes(sound[:middle])
    with pytest.raises(ml.IntegrityError, match=r"'value\.2' is damaged.*cut short"):
        ml.load(tmp_path / "model.json")


@pytest.mark.parametrize("weights", ["base64", "numbers"])
def test_every_flip_in_a_small_tensor_names_it(weights):
    text = ml.Sequential([L.Linear(2, 2), L.Linear(2, 2)]).to_json(weights=weights).encode()
    start = text.index(b'"1.weight":', text.index(b'"weights"')) + 16
    for bit in range(8 * start, 8 * (start + 6)):
        with pytest.raises(ml.IntegrityError, match=r"'1\.weight'"):
            ml.from_json(flipped(text, bit))


def test_an_edit_is_reported_with_the_way_forward():
    text = L.LeakyReLU(0.25).to_json().replace("0.25", "0.5")
    with pytest.raises(
        ml.IntegrityError, match=r"settings have changed.*mindlayers seal.*verify=F"
    ):
        ml.from_json(text)
    assert ml.from_json(text, verify=False).negative_slope == 0.5
    with pytest.raises(ml.IntegrityError, match=r"unknown key 'slope'.*settings have changed"):
        ml.from_json(text.replace("negative_slope", "slope"))

    text = L.Linear(1, 1, weight=np.array([[0.25]])).to_json(weights="numbers")
    with pytest.raises(ml.IntegrityError, match=r"tensor 'weight' is damaged.*mindlayers seal"):
        ml.from_json(text.replace("[[0.25]]", "[[3]]"))
    assert ml.from_json(text.replace("[[0.25]]", "[[3]]"), verify=False).weight.item() == 3


def test_another_models_sidecar_is_noticed(tmp_path):
    for name in "ab":
        L.Linear(2, 2).save(tmp_path / f"{name}.json", "sidecar")
    first, second = sorted(tmp_path.glob("*.safetensors"))
    second.replace(first)
    with pytest.raises(ml.IntegrityError, match="tensor 'weight' is damaged"):
        ml.load(tmp_path / "a.json")
    with pytest.raises(ml.FormatError, match=f"sidecar '{second.name}' beside it, found no file"):
        ml.load(tmp_path / "b.json")
