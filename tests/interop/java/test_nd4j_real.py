"""Arrays that ND4J itself wrote."""

import io
import json
import zipfile

import numpy as np
import pytest

from mindlayers.interop import nd4j
from tests.interop.java.files import ND4J_FILES, nd4j_expectations, real_files

DTYPES = {"DOUBLE": "float64", "FLOAT": "float32", "HALF": "float16", "LONG": "int64"}


def names(section):
    return real_files(ND4J_FILES, lambda: list(nd4j_expectations(section)))


def check_values(array, expected):
    assert (array.dtype, list(array.shape)) == (DTYPES[expected["dtype"]], expected["shape"])
    assert array.ravel()[:4].tolist() == expected["first"]
    assert array.ravel()[-1] == expected["last"]
    assert array.sum(dtype=np.float64) == pytest.approx(expected["sum"], rel=1e-9)


def rewritten(array, expected, form):
    file = io.BytesIO()
    nd4j.write(array, file, form=form, order=expected["order"], mode=expected["mode"])
    return file.getvalue()


def check_stream(data, expected):
    array = nd4j.read(data)
    check_values(array, expected)
    if expected.get("canonical"):
        assert rewritten(array, expected, "stream") == data


@pytest.mark.parametrize("name", names("arrays"))
def test_arrays(name):
    check_stream((ND4J_FILES / name).read_bytes(), nd4j_expectations("arrays")[name])


@pytest.mark.parametrize("name", names("models"))
def test_coefficients(name):
    with zipfile.ZipFile(ND4J_FILES / name) as archive:
        data = archive.read("coefficients.bin")
    check_stream(data, nd4j_expectations("models")[name]["coefficients"])


@pytest.mark.parametrize("name", names("json"))
def test_arrays_inside_json(name):
    arrays = nd4j.read_all(ND4J_FILES / name)
    document = json.loads((ND4J_FILES / name).read_bytes())
    for key, expected in nd4j_expectations("json")[name]["fields"].items():
        if isinstance(expected, list):
            assert arrays[key].tolist() == expected
        else:
            check_values(arrays[key], expected)
            assert json.loads(rewritten(arrays[key], expected, "base64")) == document[key]
