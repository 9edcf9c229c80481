import copy

import numpy as np
import pytest
import torch
from torch import nn

import mindlayers as ml
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves, map_leaves


class Function(nn.Module):
    """A module whose forward is `function(self, *inputs)`, with `parts` as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def around(function, **parts):
    """A module that applies `function(self, h)` between two linear layers, `a` and `b`."""
    linears = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}
    return Function(lambda m, x: m.b(function(m, m.a(x))), **linears, **parts).double()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def converted(module, *inputs):
    """The module in float64. It must train without acceptance."""
    model = ml.interop.from_torch(module.double(), inputs)
    assert not any(getattr(part, "training_differences", None) for part in layers_in(model))
    return model


def assert_refuses_to_train(model, cause, *inputs):
    with pytest.raises(ml.SettingError, match=cause), ml.Tape(training=True):
        model(*as_numpy(inputs))


def as_numpy(inputs):
    return map_leaves(lambda x: x.numpy().copy() if isinstance(x, torch.Tensor) else x, inputs)


def assert_same_outputs(model, module, *inputs, tolerance=1e-9):
    found = [y for y in leaves(model.predict(*as_numpy(inputs))) if y is not None]
    wanted = [y for y in leaves(module.eval()(*copy.deepcopy(inputs))) if y is not None]
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), tolerance, tolerance, strict=True)


def assert_same_training(model, module, *inputs, keep_modes=False):
    """The same names, and after one pass the same gradients and running statistics."""
    with ml.Tape(training=True) as tape:
        total = ml.ops.sin(next(leaves(model(*as_numpy(inputs))))).sum()
    gradients = tape.gradients(total, model.parameters())
    (module if keep_modes else module.train()).zero_grad()
    next(leaves(module(*copy.deepcopy(inputs)))).sin().sum().backward()

    learnt = dict(module.named_parameters())
    state = {
        name: x
        for name, x in module.state_dict(keep_vars=True).items()
        if "num_batches" not in name
    }
    first_names = list({id(x): name for name, x in reversed(state.items())}.values())
    ours = {name: p for name, p in model.named_parameters().items() if "num_batches" not in name}
    assert sorted(ours) == sorted(first_names)
    for name, parameter in ours.items():
        theirs = state[name]
        np.testing.assert_allclose(parameter.numpy(), theirs.detach(), 1e-9, 1e-9, err_msg=name)
        assert parameter.trainable == (name in learnt and theirs.requires_grad)
        if parameter.trainable:
            wanted = 0 if theirs.grad is None else theirs.grad
            np.testing.assert_allclose(
                gradients[parameter].numpy(), wanted, 1e-9, 1e-9, err_msg=name
            )
