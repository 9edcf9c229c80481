"""`up_to` and `replace` by the names of an imported model's modules, checked against PyTorch."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import mindlayers as ml
from mindlayers import layers as L

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return x + torch.relu(self.fc(x))  # It ends in an op that becomes no layer.


class Neck(Block):
    def forward(self, x):
        return torch.sin(self.fc(x)) * 2


class Gate(nn.Module):
    def forward(self, x, y):
        return torch.cos(x) * y


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.neck, self.twice, self.gate = nn.Linear(4, 4), Neck(), Block(), Gate()
        self.layer1, self.head = nn.Sequential(Block(), Block()), nn.Linear(4, 2)

    def forward(self, x):
        y = self.layer1(self.neck(self.stem(x)))
        return self.head(self.gate(self.twice(self.twice(y)), y))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module", params=["torchscript", "dynamo"])
def model(request, net, tmp_path_factory):
    path = tmp_path_factory.mktemp("scopes") / "net.onnx"
    batch = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(net, (torch.tensor(X),), path, dynamo=request.param == "dynamo", **batch)
    return reloaded(ml.interop.from_onnx(path))


def reloaded(model):
    return ml.from_json(model.to_json())


def output_of(net, name):
    seen = []
    with net.get_submodule(name).register_forward_hook(lambda _, __, y: seen.append(y)):
        net(torch.tensor(X))
    return seen[0].detach().numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["neck", "layer1", "layer1.0", "layer1.1.fc", "gate"])
def test_a_model_ends_at_a_module(model, net, name):
    expected = output_of(net, name)
    adapted = ml.training.add_lora(model, "*.fc", rank=2)
    for whole in model, model.up_to("gate"), adapted, ml.training.merge_lora(adapted):
        assert_close(reloaded(whole.up_to(name)).predict(X), expected)
    assert_close(model.up_to([name, "stem"]).predict(X)[name], expected)


class Wrapper(ml.Layer, type="tests.scopes.Wrapper"):
    base: ml.Layer

    def forward(self, x):
        return self.base(x) * 2


def in_a_graph(base):
    x = ml.Input(X.shape)
    return ml.Graph(x, base(x) * 2, names={"base": base})


WRAPPERS = [lambda base: ml.Sequential({"base": base, "last": L.Tanh()}), Wrapper, in_a_graph]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_model_ends_at_a_module(model, net, wrap):
    expected = output_of(net, "layer1")
    assert_close(reloaded(wrap(model).up_to("base.layer1")).predict(X), expected)
    found = reloaded(wrap(model).up_to(["base.layer1", "base.head", "base"])).predict(X)
    assert_close(found["base.layer1"], expected)
    assert_close(found["base"], model.predict(X))
    cut = wrap(model).up_to(["base.layer1", "base.stem"]).replace({"base.neck": L.Identity()})
    peer = copy.deepcopy(net)
    peer.neck = nn.Identity()
    assert_close(cut.predict(X)["base.layer1"], output_of(peer, "layer1"))


def test_a_module_is_replaced(model, net):
    peer = copy.deepcopy(net)
    peer.layer1[0], peer.neck, peer.head = nn.Tanh(), nn.Identity(), nn.Sigmoid()
    changes = {"layer1.0": L.Tanh(), "neck": L.Identity(), "head": L.Sigmoid()}
    changed = reloaded(model.replace(changes))
    assert_close(changed.predict(X), output_of(peer, "head"))
    assert_close(changed.up_to("layer1").predict(X), output_of(peer, "layer1"))
    assert "neck.fc" not in changed
    for wrap in WRAPPERS:
        wrapped = wrap(model).replace({f"base.{name}": new for name, new in changes.items()})
        assert_close(wrapped.predict(X), wrap(changed).predict(X))


def test_a_replaced_module_trains(model):
    changed = reloaded(model.replace(layer1=L.Linear(4, 4)))
    before = changed["layer1.weight"].numpy().copy()
    trainer = ml.training.Trainer(changed, L.MSELoss(), ml.training.Adam())
    trainer.fit(X, np.ones((3, 2)), progress=False)
    assert (changed["layer1.weight"].numpy() != before).all()


def test_what_has_no_one_answer_is_refused(model):
    with pytest.raises(ml.SettingError, match="'twice'"):
        model.up_to("twice")
    with pytest.raises(ml.SettingError, match="reads 2 tensors"):
        model.replace(gate=L.Identity())
    with pytest.raises(ml.SettingError, match=r"'neck' does not fit: Linear at 'layer1\.0\.fc'"):
        model.replace(neck=L.Linear(4, 5))
    with pytest.raises(ml.SettingError, match="inside 'neck'"):
        model.replace({"neck": L.Identity(), "neck.fc": L.Identity()})


def test_a_scope_outside_the_steps_is_refused_on_loading(model):
    text = json.dumps(json.loads(model.to_json()))
    start, stop = model.scopes["neck"]
    damaged = text.replace(f'"neck": [{start}, {stop}]', f'"neck": [{start}, 999]')
    with pytest.raises(ml.FormatError, match="scope 'neck'"):
        ml.from_json(damaged, verify=False)


def test_a_width_changes_across_the_start_of_a_converted_module(net):
    peer, model = copy.deepcopy(net), ml.interop.from_torch(net, (torch.tensor(X),))
    peer.stem, peer.neck.fc = nn.Linear(4, 6), nn.Linear(6, 4)
    example = {"stem": torch.zeros(3, 4), "neck.fc": torch.zeros(3, 6)}
    changes = {
        name: L.Linear(x.shape[1], len(part.bias), weight=part.weight.data, bias=part.bias.data)
        for name, x in example.items()
        for part in [peer.get_submodule(name)]
    }
    assert_close(reloaded(model.replace(changes)).predict(X), output_of(peer, "head"))
    with pytest.raises(ml.SettingError, match="does not fit"):
        model.replace({"neck.fc": changes["neck.fc"]})
