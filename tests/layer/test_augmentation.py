"""The random layers, held against NumPy, Pillow, SciPy and the standard library."""

import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers._core.random import NoiseStream, using_noise

X = np.random.default_rng(0).random((6, 3, 9, 12), np.float32)


def every_kind():
    return ml.Sequential(
        [
            L.RandomHorizontalFlip(),
            L.RandomVerticalFlip(),
            L.RandomCrop((9, 12), padding=2),
            L.RandomRotation(30, "bilinear"),
            L.ColorJitter(0.3, 0.3, 0.3, 0.1),
        ]
    )


def trained(layer, x):
    with ml.Tape(training=True):
        return layer(x).numpy()


def test_nothing_changes_outside_training():
    np.testing.assert_array_equal(every_kind().predict(X), X)
    with ml.Tape(training=False):
        np.testing.assert_array_equal(every_kind()(X).numpy(), X)


@pytest.mark.parametrize(("kind", "axis"), [(L.RandomHorizontalFlip, 3), (L.RandomVerticalFlip, 2)])
def test_each_picture_is_flipped_on_its_own(kind, axis):
    x = np.random.default_rng(0).random((1000, 1, 2, 2))
    y = trained(kind(0.25), x)
    flipped, kept = ((y == other).all((1, 2, 3)) for other in (np.flip(x, axis), x))
    assert (flipped ^ kept).all() and 200 < flipped.sum() < 300


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_a_crop_is_any_window_of_the_padded_picture(mode):
    picture = np.arange(1, 41).reshape(2, 4, 5)
    padded = np.pad(picture, [(0, 0), (0, 1), (2, 0)], mode)
    windows = {padded[:, i : i + 3, j : j + 4].tobytes() for i in range(3) for j in range(4)}
    layer = L.RandomCrop((3, 4), (2, 0, 0, 1), padding_mode=mode)
    assert {y.tobytes() for y in trained(layer, np.stack([picture] * 200))} == windows
    np.testing.assert_array_equal(layer.predict(picture[None])[0], padded[:, 1:4, 1:5])


def test_a_crop_larger_than_the_picture_is_refused():
    layer = L.RandomCrop(10)
    assert layer.predict(np.ones((1, 1, 12, 12))).shape == (1, 1, 10, 10)
    for run in layer.predict, lambda x: trained(layer, x):
        with pytest.raises(ml.InputError, match="at least 10 by 10"):
            run(X)


@pytest.mark.parametrize("angle", [-100, 17, 180])
def test_rotation_equals_pillows_and_scipys(angle):
    nearest = trained(L.RandomRotation((angle, angle), fill=0.5), X)
    expected = Image.fromarray(X[1, 2]).rotate(angle, fillcolor=0.5)
    np.testing.assert_array_equal(nearest[1, 2], expected)
    smooth = trained(L.RandomRotation((angle, angle), "bilinear", 0.5), X)
    expected = ndimage.rotate(X, angle, (2, 3), False, order=1, mode="grid-constant", cval=0.5)
    np.testing.assert_allclose(smooth, expected, atol=1e-5)


def test_each_picture_gets_its_own_angle():
    ramp = np.broadcast_to(np.arange(5.0), (300, 1, 5, 5))
    y = trained(L.RandomRotation(40, "bilinear"), ramp)
    angles = np.degrees(np.arcsin(y[:, 0, 1, 2] - y[:, 0, 2, 2]))
    assert -40 <= angles.min() < -38 and 38 < angles.max() <= 40 and len({*angles}) == 300


