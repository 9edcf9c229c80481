"""MindsEye's containers, tensors and networks, whole and damaged."""

import json
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers.interop import from_mindseye
from tests.interop.java.files import (
    count_refusals,
    damaged_bytes,
    damaged_documents,
    resaved,
    zipped,
)
from tests.interop.java.mindseye import chain, dense, layer, load, network, packed
from tests.interop.java.test_mindseye_layers import CASES

pytestmark = pytest.mark.filterwarnings("error")

WEIGHT = np.array([[1.0, -2.0, 0.5], [3.0, 0.25, -1.0]])
SQUARE = np.array([[1.0, 2.0], [3.0, 4.0]])
X = np.array([[1.0, -1.0], [0.5, 2.0]])


def stored_weight(model):
    return model["linear.weight"].numpy()


def in_a_zip(content, precision="Double", **entries):
    weights = {"length": [3, 2], "precision": precision, "resource": "w"}
    return zipped({"model.json": dense(WEIGHT, weights=weights), "w": content, **entries})


@pytest.mark.parametrize(("precision", "code"), [("Double", ">f8"), ("Float", ">f4")])
def test_float_tensors_in_a_zip(precision, code):
    data = in_a_zip(WEIGHT.astype(code).tobytes(), precision, unreferenced=b"x")
    assert_array_equal(stored_weight(from_mindseye(data)), WEIGHT, strict=True)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_quantized_tensors_in_a_zip(bits):
    most = 2 ** (bits - 1) - 1
    levels = np.array([-most, most, 0, 1, -1, 5], f">i{bits // 8}")
    data = in_a_zip(struct.pack(">2f", -2, 3) + levels.tobytes(), f"Uniform{bits}")
    expected = [-2, 3, 0.5, 0.5 + 2.5 / most, 0.5 - 2.5 / most, 0.5 + 12.5 / most]
    assert_allclose(stored_weight(from_mindseye(data)).ravel(), expected, rtol=1e-15)


@pytest.mark.parametrize(
    "tensor",
    [
        WEIGHT.tolist(),
        packed(WEIGHT, resource="absent"),
        packed(WEIGHT, length=None, dim=[3, 2]),
        {"dimensions": [3, 2], "data": WEIGHT.ravel().tolist()},
    ],
)
def test_every_spelling_of_a_tensor(tensor):
    assert_array_equal(stored_weight(load(dense(WEIGHT, weights=tensor), "new")), WEIGHT)


def test_files_as_people_save_them():
    text = json.dumps(chain(dense(SQUARE), layer("java.BiasLayer", bias=[np.nan, -np.inf])))
    assert "[NaN, -Infinity]" in text
    model = from_mindseye(text.encode())
    assert_array_equal(model.predict(X), [[np.nan, -np.inf]] * 2)
    for data in resaved(text):
        rezipped = zipped({"__MACOSX/net/model.json": b"", "net/": b"", "net/model.json": data})
        assert from_mindseye(data).equals(model)
        assert from_mindseye(rezipped).equals(model)


OLD_SIGNS = [
    layer("java.MaxSubsampleLayer", inner=[1, 1, 1]),
    layer("cudnn.f32.ActivationLayer", mode=1),
    layer("java.BiasLayer", bias={"dimensions": [1], "data": [0]}),
    dense(np.ones((600, 2)), weights=np.ones((600, 2))),
]


def order_of(document, *options):
    found = load(document, *options)["fully_connected.linear.weight"].numpy()
    return {SQUARE.tobytes(): "new", SQUARE.T.tobytes(): "old"}[found.tobytes()]


@pytest.mark.parametrize("sign", OLD_SIGNS)
def test_signs_of_the_old_dense_order(sign):
    document = chain(dense(SQUARE, weights=SQUARE), sign)
    assert (order_of(document), order_of(document, "new")) == ("old", "new")


def undated(*layers):
    return chain(*({**part, "name": None} for part in layers), name=None)


def test_a_dense_order_that_cannot_be_told_is_asked_for():
    unmarked = undated(dense(SQUARE, weights=SQUARE))
    with pytest.raises(ml.FormatError, match=r"dense_order='old'.*26 January 2018"):
        load(unmarked)
    assert (order_of(unmarked, "old"), order_of(unmarked, "new")) == ("old", "new")
    with pytest.raises(ml.SettingError, match="dense_order: expected 'auto', 'old' or 'new'"):
        load(unmarked, "newest")


