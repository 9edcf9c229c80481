"""Modules as transformers gives them, and the formulas that such modules spell out."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers._module.tracing import trace
from mindlayers.interop import from_torch
from tests.interop.pytorch.comparing import (
    Function,
    assert_refuses_to_train,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)


def test_a_decoder_with_its_cache_on_and_one_prompt_by_name():
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
    module = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(50, (3, 7))
    example = transformers.BatchEncoding({"attention_mask": ids[:1] ** 0, "input_ids": ids[:1]})
    model = from_torch(module, example)
    assert module.config.use_cache
    assert isinstance(model["transformer"], ml.Graph)
    wanted = module(ids, attention_mask=ids**0).logits.detach()
    np.testing.assert_allclose(model.predict(ids, ids**0)["logits"], wanted, atol=1e-6)


def layer_drop(ends):
    def forward(m, x):
        for layer in m.layers:
            if m.training and torch.rand([]) < 0.25:
                if ends:
                    break
                continue
            x = layer(x)
        return x

    adding = [Function(lambda _, x, n=n: x + n) for n in (1, 2, 4)]
    return Function(forward, layers=nn.ModuleList(adding))


def test_layer_drop_skips_each_layer_on_its_own():
    model, x = ml.from_json(converted(layer_drop(False), randn(2, 3)).to_json()), np.zeros((2, 3))
    assert (model.predict(x) == 7).all()
    ml.seed(0)
    with ml.Tape(training=True):
        sums = np.array([model(x).numpy() for _ in range(300)]).astype(int)
    assert (sums == sums[:, :1, :1]).all()
    assert len(np.unique(sums)) == 8
    np.testing.assert_allclose([(sums & n > 0).mean() for n in (1, 2, 4)], 0.75, atol=0.08)


def test_a_draw_that_does_more_than_skip_a_layer_is_named():
    model = from_torch(layer_drop(True), (x := randn(2, 3),))
    assert_refuses_to_train(model, "reads a tensor's values", x)


def test_dropout_straight_after_a_value_of_training_can_be_kept_on():
    module = Function(lambda m, x: F.dropout(x + 2 if m.training else x * 3, 0.5, m.training))
    model, x = converted(module, randn(2, 3)), np.ones((99, 3))
    assert set(model.predict(x + 1).flat) == {6}
    with ml.training.keep_dropout():
        assert set(model.predict(x + 1).flat) == {0, 12}
    with ml.Tape(training=True):
        assert set(model(x + 1).numpy().flat) == {0, 8}


def curve(x, cube):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cube * x**3)))


def rms(x, axis):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)


@pytest.mark.parametrize(
    ("op", "formula", "near_miss"),
    [
        ("gelu", lambda _, x: curve(x, 0.044715), lambda _, x: curve(x, 0.0447)),
        ("silu", lambda _, x: x * x.sigmoid(), lambda _, x: x * x.detach().sigmoid()),
        ("rms_norm", lambda m, x: m.w * rms(x, -1), lambda m, x: m.w * rms(x, 1)),
    ],
)
def test_a_formula_becomes_one_op_only_if_it_is_exact(op, formula, near_miss):
    for forward in formula, near_miss:
        parts = {"w": nn.Parameter(randn(4)), "a": nn.Linear(4, 4)}
        module = Function(lambda m, x, forward=forward: forward(m, m.a(x)), **parts)
        model = converted(module, randn(2, 4, 4))
        names = [step.target.name for step in trace(model, model.inputs).steps]
        assert (names == ["linear", op]) == (forward is formula)
        assert_same_training(model, module, randn(3, 5, 4))


@pytest.mark.parametrize("shows_weights", [False, True])
def test_attention_becomes_one_op_unless_its_dropout_is_shared(shows_weights):
    def forward(m, x):
        scores = m.a(x) @ x.transpose(1, 2) / 2 + x[:, None, :, 0]
        later = torch.arange(x.size(1))[:, None] < torch.arange(x.size(1))
        weights = m.drop(scores.masked_fill(later, -math.inf).softmax(-1))
        return (weights @ x, weights) if shows_weights else weights @ x

    module = Function(forward, a=nn.Linear(4, 4), drop=nn.Dropout())
    model, x = converted(module, randn(2, 3, 4)), randn(3, 5, 4)
    assert ('"attention"' in model.to_json()) != shows_weights
    assert_same_outputs(model, module, x)
    with ml.Tape(training=True):
        found = model(x)
    if shows_weights:
        np.testing.assert_allclose(found[0].numpy(), found[1].numpy() @ x.numpy())
    else:
        assert not np.allclose(found.numpy(), model.predict(x))
