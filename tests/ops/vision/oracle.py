"""Comparing a layer's values and gradients with a PyTorch module or function."""

import numpy as np
import torch

import mindlayers as ml


class Draws:
    """Random settings as plain Python values."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one(self, low, high):
        return int(self.random.integers(low, high + 1))

    def each(self, low, high, count):
        return tuple(self.one(low, high) for _ in range(count))

    def pick(self, *options):
        return options[self.one(0, len(options) - 1)]

    def array(self, *shape):
        """Normal values: contiguous, channels-last, or strided."""
        x = self.random.standard_normal(shape)
        last = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
        return self.pick(x, last, np.repeat(x, 2, -1)[..., ::2])


def close(found, expected):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9, strict=True)


def values_and_gradients(layer, x, upstream):
    """The output, and the gradients for the input and for each parameter by name."""
    with ml.Tape() as tape:
        tape.watch(source := ml.Tensor(x))
        y = layer(source)
        total = ml.ops.sum(y * ml.Tensor(upstream))
    named = layer.named_parameters()
    gradients = tape.gradients(total, [source, *named.values()])
    return y.numpy(), gradients[source].numpy(), {n: gradients[p].numpy() for n, p in named.items()}


def assert_matches(layer, peer, x):
    """`peer` is a module with the same parameter names, or a function of the input."""
    weights = dict(peer.double().named_parameters()) if isinstance(peer, torch.nn.Module) else {}
    assert weights.keys() == layer.named_parameters().keys()
    for name, weight in weights.items():
        layer[name].assign(weight.detach().numpy())
    source = torch.tensor(x).contiguous().requires_grad_()
    expected = peer(source)
    upstream = np.random.default_rng(0).standard_normal(expected.shape)
    expected.backward(torch.tensor(upstream))

    y, x_gradient, gradients = values_and_gradients(layer, x, upstream)
    close(y, expected)
    close(layer.predict(x), expected)
    close(x_gradient, source.grad)
    for name, weight in weights.items():
        close(gradients[name], weight.grad)
    assert_free_sizes_agree(layer, x, y)


def assert_free_sizes_agree(layer, x, y):
    """A graph built on free sizes predicts the right shape, and computes the same."""
    from mindlayers._ir.dims import evaluate, expression_of

    sizes = {f"axis{i}": n for i, n in enumerate(x.shape) if i != 1}
    first, *rest = sizes
    symbol = ml.Input((first, x.shape[1], *rest), "float64")
    output = layer(symbol)
    assert tuple(evaluate(expression_of(n), sizes) for n in output.shape) == y.shape
    close(ml.Graph(symbol, output)(x).numpy(), y)