def test_the_dense_order_is_not_asked_for_where_it_shows_or_does_not_matter():
    assert order_of(undated(dense(SQUARE))) == "new"
    assert order_of(chain(dense(SQUARE, weights=SQUARE))) == "new"  # by its default names
    assert load(undated(dense([[1, 2]], weights=[[1, 2]]))).predict([[3, 4]]) == 11
    symmetric = [[1, 2], [2, 5]]
    assert load(undated(dense(symmetric, weights=symmetric))).predict([[0, 1]]).tolist() == [[2, 5]]


def test_the_gpus_dense_layer_takes_the_gpus_order_in_a_model_that_needs_a_gpu():
    on_either = dense(SQUARE, "cudnn.conv.FullyConnectedLayer")
    with pytest.raises(ml.FormatError, match=r"dense_order='old'.*ran on a GPU"):
        load(chain(on_either))
    assert order_of(chain(on_either, layer("cudnn.SumReducerLayer"))) == "old"


def test_the_pooling_rule_follows_from_the_default_names_or_is_asked_for():
    sizes = dict.fromkeys(("windowX", "windowY", "strideX", "strideY"), 2)
    new, image = layer("cudnn.PoolingLayer", mode=0, **sizes), np.ones((1, 1, 5, 5))
    old = {**new, "name": f"PoolingLayer/{new['id']}"}
    assert [load(pool).predict(image).shape[2] for pool in (old, new)] == [2, 3]
    with pytest.raises(ml.FormatError, match="pooling='old'"):
        load(undated(new))
    assert load(undated(new), pooling="old").predict(image).shape[2] == 2


def test_dropout_of_unknown_age_predicts_and_asks_before_training():
    document, x = undated(layer("java.DropoutNoiseLayer", value=0.25)), np.ones((1, 50))
    unknown, *dated = (load(document, era) for era in ("auto", "old", "new"))
    assert_array_equal(unknown.predict(x), x)
    with ml.Tape(training=True):
        with pytest.raises(ml.SettingError, match="dense_order"):
            unknown(x)
        assert [model(x).numpy().max() for model in dated] == [1, 4]


def test_each_layer_keeps_its_precision():
    single = dense(SQUARE, "cudnn.conv.FullyConnectedLayer", precision="Float", name="single")
    old = layer("cudnn.f32.ActivationLayer", mode=1, name="old")
    ml.set_default_precision("float16")
    model = load(chain(dense(SQUARE, name="double"), single, old), "new")
    model = ml.from_json(model.to_json())
    assert [model[name].precision for name in ("double", "single", "old")] == [
        "float64",
        "float32",
        "float32",
    ]
    assert [weight.dtype for weight in model.parameters()] == ["float64", "float32"]
    assert_array_equal(
        model.predict(X), np.maximum(X @ SQUARE.T @ SQUARE.T, 0).astype("f4"), strict=True
    )


def loss_network():
    """A layer used twice and again inside a nested network, a constant, and two labels."""
    shared = dense(SQUARE)
    wrapped = layer(
        "java.MonitoringWrapperLayer", inner=layer("LoggingWrapperLayer", heapCopy=shared)
    )
    steps = {
        "first": (shared, "x"),
        "second": (shared, "first"),
        "third": (chain(wrapped, name="inner"), "second"),
        "value": (layer("ValueLayer", values=[[1.0, -1.0]]),),
        "shifted": (layer("java.BiasLayer", bias=[0.5, 0.5]), "value"),
        "sum": (layer("java.SumInputsLayer"), "third", "shifted"),
        "unused": (layer("java.SqActivationLayer"), "sum"),
        "loss": (layer("java.MeanSqLossLayer"), "sum", "y"),
    }
    return network(
        ["x", "y"], steps, labels={"prediction": "sum", "squared": "unused", "target": "y"}
    )


def prediction(weight=SQUARE):
    return X @ np.linalg.matrix_power(weight.T, 3) + [1.5, -0.5]


