"""Compare values and gradients with PyTorch's."""

import numpy as np
import pytest
import torch

import mindlayers as ml


def seeds(count):
    """Run a test `count` times, each with a generator `rng` of its own."""
    return pytest.mark.parametrize("rng", range(count), indirect=True)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def flip(rng):
    return bool(rng.integers(2))


def sizes(rng, count, low=1, high=5):
    return tuple(int(n) for n in rng.integers(low, high + 1, count))


def scattered(rng, x):
    """The same values, in one of the layouts that a kernel may be handed."""
    layout = pick(rng, "plain", "channels last", "reversed axes", "strided")
    if layout == "channels last" and x.ndim > 2:
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    if layout == "strided" and x.ndim:
        return np.repeat(x, 2, axis=-1)[..., ::2]
    return x.copy(order="F" if layout == "reversed axes" else "C")


def flatten(outputs):
    if isinstance(outputs, tuple | list):
        return [leaf for part in outputs for leaf in flatten(part)]
    return [] if outputs is None else [outputs]


def assert_close(ours, theirs, tolerance=1e-9, what=""):
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    ours = np.asarray(ours)
    assert ours.shape == theirs.shape, what
    scale = max(1.0, np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=what)


def compare(ours, theirs, *inputs, layer=None, module=None, training=False, dtype="float64"):
    """Both functions' outputs, and their gradients for float inputs and for the weights."""
    tolerance = 1e-9 if dtype == "float64" else 3e-5
    inputs = [x.astype(dtype, copy=False) if x.dtype.kind == "f" else x for x in inputs]
    tensors = [ml.Tensor._wrap(x) for x in inputs]  # no copy, which would lose the layout
    twins = [torch.tensor(x.astype(float) if x.dtype == dtype else x.copy()) for x in inputs]
    pairs = {
        f"input {n}": (tensor, twin.requires_grad_())
        for n, (tensor, twin) in enumerate(zip(tensors, twins))
        if twin.is_floating_point()
    }
    if module is not None:
        module.train(training).zero_grad()
        pairs.update({name: (layer[name], twin) for name, twin in module.named_parameters()})
    expected = flatten(theirs(*twins))
    rng = np.random.default_rng(1000)
    directions = [rng.standard_normal(y.shape).astype(dtype) for y in expected]
    with ml.Tape(training) as tape:
        for tensor, _ in pairs.values():
            tape.watch(tensor)
        found = flatten(ours(*tensors))
        assert len(found) == len(expected)
        total = sum(ml.ops.sum(y * d) for y, d in zip(found, directions))
    for n, (y, wanted) in enumerate(zip(found, expected)):
        assert y.dtype == dtype
        assert_close(y, wanted, tolerance, f"output {n}")
    gradients = tape.gradients(total, [tensor for tensor, _ in pairs.values()])
    sum((y * torch.tensor(d)).sum() for y, d in zip(expected, directions)).backward()
    for name, (tensor, twin) in pairs.items():
        wanted = torch.zeros_like(twin) if twin.grad is None else twin.grad
        assert_close(gradients[tensor], wanted, tolerance, f"gradient of {name}")


def twins(rng, name, *settings, dtype="float64", **named):
    """Our layer and PyTorch's module of one name, with the same random weights."""
    layer = getattr(ml.layers, name)(*settings, precision=dtype, **named)
    named = {"bias" if key == "use_bias" else key: value for key, value in named.items()}
    if any(word in name for word in ("RNN", "GRU", "LSTM", "Attention", "Transformer")):
        named["batch_first"] = True
    module = getattr(torch.nn, name)(*settings, **named).double()
    state = {k: v for k, v in module.state_dict().items() if k != "num_batches_tracked"}
    assert layer.named_parameters().keys() - {"num_batches_tracked"} == state.keys()
    for key, twin in state.items():
        values = rng.uniform(0.5, 2, twin.shape) if "var" in key else rng.normal(0, 0.4, twin.shape)
        layer[key].assign(values)
        twin.copy_(torch.tensor(layer[key].numpy().copy()))
    return layer, module


def compare_layers(layer, module, *inputs, **options):
    compare(layer, module, *inputs, layer=layer, module=module, **options)


def assert_slopes_match_differences(function, *arrays, training=False):
    """For what PyTorch lacks: each gradient against a central difference in a random direction."""
    rng = np.random.default_rng(1000)

    def run(values):
        ml.seed(0)
        with ml.Tape(training) as tape:
            tensors = [tape.watch(ml.Tensor(x)) for x in values]
            total = sum(ml.ops.sum(y * y) for y in flatten(function(*tensors)))
        return total.item(), list(tape.gradients(total, tensors).values())

    for n, gradient in enumerate(run(arrays)[1]):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        up, down = (run([*arrays[:n], arrays[n] + s, *arrays[n + 1 :]])[0] for s in (step, -step))
        assert (gradient.numpy() * step).sum() == pytest.approx(
            (up - down) / 2, rel=1e-5, abs=1e-12
        )
