"""Paths and Pillow images as the inputs of a model."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main

PATHS = ["a.jpg", "b.png", "c.tif"]
STEPS = {"size": [4, 6], "mean": [0.5, 0.4, 0.3], "std": [0.25], "interpolation": "bicubic"}


class Wrapper(ml.Layer, type="tests.PictureWrapper"):
    inner: ml.Layer

    def forward(self, x):
        return self.inner(x) * 1


@pytest.fixture(autouse=True)
def _pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 4), np.uint8)
    turned = Image.Exif()
    turned[274] = 6
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=turned)
    Image.fromarray(pixels).save("b.png")
    Image.fromarray(pixels[:9, :, 0].astype(np.uint16) * 200).save("c.tif")


def described():
    model = ml.Sequential([L.Identity()])
    model.metadata["preprocessing"] = STEPS
    return model


def test_the_steps_equal_pillows():
    upright = Image.open("a.jpg").rotate(-90, expand=True)
    levels = np.asarray(upright.resize((6, 4), Image.Resampling.BICUBIC)) / 255
    expected = ((levels - STEPS["mean"]) / 0.25).transpose(2, 0, 1)
    np.testing.assert_allclose(described().predict("a.jpg"), expected[None], atol=1e-6)


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        pd.Series,
        pl.Series,
        lambda paths: [*map(Path, paths)],
        lambda paths: [*map(Image.open, paths)],
    ],
)
def test_python_equals_the_command_line(form):
    described().save("model.json")
    assert main(["predict", "model.json", *PATHS, "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(ml.load("model.json").predict(form(PATHS)), np.load("out.npy"))
    np.testing.assert_array_equal(described()(form(PATHS)).numpy(), np.load("out.npy"))


def in_a_graph(*layers):
    x = y = ml.Input(("batch", 3, "height", "width"))
    for layer in layers:
        y = layer(y)
    return ml.Graph(x, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: ml.Sequential([inner, L.Identity()]),
        lambda inner: ml.Sequential([L.RandomHorizontalFlip(), L.ColorJitter(0.1), inner]),
        lambda inner: ml.Sequential([ml.Sequential([L.RandomRotation(5)]), inner]),
        lambda inner: ml.Sequential([L.Dropout(0.1), L.GaussianNoise(0.1), inner]),
        in_a_graph,
        lambda inner: in_a_graph(L.RandomVerticalFlip(), inner),
        Wrapper,
        lambda inner: ml.Sequential([Wrapper(inner)]),
    ],
)
def test_the_preparation_follows_a_wrapped_model(wrap):
    wrap(described()).save("model.json", examples=PATHS, portable=True)
    np.testing.assert_array_equal(ml.load("model.json").predict(PATHS), described().predict(PATHS))


def test_a_preparation_that_the_input_does_not_reach_is_not_ignored_in_silence():
    model = ml.Sequential([L.ReLU(), described()])
    with pytest.raises(ml.SettingError, match="does not get this input unchanged"):
        model.predict("b.png")
    model.metadata["preprocessing"] = {}
    assert model.predict("b.png").shape == (1, 3, 12, 8)


@pytest.mark.parametrize(
    "take", [list, lambda base: [base[1]], lambda base: base.layers[:2], lambda base: [*base[:2]]]
)
def test_a_chain_made_of_anothers_first_layers_keeps_the_preparation(take):
    base = ml.Sequential([L.RandomHorizontalFlip(), L.Identity(), L.Identity()])
    base.metadata["preprocessing"] = STEPS
    model = ml.Sequential([*take(ml.from_json(base.to_json())), L.Identity()])
    found = ml.from_json(model.to_json()).predict(PATHS)
    np.testing.assert_array_equal(found, described().predict(PATHS))
    assert not ml.Sequential(list(base)[2:]).metadata


def test_a_models_own_preparation_outranks_that_of_an_earlier_wrapper():
    inner = described()
    ml.Sequential([inner]).metadata["preprocessing"] = {"size": [2, 2]}
    np.testing.assert_array_equal(ml.Sequential([inner]).predict(PATHS), inner.predict(PATHS))


class Uses(ml.Layer, type="tests.PictureUses"):
    use: str

    def forward(self, x, given):
        return x * USES[self.use](given)


class Annotated(ml.Layer, type="tests.PictureAnnotated"):
    def forward(self, x, given: "str | None"):
        return x * (len(given) if isinstance(given, str) else -x.item())


class PassesOn(Wrapper, type="tests.PicturePassesOn"):
    def forward(self, x, given):
        return self.inner(x, given)


AS_TEXT = {
    "length": len,
    "method": lambda name: name.index("g") + 1,
    "key": lambda name: {"b.png": 5, "x.png": 5}[name],
    "comparison": lambda name: 5 if name[-4:] == ".png" else 0,
    "path": lambda name: len(Path(name).name),
    "format": lambda name: len(f"{name}"),
    "sum": lambda name: len("" + name),
    "pattern": lambda name: re.search("png", name).end(),
    "type": lambda name: 5 if isinstance(name, str) else 0,
}
AS_TENSOR = {
    "op": ml.ops.mean,
    "arithmetic": lambda picture: ml.ops.mean(1 * picture),
    "item": lambda picture: ml.ops.mean(picture[0]),
    "values": lambda picture: picture.numpy().mean(),
    "count": lambda picture: len(picture) * ml.ops.mean(picture),
    "join": lambda picture: ml.ops.mean(ml.ops.concatenate([picture, picture])),
    "layer": lambda picture: ml.ops.mean(L.Identity()(picture)),
}
USES = AS_TEXT | AS_TENSOR


@pytest.mark.parametrize("name", ["b.png", "x.png"])  # one is a file and one is not
@pytest.mark.parametrize("layer", [*map(Uses, AS_TEXT), Annotated()], ids=[*AS_TEXT, "annotation"])
def test_a_users_layer_that_wants_a_text_gets_it(layer, name):
    for model in layer, ml.Sequential([layer]), PassesOn(layer):
        assert model.predict(np.ones(1), name) == model(np.ones(1), given=name).item() == 5


@pytest.mark.parametrize("use", AS_TENSOR)
def test_a_users_layer_that_wants_a_tensor_gets_the_picture(use):
    expected = L.Identity().predict("b.png").mean()
    for model in Uses(use), PassesOn(Uses(use)):
        np.testing.assert_allclose(model.predict(np.ones(1), "b.png"), expected, 1e-5)


def test_each_input_gets_its_own_preparation():
    small, large = ml.Input(("batch", 1, 2, 2), name="small"), ml.Input(None, name="large")
    model = ml.Graph((small, large), (small * 1, described()(large)))
    for found in model.predict(PATHS, PATHS), model.predict({"large": PATHS, "small": PATHS}):
        assert [y.shape for y in found] == [(3, 1, 2, 2), (3, 3, 4, 6)]


def test_without_metadata_the_first_convolution_tells_the_channels():
    model = ml.Sequential([L.RandomHorizontalFlip(), L.Conv2d(1, 2, 1)])
    assert model.predict(Image.new("RGB", (5, 4))).shape == (1, 2, 4, 5)
    with pytest.raises(ml.FormatError, match=r"b\.png: expected the size of a\.jpg.*preprocessing"):
        model.predict(PATHS)


def test_what_is_no_picture_is_named():
    Path("cut.png").write_bytes(Path("b.png").read_bytes()[:100])
    with Image.open("b.png") as closed:
        pass
    for given, message in [
        (["a.jpg", "gone.jpg"], "gone.jpg: cannot be read"),
        (["cut.png"], "cut.png"),
        ([None, "a.jpg"], "row 0: expected the path"),
        (["a.jpg", closed], "row 1"),
    ]:
        with pytest.raises(ml.MindLayersError, match=message):
            described().predict(given)


def test_the_preparation_stays_when_the_head_is_replaced():
    chain = ml.Sequential({"pool": L.GlobalAvgPool(), "head": L.Linear(3, 2)})
    x = ml.Input(("batch", 3, "height", "width"))
    graph = ml.Graph(x, chain["head"](chain["pool"](x)), names=chain.layers)
    means = described().predict(PATHS).mean((2, 3))
    for model in chain, graph:
        model.metadata["preprocessing"] = STEPS
        for changed in model.replace(head=L.Identity()), model.up_to("pool"):
            np.testing.assert_allclose(changed.predict(PATHS), means, atol=1e-6)


def test_a_slice_that_leaves_out_only_augmentation_keeps_the_preparation():
    model = ml.Sequential([L.RandomHorizontalFlip(), L.Identity(), L.Identity()])
    model.metadata["preprocessing"] = STEPS
    np.testing.assert_array_equal(model[1:].predict(PATHS), described().predict(PATHS))
    assert "preprocessing" not in model[2:].metadata


class PictureAndText(ml.Layer, type="tests.PictureAndText"):
    sees: ml.Layer
    reads: ml.Layer

    def forward(self, picture, text):
        return self.sees(picture) + self.reads(text)


def test_a_users_layer_trains_on_pictures_beside_texts():
    texts, labels = ["a.jpg", "two cats", "a dog"], ["x", "y", "z"]
    read = L.Tokenizer.fit(texts, vocab_size=30)
    model = PictureAndText(
        ml.Sequential([described(), L.GlobalAvgPool()]),
        ml.Sequential([read, L.Embedding(read.vocab_size, 3), L.MaskedMean()]),
    )
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(lr=0.5))
    trainer.fit((PATHS, texts), labels, epochs=10, progress=False)
    assert model.classify(PATHS, texts).tolist() == labels