def test_sharing_constants_and_labels_survive_a_round_trip():
    model = ml.from_json(load(loss_network()).to_json())
    assert sorted(model.named_parameters()) == [
        "bias.bias",
        "fully_connected.linear.weight",
        "value.values",
    ]
    assert model["inner.fully_connected"] is model["fully_connected"]
    assert model["prediction"].metadata["mindseye_class"].endswith("java.SumInputsLayer")
    assert_allclose(model.predict(X, target=X), ((prediction() - X) ** 2).mean(1, keepdims=True))


def test_labels_can_be_the_outputs():
    assert_allclose(load(loss_network(), outputs="prediction").predict(X), prediction())
    both = load(loss_network(), outputs=["squared", "prediction"]).predict(X)
    assert_allclose(both, [prediction() ** 2, prediction()])
    with pytest.raises(ml.SettingError, match=r"labels \('prediction', .*found 'loss'"):
        load(loss_network(), outputs="loss")
    for outputs in 3, [["prediction"]]:
        with pytest.raises(ml.SettingError, match="expected the file's labels"):
            load(loss_network(), outputs=outputs)


def test_shared_weights_and_constants_get_true_gradients():
    model = load(loss_network(), outputs="prediction")
    with ml.Tape(training=True) as tape:
        total = ml.ops.sum(model(X))
    weights = [
        model[name] for name in ("fully_connected.linear.weight", "value.values", "bias.bias")
    ]
    weight, value, bias = (g.numpy() for g in tape.gradients(total, weights).values())
    steps = 1e-6 * np.eye(4).reshape(4, 2, 2)
    slopes = [
        (prediction(SQUARE + step) - prediction(SQUARE - step)).sum() / 2e-6 for step in steps
    ]
    assert_allclose(weight.ravel(), slopes, rtol=1e-6)
    assert value.tolist() == bias.tolist() == [[2, 2]]


def test_a_copy_that_was_trained_apart_keeps_its_own_weights():
    original = dense(SQUARE)
    model = load(chain(original, chain(dense(2 * SQUARE, id=original["id"]))))
    assert_allclose(model.predict(X), 2 * X @ SQUARE.T @ SQUARE.T)


def test_frozen_layers_and_networks():
    parts = dense(SQUARE, isFrozen=True), chain(dense(SQUARE), isFrozen=True), dense(SQUARE)
    model = ml.from_json(load(chain(*parts)).to_json())
    assert [weight.trainable for weight in model.parameters()] == [False, False, True]


@pytest.mark.parametrize("kind", ["java.ConstNNLayer", "java.ConstLayer", "java.ValueLayer"])
def test_old_constants(kind):
    assert_array_equal(load(layer(kind, value=SQUARE)).predict(), [SQUARE])


def test_anything_with_nodes_is_a_network_and_its_head_may_be_an_input():
    document = network(["a", "b"], {}, head="a", **{"class": "acme.Anything"})
    assert_array_equal(load(document).predict(X, 2 * X), X)


def test_5000_nodes_in_any_order_need_no_recursion():
    document = chain(*[layer("java.BiasLayer", bias=[1.0])] * 5000)
    document["nodes"] = dict(reversed(document["nodes"].items()))
    assert load(document)(X).numpy().tolist() == (X + 5000).tolist()


def nested(levels, copies=1):
    document = layer("java.SqActivationLayer")
    for _ in range(levels):
        document = chain(*[document] * copies)
    return document


def test_the_deepest_nesting_runs_and_saves():
    assert_array_equal(ml.from_json(load(nested(32)).to_json()).predict(X), X**2)


def test_a_converted_model_loads_without_the_importers(tmp_path):
    load(loss_network()).save(tmp_path / "model.json")
    script = "import sys, mindlayers; mindlayers.load(sys.argv[1])\n"
    script += "assert 'mindlayers.interop' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.json"], check=True)


def claiming(data, size):
    """The zip with another size stated for its last entry."""
    at = data.rindex(b"PK\1\2") + 24
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


