"""Models that came from other frameworks go out again."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

import mindlayers as ml
from mindlayers.interop import from_dl4j, from_mindseye, from_onnx, nd4j
from tests.cases import floats, integers
from tests.interop.java.files import MINDSEYE_FILES, ND4J_FILES, nd4j_expectations, real_files
from tests.interop.onnx_export.running import Exported

pytestmark = pytest.mark.filterwarnings("ignore")

DL4J_SHAPES = {"MLP": (2, 3), "LSTM": (2, 3, 4), "CNN": (2, 3, 26, 26), "moon": (2, 2)}


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(20, 8), torch.nn.Embedding(16, 8)
        self.mix = torch.nn.Linear(8, 24)
        self.norm, self.memory = torch.nn.LayerNorm(8), torch.nn.GRU(8, 5, batch_first=True)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        q, k, v = self.mix(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        seen = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
        x = self.norm(x + seen.transpose(1, 2).reshape(batch, length, -1))
        return self.memory(x)[0], x[:, length // 2 :].mean(1)


def test_an_onnx_model_keeps_its_interface_and_outputs(tmp_path):
    def arrays(batch, length):
        return integers(20, batch, length), np.tri(batch, length, 1, dtype=np.int64)

    torch.manual_seed(0)
    source, free = tmp_path / "source.onnx", {0: "batch", 1: "length"}
    torch.onnx.export(
        Reader().eval(),
        tuple(map(torch.from_numpy, arrays(2, 5))),
        source,
        input_names=["ids", "mask"],
        output_names=["states", "pooled"],
        dynamic_axes={"ids": free, "mask": free},
        dynamo=False,
    )
    original = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    exported = Exported(from_onnx(source), tmp_path)
    assert exported.inputs == dict.fromkeys(["ids", "mask"], ("batch", "length"))
    assert list(exported.outputs) == ["states", "pooled"]
    for ids, mask in arrays(1, 3), arrays(4, 11):
        exported.agrees(ids, mask, wanted=original.run(None, {"ids": ids, "mask": mask}))


def mindseye_names():
    paths = sorted([*MINDSEYE_FILES.glob("*.json"), *MINDSEYE_FILES.glob("*.zip")])
    return [path.name for path in paths if ".expected" not in path.name]


@pytest.mark.parametrize("name", real_files(MINDSEYE_FILES, mindseye_names))
def test_mindseye_models(name, tmp_path):
    expected = json.loads((MINDSEYE_FILES / name).with_suffix(".expected.json").read_text())
    model = from_mindseye(MINDSEYE_FILES / name, "old" if name.startswith("2017") else "auto")
    inputs = [np.array([x, x], float) for x in expected["inputs"]]
    exported = Exported(model, tmp_path, inputs).agrees(*inputs)
    if all(shape[0] == "batch" for shape in exported.inputs.values()):
        exported.agrees(*(x[:1] for x in inputs))


@pytest.mark.parametrize("name", real_files(ND4J_FILES, lambda: list(nd4j_expectations("models"))))
def test_dl4j_models(name, tmp_path):
    expected, model = nd4j_expectations("models")[name], from_dl4j(ND4J_FILES / name)
    if "input" in expected:
        x = nd4j.read(ND4J_FILES / expected["input"])
    else:
        x = floats(*next(shape for kind, shape in DL4J_SHAPES.items() if kind in name))
    x = x.astype(model.inputs[0].dtype)
    tolerance = 2e-3 if x.dtype == "float16" else 1e-4
    Exported(model, tmp_path).agrees(x, tolerance=tolerance).agrees(x[:1], tolerance=tolerance)


def test_a_mindseye_layer_needs_no_outside_files(tmp_path):
    layer = {
        "class": "com.simiacryptus.mindseye.layers.java.FullyConnectedLayer",
        "inputDims": [2, 2, 1],
        "outputDims": [2],
        "weights": [[1, 0, 0, 0], [0, 0, 1, 1]],
    }
    model = from_mindseye(json.dumps(layer).encode(), dense_order="new")
    exported = Exported(model, tmp_path, ml.Input(("batch", 1, 2, 2), "float64"))
    exported.agrees(np.ones((3, 1, 2, 2)), wanted=np.array([[1.0, 2.0]] * 3))
