"""DL4J models written here, against PyTorch and plain NumPy."""

import struct

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import mindlayers as ml
from mindlayers.interop import from_dl4j
from tests.interop.java.files import (
    count_refusals,
    damaged_bytes,
    damaged_documents,
    stream,
    utf,
    zipped,
)

pytestmark = pytest.mark.filterwarnings("error")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape)


def typed(name, **keys):
    return {"@class": f"org.deeplearning4j.nn.conf.{name}", **keys}


def layer(name, ins=None, outs=None, activation="Identity", **keys):
    return typed(name, nin=ins, nout=outs, activationFn=typed(f"Activation{activation}"), **keys)


def sequence(*layers, **preprocessors):
    before = {key.removeprefix("at"): value for key, value in preprocessors.items()}
    return {"confs": [{"layer": part} for part in layers], "inputPreProcessors": before}


def graph(inputs, outputs, steps, **keys):
    def vertex(part):
        return (
            part
            if part["@class"].endswith("Vertex")
            else typed("LayerVertex", layerConf={"layer": part})
        )

    return {
        "networkInputs": inputs,
        "networkOutputs": outputs,
        "vertices": {name: vertex(step[0]) for name, step in steps.items()},
        "vertexInputs": {name: list(step[1:]) for name, step in steps.items()},
        **keys,
    }


def model_zip(configuration, *weights, entries=None):
    """Matrices are stored column-major, and all else row-major."""
    flat = np.concatenate([[], *(np.ravel(w, "F" if np.ndim(w) == 2 else "C") for w in weights)])
    coefficients = stream(flat, (1, flat.size), (1, 1))
    return zipped(
        {"configuration.json": configuration, "coefficients.bin": coefficients, **(entries or {})}
    )


def check(configuration, weights, x, expected):
    model = from_dl4j(model_zip(configuration, *weights))
    assert_allclose(
        ml.from_json(model.to_json()).predict(x), np.asarray(expected), atol=1e-12, strict=True
    )
    return model


def in_torch(function, *arrays, **keys):
    return function(*map(torch.tensor, arrays), **keys).numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


W, B, X = normal(3, 4), normal(4), normal(2, 3)
IMAGE, SERIES = normal(2, 3, 7, 6), normal(2, 3, 5)


@pytest.mark.parametrize(
    "spelling",
    [
        {"dense": {"nin": 3, "nout": 4, "activationFunction": "tanh"}},
        {"output": {"nin": 3, "nout": 4, "activationFn": {"TanH": {}}}},
        layer("DenseLayer", 3, 4, "TanH"),
    ],
)
def test_every_releases_spelling(spelling):
    check(sequence(spelling), [W, B], X, np.tanh(X @ W + B))


