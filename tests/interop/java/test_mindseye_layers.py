"""Every class of layer, against its formula in plain NumPy on one sample."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers.interop._mindseye.networks import RULES
from tests.interop.java.mindseye import chain, dense, input_gradients, layer, load, network

rng = np.random.default_rng(0)
IMAGE, VECTOR, ONE = (3, 4, 5), (4,), (1, 1, 1)
WEIGHT, BANDS, FILTER = rng.normal(size=(6, 60)), rng.normal(size=3), rng.normal(size=(6, 3, 3))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=None):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def placed(x, size, offsets, mirror=False, fill=0.0):
    y = np.full((len(x), *size), fill)
    for position in np.ndindex(*size):
        source = [j - offset for j, offset in zip(position, offsets)]
        if mirror:
            source = [
                -1 - s if s < 0 else min(s, 2 * n - 1 - s) for s, n in zip(source, x.shape[1:])
            ]
        if all(0 <= s < n for s, n in zip(source, x.shape[1:])):
            y[:, *position] = x[:, *source]
    return y


def bordered(x, amounts, fill=0.0):
    return placed(x, [n + 2 * a for n, a in zip(x.shape[1:], amounts)], amounts, fill=fill)


def windows(x, size, stride):
    view = np.lib.stride_tricks.sliding_window_view(x, size, (1, 2))
    return view[:, :: stride[0], :: stride[1]]


def simple_convolution(x, kernels, stride, padding):
    size, extras, borders = kernels.shape[2:], [], []
    for n, k, s, amount in zip(x.shape[1:], size, stride, padding):
        c = (k - n) % s
        borders.append(max(0, amount - (c + 1) // 2))
        extras.append(c - k if c >= k else c)
    x = placed(x, np.add(x.shape[1:], extras), [c // 2 for c in extras])
    return np.einsum(
        "iyxvu,oivu->oyx", windows(bordered(x, borders), size, stride), kernels[..., ::-1, ::-1]
    )


def convolution(x, flat, stride, padding):
    size = np.array(flat.shape[1:])
    kernels, rim = flat.reshape(len(x), -1, *size).swapaxes(0, 1), (size - 1) // 2
    y = simple_convolution(bordered(bordered(x, padding), rim), kernels, stride, size // 2)
    return bordered(bordered(y, -rim), np.minimum(padding, 0))


def cudnn_pooling(x, mode, size, stride, padding):
    extras = [(math.ceil(n / s) - 1) * s + w - n for n, w, s in zip(x.shape[1:], size, stride)]
    borders = [max(0, amount - int((c + 1) / 2)) for amount, c in zip(padding, extras)]
    if max(extras) > 0:
        x = placed(x, np.add(x.shape[1:], extras), [c // 2 for c in extras], mirror=True)
    if any(np.greater_equal(borders, size)):
        raise ValueError("a window would hold only padding")
    return (np.nanmean if mode else np.nanmax)(
        windows(bordered(x, borders, np.nan), size, stride), (3, 4)
    )


def java_pooling(x, size, is_max):
    counts = [math.ceil(n / k) if is_max else n // k for n, k in zip(x.shape, size)]
    y = np.empty(counts)
    for index in np.ndindex(*counts):
        starts = [min(j * k, n - k) for j, k, n in zip(index, size, x.shape)]
        block = x[tuple(slice(start, start + k) for start, k in zip(starts, size))]
        y[index] = block.max() if is_max else block.mean()
    return y


def lrn(x, width):
    firsts = np.arange(len(x)) - (width - 1) // 2
    sums = np.array([(x[max(first, 0) : first + width] ** 2).sum(0) for first in firsts])
    return x / (2 + 0.5 / width * sums) ** 0.75


def space_to_depth(x):
    pairs = itertools.product(range(len(x)), range(2), range(2))
    return np.array([x[band, dy::2, dx::2] for band, dx, dy in pairs])


def depth_to_space(x):
    order = space_to_depth(np.arange(x.size).reshape(len(x) // 4, 2 * x.shape[1], -1))
    return x.ravel()[np.argsort(order.ravel())].reshape(len(x) // 4, 2 * x.shape[1], -1)


def gramian(x):
    return 2 * (x.reshape(3, -1) @ x.reshape(3, -1).T).reshape(9, 1, 1) / 20


def case(kind, function, *shapes, **keys):
    return pytest.param(kind, keys, function, shapes or [IMAGE], id=kind)


DENSE = {"inputDims": [5, 4, 3], "outputDims": [3, 2, 1], "weights": WEIGHT}
FRAME = {"sizeX": 8, "sizeY": 1, "horizontalAlign": "Right", "roundUp": True}
POOL = {"windowX": 3, "windowY": 2, "strideX": 2, "strideY": 1, "paddingX": 0, "paddingY": 0}
LRN = {"alpha": 0.5, "beta": 0.75, "k": 2}
BLOCK = {"kernelSizeX": 2, "kernelSizeY": 2}
CASES = [
    *(
        case(kind, lambda x: (WEIGHT @ x.ravel()).reshape(1, 2, 3), **DENSE)
        for kind in (
            "java.FullyConnectedLayer",
            "java.FullyConnectedReferenceLayer",
            "cudnn.conv.FullyConnectedLayer",
        )
    ),
    case(
        "cudnn.conv.SimpleConvolutionLayer",
        lambda x: simple_convolution(x, FILTER.reshape(2, 3, 3, 3), (1, 1), (1, 1)),
        filter=FILTER,
    ),
    case(
        "cudnn.conv.ConvolutionLayer",
        lambda x: convolution(x, FILTER, (1, 1), (0, 0)),
        filter=FILTER,
        inputBands=3,
        outputBands=2,
        paddingX=None,
    ),
    case(
        "cudnn.ConvolutionLayer",
        lambda x: convolution(x, FILTER, (1, 2), (0, 0)),
        filter=FILTER,
        strideX=2,
    ),
    case("java.BiasLayer", lambda x: x + WEIGHT[0].reshape(IMAGE), bias=WEIGHT[0]),
    case("java.BiasLayer", lambda x: x + 2, bias=2),
    case("java.ImgBandBiasLayer", lambda x: x + BANDS[:, None, None], bias=BANDS),
    case("cudnn.ImgBandBiasLayer", lambda x: x + BANDS[:, None, None], bias=BANDS.reshape(3, 1, 1)),
    case("java.ImgBandScaleLayer", lambda x: x * BANDS[:, None, None], bias=BANDS),
    case("java.LinearActivationLayer", lambda x: 2 * x - 1, weights=[2, -1]),
    case("java.ReLuActivationLayer", lambda x: np.maximum(-2 * x, 0), weights=[-2]),
    case("cudnn.ActivationLayer", sigmoid, mode=0),
    case("cudnn.ActivationLayer", lambda x: 3 * np.maximum(x, 0), mode=1, alpha=3),
    case("java.SigmoidActivationLayer", lambda x: 2 * sigmoid(x) - 1),
    case("java.SigmoidActivationLayer", sigmoid, VECTOR, balanced=False),
    case("java.SoftmaxLayer", softmax),
    case("java.SoftmaxActivationLayer", softmax, VECTOR),
    case("java.ImgPixelSoftmaxLayer", lambda x: softmax(x, 0)),
    case("cudnn.SoftmaxActivationLayer", softmax),
    case(
        "cudnn.SoftmaxActivationLayer",
        lambda x: np.log(softmax(x, 0)),
        mode="CHANNEL",
        algorithm="LOG",
    ),
    case("java.AbsActivationLayer", abs),
    case("java.SqActivationLayer", np.square),
    case("cudnn.SquareActivationLayer", lambda x: 3 * x * x, alpha=3),
    case("java.LogActivationLayer", lambda x: np.log(abs(x))),
    case("java.EntropyLayer", lambda x: -x * np.log(abs(x))),
    case("java.NthPowerActivationLayer", lambda x: np.sqrt(np.maximum(x, 0)), VECTOR, power=0.5),
    case("java.NthPowerActivationLayer", lambda x: x**3, power=3),
    case("java.SinewaveActivationLayer", np.sin, balanced=True),
    case("java.SinewaveActivationLayer", lambda x: (np.sin(x) + 1) / 2, balanced=False),
    case("java.BoundedActivationLayer", lambda x: np.minimum(x, 0.5), maxValue=0.5),
    case("java.BoundedActivationLayer", lambda x: x, maxValue=math.inf),
    case("java.L1NormalizationLayer", lambda x: x / x.sum()),
    case("java.DropoutNoiseLayer", lambda x: x, value=0.25),
    case("cudnn.LRNLayer", lambda x: lrn(x, 3), width=3, **LRN),
    case("cudnn.LRNLayer", lambda x: lrn(x, 2), width=2, **LRN),
    case("java.MaxPoolingLayer", lambda x: java_pooling(x, (2, 3, 2), True), heapCopy=[2, 3, 2]),
    case("java.MaxSubsampleLayer", lambda x: java_pooling(x, (1, 2, 3), True), inner=[3, 2, 1]),
    case("java.AvgPoolingLayer", lambda x: java_pooling(x, (2, 3, 2), False), heapCopy=[2, 3, 2]),
    case("java.AvgSubsampleLayer", lambda x: java_pooling(x, (1, 2, 3), False), inner=[3, 2, 1]),
    case(
        "cudnn.PoolingLayer",
        lambda x: 2 * cudnn_pooling(x, 2, (2, 3), (1, 2), (0, 0)),
        mode=2,
        alpha=2,
        **POOL,
    ),
    case("cudnn.BandReducerLayer", lambda x: 2 * x.max((1, 2), keepdims=True), mode=0, alpha=2),
    case("cudnn.BandReducerLayer", lambda x: x.mean((1, 2), keepdims=True), mode=2),
    case("cudnn.BandAvgReducerLayer", lambda x: 2 * x.mean((1, 2), keepdims=True), alpha=2),
    case("java.MaxImageBandLayer", lambda x: x.max((1, 2), keepdims=True)),
    case("java.ImgPixelSumLayer", lambda x: x.sum(0, keepdims=True)),
    case("java.SumReducerLayer", lambda x: [x.sum()]),
    case("java.AvgReducerLayer", lambda x: [x.mean()], VECTOR),
    case("cudnn.SumReducerLayer", lambda x: x.sum(keepdims=True)),
    case("cudnn.AvgReducerLayer", lambda x: x.mean(keepdims=True)),
    case("cudnn.GramianLayer", gramian, alpha=2),
    case("java.SumInputsLayer", lambda a, b, c: a + b.item() + c.ravel(), VECTOR, ONE, (1, 2, 2)),
    case("cudnn.SumInputsLayer", lambda a, b, c: a + b + c, IMAGE, IMAGE, IMAGE, parallel=True),
    case(
        "cudnn.BinarySumLayer", lambda a, b: 2 * a - b, IMAGE, IMAGE, leftFactor=2, rightFactor=-1
    ),
    case("java.ProductInputsLayer", lambda a, b, c: a.item() * b * c, ONE, VECTOR, (1,)),
    case("cudnn.NProductLayer", lambda a, b, c: a * b * c, IMAGE, IMAGE, IMAGE),
    case("cudnn.f64.ProductInputsLayer", np.multiply, IMAGE, IMAGE),
    case("cudnn.ProductLayer", np.multiply, IMAGE, (3, 1, 1), bypassOnError=False),
    case("cudnn.ProductLayer", np.multiply, IMAGE, (1, 4, 5), bypassOnError=True),
    case("cudnn.ProductLayer", lambda a, b: a, IMAGE, (2, 1, 7), bypassOnError=True),
    case("cudnn.GateBiasLayer", np.add, IMAGE, (3, 1, 1)),
    case("java.ProductLayer", lambda a, b: [a.prod() * b.prod()], VECTOR, (1, 1, 2)),
    case("java.ImgConcatLayer", lambda *x: np.concatenate(x), IMAGE, (1, 4, 5), IMAGE, maxBands=-1),
    case("cudnn.ImgConcatLayer", lambda *x: np.concatenate(x)[:4], IMAGE, IMAGE, maxBands=4),
    case("java.TensorConcatLayer", lambda *x: np.concatenate(x, None), IMAGE, VECTOR, maxBands=1),
    case("java.ImgBandSelectLayer", lambda x: x[[2, 0, 2]], bands=[2, 0, 2]),
    case("cudnn.ImgBandSelectLayer", lambda x: x[1:3], **{"from": 1, "to": 3}),
    case("java.ReshapeLayer", lambda x: x.reshape(10, 6), outputDims=[6, 10]),
    case("java.ImgReshapeLayer", space_to_depth, (2, 4, 6), expandPlasma=False, **BLOCK),
    case("java.ImgReshapeLayer", depth_to_space, (8, 2, 3), expand=True, **BLOCK),
    case("java.ImgCropLayer", lambda x: placed(x, (1, 8), (-1, 1)), sizeX=8, sizeY=1),
    case(
        "cudnn.ImgCropLayer", lambda x: placed(x, (1, 8), (-1, 3), fill=7.0), baseValue=7, **FRAME
    ),
    case("cudnn.ImgPaddingLayer", lambda x: placed(x, (1, 8), (-1, 3), mirror=True), **FRAME),
    case("java.ImgZeroPaddingLayer", lambda x: bordered(x, (2, 2)), sizeX=2, sizeY=2),
    case("cudnn.ImgZeroPaddingLayer", lambda x: bordered(x, (-1, 2)), sizeX=2, sizeY=-1),
    case(
        "cudnn.SpatialReflectionPadding", lambda x: placed(x, (5, 13), (0, 8), mirror=True), **FRAME
    ),
    case("java.MeanSqLossLayer", lambda a, b: [np.mean((a - b) ** 2)], IMAGE, IMAGE),
    case(
        "java.EntropyLossLayer",
        lambda p, t: [-np.sum((t * np.log(np.clip(p, 1e-12, 1)))[t > 0])],
        IMAGE,
        IMAGE,
    ),
    case("java.MonitoringSynapse", lambda x: x),
    case("java.AssertDimensionsLayer", lambda x: x, dims=[5, 4, 3]),
]


def test_every_rule_has_a_case():
    tested = {found.id.replace(".conv.", ".") for found in CASES}
    assert set(RULES) - tested == {"ValueLayer"}  # which takes a network to test


@pytest.mark.parametrize("in_a_network", [False, True], ids=["bare", "wired"])
@pytest.mark.parametrize(("kind", "keys", "function", "shapes"), CASES)
def test_values_and_true_gradients(kind, keys, function, shapes, in_a_network):
    def expected(inputs):
        return np.array([function(*sample) for sample in zip(*inputs)])

    random = np.random.default_rng(1)
    inputs = [random.normal(size=(2, *shape)) for shape in shapes]
    document, names = layer(kind, **keys), "abc"[: len(shapes)]
    model = load(network(names, {"y": (document, *names)}) if in_a_network else document, "new")
    model = ml.from_json(model.to_json())
    assert_allclose(model.predict(*inputs), expected(inputs), 1e-11, 1e-12, strict=True)

    symbolic = model(*(ml.Input(("batch", *shape)) for shape in shapes))
    assert symbolic.shape == ("batch", *expected(inputs).shape[1:])

    upstream = random.normal(size=expected(inputs).shape)
    steps = [1e-6 * random.normal(size=x.shape) for x in inputs]
    ahead, behind = (
        expected([x + sign * step for x, step in zip(inputs, steps)]) for sign in (1, -1)
    )
    slope = sum(
        np.vdot(g, step) for g, step in zip(input_gradients(model, inputs, upstream), steps)
    )
    assert slope == pytest.approx(np.vdot(upstream, ahead - behind) / 2, rel=1e-5)


def per_axis(**settings):
    return {stem + axis: int(n) for stem, pair in settings.items() for axis, n in zip("YX", pair)}


def compare_at_several_sizes(document, function, random):
    """One imported layer must serve every image size. Gives the number of sizes compared."""
    model, compared = load(chain(document)), 0
    for _ in range(3):
        x = random.normal(size=(2, *random.integers(5, 12, 2)))
        try:
            wanted = function(x)
        except ValueError:
            continue
        if wanted.size:
            assert_allclose(model.predict(x[None])[0], wanted, atol=1e-12, strict=True)
            compared += 1
    return compared


@pytest.mark.parametrize("seed", range(25))
def test_convolutions_with_random_settings(seed):
    random = np.random.default_rng(seed)
    flat = random.normal(size=(6, *random.integers(1, 5, 2)))
    stride, padding = random.integers(1, 2 + seed % 4, 2), random.integers(-1, 3, 2)
    bands = {"inputBands": 2, "outputBands": 3} if seed % 3 else {}
    general = layer(
        "cudnn.conv.ConvolutionLayer",
        filter=flat,
        **bands,
        **per_axis(stride=stride, padding=padding),
    )
    simple = layer(
        "cudnn.conv.SimpleConvolutionLayer",
        filter=flat,
        **per_axis(stride=stride, padding=padding + 1),
    )
    kernels = flat.reshape(3, 2, *flat.shape[1:])
    compared = compare_at_several_sizes(
        general, lambda x: convolution(x, flat, stride, padding), random
    )
    compared += compare_at_several_sizes(
        simple, lambda x: simple_convolution(x, kernels, stride, padding + 1), random
    )
    assert compared >= 3


@pytest.mark.parametrize("seed", range(25))
def test_pooling_with_random_settings(seed):
    random = np.random.default_rng(seed)
    size, stride, mode = random.integers(2, 5, 2), random.integers(1, 5, 2), 2 * (seed % 2)
    padding = random.integers(0, size // 2 + 1)
    cudnn = layer(
        "cudnn.PoolingLayer", mode=mode, **per_axis(window=size, stride=stride, padding=padding)
    )
    java = layer("java.MaxPoolingLayer", heapCopy=np.array([1, *size])[::-1])
    assert compare_at_several_sizes(
        cudnn, lambda x: cudnn_pooling(x, mode, size, stride, padding), random
    )
    assert compare_at_several_sizes(java, lambda x: java_pooling(x, (1, *size), True), random)


def test_old_gpu_pooling_drops_a_ragged_edge_that_the_new_one_mirrors():
    settings = per_axis(window=(1, 2), stride=(1, 2), padding=(0, 0))
    new, old = (
        layer(f"cudnn.{package}PoolingLayer", mode=2, **settings) for package in ("", "f64.")
    )
    x = [[[[1.0, 3.0, 7.0]]]]
    assert (
        load(new).predict(x).ravel().tolist()
        == load(old, pooling="new").predict(x).ravel().tolist()
        == [2, 7]
    )
    assert (
        load(old).predict(x).ravel().tolist()
        == load(new, pooling="old").predict(x).ravel().tolist()
        == [2]
    )


@pytest.mark.parametrize(
    ("kind", "keys", "x", "y"),
    [
        ("java.LogActivationLayer", {}, [0, -1], [0, 0]),
        ("java.EntropyLayer", {}, [0, 1], [0, 0]),
        ("java.NthPowerActivationLayer", {"power": -0.5}, [0, -1, 1e-30, 4], [0, 0, 0, 0.5]),
        ("java.NthPowerActivationLayer", {"power": 0}, [0, -3], [1, 1]),
        ("java.LinearActivationLayer", {"weights": [2, 1]}, [np.inf, np.nan, 1], [0, 0, 3]),
        ("java.L1NormalizationLayer", {}, [2, -2], [2, -2]),
        ("java.SigmoidActivationLayer", {"balanced": False}, [-900], [sigmoid(-20.0)]),
    ],
)
def test_singular_points_have_finite_values_and_gradients(kind, keys, x, y):
    model, x = load(layer(kind, **keys)), ml.Tensor(np.array([x], float))
    with ml.Tape() as tape:
        tape.watch(x)
        found = model(x)
        total = ml.ops.sum(found)
    assert_allclose(found.numpy(), [y], rtol=1e-12)
    for gradient in tape.gradients(total, [x, *model.parameters()]).values():
        assert np.isfinite(gradient.numpy()).all()


def test_dropout_acts_in_training_and_divides_by_its_rate():
    noise = layer("java.DropoutNoiseLayer", value=0.25)
    of_2017 = chain(noise, layer("cudnn.f64.ActivationLayer", mode=1))
    for document, kept in (noise, 4), (of_2017, 1):
        model = load(document)
        with ml.Tape(training=True):
            y = model(np.ones((4, 1000))).numpy()
        assert_array_equal(np.unique(y), [0, kept])
        assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_an_image_layer_names_the_shape_that_it_wants():
    model = load(chain(dense(np.eye(2)), layer("java.ImgPixelSumLayer")))
    with pytest.raises(
        ml.InputError, match=r"img_pixel_sum.*'bands', 'height', 'width'\), found \(1, 2\)"
    ):
        model.predict([[1.0, 2.0]])
