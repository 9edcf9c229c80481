"""Comparing an op with PyTorch or NumPy: values, gradients, and shapes under free sizes."""

import numpy as np
import torch

import mindlayers as ml
from mindlayers._ir.dims import evaluate, expression_of


def random_shape(rng, least=0, most=4):
    return tuple(rng.integers(1, 5, rng.integers(least, most + 1)).tolist())


def random_axes(rng, rank):
    """None, one axis or several, counted from either end."""
    axes = [int(axis - rank * rng.integers(2)) for axis in rng.permutation(rank)]
    kind = rng.integers(3) if rank else 0
    return (None, axes[0] if rank else 0, tuple(axes[: rng.integers(1, rank + 2)]))[kind]


def broadcastable(rng, shape):
    return tuple(n if rng.random() < 0.7 else 1 for n in shape[rng.integers(len(shape) + 1) :])


def values(rng, shape, low=-2.0, high=2.0):
    """Random float64 values; half the time a view with reversed axes and gaps."""
    if not shape or rng.random() < 0.5:
        return rng.uniform(low, high, shape)
    return rng.uniform(low, high, (2 * shape[-1], *shape[-2::-1]))[::-2].T


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_close(found, wanted, tolerance=1e-9):
    np.testing.assert_allclose(found.numpy(), wanted, tolerance, tolerance, strict=True)


def same_as_numpy(ours, theirs, *arrays, tolerance=1e-9):
    with np.errstate(all="ignore"):
        wanted = listed(theirs(*arrays))
    for found, expected in zip(listed(ours(*map(ml.Tensor, arrays))), wanted, strict=True):
        assert_close(found, np.asarray(expected), tolerance)


def same_as_torch(ours, theirs, *arrays, free=True):
    references = [torch.tensor(x.copy(), requires_grad=x.dtype.kind == "f") for x in arrays]
    wanted = listed(theirs(*references))
    rng = np.random.default_rng(0)
    weights = [np.asarray(rng.normal(size=tuple(y.shape))) for y in wanted]
    total = sum((y * torch.tensor(w)).sum() for y, w in zip(wanted, weights))
    if total.requires_grad:
        total.backward()

    inputs = [ml.Tensor._wrap(x) for x in arrays]  # no copy, so that views stay views
    with ml.Tape() as tape:
        watched = [tape.watch(x) for x in inputs if x.dtype == "float64"]
        found = listed(ours(*inputs))
        # The last term keeps the tape from being empty where nothing has a gradient.
        total = sum((y * w).sum() for y, w in zip(found, weights)) + (watched[0] * 0).sum()
    gradients = tape.gradients(total, watched)
    for y, expected in zip(found, wanted, strict=True):
        assert_close(y, expected.detach().numpy())
    for x, reference in zip(inputs, references):
        if reference.requires_grad:
            expected = torch.zeros_like(reference) if reference.grad is None else reference.grad
            assert_close(gradients[x], expected.numpy())
    if free:
        same_with_free_sizes(ours, *arrays)


def same_with_free_sizes(function, *arrays):
    """In a graph where every size is free, the shapes inferred and the values are the same."""
    names = [[f"n{i}_{axis}" for axis in range(x.ndim)] for i, x in enumerate(arrays)]
    sizes = {name: size for row, x in zip(names, arrays) for name, size in zip(row, x.shape)}
    inputs = tuple(ml.Input(row, x.dtype) for row, x in zip(names, arrays))
    symbols = tuple(listed(function(*inputs)))
    wanted = listed(function(*map(ml.Tensor, arrays)))
    for symbol, found, y in zip(symbols, ml.Graph(inputs, symbols)(*arrays), wanted, strict=True):
        assert tuple(evaluate(expression_of(size), sizes) for size in symbol.shape) == y.shape
        assert symbol.dtype == y.dtype
        assert_close(found, y.numpy())