SQ = layer("java.SqActivationLayer")
BAD = {
    r"uses 3 unknown classes: '\S*java\.Ay', '\S*java\.Bee', '\S*java\.Cee'": chain(
        layer("java.Bee"),
        chain(layer("java.Ay"), SQ, layer("java.Bee")),
        layer("java.VariableLayer", inner=layer("java.Cee")),
    ),
    r"the nodes \['b', 'a'\] form a cycle": network(
        ["x"], {"c": (SQ, "b"), "a": (SQ, "b"), "b": (SQ, "a")}
    ),
    "the node 'a' is fed by 'gone'": network(["x"], {"a": (SQ, "gone")}),
    "the head is 'gone'": chain(SQ, head="gone"),
    "the label 'out' is 'gone'": chain(SQ, labels={"out": "gone"}),
    "n1: expected the id of one of the network's layers": chain(SQ, nodes={"n1": "gone"}),
    "the node 'x' is defined twice": network(["x"], {"x": (SQ, "x")}),
    r"SqActivationLayer\).*expected the inputs \['x'\], found 2": network(
        ["x"], {"a": (SQ, "x", "x")}
    ),
    "at most 32 levels of nested networks": nested(33),
    "shared networks expand 40 nodes to 65,535 calls": nested(20, copies=2),
    "expected 8,000,000,000,000 bytes .* found 48": dense(
        WEIGHT, weights=packed(WEIGHT, length=[10**6] * 2)
    ),
    "expected weights to hold 1,000,000,000,000 values": dense(
        WEIGHT, inputDims=[10**6], outputDims=[10**6]
    ),
    r"bias: expected a list of 2 values, found \[3\]": layer("java.BiasLayer", bias=[[1, 2], [3]]),
    "precision: expected one of 'Double', .* found 'Half'": dense(
        WEIGHT, weights=packed(WEIGHT, precision="Half")
    ),
    "the key 'power' is missing": layer("java.NthPowerActivationLayer"),
    "open the whole zip": dense(WEIGHT, weights={"resource": "w"}),
    "which the zip does not have": zipped({"model.json": dense(WEIGHT, weights={"resource": "w"})}),
    "expected the zip entry 'model.json'": zipped({"other": b""}),
    "expands to 4,000,000,... bytes, past the limit": claiming(in_a_zip(bytes(48)), 4 * 10**9),
    "claims 100,000,000 bytes, more than it can hold": claiming(in_a_zip(bytes(48)), 10**8),
    "entry 'w': is damaged: Bad CRC": claiming(in_a_zip(bytes(10**7)), 48),
    "expected deflate": zipped({"model.json": SQ}, zipfile.ZIP_BZIP2),
    "the zip is cut short": in_a_zip(bytes(48))[:-30],
    "expected a MindsEye model, found a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    r"with the key 'class', found \['format'\]": {"format": "mindlayers"},
    "not valid JSON: .* line 1 column 11": b'{"class": }',
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_are_refused_before_anything_is_allocated(message, tmp_path):
    content = BAD[message]
    path = tmp_path / "bad.model"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    load(dense(WEIGHT))  # so that no import is counted
    tracemalloc.start()
    try:
        with pytest.raises(ml.FormatError, match=rf"bad\.model.*{message}"):
            from_mindseye(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_an_entry_counts_against_the_limit_each_time_it_is_used():
    bias = {"length": [1000], "precision": "Double", "resource": "w"}
    document = chain(*(layer("java.BiasLayer", bias=bias) for _ in range(3)))
    data = zipped({"model.json": document, "w": bytes(8000)})
    assert len(from_mindseye(data, max_bytes=30_000).parameters()) == 3
    with pytest.raises(ml.FormatError, match=r"entry 'w': expands to .* past the limit of 20,000"):
        from_mindseye(data, max_bytes=20_000)


def test_damaged_networks_raise_only_our_errors():
    documents = damaged_documents(loss_network(), 250)
    assert count_refusals(lambda document: load(document).to_json(), documents) > 100


def test_damaged_layers_raise_only_our_errors():
    documents = [
        copy
        for seed, found in enumerate(CASES)
        for copy in damaged_documents(layer(found.values[0], **found.values[1]), 15, seed)
    ]
    assert count_refusals(lambda document: load(document).to_json(), documents) > 300


@pytest.mark.parametrize(
    "data",
    [in_a_zip(bytes(14), "Uniform8"), json.dumps(chain(dense(WEIGHT))).encode()],
    ids=["zip", "json"],
)
def test_cut_and_mutated_bytes_raise_only_our_errors(data):
    cuts = [data[:size] for size in range(len(data))]
    assert count_refusals(from_mindseye, cuts) == len(cuts)
    assert count_refusals(from_mindseye, damaged_bytes(data, 600)) > 300