ACTIVATIONS = {
    "ReLU": torch.relu,
    "ReLU6": functional.relu6,
    "LReLU": functional.leaky_relu,
    "ELU": functional.elu,
    "SELU": torch.selu,
    "Swish": functional.silu,
    "Mish": functional.mish,
    "Sigmoid": torch.sigmoid,
    "HardTanH": functional.hardtanh,
    "Cube": lambda x: x**3,
    "SoftPlus": functional.softplus,
    "SoftSign": functional.softsign,
    "Softmax": lambda x: x.softmax(1),
    "HardSigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "RectifiedTanh": lambda x: x.tanh().relu(),
    "ThresholdedReLU": lambda x: functional.threshold(x, 1, 0),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    x = np.linspace(-8, 8, 18).reshape(2, 9)
    check(
        sequence(layer("ActivationLayer", activation=name)), [], x, in_torch(ACTIVATIONS[name], x)
    )


def test_dense_without_a_bias_and_with_a_layer_norm():
    check(sequence(layer("DenseLayer", 3, 4, hasBias=False)), [W], X, X @ W)
    gain, y = normal(4), X @ W
    expected = (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True) * gain + B
    check(sequence(layer("DenseLayer", 3, 4, hasLayerNorm=True)), [W, B, gain], X, expected)


WINDOW = {"kernelSize": [3, 2], "stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
SLIDING = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}


def test_convolution_and_its_gradients():
    weight = normal(4, 3, 3, 2)
    tensors = [torch.tensor(array, requires_grad=True) for array in (weight, B)]
    y = functional.conv2d(torch.tensor(IMAGE), *tensors, **SLIDING).tanh()
    model = check(
        sequence(layer("ConvolutionLayer", 3, 4, "TanH", **WINDOW)), [B, weight], IMAGE, y.detach()
    )
    with ml.Tape(training=True) as tape:
        total = ml.ops.sum(model(IMAGE))
    found = tape.gradients(total, model.parameters()).values()
    for gradient, wanted in zip(found, torch.autograd.grad(y.sum(), tensors), strict=True):
        assert_allclose(gradient.numpy(), wanted)


def test_same_puts_the_odd_cell_at_the_bottom_and_right():
    weight = normal(4, 3, 2, 3)
    expected = in_torch(
        functional.conv2d, np.pad(IMAGE, [(0, 0), (0, 0), (0, 1), (0, 1)]), weight, B, stride=2
    )
    same = layer("ConvolutionLayer", 3, 4, kernelSize=[2, 3], stride=[2, 2], convolutionMode="Same")
    check(sequence(same), [B, weight], IMAGE, expected)


def test_deconvolution():
    weight = normal(3, 4, 3, 2)
    expected = in_torch(functional.conv_transpose2d, IMAGE, weight, B, **SLIDING)
    check(sequence(layer("Deconvolution2D", 3, 4, **WINDOW)), [B, weight], IMAGE, expected)


def test_depthwise_and_separable_convolutions():
    filters, bias, mix = (
        normal(3, 2, 3, 2),
        normal(6),
        normal(4, 6, 1, 1),
    )  # filters[channel, multiple]
    planes = [
        in_torch(functional.conv2d, IMAGE[:, [c]], filters[c, m][None, None], **SLIDING)
        for c, m in np.ndindex(3, 2)
    ]
    y = np.concatenate(planes, 1)
    depthwise = layer("DepthwiseConvolution2D", 3, 6, depthMultiplier=2, **WINDOW)
    check(
        sequence(depthwise), [bias, filters.transpose(2, 3, 0, 1)], IMAGE, y + bias[:, None, None]
    )
    separable = layer("SeparableConvolution2D", 3, 4, depthMultiplier=2, **WINDOW)
    check(
        sequence(separable),
        [B, filters.swapaxes(0, 1), mix],
        IMAGE,
        in_torch(functional.conv2d, y, mix, B),
    )


def test_batch_normalization():
    gamma, beta, mean, variance = normal(3), normal(3), normal(3), rng.uniform(1, 2, 3)
    expected = in_torch(functional.batch_norm, IMAGE, mean, variance, gamma, beta, eps=0.01)
    norm, images = layer("BatchNormalization", 3, 3, "Sigmoid", eps=0.01), layer("CnnLossLayer")
    model = check(sequence(norm, images), [gamma, beta, mean, variance], IMAGE, expected)
    assert [weight.trainable for weight in model.parameters()] == [True, True, False, False]
    check(
        sequence({**norm, "useLogStd": True}, images),
        [gamma, beta, mean, np.log10(variance) / 2],
        IMAGE,
        expected,
    )
    locked = {**norm, "lockGammaBeta": True, "gamma": 2, "beta": 1}
    model = check(
        sequence(locked), [mean, variance], X, 2 * (X - mean) / np.sqrt(variance + 0.01) + 1
    )
    assert not any(weight.trainable for weight in model.parameters())


POOL = {"kernelSize": [3, 2], "stride": [2, 1], "padding": [1, 0]}
POOLING = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0)}
IMAGE_LAYERS = [
    (
        typed("SubsamplingLayer", poolingType="MAX", **POOL),
        lambda x: functional.max_pool2d(x, **POOLING),
    ),
    (
        typed("SubsamplingLayer", poolingType="AVG", **POOL),
        lambda x: functional.avg_pool2d(x, **POOLING),
    ),
    (
        typed("SubsamplingLayer", poolingType="AVG", avgPoolIncludePadInDivisor=False, **POOL),
        lambda x: functional.avg_pool2d(x, **POOLING, count_include_pad=False),
    ),
    (
        typed("SubsamplingLayer", poolingType="SUM", **POOL),
        lambda x: 6 * functional.avg_pool2d(x, **POOLING),
    ),
    (
        typed("SubsamplingLayer", poolingType="PNORM", pnorm=2, kernelSize=[2, 2]),
        lambda x: functional.lp_pool2d(x, 2, 2, 1),
    ),
    (
        typed("GlobalPoolingLayer", poolingType="AVG", poolingDimensions=[2, 3]),
        lambda x: x.mean((2, 3)),
    ),
    (
        typed(
            "GlobalPoolingLayer",
            poolingType="PNORM",
            poolingDimensions=[2, 3],
            collapseDimensions=False,
        ),
        lambda x: x.norm(dim=(2, 3), keepdim=True),
    ),
    (typed("Upsampling2D", size=[2, 3]), lambda x: functional.interpolate(x, scale_factor=(2, 3))),
    (typed("ZeroPaddingLayer", padding=[1, 2, 3, 4]), lambda x: functional.pad(x, (3, 4, 1, 2))),
    (typed("Cropping2D", cropping=[1, 2, 0, 3]), lambda x: x[:, :, 1:-2, :-3]),
    (
        typed("LocalResponseNormalization", n=3.0, k=2, alpha=0.1, beta=0.75),
        lambda x: functional.local_response_norm(x, 3, 0.3, 0.75, 2),
    ),
]


