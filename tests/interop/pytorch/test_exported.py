"""Modules that go through PyTorch's exporter, here because they call `asinh`."""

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
from tests.interop.pytorch.test_gradients import hooked, limited


def test_names_ties_buffers_and_statistics_are_kept():
    module = around(
        lambda m, h: m.second(torch.asinh(m.norm(m.first(h))) * m.plain + m.kept),
        first=nn.LayerNorm(4),
        second=nn.LayerNorm(4),  # equal to the first, but not tied to it
        norm=nn.BatchNorm1d(4),
        plain=randn(4),
    )
    module.register_buffer("kept", randn(4))
    module.b.weight = module.a.weight
    module.a.bias.requires_grad_(False)
    model = ml.from_json(converted(module, randn(1, 4), exported=True).to_json())
    assert model["b.weight"] is model["a.weight"]
    assert_same_training(model, module, randn(5, 4))
    assert_same_outputs(model, module, randn(1, 4))


def test_dropout_and_the_names_of_inputs_and_outputs_are_kept():
    module = Function(lambda m, x: {"y": F.dropout(m.drop(torch.asinh(x)), 0.5, m.training)})
    module.drop = nn.Dropout()
    model = converted(module.eval(), randn(2, 4), exported=True)
    x = np.full((2000, 4), np.sinh(1))
    np.testing.assert_allclose(model.predict(input_0=x)["y"], 1)
    with ml.Tape(training=True):
        y = model(x)["y"].numpy()
    assert set(y.round(9).flat) == {0, 4}
    assert 0.7 < (y == 0).mean() < 0.8


LOST = {
    "leaves out its code for training": lambda m, h: h.clamp(-99, 99) if m.training else h,
    "Custom computes a gradient": lambda _, h: limited(h),
    "gradient differs .* it calls asinh": hooked(torch.neg),
}


@pytest.mark.parametrize("cause", LOST)
def test_what_the_exporter_leaves_out_is_named(cause):
    module, x = around(lambda m, h: torch.asinh(LOST[cause](m, h))), randn(3, 4)
    model = from_torch(module, (x,))
    assert_same_outputs(model, module, x * 999)
    assert_refuses_to_train(model, cause, x)
