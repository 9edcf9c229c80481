"""Each of the engine's kernels against the reference in float64, on awkward shapes and layouts.

The kernels are called directly, so one that declines fails its test. `test_builds.py` runs this
file again for each instruction set, and under the sanitizers.
"""

import itertools

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._backends.checks.comparison import difference
from mindlayers._backends.native.kernels import KERNELS
from mindlayers._backends.native.library import Declined, load
from mindlayers._backends.native.machine import Immediate
from mindlayers._compact import Compact
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import (
    activations,
    attention,
    channel_norms,
    convolution,
    dropout,
    embedding,
    linear,
    losses,
    norms,
    optimizers,
    padding,
    pooling,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    rounding,
    softmax,
)
from mindlayers.compat.reference.cells import Recurrence, Weights
from mindlayers.compat.reference.windows import Window

MACHINE, K = Immediate(load()), Context(taped=True)
SIZES = 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 48, 64, 65, 100, 130
DRAW = random.Draw(2**63 + 5, 1, 7, 3, start=13)
SPECIAL = np.float32(
    [np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, 1e-20, 3e38, -3e38, 88.9, -104, 3, -3]
)


class Chance:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def sizes(self, count, most=130):
        return tuple(self.pick(*(n for n in SIZES if n <= most)) for _ in range(count))

    def laid_out(self, array):
        """The same values with the axes in any order, and perhaps with gaps or backwards."""
        if not array.ndim or self.pick(True, False, False):
            return array
        order = self.rng.permutation(array.ndim)
        if array.ndim > 2 and self.pick(True, False):
            order = np.array([0, *range(2, array.ndim), 1])
        steps = [self.pick(1, 1, 1, 1, 1, 1, 2, -1) for _ in order]
        room = np.empty([array.shape[axis] * abs(s) for axis, s in zip(order, steps)], array.dtype)
        view = room[tuple(slice(None, None, s) for s in steps)].transpose(np.argsort(order))
        view[...] = array
        return view

    def floats(self, *shape, scale=1.0, offset=0.0):
        return self.laid_out(np.asarray(self.rng.normal(offset, scale, shape), np.float32))

    def maybe(self, *shape):
        return self.pick(None, self.floats(*shape))

    def ids(self, count, *shape, dtype=None):
        return self.laid_out(
            self.rng.integers(count, size=shape).astype(dtype or self.pick("i8", "i4"))
        )

    def spoilt(self, x):
        x = x.copy("K")
        x[tuple(self.rng.integers(n) for n in x.shape)] = self.pick(np.nan, np.inf, -np.inf)
        return x


def seeds(count):
    return pytest.mark.parametrize("c", [Chance(seed) for seed in range(count)], ids=range(count))


@pytest.fixture(autouse=True)
def fresh(request):
    if "c" in request.fixturenames:  # the same seed gives each test other shapes
        request.getfixturevalue("c").__init__(list(request.node.name.encode()))
    with np.errstate(all="ignore"):
        yield
    ml.set_threads(None)


def wide(tree):
    return map_leaves(lambda x: x.astype("f8") if getattr(x, "dtype", "") == "f4" else x, tree)


def native(kernel, *arguments):
    """The kernel's result, which has to be the same, bit for bit, on one thread and on three."""
    found = []
    for threads in 1, 3:
        ml.set_threads(threads)
        found.append(KERNELS[kernel.__name__](MACHINE, K, *arguments))
    for a, b in zip(*(leaves(result) for result in found)):
        assert a is None or a.tobytes() == b.tobytes()
    return found[0]


def assert_close(found, expected):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            b = np.asarray(b)
            assert difference(a, b.astype(a.dtype) if b.dtype.kind == "f" else b, 0) is None


def check(kernel, *arguments):
    found = native(kernel, *arguments)
    assert_close(found, kernel(K, *wide(arguments)))
    return found


