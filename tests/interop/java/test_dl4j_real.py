"""Models that DL4J wrote, against the outputs and gradients that it computed."""

import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers.interop import from_dl4j, nd4j
from tests.interop.java.files import ND4J_FILES, nd4j_expectations, real_files, zipped

needs_files = pytest.mark.skipif(not ND4J_FILES.is_dir(), reason=f"{ND4J_FILES} is absent")
pytestmark = pytest.mark.filterwarnings("error")

INPUT_SHAPES = {"MLP": (2, 3), "LSTM": (2, 3, 4), "CNN": (2, 3, 26, 26), "moon": (2, 2)}


@pytest.mark.parametrize("name", real_files(ND4J_FILES, lambda: list(nd4j_expectations("models"))))
def test_models_before_and_after_a_round_trip(name):
    expected = nd4j_expectations("models")[name]
    model = from_dl4j(ND4J_FILES / name)
    weights = np.concatenate([weight.numpy().ravel() for weight in model.parameters()])
    assert weights.size == expected["coefficients"]["shape"][1]
    assert weights.sum(dtype=float) == pytest.approx(expected["coefficients"]["sum"], rel=1e-9)
    copy = ml.from_json(model.to_json())
    assert copy.equals(model)
    if "output" not in expected:
        x = np.ones(next(shape for kind, shape in INPUT_SHAPES.items() if kind in name))
        assert np.isfinite(copy.predict(x)).all()
        return
    x, y = (nd4j.read(ND4J_FILES / expected[key]) for key in ("input", "output"))
    for found in model.predict(x), model(x).numpy(), copy.predict(x):
        assert_allclose(found, y, rtol=0, atol=expected["atol"], strict=True)


def as_coefficients(arrays, names):
    """Dense weights are stored transposed and column-major, which is our row-major order."""
    return np.concatenate([arrays[name].ravel() for name in names])[None]


@needs_files
def test_the_gradient_of_the_upsampling_network():
    expected = nd4j_expectations("models")["models/upsampling_100a.zip"]
    x, y, wanted = (
        nd4j.read(ND4J_FILES / expected[key]) for key in ("input", "labels", "gradient")
    )
    model = from_dl4j(ND4J_FILES / "models/upsampling_100a.zip")
    with ml.Tape(training=True) as tape:
        loss = ml.ops.mse_loss(model(x), y) * len(x)
    gradients = tape.gradients(loss, model.parameters())
    found = {name: gradients[weight].numpy() for name, weight in model.named_parameters().items()}
    order = [
        "layer0.bias",
        "layer0.weight",
        "layer2.bias",
        "layer2.weight",
        "layer3.weight",
        "layer3.bias",
    ]
    assert_allclose(as_coefficients(found, order), wanted, rtol=0, atol=expected["gradient_atol"])


@needs_files
def test_dense_weights_lie_where_dl4js_named_gradients_do():
    """The network's flat gradient, imported as coefficients, must equal its named parts."""
    folder = ND4J_FILES / "models"
    with zipfile.ZipFile(folder / "moon.zip") as archive:
        entries = {"configuration.json": archive.read("configuration.json")}
    model = from_dl4j(
        zipped({**entries, "coefficients.bin": (folder / "moon_gradient.bin").read_bytes()})
    )
    for index in 0, 1:
        weight, bias = (nd4j.read(folder / f"moon_gradient_{index}_{part}.bin") for part in "Wb")
        assert_array_equal(model[f"layer{index}.weight"].numpy(), weight.T)
        assert_array_equal(model[f"layer{index}.bias"].numpy(), bias[0])
