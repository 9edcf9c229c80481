"""Models that MindsEye wrote, against the outputs that it computed."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mindlayers as ml
from tests.interop.java.files import MINDSEYE_FILES, real_files
from tests.interop.java.mindseye import input_gradients


def model_names():
    paths = sorted([*MINDSEYE_FILES.glob("*.json"), *MINDSEYE_FILES.glob("*.zip")])
    names = [path.name for path in paths if ".expected" not in path.name]
    assert len(names) == 40
    return names


def imported(name):
    if name == "2017_fully_connected.json":  # it may be from before or after January 2018
        with pytest.raises(ml.FormatError, match="dense_order"):
            ml.interop.from_mindseye(MINDSEYE_FILES / name)
        return ml.interop.from_mindseye(MINDSEYE_FILES / name, dense_order="old")
    return ml.interop.from_mindseye(MINDSEYE_FILES / name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", real_files(MINDSEYE_FILES, model_names))
def test_outputs_and_gradients_before_and_after_a_round_trip(name):
    expected = json.loads((MINDSEYE_FILES / name).with_suffix(".expected.json").read_text())
    inputs = [np.array([x, x], float) for x in expected["inputs"]]
    output = np.array([expected["output"]] * 2, float)
    published, tolerance = ~np.isnan(output), 10.0 ** -expected["decimals"]
    model = imported(name)
    copy = ml.from_json(model.to_json())
    assert copy.equals(model)
    for each in model, copy:
        for found in each.predict(*inputs), each(*inputs).numpy():
            assert found.shape == output.shape
            assert_allclose(found[published], output[published], rtol=0, atol=tolerance)
        for found, wanted in zip(
            input_gradients(each, inputs), expected.get("input_gradients", [])
        ):
            assert_allclose(found, [wanted] * 2, rtol=0, atol=tolerance)
