"""Converting leaves the module alone, and refuses one whose answers depend on earlier calls."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers.interop import from_torch
from tests.interop.pytorch.comparing import around, assert_same_outputs, converted, randn


class Busy(nn.Module):
    """It changes all that it can, some of it through a hook and a lambda that refer to itself."""

    def __init__(self, activation):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("count", torch.zeros(()))
        self.calls, self.seen, self.total, self.tally = 0, [], torch.zeros(()), np.zeros(1)
        self.linear.register_forward_hook(self.keep)
        self.finish = lambda h: activation(self, self.norm(h))

    def keep(self, module, inputs, output):
        self.seen.append(output)

    def forward(self, x):
        self.calls += 1
        self.count += 1
        self.total += 1
        self.tally += random.random() + np.random.rand()
        self.linear.weight.data.clamp_(-0.1, 0.1)
        return self.finish(self.linear(x.relu_()))


def everything(module):
    generators = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
    tensors = [*module.state_dict(keep_vars=True).values(), module.total]
    return (
        [(id(x), x.data_ptr(), x.tolist(), x.requires_grad, id(x.grad)) for x in tensors],
        [(m.training, sorted(vars(m)), list(m._forward_hooks)) for m in module.modules()],
        (module.calls, len(module.seen), module.tally.tolist(), generators),
    )


@pytest.mark.parametrize(
    "activation",
    [
        lambda m, h: F.dropout(h, 0.5, m.training),
        lambda _, h: F.celu(h),
        lambda m, h: h + m.count,
    ],
    ids=["followed", "decomposed", "refused"],
)
def test_the_module_and_the_example_are_left_alone(activation):
    module, x = Busy(activation), torch.randn(3, 4)
    module.norm.bias.grad = torch.ones(4)
    module.linear.eval()
    before, given = everything(module), x.clone()
    with contextlib.suppress(ml.FormatError):
        from_torch(module, (x,))["linear.bias"].assign(np.ones(4))
    assert everything(module) == before
    assert torch.equal(x, given)
    assert module.norm.bias.grad.tolist() == [1] * 4


def test_a_backward_pass_that_is_under_way_still_works():
    module = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    x, twin = torch.randn(3, 4), copy.deepcopy(module)
    loss = module(x).sin().sum()
    from_torch(module, (x,))
    loss.backward()
    twin(x).sin().sum().backward()
    torch.testing.assert_close(module[0].weight_orig.grad, twin[0].weight_orig.grad)


def test_a_weight_outside_the_module_gets_no_gradient():
    outside = nn.Parameter(randn(4))
    converted(around(lambda _, h: h * outside), randn(2, 4))
    assert outside.grad is None


def test_converting_does_not_move_our_own_random_numbers():
    def mask(between):
        ml.seed(1)
        between()
        with ml.Tape(training=True):
            return ml.ops.dropout(np.ones(64)).tolist()

    module = around(lambda m, h: h + torch.randn_like(h) if m.training else h)
    assert mask(lambda: converted(module, randn(2, 4))) == mask(lambda: None)


def test_a_module_made_in_inference_mode():
    with torch.inference_mode():
        module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double()
    assert isinstance(from_torch(module, (randn(2, 4),)), ml.Sequential)
    assert module[0].weight.is_inference()


def previous(m, h):
    before, m.state = m.state, h.detach().mean()
    return h + before


def first_seen(m, h):
    m.state = h.detach().mean() if m.state is None else m.state
    return h - m.state


def peak(m, h):
    m.state.copy_(torch.maximum(m.state, h.detach().max()))
    return h / m.state


def every_hundredth(m, h):
    m.state += 1
    return h if m.state % 100 else -h


@pytest.mark.parametrize(
    ("function", "state"),
    [(previous, 0), (first_seen, None), (peak, torch.tensor(5.0)), (every_hundredth, 0)],
)
def test_state_that_changes_later_answers_is_refused(function, state):
    with pytest.raises(ml.FormatError, match=r"carries state .* in 'state'.* as an input"):
        from_torch(around(function, state=state), (randn(2, 4),))


def test_a_cache_is_no_state():
    def cached(m, h):
        if m.cache is None or m.cache.size(0) < h.size(0):
            m.cache = torch.arange(h.size(0))[:, None]
        return h + m.cache[: h.size(0)]

    module = around(cached, cache=None)
    assert_same_outputs(converted(module, randn(2, 4)), module, randn(9, 4))


@pytest.mark.parametrize(
    "function", [lambda _, h: h + 1e-9 * torch.randn_like(h), lambda _, h: F.dropout(h, 1e-6)]
)
def test_a_module_that_is_random_in_inference_is_refused(function):
    with pytest.raises(ml.FormatError, match="random in inference"):
        from_torch(around(function), (randn(2, 4),))
