"""What a module does only in training: its own code, random draws, and changes to its state."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers.interop import from_torch
from tests.interop.pytorch.comparing import (
    Function,
    around,
    assert_refuses_to_train,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)


def with_buffer(function, value, persistent=True):
    module = around(function)
    module.register_buffer("kept", value.double(), persistent)
    return module


def averaging_in_place(m, h):
    if m.training:
        with torch.no_grad():
            m.kept.mul_(0.9).add_(h.mean(0) * 0.1)
    return h - m.kept


def averaging(m, h):
    if m.training:
        m.kept = 0.9 * m.kept + 0.1 * h.mean(0).detach()
    return h - m.kept


def masking(m, h):
    m.b.weight.data *= m.kept
    return h


def normalised(norm):
    module = around(lambda _, h: h.tanh())
    norm(module.a)
    return module


class NormThenRelu(nn.BatchNorm1d):
    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *state, self.training, 0.3).relu()


FOLLOWED = {
    "a limit that the example does not reach": lambda: around(
        lambda m, h: h.clamp(-5, 5) if m.training else h
    ),
    "a step before a batch norm": lambda: around(
        lambda m, h: m.norm(h if m.training else h.softmax(1)), norm=nn.BatchNorm1d(4)
    ),
    "a layer for training only": lambda: around(
        lambda m, h: h + m.extra(h) if m.training else h, extra=around(lambda _, h: h.sin())
    ),
    "a batch norm of its own": lambda: around(lambda m, h: m.norm(h), norm=NormThenRelu(4)),
    "a buffer changed in place": lambda: with_buffer(averaging_in_place, torch.zeros(4)),
    "a buffer replaced": lambda: with_buffer(averaging, torch.zeros(4)),
    "a masked weight": lambda: with_buffer(masking, torch.ones(4, 4).tril()),
    "spectral norm": lambda: normalised(nn.utils.parametrizations.spectral_norm),
    "the older spectral norm": lambda: normalised(nn.utils.spectral_norm),
    "a chance of zero": lambda: around(lambda m, h: -h if m.training and torch.rand([]) < 0 else h),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_both_modes_are_followed(name):
    module = FOLLOWED[name]().eval()
    model = ml.from_json(converted(module, randn(1, 4) / 9).to_json())
    for _ in range(2):
        assert_same_training(model, module, randn(5, 4) * 9)
    assert_same_outputs(model, module, randn(3, 4) * 9)


@pytest.mark.parametrize(
    "name", ["a buffer changed in place", "a buffer replaced", "spectral norm"]
)
def test_a_second_call_under_one_tape_reads_the_updated_buffers(name):
    module, x = FOLLOWED[name](), randn(5, 4) * 9
    model = converted(module, randn(1, 4) / 9)
    with ml.Tape(training=True):
        found = [model(x).numpy() for _ in range(3)]
    expected = [module.train()(x).detach() for _ in range(3)]
    torch.testing.assert_close(list(map(torch.tensor, found)), expected, atol=1e-4, rtol=1e-4)
    assert_same_outputs(model, module.eval(), x)


class AlwaysFrozen(Function):
    def train(self, mode=True):
        super().train(mode)
        self.rest.eval()
        return self


@pytest.mark.parametrize("how", ["by the user", "by train", "by forward"])
def test_parts_left_in_eval_mode_stay_there(how):
    rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.TransformerEncoderLayer(4, 2, 4))
    module = (AlwaysFrozen if how == "by train" else Function)(
        lambda m, x: m.norm((m.rest.eval() if how == "by forward" else m.rest)(x)),
        rest=rest.train(how != "by the user"),
        norm=nn.BatchNorm1d(4),
    )
    model = converted(module, randn(2, 4, 4))
    rest.eval()
    assert_same_training(model, module, randn(5, 4, 4), keep_modes=True)


def rows(x):
    return x.size(0), 1


# Each is given ones. They are followed by the mean and the deviation of what they give in training.
DRAWS = {
    "torchvision's stochastic depth": (
        lambda x: x * torch.empty(rows(x), dtype=x.dtype).bernoulli_(0.8).div_(0.8),
        1,
        0.5,
    ),
    "drop connect": (lambda x: x / 0.8 * torch.floor(0.8 + torch.rand(rows(x))), 1, 0.5),
    "normal noise": (lambda x: x + 2 * torch.randn_like(x), 1, 2),
    "noise in place": (lambda x: x + x.new_empty(x.shape).normal_(2, 3), 3, 3),
    "uniform noise": (lambda x: x * torch.empty_like(x).uniform_(0, 6), 3, 3**0.5),
    "a chance for each value": (lambda x: torch.bernoulli(x / 2), 0.5, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_draws_happen_in_training_only(name):
    draw, mean, deviation = DRAWS[name]
    module = Function(lambda m, x: draw(x) if m.training else x)
    model = ml.from_json(converted(module, torch.ones(2, 1).double()).to_json())
    x = np.ones((20_000, 1))
    np.testing.assert_array_equal(model.predict(x), x)
    with ml.Tape(training=True):
        first, second = model(x).numpy(), model(x).numpy()
    assert (first != second).any()
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], 0.05, 0.02)


def test_noise_of_a_fixed_shape_is_no_constant():
    model = converted(around(lambda m, h: h + torch.randn(4) if m.training else h), randn(4))
    with ml.Tape(training=True):
        assert (model(np.zeros(4)).numpy() != model(np.zeros(4)).numpy()).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3),
        lambda: nn.LSTM(4, 4, 2, dropout=0.3),
        lambda: Function(lambda m, x: m.a(x, x, x), a=nn.MultiheadAttention(4, 2, 0.3)),
    ],
)
def test_dropout_inside_standard_modules_passes_the_check(make):
    x = randn(3, 5, 4)
    model = converted(make(), x)
    with ml.Tape(training=True):
        assert (model(x)[0].numpy() != model.predict(x)[0]).any()


def warming_up(m, h):
    m.calls += m.training
    return h * 2 if m.training and m.calls > 100 else h


def rarely(chance):
    return lambda m, h: h * 2 if m.training and chance(m) < 0.001 else h


SHARED_GENERATOR = np.random.default_rng(0)
LOST = {
    "random numbers": lambda: around(rarely(lambda _: SHARED_GENERATOR.random())),
    "numbers that cannot": lambda: around(rarely(lambda _: np.random.default_rng().random())),
    "reads a tensor's values": lambda: around(rarely(lambda _: torch.rand([]))),
    "draws random numbers": lambda: around(rarely(lambda _: random.random())),
    "draws random": lambda: around(rarely(lambda m: m.rng.random()), rng=np.random.default_rng(0)),
    "draws": lambda: around(lambda m, h: h[:, torch.randperm(4)] if m.training else h),
    "carries state .* in 'calls'": lambda: around(warming_up, calls=0),
    "carries state .* in 'kept'": lambda: with_buffer(averaging, torch.zeros(4), persistent=False),
    "other outputs in training": lambda: Function(lambda m, x: (x, -x) if m.training else x + 1),
}


@pytest.mark.parametrize("cause", LOST)
def test_training_that_cannot_be_kept_is_named(cause):
    module, x = LOST[cause](), randn(3, 4)
    model = from_torch(module, (x,))
    assert_same_outputs(model, module, x)
    assert_refuses_to_train(model, cause, x)
    with ml.Tape():  # gradients in inference are right
        model(x)


def test_once_accepted_the_rest_of_training_is_kept():
    inner = around(rarely(lambda _: torch.rand([])))
    x = randn(50, 4)
    model = from_torch(nn.Sequential(inner, nn.Dropout()), (x,)).accept_training_differences()
    with ml.Tape(training=True):
        assert 0.3 < (model(x).numpy() == 0).mean() < 0.7
