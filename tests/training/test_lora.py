"""Low-rank adapters, against the formula in PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import mindlayers as ml
from mindlayers import layers as L
from mindlayers.training import add_lora, merge_lora
from tests.cases import floats, integers
from tests.layer.variants import KINDS, NAMES, X, assert_saves_trains_and_resumes, model_of


def trainable(model):
    return {name: p for name, p in model.named_parameters().items() if p.trainable}


def stirred(model):
    for seed, weight in enumerate(trainable(model).values()):
        weight.assign(floats(*weight.shape, seed=seed) / 8)
    return model


def assert_merges(tuned, original, *inputs, **named):
    merged = ml.from_json(merge_lora(ml.from_json(tuned.to_json())).to_json())
    np.testing.assert_allclose(
        *(first(m.predict(*inputs, **named)) for m in (merged, tuned)), atol=2e-5, rtol=1e-5
    )
    assert list(merged.named_parameters()) == list(original.named_parameters())
    assert list(trainable(merged)) == list(trainable(original))
    assert "LoRA" not in merged.to_json() and merged.metadata == original.metadata


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


@pytest.mark.parametrize(
    ("kind", "settings", "x"),
    [
        ("Linear", (4, 3), floats(2, 5, 4)),
        ("Embedding", (6, 4), integers(6, 2, 5)),
        ("Conv1d", (2, 3, 3), floats(2, 2, 6)),
        ("Conv2d", (4, 6, 3, 2, 1, 1, 2), floats(2, 4, 5, 5)),
        ("ConvTranspose2d", (2, 3, 2), floats(2, 2, 3, 3)),
    ],
)
def test_outputs_and_gradients_follow_the_formula(kind, settings, x):
    module = getattr(nn, kind)(*settings)
    model = ml.Sequential({"part": getattr(L, kind)(*settings, **module.state_dict())})
    tuned = stirred(add_lora(model, "part", rank=2, alpha=3))
    a, b = (torch.tensor(p.numpy(), requires_grad=True) for p in trainable(tuned).values())
    weight = module.weight + 1.5 * (b @ a).reshape(module.weight.shape)
    expected = torch.func.functional_call(module, {"weight": weight}, torch.tensor(x))
    expected.square().sum().backward()
    with ml.Tape() as tape:
        y = tuned(x)
        loss = (y * y).sum()
    gradients = tape.gradients(loss, tuned.parameters())
    np.testing.assert_allclose(y.numpy(), expected.detach(), atol=1e-5)
    for ours, theirs in zip(trainable(tuned).values(), (a, b)):
        np.testing.assert_allclose(gradients[ours].numpy(), theirs.grad, atol=1e-4, rtol=1e-4)
    assert_merges(tuned, model, x)


@pytest.mark.parametrize("width", [8, 6])
def test_the_projections_of_attention(width):
    module = nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True)
    state = {k: v for k, v in module.state_dict().items() if "." not in k}
    out = L.Linear(8, 8, **module.out_proj.state_dict())
    layer = L.MultiheadAttention(8, 2, kdim=width, vdim=width, out_proj=out, **state)
    tuned = stirred(add_lora(layer, ["*.query", "v_proj"], rank=2))
    packed = module.in_proj_weight
    q, v = packed.data.chunk(3)[::2] if width == 8 else (module.q_proj_weight, module.v_proj_weight)
    for weight, name in (q, "query"), (v, "value"):
        weight.data += torch.tensor(
            tuned[f"{name}_lora_b"].numpy() @ tuned[f"{name}_lora_a"].numpy()
        )
    inputs = floats(2, 3, 8), floats(2, 4, width), floats(2, 4, width, seed=1)
    expected = module(*map(torch.tensor, inputs))[0].detach()
    np.testing.assert_allclose(tuned.predict(*inputs)[0], expected, atol=1e-5)
    assert_merges(tuned, layer, *inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_adapters_train_and_the_original_stays(kind, monkeypatch, tmp_path):
    model = model_of(kind, monkeypatch, tmp_path)
    model["body.fc1"].freeze()
    before = model.to_json()
    tuned = add_lora(model, ["*.fc?", "head"], rank=2)
    assert len(trainable(tuned)) == 6 and all("lora" in name for name in trainable(tuned))
    np.testing.assert_allclose(tuned.predict(X), model.predict(X), atol=1e-6)
    assert set(tuned.classify(X)) <= set(NAMES)
    assert_saves_trains_and_resumes(tuned, tmp_path)
    assert_merges(stirred(tuned), model, X)
    expected = tuned.predict(X)
    ml.training.Trainer(merge_lora(tuned), L.MSELoss(), ml.training.SGD()).fit(X, X[:, :3])
    assert model.to_json() == before
    ml.training.Trainer(model, L.MSELoss(), ml.training.SGD()).fit(X, X[:, :3])
    np.testing.assert_array_equal(tuned.predict(X), expected)


@pytest.mark.parametrize("storage", ["bfloat16", "float64"])
def test_the_precision_stays(storage):
    model = ml.Sequential([L.Linear(4, 4), L.Linear(4, 2)])
    model.set_precision(None, storage)
    np.testing.assert_array_equal(add_lora(model, "0").predict(X), model.predict(X), strict=True)


def test_variants_load_in_a_new_process(tmp_path):
    block, x = L.TransformerEncoderLayer(4, 2, 4), floats(1, 2, 4)
    model = stirred(add_lora(block, ["*.query", "linear1"])).up_to("linear2")
    model.save(tmp_path / "model.json", durable=False)
    code = (
        f"import mindlayers, sys; print(mindlayers.load(sys.argv[1]).predict({x.tolist()}).sum())"
    )
    found = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.json"])
    assert float(found) == pytest.approx(model.predict(x).sum(), abs=1e-5)


def test_an_imported_layer_that_is_held_under_two_names():
    x, module = floats(5, 2, 8), nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0)).eval()
    model = ml.interop.from_torch(module, torch.tensor(x))
    module[0].linear2 = new = nn.Linear(16, 8)
    variant = model.replace({"0.linear2": L.Linear(16, 8, **new.state_dict())})
    np.testing.assert_allclose(variant.predict(x), module(torch.tensor(x)).detach(), atol=1e-5)
    assert_merges(stirred(add_lora(model, ["*.query", "*.linear1"])), model, x)


def test_statistics_stay_as_they_are():
    model = ml.Sequential([L.Linear(4, 3), L.BatchNorm1d(3)])
    tuned = add_lora(model, "0")
    ml.training.Trainer(tuned, L.MSELoss(), ml.training.SGD()).fit(X, X[:, :3])
    assert not tuned["1.running_mean"].numpy().any()


class Tied(ml.Layer, type="tests.lora.Tied"):
    table: L.Embedding

    def forward(self, ids):
        return self.table(ids) @ self.table.weight.T


@pytest.mark.parametrize("targets", ["table", "*"])
def test_tied_weights_merge_to_the_same_outputs(targets):
    ids, table = ml.Input(("batch",), "int64"), L.Embedding(5, 4)
    for model in (
        Tied(table),
        ml.Graph(ids, table(ids) @ table.weight.T, names={"table": table}),
        ml.Sequential({"table": table, "head": L.Linear(4, 5, False, weight=table.weight)}),
    ):
        tuned = stirred(add_lora(model, targets, rank=2))
        if targets == "*" or not isinstance(model, ml.Sequential):
            assert_merges(tuned, model, [0, 3])
        np.testing.assert_allclose(merge_lora(tuned).predict([1]), tuned.predict([1]), atol=1e-5)


class Projection(nn.Module):
    """A matrix of its own, as GPT-2 has in place of `nn.Linear`."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 4)

    def forward(self, x):
        return x @ self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(8, 8), nn.Linear(8, 8), Projection()

    def forward(self, x):
        return x + (self.query(x) @ self.key(x).transpose(1, 2)).softmax(-1) @ self.value(x)


