"""Gradients of gradients: each case against finite differences, each family against PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.fused import backward_of
from mindlayers._core.op import OPS, op
from mindlayers._core.random import NoiseStream
from mindlayers._ir.shapes import same_shape
from mindlayers.testing._probe import Inputs, outputs_of, pattern, sources_of
from tests.cases import all_cases, floats

CASES = [case for case in all_cases() if case.options.get("gradients", True)]


def slopes(layer, inputs, sources, training):
    """The gradients of a curved function of the outputs, under whatever tape is open."""
    with ml.Tape(training) as tape:
        tape._chain()[0]._noise = NoiseStream(0, 0)
        for x in inputs.tensors().values():
            if x.dtype == "float64":
                tape.watch(x)
        followed = [y for y in outputs_of(inputs.call(layer)).values() if tape._has(y)]
        loss = sum(ops.sin(y * pattern(y.shape, i)).sum() for i, y in enumerate(followed))
        tape._updates.clear()
    return list(tape.gradients(loss, sources).values()) if followed else []


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_second_derivatives_equal_differences_of_the_first(case, training):
    layer = case.build()
    layer.set_precision("float64")
    inputs = Inputs.of(layer, case.inputs, {}).astype("float64")
    sources = list(sources_of(layer, inputs).values())
    plain = slopes(layer, inputs, sources, training)
    with ml.Tape() as outer:
        for x in sources:
            outer.watch(x)
        nested = slopes(layer, inputs, sources, training)
        total = sum((g * pattern(g.shape, 50 + i)).sum() for i, g in enumerate(nested))
    for found, expected in zip(nested, plain, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-7, atol=1e-9)
    if not plain:
        return
    # The Hessian is symmetric, so this is also how the gradients change along the same patterns.
    found = list(outer.gradients(total, sources).values())
    starts, step, moved = [x.numpy() for x in sources], 1e-7, []
    for sign in 1, -1:
        for i, (x, start) in enumerate(zip(sources, starts)):
            ops.copy(start + sign * step * pattern(x.shape, 50 + i), out=x)
        moved.append([g.numpy() for g in slopes(layer, inputs, sources, training)])
    for second, above, below in zip(found, *moved):
        expected = (above - below) / (2 * step)
        scale = max(np.abs(expected).max(initial=0), 1)
        np.testing.assert_allclose(second.numpy(), expected, atol=2e-5 * scale)


def ours_to_order(order, function, xs):
    if order == 0:
        y = function(*xs)
        return ops.sin(y * pattern(y.shape, 0)).sum(), None
    with ml.Tape() as tape:
        value = ours_to_order(order - 1, function, [tape.watch(x) for x in xs])[0]
    found = list(tape.gradients(value, xs).values())
    return sum((g * pattern(g.shape, order)).sum() for g in found), found


def theirs_to_order(order, function, xs):
    y = function(*xs)
    value = torch.sin(y * torch.tensor(pattern(y.shape, 0))).sum()
    for level in range(1, order + 1):
        found = torch.autograd.grad(value, xs, create_graph=True, materialize_grads=True)
        value = sum((g * torch.tensor(pattern(g.shape, level))).sum() for g in found)
    return found


def torch_recurrence(kind):
    def run(x, *weights):
        state = torch.zeros(1, len(x), weights[1].shape[1], dtype=x.dtype)
        first = (state, state) if kind is torch.lstm else state
        return kind(x, first, weights, True, 1, 0.0, False, False, True)[0]

    return run


def torch_attention(q, k, v):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


IDS, LABELS = np.array([[2, 0, 2], [1, 3, 0]]), np.array([1, -100, 3])
GAINS = np.array([0.5, 1.0, 2.0, 1.5])
WITH_ZEROS = np.array([[0.0, 2.0, 0.0, 1.5], [0.5, 0.0, -1.0, 3.0]])
IMAGE, MATRIX, UNIT = (2, 4, 5, 5), (3, 4), floats(3, 4, low=0.1, high=0.9)
SAME_NAME = "relu sigmoid gelu silu mish elu selu softplus hardswish leaky_relu hardtanh tanh"
PAIRS = {
    **{name: (getattr(ops, name), getattr(F, name), MATRIX) for name in SAME_NAME.split()},
    "power": (ops.power, torch.pow, UNIT, MATRIX),
    "power at zero": (lambda x: x**2 + x**3, lambda x: x**2 + x**3, WITH_ZEROS),
    "prod": (lambda x: ops.prod(x, 1), lambda x: x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3], WITH_ZEROS),
    "cumprod": (lambda x: ops.cumprod(x, 1), lambda x: x.cumprod(1), WITH_ZEROS),
    "std": (lambda x: ops.std(x, 1, ddof=1), lambda x: x.std(1), MATRIX),
    "norm": (lambda x: ops.norm(x, 3, 0), lambda x: x.norm(3, 0), MATRIX),
    "logsumexp": (lambda x: ops.logsumexp(x, 0), lambda x: x.logsumexp(0), MATRIX),
    "softmax": (ops.softmax, lambda x: x.softmax(-1), MATRIX),
    "linear": (ops.linear, F.linear, (2, 3, 4), (5, 4), (5,)),
    "matmul": (ops.matmul, torch.matmul, (4,), (2, 4, 3)),
    "einsum": (
        lambda *xs: ops.einsum("ii,ij,jk->k", *xs),
        lambda *xs: torch.einsum("ii,ij,jk->k", *xs),
        *((3, 3), MATRIX, (4, 2)),
    ),
    "conv": (
        lambda *xs: ops.conv(*xs, 2, 1, groups=2),
        lambda *xs: F.conv2d(*xs, 2, 1, groups=2),
        *(IMAGE, (2, 2, 3, 3), (2,)),
    ),
    "conv_transpose": (ops.conv_transpose, F.conv_transpose2d, IMAGE, (4, 2, 2, 2), (2,)),
    "max_pool": (lambda x: ops.max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE),
    "avg_pool": (lambda x: ops.avg_pool(x, 2), lambda x: F.avg_pool2d(x, 2), IMAGE),
    "resize": (
        lambda x: ops.resize(x, scale=2),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        IMAGE,
    ),
    "pad": (lambda x: ops.pad(x, [(1, 2)], value=3), lambda x: F.pad(x, (1, 2), value=3), MATRIX),
    "batch_norm": (
        lambda *xs: ops.batch_norm_training(*xs)[0],
        lambda x, *xs: F.batch_norm(x, None, None, *xs, training=True),
        *(IMAGE, (4,), (4,)),
    ),
    "group_norm": (lambda x: ops.group_norm(x, 2), lambda x: F.group_norm(x, 2), IMAGE),
    "layer_norm": (
        lambda x, *xs: ops.layer_norm(x, 4, *xs),
        lambda x, *xs: F.layer_norm(x, (4,), *xs),
        *(MATRIX, (4,), (4,)),
    ),
    "attention": (
        lambda *xs: ops.scaled_dot_product_attention(*xs, is_causal=True),
        torch_attention,
        *((2, 3, 4), (2, 3, 4), (2, 3, 2)),
    ),
    "gru": (
        lambda *xs: ops.gru(*xs)[0],
        torch_recurrence(torch.gru),
        *((2, 3, 4), (6, 4), (6, 2), (6,), (6,)),
    ),
    "lstm": (
        lambda *xs: ops.lstm(*xs)[0],
        torch_recurrence(torch.lstm),
        *((2, 3, 4), (8, 4), (8, 2), (8,), (8,)),
    ),
    "embedding": (lambda w: ops.embedding(IDS, w), lambda w: w[torch.tensor(IDS)], (4, 3)),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, LABELS, GAINS, label_smoothing=0.1),
        lambda x: F.cross_entropy(
            x, torch.tensor(LABELS), torch.tensor(GAINS), label_smoothing=0.1
        ),
        MATRIX,
    ),
    "binary_cross_entropy": (ops.binary_cross_entropy, F.binary_cross_entropy, UNIT, UNIT[::-1]),
    "with logits": (
        ops.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        *(MATRIX, UNIT),
    ),
    "huber": (ops.huber_loss, F.huber_loss, MATRIX, MATRIX),
}
# PyTorch's own third derivative of a norm holds the statistics constant.
THIRD_ORDER = sorted(PAIRS.keys() - {"batch_norm", "layer_norm"})


@pytest.mark.parametrize("name, order", [(n, 2) for n in PAIRS] + [(n, 3) for n in THIRD_ORDER])
def test_derivatives_equal_pytorchs(name, order):
    ours, theirs, *given = PAIRS[name]
    arrays = [floats(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(given)]
    arrays = [np.array(x, np.float64) for x in arrays]
    found = ours_to_order(order, ours, list(map(ml.Tensor, arrays)))[1]
    expected = theirs_to_order(order, theirs, [torch.tensor(x, requires_grad=True) for x in arrays])
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=1e-6, atol=1e-8)


def test_nesting_leaves_the_slope_of_binary_cross_entropy_at_its_ends():
    arrays = np.array([0.0, 1, 0, 1, 0.5]), np.array([0.0, 1, 1, 0, 1])
    plain = ours_to_order(1, ops.binary_cross_entropy, list(map(ml.Tensor, arrays)))[1]
    with ml.Tape():
        nested = ours_to_order(1, ops.binary_cross_entropy, list(map(ml.Tensor, arrays)))[1]
    for a, b in zip(nested, plain):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-9)


def test_the_fifth_derivative_of_a_sine():
    x = ml.Tensor(0.3, "float64")

    def derivative(order):
        if not order:
            return ops.sin(2 * x)
        with ml.Tape() as tape:
            tape.watch(x)
            value = derivative(order - 1)
        return tape.gradients(value, x)[x]

    assert derivative(5).item() == pytest.approx(32 * math.cos(0.6))


def test_an_op_with_no_second_derivative_names_itself():
    @op(shape=same_shape)
    def opaque_cube(k, x):
        return x**3

    del OPS["opaque_cube"]
    backward_of(opaque_cube)(lambda k, g, x: 3 * g * x * x)
    with pytest.raises(ml.InputError, match="opaque_cube has no second derivative"):
        ours_to_order(2, opaque_cube, [ml.Tensor(floats(3))])


def test_an_inner_tape_keeps_the_mode_and_leaves_statistics_to_the_outer_one():
    norm = L.BatchNorm1d(3)
    with ml.Tape(training=True):
        with ml.Tape():
            assert ml.is_training()
            norm(floats(4, 3))
        with ml.Tape(training=False):
            assert not ml.is_training()
        assert not norm.running_mean.numpy().any()
    assert norm.running_mean.numpy().all()


def test_a_kept_tape_gives_a_gradient_for_each_output():
    x = ml.Tensor([2.0, 3.0])
    with ml.Tape() as outer:
        with ml.Tape() as inner:
            u, v = (inner.watch(outer.watch(x)) ** 2).sum(), (x**3).sum()
        total = (inner.gradients(u, x, keep=True)[x] + inner.gradients(v, x)[x]).sum()
    assert outer.gradients(total, x)[x].tolist() == [14, 20]


def test_a_gradient_whose_forward_pass_the_tape_did_not_see_is_refused():
    layer, x = L.Linear(2, 1), ml.Tensor([[1.0, 2.0]])
    with ml.Tape() as inner:
        y = ops.tanh(layer(inner.watch(x))).sum()
    with ml.Tape() as outer:
        penalty = (inner.gradients(y, x)[x] ** 2).sum() + layer.bias.sum()
    with pytest.raises(ml.InputError, match="open the inner tape inside"):
        outer.gradients(penalty, layer)


class Slope(ml.Layer, type="tests.Slope"):
    body: ml.Layer

    def forward(self, x):
        with ml.Tape() as tape:
            total = self.body(tape.watch(x)).sum()
        return tape.gradients(total, x)[x]


def test_a_forward_that_takes_gradients_predicts_saves_and_joins_a_graph():
    model, x = Slope(ml.Sequential([L.Linear(2, 4), L.GELU(), L.Linear(4, 1)])), floats(3, 2)
    rise = model.body.predict(x + np.array([0.01, 0])) - model.body.predict(x - np.array([0.01, 0]))
    symbol = ml.Input(("batch", 2))
    graph = ml.Graph(symbol, model(symbol)[:, :1])
    for found in model.predict(x), ml.from_json(model.to_json()).predict(x), graph.predict(x):
        np.testing.assert_allclose(found[:, :1], rise / 0.02, atol=1e-4)
    with pytest.raises(ml.FormatError, match="gradients"):
        graph.to_json(portable=True)