@pytest.mark.parametrize(("part", "function"), IMAGE_LAYERS)
def test_image_layers_without_weights(part, function):
    check(sequence(part), [], IMAGE, in_torch(function, IMAGE))


def lstm(x, w, r, b, f=np.tanh, gate=sigmoid):
    size = len(r)
    peepholes = r[:, 4 * size :].T if r.shape[1] > 4 * size else np.zeros(3)
    h, c, outputs = np.zeros((len(x), size)), 0, []
    for step in x.transpose(2, 0, 1):
        candidate, forget, output, admit = np.split(step @ w + h @ r[:, : 4 * size] + b, 4, 1)
        c = gate(forget + peepholes[0] * c) * c + gate(admit + peepholes[2] * c) * f(candidate)
        h = gate(output + peepholes[1] * c) * f(c)
        outputs.append(h)
    return np.stack(outputs, 2)


def lstm_weights(peepholes=0):
    return [normal(3, 8), normal(2, 8 + peepholes), normal(8)]


def backwards(weights):
    return lstm(SERIES[..., ::-1], *weights)[..., ::-1]


def test_lstms():
    weights = lstm_weights()
    check(sequence(layer("LSTM", 3, 2, "TanH")), weights, SERIES, lstm(SERIES, *weights))
    last = typed("LastTimeStep", underlying=layer("LSTM", 3, 2, "TanH"))
    check(sequence(last), weights, SERIES, lstm(SERIES, *weights)[..., -1])
    weights = lstm_weights(3)
    graves = layer("GravesLSTM", 3, 2, "SoftSign", gateActivationFn={"HardSigmoid": {}})
    expected = lstm(
        SERIES, *weights, lambda x: x / (1 + abs(x)), lambda x: np.clip(0.2 * x + 0.5, 0, 1)
    )
    check(sequence(graves), weights, SERIES, expected)


def test_a_recurrent_layer_names_the_shape_that_it_wants():
    model = from_dl4j(model_zip(sequence(layer("LSTM", 3, 2, layerName="cell")), *lstm_weights()))
    with pytest.raises(ml.InputError, match=r"'cell'.*\('batch', 3, 'time'\).*found \(2, 5, 3\)"):
        model.predict(SERIES.swapaxes(1, 2))


def test_simple_rnn():
    r, h, outputs = normal(4, 4), np.zeros(4), []
    for step in SERIES.transpose(2, 0, 1):
        outputs.append(h := np.maximum(step @ W + h @ r + B, 0))
    check(sequence(layer("SimpleRnn", 3, 4, "ReLU")), [W, r, B], SERIES, np.stack(outputs, 2))


@pytest.mark.parametrize(
    ("mode", "join"),
    {
        "CONCAT": lambda *y: np.concatenate(y, 1),
        "ADD": np.add,
        "MUL": np.multiply,
        "AVERAGE": lambda *y: np.mean(y, 0),
    }.items(),
)
def test_bidirectional(mode, join):
    forward, backward, cell = lstm_weights(), lstm_weights(), layer("LSTM", 3, 2, "TanH")
    both = typed("Bidirectional", fwd=cell, bwd=cell, mode=mode)
    check(
        sequence(both),
        forward + backward,
        SERIES,
        join(lstm(SERIES, *forward), backwards(backward)),
    )


