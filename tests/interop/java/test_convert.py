"""`mindlayers convert` tells each format by its content."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mindlayers as ml
from mindlayers._cli.main import main
from mindlayers.interop._detect import detect
from tests.interop.java.files import stream, zipped
from tests.interop.java.mindseye import chain, dense
from tests.interop.java.test_dl4j import layer, model_zip, sequence

WEIGHT = np.array([[1.0, 2.0], [3.0, 4.0]])
ARRAY = stream(WEIGHT.ravel(), (2, 2), (2, 1))
UNMARKED = json.dumps(dense(WEIGHT, weights=WEIGHT, name=None)).encode()


@pytest.fixture
def convert(tmp_path):
    def run(content, *options):
        (tmp_path / "in.dat").write_bytes(content)
        return main(["convert", str(tmp_path / "in.dat"), str(tmp_path / "out.json"), *options])

    return run


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (json.dumps(chain(dense(WEIGHT.T))).encode("utf-16"), []),
        (zipped({"model.json": dense(WEIGHT.T)}), []),
        (UNMARKED, ["--dense-order", "old"]),
        (model_zip(sequence(layer("DenseLayer", 2, 2, hasBias=False)), WEIGHT), []),
    ],
    ids=["mindseye", "mindseye zip", "old order", "dl4j"],
)
def test_models(convert, tmp_path, content, options):
    assert convert(content, *options) == 0
    assert_allclose(ml.load(tmp_path / "out.json").predict(np.eye(2)), WEIGHT)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (ARRAY, []),
        (b"\3" + stream([0], (1,), (1,)) + ARRAY, ["--key", "labels"]),
        (b'{"dataType": "DOUBLE", "shape": [2, 2], "data": [1, 2, 3, 4]}', []),
    ],
    ids=["stream", "data set", "text"],
)
def test_arrays(convert, tmp_path, content, options):
    assert convert(content, *options) == 0
    assert_allclose(
        ml.Tensor.from_json((tmp_path / "out.json").read_text()).numpy(), WEIGHT, strict=True
    )


@pytest.mark.filterwarnings("default")
def test_a_question_names_the_option(convert, capsys):
    assert convert(UNMARKED) != 0
    assert "--dense-order" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ARRAY[:-1], [], "the file is cut short"),
        (UNMARKED[:-1], [], "not valid JSON"),
        (ARRAY, ["--dense-order", "old"], "--dense-order is for MindsEye files"),
        (zipped({"model.json": dense(WEIGHT)}), ["--max-bytes", "10"], "past the limit of 10"),
    ],
    ids=["cut array", "cut model", "wrong option", "limit"],
)
def test_bad_input_gives_one_message_and_no_file(
    convert, tmp_path, capsys, content, options, message
):
    assert convert(content, *options) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()


def test_other_files_are_not_claimed(tmp_path):
    ours = json.loads(ml.layers.Linear(2, 2).to_json(weights="numbers"))
    ours = {"a": "x" * 5000, **ours}  # so that the format is named late
    others = [ours, {"model_type": "bert", "sizes": [1, 2]}, [{}]]
    for content in [
        *(json.dumps(other).encode() for other in others),
        zipped({"a": b""}),
        b"",
        bytes(64),
    ]:
        (tmp_path / "file").write_bytes(content)
        assert detect(tmp_path / "file") is None, content[:40]


def test_an_array_becomes_a_npy_file(tmp_path):
    (tmp_path / "in.dat").write_bytes(ARRAY)
    assert main(["convert", str(tmp_path / "in.dat"), str(tmp_path / "out.npy")]) == 0
    assert np.load(tmp_path / "out.npy").tolist() == WEIGHT.tolist()
