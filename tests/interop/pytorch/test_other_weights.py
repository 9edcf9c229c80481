"""A converted model is its original at other weights and precisions too, or says that it is not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers.interop import from_torch, load_safetensors, save_safetensors
from tests.interop.pytorch.comparing import (
    Function,
    around,
    assert_refuses_to_train,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)


def retrain(model, module):
    """Give both the same new weights, as training does."""
    for name, weight in module.train().named_parameters():
        if weight.requires_grad:
            weight.data.normal_()
            model[name].assign(weight.detach().numpy())


class Adapted(nn.Linear):
    """It holds its adapter inside its frozen weight while it is in eval mode."""

    def __init__(self, start):
        super().__init__(4, 4)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(start(4, 2))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * self.up @ self.down
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.down.T @ self.up.T if self.training else 0)


class Caching(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.table = compute, nn.Parameter(torch.zeros(4))

    def train(self, mode=True):
        self.cache = None if mode else self.compute(self.table).detach()
        return super().train(mode)

    def forward(self, x):
        return x + (self.compute(self.table) if self.training else self.cache)


class Averaged(nn.Linear):
    """Its eval() puts other weights in place, and so changes the answers."""

    def train(self, mode=True):
        if not mode:
            self.bias.data = self.weight.data.mean(1)
        return super().train(mode)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Adapted(torch.zeros),
        lambda: Adapted(torch.zeros).eval(),
        lambda: Adapted(torch.randn),
        lambda: Caching(lambda table: table.flip(0)),
        lambda: Averaged(4, 4),
    ],
)
def test_what_eval_computes_follows_the_weights(make):
    module, x = nn.Sequential(nn.Linear(4, 4), make()), randn(3, 4)
    module.training = module[1].training
    model = ml.from_json(converted(module, x).to_json())
    retrain(model, module)
    assert_same_training(model, module, x)
    assert_same_outputs(model, module, x)


def test_a_cache_that_cannot_be_followed_refuses_other_weights(tmp_path):
    module = Caching(lambda table: torch.tensor(table.tolist(), dtype=table.dtype)).double()
    model, x = from_torch(module, (randn(3, 4),)), randn(2, 4)
    assert_same_outputs(model, module, x)
    assert_refuses_to_train(model, "with other weights", x)
    save_safetensors(model, tmp_path / "weights")
    with pytest.raises(ml.SettingError, match="Load the weights in PyTorch"):
        load_safetensors(model, tmp_path / "weights")
    assert not load_safetensors(model.accept_training_differences(), tmp_path / "weights")


@pytest.mark.parametrize("start", [0, 1e-9])
def test_a_layer_of_zeros_does_not_hide_a_hook(start):
    module, x = around(lambda _, h: h), randn(3, 4)
    nn.init.constant_(module.b.weight, start)
    module.a.weight.register_hook(torch.tril)
    model = from_torch(module, (x,))
    assert_refuses_to_train(model, "hook on 'a.weight'", x)
    assert (model["b.weight"].numpy() == start).all()
    assert (module.b.weight == start).all()


@pytest.mark.parametrize("asserts", [False, True])
def test_a_module_that_works_only_near_its_weights_still_trains(asserts):
    def forward(m, h):
        assert not asserts or torch.compiler.is_compiling() or m.share < 1
        return h * (1 - m.share).sqrt()

    module = around(forward, share=nn.Parameter(torch.tensor(0.9999)))
    assert_same_training(converted(module, randn(3, 4)), module, randn(3, 4))


LOSSES = {
    "smoothed": lambda h, y: F.cross_entropy(h, y.argmax(1), label_smoothing=0.25, ignore_index=1),
    "saturated": lambda h, y: F.binary_cross_entropy((h * 1e3).sigmoid(), y),
    "weighted": lambda h, y: F.binary_cross_entropy_with_logits(h, y, y, pos_weight=y[0]),
    "likelihood": lambda h, y: F.nll_loss(h, y.argmax(1), y[0].detach(), reduction="sum"),
    "divergence": lambda h, y: F.kl_div(h, y, reduction="batchmean", log_target=True),
    "distances": lambda h, y: F.mse_loss(h, y) + F.l1_loss(h, y) + F.huber_loss(h, y, delta=0.3),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_keeps_its_settings(name):
    def forward(m, x, y):
        return LOSSES[name](m.head(x), y.detach())

    module, inputs = Function(forward, head=nn.Linear(4, 4)), (randn(6, 4), randn(6, 4).sigmoid())
    for weight in module.parameters():
        nn.init.zeros_(weight)
    model = converted(module, *inputs)
    retrain(model, module)
    assert_same_outputs(model, module, *inputs, tolerance=1e-6)
    assert_same_training(model, module, *inputs)


@pytest.mark.parametrize(
    "constant",
    [
        lambda x: torch.arange(300, 304, dtype=x.dtype),
        lambda x: torch.tensor([301.0, 0.1, 7.7, 1e3], dtype=x.dtype),
        lambda x: x.new_tensor([301.0, 0.1, 7.7, 1e3]),
        lambda x: x.new_full((4,), 301.1),
        lambda x: torch.linspace(0.1, 301, 4).to(x.dtype),
        lambda x: torch.linspace(0.1, 301, 4).type_as(x),
    ],
)
def test_widening_gives_constants_their_exact_values(constant):
    module = Function(lambda m, x: m.a(x) + constant(x) / 3, a=nn.Linear(4, 4)).bfloat16()
    model = ml.from_json(from_torch(module, (torch.randn(2, 4).bfloat16(),)).to_json())
    model.set_precision("float32", storage="float32")
    assert_same_outputs(model, module.float(), torch.randn(3, 4), tolerance=1e-5)


def test_a_narrow_constant_may_still_be_read():
    module = Function(lambda _, x: x * torch.tensor(2.0, dtype=x.dtype).item())
    model = from_torch(module, (torch.randn(2, 4).half(),))
    assert model.predict(np.ones((3, 1), "float16")).tolist() == [[2]] * 3