def test_the_old_bidirectional_lstm_adds_its_directions():
    forward, backward = lstm_weights(3), lstm_weights(3)
    both = layer("GravesBidirectionalLSTM", 3, 2, "TanH")
    check(sequence(both), forward + backward, SERIES, lstm(SERIES, *forward) + backwards(backward))


def test_dense_layers_on_sequences():
    y = np.einsum("nit,io->not", SERIES, W) + B[:, None]
    expected = np.exp(y) / np.exp(y).sum(1, keepdims=True)
    check(sequence(layer("RnnOutputLayer", 3, 4, "Softmax")), [W, B], SERIES, expected)
    to_rows, to_steps = typed("RnnToFeedForwardPreProcessor"), typed("FeedForwardToRnnPreProcessor")
    dense, loss = layer("DenseLayer", 3, 4), layer("RnnLossLayer", activation="Softmax")
    check(sequence(dense, loss, at0=to_rows, at1=to_steps), [W, B], SERIES, expected)
    check(
        sequence(dense, at0=to_rows), [W, B], SERIES, y.transpose(0, 2, 1).reshape(10, 4, order="F")
    )


def test_images_from_and_to_rows_and_sequences():
    sizes = {"numChannels": 1, "inputHeight": 3, "inputWidth": 1}
    pad = typed("ZeroPaddingLayer", padding=[1, 0, 0, 0])
    rows = sequence(
        pad, layer("LossLayer"), at0={"feedForwardToCnn": sizes}, at1={"cnnToFeedForward": {}}
    )
    check(rows, [], X, np.pad(X, [(0, 0), (1, 0)]))
    steps = sequence(pad, layer("RnnLossLayer"), at0={"rnnToCnn": sizes}, at1={"cnnToRnn": {}})
    check(steps, [], SERIES, np.pad(SERIES, [(0, 0), (1, 0), (0, 0)]))


def branching(**keys):
    steps = {
        "deep": (layer("DenseLayer", 4, 4, hasBias=False), "left"),
        "left": (layer("DenseLayer", 3, 4, hasBias=False), "a"),
        "right": (layer("DenseLayer", 3, 4, hasBias=False), "b"),
        "mean": (typed("ElementWiseVertex", op="Average"), "deep", "right"),
        "merged": (typed("MergeVertex"), "mean", "left"),
        "part": (typed("SubsetVertex", **{"from": 3, "to": 4}), "merged"),
        "scaled": (typed("ScaleVertex", scaleFactor=2), "part"),
        "shifted": (typed("ShiftVertex", shiftFactor=1), "scaled"),
    }
    return graph(["a", "b"], ["shifted", "right"], steps, **keys)


def test_a_graphs_coefficients_follow_its_stated_order_or_else_dl4js_sort():
    left, right, deep = normal(3, 4), normal(3, 4), normal(4, 4)
    merged = np.hstack([(X @ left @ deep + 2 * X @ right) / 2, X @ left])
    stated = ["a", "left", "deep", "b", "right", "mean", "merged", "part", "scaled", "shifted"]
    for data in (
        model_zip(branching(), left, right, deep),
        model_zip(branching(topologicalOrderStr=stated), left, deep, right),
    ):
        first, second = from_dl4j(data).predict(b=2 * X, a=X)
        assert_allclose(first, 2 * merged[:, 3:5] + 1)
        assert_allclose(second, 2 * X @ right)


def test_dl4js_sort_visits_a_hash_set():
    """Vertex 16 falls in bucket 0, before vertex 1."""
    fillers = {f"f{n}": (layer("ActivationLayer"), "one") for n in range(2, 16)}
    dense = layer("DenseLayer", 1, 1, hasBias=False)
    steps = {"one": (dense, "x"), **fillers, "sixteen": (dense, "x")}
    model = from_dl4j(model_zip(graph(["x"], ["one", "sixteen"], steps), [16, 1]))
    assert np.ravel(model.predict([[1.0]])).tolist() == [1, 16]


@pytest.mark.parametrize("noise", [{"dropOut": 0.8}, {"idropout": typed("Dropout", p=0.8)}])
def test_dropout_states_what_is_kept_and_acts_in_training(noise):
    x = np.ones((2, 2000))
    model = check(sequence(typed("DropoutLayer", **noise)), [], x, x)
    with ml.Tape(training=True):
        y = model(x).numpy()
    assert_allclose(np.unique(y), [0, 1.25])
    assert (y > 0).mean() == pytest.approx(0.8, abs=0.03)


