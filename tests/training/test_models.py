import subprocess
import sys
from importlib import resources

import numpy as np
import pytest

import mindlayers as ml
from mindlayers.models import _digits, _fashion_mnist
from tests.training import runs


def accuracy(model, images, labels):
    return (ml.training.predict(model, images).argmax(axis=1) == labels).mean()


@pytest.mark.parametrize(
    ("name", "recipe"), [("digits", _digits), ("fashion_mnist", _fashion_mnist)]
)
def test_a_model_is_small_credited_and_the_network_of_its_recipe(name, recipe):
    model = ml.models.load(name)
    assert len((resources.files(ml.models) / f"{name}.json").read_bytes()) < 1_000_000
    assert model.metadata["data"]["credit"] and len(model.metadata["classes"]) == 10
    assert (runs.ROOT / model.metadata["recipe"]).is_file()
    assert repr(model) == repr(recipe.network())
    assert ml.models.load(name) is not model


def test_digits_has_its_stated_accuracy_at_any_scale_of_pixels():
    model, (images, labels) = ml.models.load("digits"), _digits.data()[1]
    assert round(accuracy(model, images, labels), 4) == model.metadata["accuracy"] >= 0.97
    assert accuracy(model, (images * 255).astype(np.uint8), labels) >= 0.97


def test_fashion_mnist_has_its_stated_accuracy():
    if not _fashion_mnist.folder().is_dir():
        pytest.skip("needs the package dataset-fashion-mnist, or its folder in FASHION_MNIST")
    model, (images, labels) = ml.models.load("fashion_mnist"), _fashion_mnist.data("t10k")
    found = accuracy(model, images, labels)
    assert len(labels) == 10_000 and found >= 0.91
    assert found == pytest.approx(model.metadata["accuracy"], abs=5e-4)


def test_the_digits_recipe_runs(tmp_path):
    command = [sys.executable, runs.ROOT / "models/recipes/digits.py", tmp_path / "digits.json"]
    subprocess.run(command, env=runs.environment(), check=True)
    assert accuracy(ml.load(tmp_path / "digits.json"), *_digits.data()[1]) >= 0.97


@pytest.mark.parametrize("name", ["mnist", "../digits", "digits.json", None])
def test_an_unknown_name_lists_the_known(name):
    with pytest.raises(ml.SettingError, match="digits, fashion_mnist"):
        ml.models.load(name)
