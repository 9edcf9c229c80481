"""Networks from both of PyTorch's exporters: values at other sizes, layers, and gradients."""

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import ops
from mindlayers.interop import from_onnx
from tests.interop.onnx_import import networks
from tests.interop.onnx_import.building import as_tuple, steps

LAYERS = {
    "cnn": {"Conv2d", "BatchNorm2d", "PReLU", "ReLU6", "SiLU", "Hardswish", "MaxPool2d", "Linear"},
    "unet": {"ConvTranspose2d", "GroupNorm", "InstanceNorm2d", "Mish", "PixelShuffle", "resize"},
    "tagger": {"Embedding", "LSTM", "GRU", "Conv1d", "Linear"},
    "gpt": {"Embedding", "LayerNorm", "RMSNorm", "GELU", "Linear", "attention"},
    "vit": {"Conv2d", "LayerNorm", "GELU", "Linear", "attention"},
    "indexing": {"Linear", "attention"},
}
NAMES = {
    "cnn": {"depthwise.weight", "slope.weight", "late_norm.running_var", "head.bias"},
    "unet": {"down.weight", "group_norm.weight", "up.bias"},
    "tagger": {"words.weight", "lstm.weight_ih_l0_reverse", "gru.bias_hh_l0"},
    "gpt": {"words.weight", "norm.weight", "qkv.weight", "narrow.weight"},
    "vit": {"token", "block.linear1.weight", "block.norm2.bias"},
    "indexing": {"mix.weight", "mix.bias"},
}
FUSED_BY_THE_EXPORTER = {"cnn": ["stem.weight", "norm.weight", "norm.bias"]}


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, None), (True, None)])
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_an_exported_network(name, dynamo, opset, tmp_path):
    network = networks.NETWORKS[name]
    module = networks.export(name, tmp_path / "model.onnx", dynamo, opset)
    imported = from_onnx(tmp_path / "model.onnx")
    graph = ml.from_json(imported.to_json())
    assert graph.equals(imported)
    assert LAYERS[name] <= set(steps(graph))
    assert NAMES[name] <= set(graph.named_parameters())
    assert "shape" not in steps(graph)

    for x in map(network.example, network.shapes):
        for ours, theirs in zip(as_tuple(graph.predict(x)), as_tuple(module(x)), strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), 1e-4, 1e-4, strict=True)

    wanted = as_tuple(module.double()(x if network.ids else x.double()))[0]
    direction = torch.randn_like(wanted)
    (wanted * direction).sum().backward()
    graph.set_precision("float64")
    with ml.Tape() as tape:
        loss = ops.sum(as_tuple(graph(x))[0] * direction.numpy())
    gradients = tape.gradients(loss, graph.parameters())

    # Weights are paired by their values, as exporters lose some names.
    by_values = {parameter.numpy().tobytes(): gradient for parameter, gradient in gradients.items()}
    unpaired = []
    for key, parameter in module.named_parameters():
        gradient = by_values.pop(parameter.detach().numpy().tobytes(), None)
        if gradient is None:
            unpaired.append(key)
        else:
            np.testing.assert_allclose(gradient.numpy(), parameter.grad, 1e-4, 1e-5, err_msg=key)
    assert unpaired == FUSED_BY_THE_EXPORTER.get(name, [])
    assert len(by_values) == (2 if unpaired else 0)


class Tables(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)
        self.std = torch.nn.Parameter(torch.rand(4) + 1)
        self.register_buffer("table", torch.randn(4))

    def forward(self, x):
        angles = torch.outer(torch.arange(6.0), 0.1 ** torch.arange(4.0))
        return self.mix(x * angles.cos() + self.table) / self.std


def test_only_what_pytorch_learned_is_trainable(tmp_path):
    module, x = Tables().eval(), torch.randn(2, 6, 4)
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=True, verbose=False)
    graph = from_onnx(tmp_path / "model.onnx")
    assert set(graph.named_parameters()) == {"mix.weight", "mix.bias", "std"}
    np.testing.assert_allclose(graph.predict(x), module(x).detach(), atol=1e-5)