def test_frozen_layers():
    frozen = typed("FrozenLayer", layer=layer("DenseLayer", 3, 4), layerName="base")
    model = check(
        sequence(frozen, layer("OutputLayer", 4, 3, hasBias=False)),
        [W, B, W.T],
        X,
        (X @ W + B) @ W.T,
    )
    trainable = {name: weight.trainable for name, weight in model.named_parameters().items()}
    assert trainable == {"base.weight": False, "base.bias": False, "layer1.weight": True}


def test_a_network_without_weights():
    entries = {"configuration.json": sequence(layer("LossLayer", activation="ReLU"))}
    model = from_dl4j(zipped({**entries, "coefficients.bin": b"", "noParams.marker": b""}))
    assert model.predict([[-1, 2]]).tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"idropout": typed("AlphaDropout")}, "AlphaDropout"),
        ({"idropout": typed("Dropout", p=0.5, pSchedule=typed("Step"))}, "scheduled Dropout"),
        ({"weightNoise": typed("DropConnect")}, "weight noise"),
        ({"constraints": [typed("MaxNormConstraint")]}, "constraint"),
    ],
)
def test_what_is_left_out_of_training_has_to_be_accepted(keys, cause):
    dense = layer("DenseLayer", 3, 4, **keys)
    model = ml.from_json(check(sequence(dense), [W, B], X, X @ W + B).to_json())
    frozen = from_dl4j(model_zip(sequence(typed("FrozenLayer", layer=dense)), W, B))
    with ml.Tape(training=True):
        with pytest.raises(ml.SettingError, match=f"{cause}.*'layer0'"):
            model(X)
        for each in model.accept_training_differences(), frozen:
            assert_allclose(each(X).numpy(), X @ W + B)
        with pytest.raises(ml.SettingError, match="'layer0' is left out"):
            frozen.unfreeze()(X)


@pytest.mark.parametrize(("wrapper", "trains"), [("", False), ("WithBackprop", True)])
def test_a_frozen_layer_without_backprop_stops_the_layers_before_it(wrapper, trains):
    frozen = typed(f"FrozenLayer{wrapper}", layer=layer("DenseLayer", 4, 3, hasBias=False))
    model = from_dl4j(model_zip(sequence(layer("DenseLayer", 3, 4), frozen), W, B, W.T))
    assert [weight.trainable for weight in model.parameters()] == [trains, trains, False]


def test_frozen_layers_train_as_they_predict():
    cell = layer("SimpleRnn", 3, 3, "TanH", idropout=typed("Dropout", p=0.5))
    inner = (
        typed("Bidirectional", fwd=cell, bwd=cell, mode="ADD"),
        layer("BatchNormalization", 3, 3),
    )
    frozen = sequence(*(typed("FrozenLayer", layer=part) for part in inner))
    model, x = from_dl4j(model_zip(frozen, normal(42), rng.uniform(1, 2, 12))), normal(4, 3, 5)
    with ml.Tape(training=True):
        trained = model(x).numpy()
    assert_allclose(trained, model.predict(x))


def test_someone_elses_class_is_not_taken_for_dl4js():
    own = {**layer("DenseLayer", 3, 4), "@class": "com.acme.DenseLayer"}
    with pytest.raises(ml.FormatError, match=r"unknown class: 'com\.acme\.DenseLayer'"):
        from_dl4j(model_zip(sequence(own), W, B))


def with_normalizer(kind, start, *statistics):
    rows = b"".join(stream(row, (1, len(row)), (1, 1)) for row in statistics)
    entry = utf("NORMALIZER") + struct.pack(">i", 1) + utf(kind) + start + rows
    return model_zip(sequence(layer("DenseLayer", 3, 4)), W, B, entries={"normalizer.bin": entry})


