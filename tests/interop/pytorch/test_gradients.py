"""A converted model has PyTorch's gradients, or refuses to train until the user accepts."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training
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


def custom(forward, backward):
    """An `autograd.Function`'s `apply`, from `forward(*args)` and `backward(gradient, *args)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, *args):
            context.args = args
            return forward(*args)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient, *context.args)

    return Custom.apply


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x, strength):
        return x.view_as(x)

    @staticmethod
    def setup_context(context, inputs, output):
        context.strength = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


def hooked(hook):
    def function(_, h):
        if h.requires_grad:
            h.register_hook(hook)
        return h

    return function


def binarised(_, h):
    h.data = h.data.sign()
    return h


def stopped_beyond_five(gradient, x):
    gradient = gradient.clone()
    gradient[x.abs() > 5] = 0
    return gradient


swish = custom(lambda x: x * x.sigmoid(), lambda g, x: g * x.sigmoid() * (1 + x * (-x).sigmoid()))
product = custom(lambda x, w: x @ w, lambda g, x, w: (g @ w.T, x.T @ g))
passing = custom(torch.round, lambda g, _: g)
limited = custom(torch.clone, stopped_beyond_five)
clipping = custom(torch.clone, lambda g, _: g.clamp(-50, 50))
feedback = custom(lambda x, w: x @ w, lambda g, _, w: (g @ w.sign(), None))

KEPT = {
    "an activation": lambda _, h: swish(h),
    "a product": lambda m, h: product(h, m.a.weight),
    "straight through": lambda _, h: passing(h),
    "a limit that the example does not reach": lambda _, h: limited(h),
    "reversal": lambda _, h: Reversal.apply(h, 0.3),
    "its own input, reversed": lambda _, h: custom(lambda x: x, lambda g, _: -g)(h),
    "its own input": lambda _, h: custom(lambda x: x, lambda g, _: g)(h),
    "one inside another": lambda m, h: checkpoint(
        lambda x: product(x, m.a.weight), h, use_reentrant=True
    ),
    "a hook that scales": hooked(torch.neg),
    "a hook that only looks": hooked(lambda g: g.norm().item() and None),
    "detach": lambda _, h: h + (h.round() - h).detach() + h.data,
    "assignment to data": binarised,
    "a checkpoint": lambda m, h: checkpoint(m.b, h, use_reentrant=False),
    "a reentrant checkpoint": lambda m, h: checkpoint(m.b, h, use_reentrant=True),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_gradient_of_the_modules_own_is_kept(name):
    module, x = around(KEPT[name]), randn(7, 4) * 9
    model = ml.from_json(converted(module, randn(2, 4) / 9).to_json())
    assert_same_training(model, module, x)
    assert_same_outputs(model, module, x)


def changed(change):
    module = around(lambda _, h: h.tanh())
    change(module)
    return module


LOST = {
    "Custom computes": lambda: around(lambda _, h: clipping(h)),
    "Custom computes a gradient": lambda: around(lambda m, h: feedback(h, m.a.weight)),
    "a hook computes": lambda: around(hooked(lambda g: g.clamp(-20, 20))),
    "backward hook on 'b'": lambda: changed(
        lambda m: m.b.register_full_backward_hook(lambda _, given, __: (given[0] * 2,))
    ),
    "differs from PyTorch's for 'a.weight'": lambda: changed(
        lambda m: m.a.weight.register_hook(lambda g: g.clamp(-30, 30))
    ),
    "'[ab].weight' share memory": lambda: changed(
        lambda m: setattr(m.b, "weight", nn.Parameter(m.a.weight.T))
    ),
}


@pytest.mark.parametrize("cause", LOST)
def test_a_gradient_that_cannot_be_kept_is_named(cause):
    module, x = LOST[cause](), randn(3, 4)
    model = from_torch(module, (x,))
    assert_same_outputs(model, module, x)
    assert_refuses_to_train(model, cause, x)


def test_a_backward_hook_that_changes_nothing_costs_nothing():
    module = changed(lambda m: m.b.register_full_backward_hook(lambda *_: None))
    assert_same_training(converted(module, randn(2, 4)), module, randn(3, 4))


def test_the_refusal_stays_with_the_part_that_holds_the_cause():
    parts = around(lambda _, h: clipping(h)), around(lambda _, h: h.tanh())
    x = randn(3, 4)
    model = from_torch(nn.Sequential(*parts), (x,))
    assert_refuses_to_train(ml.Sequential([model[0], L.Linear(4, 1)]), "Custom computes", x)
    assert_same_training(model[1], parts[1], x)


def test_a_refusal_of_unknown_origin_stays_with_every_part():
    features = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double()
    features[0].weight.register_hook(torch.neg)
    model = from_torch(Function(lambda m, x: m.features(x), features=features), (randn(3, 4),))
    assert_refuses_to_train(model["features"], "backward hook", randn(3, 4))


def test_refusing_and_accepting_from_end_to_end(tmp_path):
    path, x, y = tmp_path / "model.json", np.ones((8, 4)), np.zeros((8, 4))
    from_torch(around(lambda _, h: clipping(h)), (randn(2, 4),)).save(path)
    model = ml.load(path)
    before = model.predict(x)

    def fit(model):
        training.Trainer(model, L.MSELoss(), training.SGD(lr=0.1)).fit(x, y, epochs=3)

    with pytest.raises(ml.SettingError, match="accept_training_differences"), ml.Tape():
        model(x)
    with pytest.raises(ml.SettingError, match="Custom computes a gradient"):
        fit(model)
    np.testing.assert_array_equal(model.predict(x), before)

    model.accept_training_differences().save(path)
    model = ml.load(path)
    fit(model)
    assert np.square(model.predict(x)).mean() < np.square(before).mean()


def test_constants_and_buffers_are_never_weights():
    module = around(lambda m, h: h * m.plain + m.kept + m.passing, plain=randn(4))
    module.register_buffer("kept", randn(4))
    module.register_buffer("passing", randn(4), persistent=False)
    model = converted(module, randn(2, 4)).unfreeze()
    trainable = {name: p.trainable for name, p in model.named_parameters().items()}
    assert trainable == {"kept": False, **{name: True for name, _ in module.named_parameters()}}


def test_rounding_in_a_deep_network_is_no_difference():
    """In float32, rounding alone flips a ReLU or a maximum now and then, and with it gradients."""
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(30)]
    module = nn.Sequential(*(layer for block in blocks for layer in block))
    assert isinstance(from_torch(module, (torch.randn(2, 16, 16, 16),)), ml.Sequential)