@pytest.mark.parametrize("factor", [0.4, 1.7])
@pytest.mark.parametrize(
    ("name", "enhancer"),
    [
        ("brightness", ImageEnhance.Brightness),
        ("contrast", ImageEnhance.Contrast),
        ("saturation", ImageEnhance.Color),
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_colours_equal_pillows(name, enhancer, factor, mode):
    def levels(picture):
        return np.atleast_3d(picture).transpose(2, 0, 1)[None] / 255

    picture = Image.fromarray(np.uint8(X[0].transpose(1, 2, 0) * 255)).convert(mode)
    found = trained(L.ColorJitter(**{name: (factor, factor)}), levels(picture))
    np.testing.assert_allclose(found, levels(enhancer(picture).enhance(factor)), atol=1.6 / 255)


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.3])
def test_hue_equals_the_standard_librarys(turn):
    x = X[:1].copy()
    x[0, :, 0, :3] = [[0, 1, 1], [0, 1, 1], [0, 1, 0]]  # black, white and yellow
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in x.reshape(3, -1).T]
    expected = [colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv]
    found = trained(L.ColorJitter(hue=(turn, turn)), x)
    np.testing.assert_allclose(found.reshape(3, -1).T, expected, atol=1e-5)


def test_normalised_pictures_get_the_same_colours_and_others_are_not_clipped():
    settings = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}
    mean, std = (np.reshape(values, (3, 1, 1)) for values in settings.values())
    plain = trained(L.ColorJitter(0.4, 0.4, 0.4, 0.2), X)
    ml.seed(0)
    found = trained(L.ColorJitter(0.4, 0.4, 0.4, 0.2, **settings), (X - mean) / std)
    np.testing.assert_allclose(found * std + mean, plain, atol=1e-5)
    np.testing.assert_allclose(trained(L.ColorJitter((0.5, 0.5)), X * 200), X * 100, rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.RandomRotation(0.1),
        lambda: L.RandomRotation(-5),
        lambda: L.RandomRotation((5, 1)),
        lambda: L.ColorJitter(hue=-0.1),
        lambda: L.ColorJitter(hue=0.6),
        lambda: L.ColorJitter(contrast=(2, 1)),
    ],
)
def test_doubtful_settings_are_refused(make):
    with pytest.raises(ml.SettingError):
        make()


def test_a_part_of_the_batch_gets_the_draws_that_it_has_in_the_whole():
    def part(first, rows):
        with using_noise(NoiseStream(3, 7, first, rows)):
            return trained(every_kind(), X[first : first + rows])

    np.testing.assert_allclose(np.concatenate([part(0, 5), part(5, 1)]), part(0, 6), atol=1e-6)


def test_a_graph_with_free_sizes_and_a_16_bit_model_draw_the_same():
    x = ml.Input(("batch", 3, "height", "width"))
    graph = ml.Layer.from_json(ml.Graph(x, every_kind()(x)).to_json())
    narrow = every_kind()
    narrow.set_precision("float16")
    found = []
    for model in every_kind(), graph, narrow:
        ml.seed(0)
        found.append(trained(model, X))
    np.testing.assert_array_equal(found[1], found[0])
    np.testing.assert_allclose(found[2], found[0], atol=5e-3)


def test_gradients_in_training_equal_differences():
    x, model = ml.Parameter(X[:2], "float64"), every_kind()
    weights, direction = np.random.default_rng(1).normal(size=(2, *x.shape))

    def total(values):
        ml.seed(0)
        return (trained(model, values) * weights).sum()

    with ml.Tape(training=True) as tape:
        loss = (model(x) * weights).sum()
    found = (tape.gradients(loss, [x])[x].numpy() * direction).sum()
    step = 1e-7 * direction
    assert found == pytest.approx((total(x.numpy() + step) - total(x.numpy() - step)) / 2e-7, 1e-5)


def test_a_run_resumes_exactly(tmp_path):
    def trainer():
        ml.seed(0)
        model = ml.Sequential([every_kind(), L.Flatten(), L.Linear(X[0].size, 2)])
        return T.Trainer(model, L.CrossEntropyLoss(), T.SGD(lr=0.1))

    y, options = np.arange(6) % 2, {"batch_size": 2, "progress": False}
    whole = trainer()
    whole.fit(X, y, max_steps=7, **options)
    trainer().fit(X, y, max_steps=4, checkpoint=tmp_path / "run.json", **options)
    resumed = T.Trainer.load(tmp_path / "run.json")
    resumed.fit(X, y, max_steps=7, **options)
    assert resumed.model.equals(whole.model)