def test_a_normalizer_is_built_in_or_left_out_as_the_user_says():
    low, high = np.array([-1.0, 0, 2]), np.array([1.0, 4, 7])
    standard = with_normalizer("STANDARDIZE", b"\x01", low, high, B, B**2)
    ranged = with_normalizer("MIN_MAX", struct.pack(">?2d", False, -1, 1), low, high)
    pixels = with_normalizer("IMAGE_MIN_MAX", struct.pack(">3d", 0, 2, 255))
    for data, wanted in [
        (standard, ((X - low) / high @ W + B) * B**2 + B),
        (ranged, ((X - low) / (high - low) * 2 - 1) @ W + B),
        (pixels, X / 255 * 2 @ W + B),
    ]:
        with pytest.raises(ml.SettingError, match=r"normalize=True.*normalize=False"):
            from_dl4j(data)
        model = from_dl4j(data, normalize=True)
        assert_allclose(model.predict(X), wanted)
        assert len(model.parameters()) == 2
        assert_allclose(from_dl4j(data, normalize=False).predict(X), X @ W + B)
    with pytest.raises(ml.FormatError, match="'CUSTOM' is not supported; pass normalize=False"):
        from_dl4j(with_normalizer("CUSTOM", b""), normalize=True)


DENSE = layer("DenseLayer", 3, 4)
BAD = {
    r"uses 4 unknown classes: 'oddPreProcessor', '\S*Odd', '\S*CustomLayer', '\S*Inner'": model_zip(
        sequence(
            layer("CustomLayer"),
            layer("DenseLayer", 3, 4, "Odd"),
            typed("FrozenLayer", layer=typed("Inner", n=1)),
            at1={"oddPreProcessor": {}},
        )
    ),
    r"layer 0 \(DenseLayer\): needs 4 coefficients .* only 0 of 12 are left": model_zip(
        sequence(DENSE), W
    ),
    "needs 1,000,000,000,000,000,000 coefficients": model_zip(
        sequence(layer("DenseLayer", 10**9, 10**9)), W
    ),
    "expected 16 coefficients for these layers, found 20": model_zip(sequence(DENSE), W, B, B),
    r"layer 1 \(DenseLayer\): Linear: .* found \('batch', 4\)": model_zip(
        sequence(DENSE, DENSE), W, B, W, B
    ),
    "expected an input of 3 axes": model_zip(sequence(DENSE, layer("RnnLossLayer")), W, B),
    "cnn2dDataFormat: expected one of 'NCHW', 'NCW', found 'NHWC'": model_zip(
        sequence(layer("ConvolutionLayer", cnn2dDataFormat="NHWC"))
    ),
    "form a cycle": model_zip(graph(["x"], ["a"], {"a": (DENSE, "b"), "b": (DENSE, "a")})),
    "the node 'a' is fed by 'gone'": model_zip(graph(["x"], ["a"], {"a": (DENSE, "gone")})),
    "lists 'deep' before one of its inputs": model_zip(
        branching(topologicalOrderStr=list(branching()["vertices"]))
    ),
    "expected the zip entry 'coefficients.bin'": zipped({"configuration.json": sequence(DENSE)}),
    "expected a DL4J model, a zip": b'{"confs": []}',
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files(message):
    with pytest.raises(ml.FormatError, match=f"^<bytes>: .*{message}"):
        from_dl4j(BAD[message])


CELL = layer("GravesLSTM", 3, 2, "TanH", dropOut=0.5)
SOUND = [
    (branching(), 40),
    (
        sequence(
            typed("Bidirectional", fwd=CELL, bwd=CELL),
            typed("GlobalPoolingLayer", poolingType="MAX"),
        ),
        108,
    ),
    (
        sequence(
            layer("SeparableConvolution2D", 1, 2, "ReLU", **WINDOW),
            layer("BatchNormalization", 2, 2, useLogStd=True, decay=0.9),
            *(part for part, _ in IMAGE_LAYERS[4:5] + IMAGE_LAYERS[7:]),
            typed("GlobalPoolingLayer", poolingType="SUM"),
            layer("OutputLayer", 2, 1, hasLayerNorm=True),
            at0={"feedForwardToCnn": {"numChannels": 1, "inputHeight": 9, "inputWidth": 9}},
        ),
        22,
    ),
]


@pytest.mark.parametrize(("configuration", "count"), SOUND)
def test_damaged_files_raise_only_our_errors(configuration, count):
    data = model_zip(configuration, np.ones(count))
    assert from_dl4j(data).parameters()
    zips = [model_zip(copy, np.ones(count)) for copy in damaged_documents(configuration, 250)]
    assert count_refusals(lambda source: from_dl4j(source).to_json(), zips) > 100
    assert count_refusals(from_dl4j, damaged_bytes(data, 300)) > 200