@pytest.mark.parametrize("route", ["torch", "onnx"])
@pytest.mark.filterwarnings("ignore")
def test_imported_models_can_be_changed(route, tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(Block(), Block(), nn.Linear(8, 2)).eval(), floats(4, 3, 8)
    if route == "torch":
        model = ml.interop.from_torch(module, torch.tensor(x))
    else:
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module, torch.tensor(x), tmp_path / "m.onnx", dynamo=False, **axes)
        model = ml.interop.from_onnx(tmp_path / "m.onnx").accept_training_differences()
    tuned = add_lora(model, ["*.query", "*.value"], rank=2)
    assert len(trainable(tuned)) == 8
    assert_saves_trains_and_resumes(tuned, tmp_path, x)
    assert_merges(stirred(tuned), model, x)
    expected = module[1].key(module[0](torch.tensor(x[:2]))).detach()
    np.testing.assert_allclose(model.up_to("1.key").predict(x[:2]), expected, atol=1e-5)
    assert model.replace({"2": L.Linear(8, 5)}).predict(x).shape == (4, 3, 5)
    with pytest.raises(ml.SettingError, match="does not fit"):
        model.replace({"1.key": L.Linear(8, 5)})


def test_padded_sequences_pass_through_adapters():
    model = ml.Sequential([L.Embedding(6, 4), L.Linear(4, 4), L.MaskedMean()])
    assert_merges(stirred(add_lora(model, "*")), model, [[1, 2, 3], [4]])


def test_what_cannot_be_meant_is_refused():
    model = ml.Sequential({"fc": L.Linear(4, 4), "act": L.ReLU()})
    for targets in "*.query", "act", ["fc", "fc2"]:
        with pytest.raises(ml.SettingError, match=r"matches no Linear.*\['fc'\]"):
            add_lora(model, targets)
    with pytest.raises(ml.SettingError, match="rank"):
        add_lora(model, "fc", rank=0)
    with pytest.raises(ml.SettingError, match="adapters already"):
        add_lora(add_lora(model, "fc"), "fc")
    with pytest.raises(ml.SettingError, match="expected a model with adapters"):
        merge_lora(model)