@seeds(60)
def test_products(c):
    m, k, n = c.sizes(3)
    m, k, n = c.pick((m, k, n), (m, 1700, n), (m, k, 777), (900, k, n), (200, 300, 200))
    check(linear.matmul, c.floats(m, k), c.floats(k, n))
    check(linear.linear, c.floats(m, k), c.floats(n, k), c.maybe(n))
    check(linear.matmul, c.spoilt(c.floats(m, k)), c.spoilt(c.floats(k, n)))
    m, k, n = c.sizes(3)
    stacks = [(2, 3), (3,), (2, 1), (), (2, 1, 2, 2, 3)]
    check(linear.matmul, c.floats(*c.pick(*stacks), m, k), c.floats(*c.pick(*stacks), k, n))


@seeds(30)
def test_narrow_weights(c):
    m, k, n = c.sizes(3)
    k = c.pick(k, 1700)
    x, w = c.floats(m, k), np.ascontiguousarray(c.floats(n, k))
    weight = c.pick(
        Compact(w.astype("f2")),
        Compact.of_bfloat16(rounding.round_to_bfloat16(K, w)),
        Compact((w * 30).astype("i1"), np.float32(c.rng.uniform(0.01, 0.1, n))),
    )
    assert_close(native(linear.linear, x, weight, None), wide(x) @ weight.expanded().T)
    ids = c.ids(n, 9)
    assert_close(native(embedding.take_compact_rows, weight, ids), weight.expanded()[ids])
    bits, block = c.pick(2, 4, 8), c.pick(16, 32, 128)
    blocks = -(-k // block)
    codes, zeros = c.ids(256, n, blocks, block * bits // 8, dtype="u1"), c.ids(2**bits, n, blocks)
    check(quantized.block_linear, x, codes, c.floats(n, blocks), c.pick(None, zeros), bits)


def test_every_float16_is_widened_exactly():
    table = np.arange(2**16, dtype="u2").view("f2").reshape(-1, 64)
    found = native(embedding.take_compact_rows, Compact(table), np.arange(len(table)))
    np.testing.assert_array_equal(found, table.astype("f4"))


@seeds(40)
def test_integer_products(c):
    m, k, n = c.sizes(3)
    k, left, right = c.pick(k, 1700), c.pick("u1", "i1"), c.pick("u1", "i1")
    a, b = c.ids(256, *c.pick((), (2,)), m, k, dtype=left), c.ids(256, k, n, dtype=right)
    zeros = c.pick(None, np.array(201).astype(left)), c.pick(None, c.ids(256, n, dtype=right))
    check(quantized.integer_matmul, a, b, *zeros)
    check(
        quantized.quantized_matmul, a, b, *zeros, c.floats(), c.pick(c.floats(n), c.floats()), None
    )
    x = c.floats(m, k, offset=c.pick(0, 9, -9), scale=c.pick(0, 1, 1e-9))
    for found, expected in zip(
        native(quantized.dynamic_quantize, x), quantized.dynamic_quantize(K, x)
    ):
        np.testing.assert_array_equal(found, expected)


def any_window(c, size, least_pad=-1):
    while True:
        steps = [
            [c.pick(*options) for _ in size]
            for options in ((1, 2, 3, 3, 4), (1, 1, 2, 3), (1, 1, 2))
        ]
        pads = tuple((c.pick(least_pad, 0, 1, 3), c.pick(0, 1, 2)) for _ in size)
        window = Window(*map(tuple, steps), pads)
        if min(window.output_size(size)) > 0:
            return window


def check_convolution(c, x, outs, window, groups):
    weight = c.floats(outs, x.shape[1] // groups, *window.kernel)
    g = c.floats(*check(convolution.convolve, x, weight, c.maybe(outs), window, groups).shape)
    g = g if np.isfinite(x).all() else c.spoilt(g)
    check(convolution.convolve_input_gradient, g, weight, x.shape[2:], window, groups)
    check(convolution.convolve_weight_gradient, g, x, window, groups)
    check(convolution.convolve_bias_gradient, g)


@seeds(120)
def test_convolutions(c):
    size = c.pick(c.sizes(1), c.sizes(2, 33), c.sizes(2, 17), c.sizes(3, 7))
    (ins, outs), groups = c.sizes(2, 33), c.pick(1, 1, 1, 2, 5)
    if c.pick(True, False, False):
        ins, outs = c.pick((1, 1), (1, 1), (1, 2), (2, 2), (4, 4), (8, 8))
        groups = c.sizes(1, 130 // ins)[0]
    x = c.floats(c.pick(1, 2, 3), ins * groups, *size)
    check_convolution(c, x, outs * groups, any_window(c, size, 0), groups)


@seeds(40)
def test_three_by_three_convolutions(c):
    """These take Winograd's method, or the depthwise kernel that slides along a row."""
    size, ins, outs = (
        [c.pick(3, 7, 14, 21, 40) for _ in range(2)],
        c.pick(16, 21, 64, 80),
        c.pick(16, 37, 96),
    )
    groups, outs, stride = c.pick((1, outs, 1), (1, outs, 1), (ins, ins, 1), (ins, ins, 2))
    window = Window(
        (3, 3), (stride,) * 2, (1, 1), tuple((c.pick(0, 1, 1), c.pick(0, 1, 2)) for _ in size)
    )
    x = c.floats(c.pick(1, 3, 6), ins, *size)
    check_convolution(c, x, outs, window, groups)
    check(
        convolution.convolve, c.spoilt(x), c.floats(outs, ins // groups, 3, 3), None, window, groups
    )


@seeds(50)
def test_pooling(c):
    size = c.pick(c.sizes(1), c.sizes(2, 33), c.sizes(3, 7))
    window = any_window(c, size, 0)._replace(ceil_mode=c.pick(True, False))
    if min(window.output_size(size)) < 1:
        window = window._replace(ceil_mode=False)
    x = c.spoilt(c.floats(c.pick(1, 3), c.pick(4, 7, 16, 50), *size).round(1))
    y, winners = check(pooling.max_pool_and_winners, x, window)
    check(pooling.max_pool, x, window)
    check(pooling.max_pool_backward, c.floats(*y.shape), c.laid_out(winners), size, window)
    how = c.pick(True, False), c.pick(None, None, 3)
    check(pooling.avg_pool, x, window, *how)
    check(pooling.avg_pool_backward, c.floats(*y.shape), size, window, *how)
    check(pooling.avg_pool, x, Window(size, size, (1,) * len(size), ((0, 0),) * len(size)), *how)


@seeds(40)
def test_resizing_and_padding(c):
    x = c.floats(*c.sizes(c.pick(1, 3, 4), 17))
    method = c.pick("nearest", "linear", "cubic")
    axes = {c.rng.integers(x.ndim).item() for _ in range(2)}
    samplings = {a: resampling.Sampling(x.shape[a], c.sizes(1, 33)[0], method) for a in axes}
    check(resampling.apply_tables, x, {a: resampling._table(s) for a, s in samplings.items()})
    pads = tuple((c.pick(0, 0, 1, 9, -(n // 3)), c.pick(0, 0, 2, 7, -(n // 3))) for n in x.shape)
    mode = c.pick("constant", "reflect", "replicate", "circular", "symmetric", "mirror")
    y = check(padding.pad, x, pads, mode, 1.5)
    check(padding.pad_backward, c.floats(*y.shape), pads, mode)


@seeds(10)
def test_tables(c):
    rows, width, count = c.sizes(3)
    ids = c.ids(rows, count * 9)
    check(embedding.take_rows, c.floats(rows, width), ids)
    check(embedding.scatter_add_rows, c.floats(count * 9, width), ids, rows)
    for bad in rows, -rows - 1:
        with pytest.raises(Declined):
            native(embedding.take_rows, c.floats(rows, width), np.array([0, bad]))


@seeds(50)
def test_sums(c):
    shape = c.pick(
        (), c.sizes(1), c.sizes(2), c.sizes(3, 33), c.sizes(5, 7), (3000, 37), (37, 3000)
    )
    axes = tuple(axis for axis in range(len(shape)) if c.pick(True, False))
    check(reductions.total, c.floats(*shape, offset=c.pick(0, 100)), axes)
    check(linear.sum_over, c.spoilt(c.floats(*shape)), axes)


@seeds(40)
def test_norms(c):
    groups, size = c.pick(1, 2, 5), c.pick((), c.sizes(1), c.sizes(2, 33))
    channels = groups * c.pick(3, 4, 16, 70)
    x = c.floats(c.pick(4, 9, 300 if not size else 5), channels, *size, offset=c.pick(0, 1000))
    x = c.pick(x, x, c.spoilt(x))
    g, weight, bias = c.floats(*x.shape), c.maybe(channels), c.maybe(channels)
    _, *statistics = check(channel_norms.batch_norm_training, x, weight, bias, 1e-5)
    check(channel_norms.batch_norm_training_backward, g, x, weight, *statistics, 1e-5)
    _, *statistics = check(channel_norms.group_norm, x, weight, bias, groups, 1e-3)
    check(channel_norms.group_norm_backward, g, x, weight, *statistics, 1e-3)
    mean, variance = c.floats(channels), abs(c.floats(channels))
    check(channel_norms.batch_norm_inference, x, mean, variance, weight, bias, 1e-5)
    x, g, centred = x.reshape(len(x), -1), g.reshape(len(x), -1), c.pick(True, False)
    weight = c.maybe(x.shape[1])
    _, *statistics = check(norms.layer_norm, x, weight, c.maybe(x.shape[1]), 1e-5, centred)
    if np.isfinite(x).all():
        check(norms.layer_norm_backward, g, x, weight, *statistics, centred)


@seeds(30)
def test_softmax_and_cross_entropy(c):
    shape = c.pick(c.sizes(2), c.sizes(3, 33), (3, 5001))
    x, axis = c.floats(*shape, scale=c.pick(1, 30)), c.pick(-1, -1, 0, 1)
    pairs = (
        (softmax.softmax, softmax.softmax_backward),
        (softmax.log_softmax, softmax.log_softmax_backward),
    )
    for forward, backward in pairs:
        for given in x, c.spoilt(x):
            np.testing.assert_allclose(
                native(forward, given, axis), forward(K, wide(given), axis), 2e-5, 1e-30
            )
        g, y = c.floats(*shape), native(forward, x, axis)
        np.testing.assert_allclose(
            native(backward, g, y, axis), backward(K, *wide((g, y)), axis), 1e-4, 1e-4
        )
    x = x.reshape(-1, shape[-1])
    labels, weight = c.ids(shape[-1], len(x)), c.maybe(shape[-1])
    settings = labels, weight, c.pick(-100, 0), 0.0
    each, (odds, gains) = native(losses.cross_entropy_with_odds, x, *settings)
    np.testing.assert_allclose(each, losses.cross_entropy(K, *wide((x, *settings))), 2e-5, 1e-30)
    expected = losses.cross_entropy_backward(K, np.ones(len(x)), *wide((x, *settings)))
    np.testing.assert_allclose(odds * gains[:, None], expected, 2e-5, 1e-12)
    check(losses.mean_over_labels, each, *settings[:3])


SETTINGS = {"elu": (0.7,), "hardtanh": (-0.5, 1.5), "leaky_relu": (0.2,), "softplus": (1.5, 9.0)}


@pytest.mark.parametrize("name", activations.FORMULAS)
def test_activations(name):
    x, how = np.float32(np.linspace(-30, 30, 20001) ** 3 / 900), (name, *SETTINGS.get(name, ()))
    for kernel, head in (
        (activations.activate, ()),
        (activations.activate_backward, (np.ones((), "f4"),)),
    ):
        np.testing.assert_allclose(
            native(kernel, *head, x, *how), kernel(K, *wide((*head, x)), *how), 3e-6, 1.5e-6
        )
        np.testing.assert_allclose(
            native(kernel, *head, SPECIAL, *how), kernel(K, *head, SPECIAL, *how), 3e-6, 1.5e-6
        )


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh", "sigmoid"])
def test_functions_are_accurate_relative_to_their_size(name):
    from mindlayers._backends.native.formulas import Formula

    sizes = np.float32(np.geomspace(1e-44, 3e38, 100_001))
    x = np.concatenate([sizes, -sizes, np.linspace(-110, 110, 100_001, dtype="f4"), SPECIAL])
    found = MACHINE.map(Formula(lambda xp, x: getattr(xp, name)(x), 1), np.empty_like(x), x)
    exact = 1 / (1 + np.exp(-wide(x))) if name == "sigmoid" else getattr(np, name)(wide(x))
    np.testing.assert_allclose(found, exact.astype("f4"), 4e-7, 4e-39)


@seeds(20)
def test_elementwise_kernels_broadcast(c):
    shape = c.pick((), c.sizes(1), c.sizes(2), c.sizes(4, 13), (300, 301))
    x, g = c.spoilt(c.floats(*shape)), c.floats(*shape)
    smaller = [c.pick(1, n) for n in shape[c.pick(0, 1) :]]
    check(activations.relu_backward, g, check(activations.relu, x))
    check(activations.prelu, x, c.floats(*smaller))
    check(activations.prelu_backward, g, x, c.floats(*smaller))
    check(dropout.scale_kept, x, np.asarray(c.floats(*smaller) > 0), 1.25)
    check(dropout.dropout, x, DRAW._replace(start=c.sizes(1)[0]), 0.3)
    assert (
        native(rounding.round_to_bfloat16, x).tobytes()
        == rounding.round_to_bfloat16(K, x).tobytes()
    )


@pytest.mark.parametrize("name", losses.FORMULAS)
def test_pointwise_losses(name):
    edges = np.float32([0, 1, 1e-9, 0.5, np.nan, 0.3, 0.9])
    x, target = (np.ascontiguousarray(a) for a in np.meshgrid(edges, edges))
    arrays, settings = (
        (x, target, np.float32([1.5]))[: 2 + (name == "logistic")],
        (0.4,) * (name == "huber"),
    )
    check(losses.pointwise_loss, name, settings, *arrays)
    for position in range(len(arrays)):
        check(
            losses.pointwise_loss_backward, np.full((), 2, "f4"), position, name, settings, *arrays
        )


@seeds(50)
def test_attention(c):
    (batch, heads), (queries, keys), (features, values) = c.sizes(2, 3), c.sizes(2), c.sizes(2, 65)
    keys = c.pick(keys, keys, keys, 1700)
    q, k = c.floats(batch, heads, queries, features), c.floats(batch, heads, keys, features)
    v, sizes = (
        c.floats(batch, heads, keys, values),
        [c.pick(1, n) for n in (batch, heads, queries, keys)],
    )
    mask = c.pick(None, c.floats(*sizes), c.floats(*sizes) > -0.5)
    how = attention.Attending(features**-0.5, c.pick(True, False), *c.pick((), (), (0.3, DRAW)))
    y = check(attention.attention, q, k, v, mask, how)
    arguments = c.floats(*y.shape), q, k, v, mask, how, False
    found, expected = (
        native(attention.attention_backward, *arguments),
        attention.attention_backward(K, *wide(arguments)),
    )
    for a, b in zip(found[:3], expected):
        np.testing.assert_allclose(a, b, 1e-4, 2e-5)
    check(attention.attention, c.spoilt(q), k, v, mask, how._replace(causal=False, draw=None))


@seeds(40)
def test_recurrence(c):
    kind, gates, curve = c.pick(
        ("rnn", 1, "tanh"), ("rnn", 1, "relu"), ("gru", 3, "tanh"), ("lstm", 4, "tanh")
    )
    (batch, steps), ins, width = c.sizes(2, 13), c.sizes(1, 33)[0], c.pick(*SIZES, 256, 300)
    rows, how = gates * width, Recurrence(kind, c.pick(True, False), curve)
    weights = Weights(
        c.floats(rows, ins, scale=0.3),
        c.floats(rows, width, scale=width**-0.5),
        c.maybe(rows),
        c.maybe(rows),
    )
    state = tuple(c.floats(batch, width) for _ in range(1 + (kind == "lstm")))
    x, lengths = c.floats(batch, steps, ins), c.pick(None, c.ids(steps + 1, batch))
    if lengths is not None:
        x[np.arange(steps) >= lengths[:, None]] = np.nan
    *found, saved = KERNELS["recur"](MACHINE, K, x, state, weights, lengths, how)
    *expected, history = recurrent.recur(K, *wide((x, state, weights)), lengths, how)
    assert_close(found, expected)
    assert_close(native(recurrent.recur, x, state, weights, lengths, how)[:2], expected)
    grads = c.floats(*found[0].shape), tuple(c.floats(batch, width) for _ in state)
    found = native(recurrent.recur_backward, *grads, weights, saved, how, True, True)
    assert_close(
        found, recurrent.recur_backward(K, *wide((*grads, weights)), history, how, True, True)
    )


RULES = [
    (optimizers.sgd_rule, {}, 0),
    (optimizers.sgd_rule, {"momentum": 0.9, "dampening": 0.2}, 1),
    (optimizers.sgd_rule, {"momentum": 0.9, "nesterov": True}, 1),
    (optimizers.adam_rule, {"beta1": 0.9, "beta2": 0.99}, 2),
    (optimizers.adam_rule, {"beta1": 0.8, "beta2": 0.5, "amsgrad": True, "decoupled": True}, 3),
    (optimizers.rmsprop_rule, {"beta2": 0.9, "momentum": 0.5}, 2),
    (optimizers.rmsprop_rule, {"beta2": 0.9, "centered": True, "momentum": 0.5}, 3),
    (optimizers.adagrad_rule, {"lr_decay": 0.1}, 1),
]
TERMS = [{}, {"weight_decay": 0.1, "maximize": True}, {"l1": 0.1, "l2": 0.2, "clip_value": 0.5}]


@pytest.mark.parametrize(("rule", "terms"), list(itertools.product(RULES, TERMS)))
def test_optimisers(rule, terms):
    c, (rule, own, count) = Chance(0), rule
    settings = optimizers.Settings(0.01, eps=1e-3, **own, **terms)
    shapes = [(), (5, 3), (70001,), (64, 16)]
    weights = [c.floats(*shape).copy() for shape in shapes]
    ours = (
        weights,
        [tuple(np.zeros(s, "f4") for _ in range(count)) for s in shapes],
        [np.array([n // 3]) for n in range(4)],
    )
    theirs = map_leaves(np.copy, wide(ours))
    ml.set_threads(3)
    for factor in None, np.array([0.5]), None:
        gradients = [c.floats(*shape) for shape in shapes]
        KERNELS["apply_updates"](
            MACHINE, K, rule, settings, ours[0], gradients, *ours[1:], ["float32"] * 4, factor, None
        )
        optimizers.apply_updates(
            K,
            rule,
            settings,
            theirs[0],
            wide(gradients),
            *theirs[1:],
            ["float64"] * 4,
            factor,
            None,
        )
    assert_close(ours, theirs)
    check(optimizers.squared_norm, [*gradients, np.float32([3e38])])
