"""A published model, downloaded by name, against onnxruntime."""

import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import mindlayers as ml
from mindlayers import ops
from mindlayers.interop import from_onnx
from tests.hub import download
from tests.interop.onnx_import.building import steps

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
EXAMPLE = Path(__file__).parents[3] / "examples" / "minilm.py"


@pytest.fixture(scope="module")
def path():
    return download(REPOSITORY, "onnx/model.onnx")


def tokens(lengths, width):
    rng = np.random.default_rng(width)
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    ids, kinds = rng.integers(0, 30522, mask.shape), rng.integers(0, 2, mask.shape)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": kinds}


def test_outputs_are_those_of_onnxruntime(path, tmp_path):
    imported = from_onnx(path)
    imported.save(tmp_path / "minilm.json", durable=False)
    model, session = ml.load(tmp_path / "minilm.json"), onnxruntime.InferenceSession(path)
    assert model.equals(imported)
    for lengths, width in ([1], 1), ([9, 4, 0], 9), ([128, 31], 128), ([5] * 8, 16), ([400], 512):
        inputs = tokens(lengths, width)
        (wanted,) = session.run(None, inputs)
        np.testing.assert_allclose(model.predict(**inputs), wanted, 0, 1e-4, strict=True)


def test_it_reads_like_a_model_written_by_hand(path):
    model = from_onnx(path)
    found = Counter(steps(model))
    wanted = {"Embedding": 3, "Linear": 36, "LayerNorm": 13, "GELU": 6, "attention": 6}
    assert {kind: found[kind] for kind in wanted} == wanted
    assert found.total() < 140
    shapes = {step.kwargs["shape"] for step in model.program.steps if "shape" in step.kwargs}
    free = "batch_size", "sequence_length"
    assert shapes == {(*free, 12, 32), (*free, 384)}
    assert model["encoder.layer.5.intermediate.dense.weight"].shape == (1536, 384)


def test_every_weight_trains(path):
    model, inputs = from_onnx(path), tokens([6, 3], 6)

    def loss():
        return ops.mean(ops.square(model(**inputs)[:, 0] - 0.5))

    with ml.Tape(training=True) as tape:
        before = loss()
    gradients = tape.gradients(before, model.parameters())
    assert len(gradients) == 101
    ml.training.SGD(lr=0.01).step(gradients)
    assert loss().item() < before.item()


def test_the_example(path, tmp_path, monkeypatch, capsys):
    download(REPOSITORY, "tokenizer.json")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(EXAMPLE)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert printed == ["0.665", "0.007"]


def test_the_int8_file_stays_narrow_and_fused():
    path = download(REPOSITORY, "onnx/model_quantized.onnx")
    model, inputs = from_onnx(path), tokens([9, 4], 9)
    found = Counter(steps(model))
    wanted = {"quantized_matmul": 36, "dynamic_quantize": 24, "LayerNorm": 13, "GELU": 6}
    assert {kind: found[kind] for kind in wanted} == wanted
    assert found["attention"] == 6
    assert len(model.to_json()) < 1.4 * Path(path).stat().st_size
    (theirs,) = onnxruntime.InferenceSession(path).run(None, inputs)
    ours = model.predict(**inputs)
    # A last bit can move an activation to the next integer, and later layers spread that.
    assert ops.cosine_similarity(ours, theirs, axis=-1).min().item() > 0.99
