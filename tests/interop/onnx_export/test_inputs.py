"""The names, types and free axes that an exported model gets."""

import numpy as np
import onnx
import onnxruntime
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._cli.main import main
from tests.cases import floats, integers
from tests.interop.onnx_export.running import Exported, assert_same, declared_shape


class Gated(ml.Layer, type="tests.export.Gated"):
    size: int
    gain: ml.Parameter = ml.param(lambda layer: (layer.size,), init=0.5)
    inner: L.Linear = ml.child(lambda layer: L.Linear(layer.size, layer.size))

    def forward(self, x, mask=None, double=False):
        y = ops.sigmoid(self.inner(x)) * self.gain / x.shape[0]
        y = y if mask is None else ops.where(mask, y, 0.0)
        return y * 2 if double else y


class RowByRow(ml.Layer, type="tests.export.RowByRow"):
    def forward(self, x):
        return ops.stack([x[row] * row for row in range(x.shape[0])])


class Pixels(ml.Layer, type="tests.export.Pixels"):
    mix: L.Linear = ml.child(lambda layer: L.Linear(3, 2))

    def forward(self, x):
        batch, channels, height, width = x.shape
        return self.mix(ops.transpose(x.reshape(batch, channels, height * width), (0, 2, 1)))


class CentredUnlessAlone(ml.Layer, type="tests.export.CentredUnlessAlone"):
    def forward(self, x):
        return x if x.shape[0] == 1 else x - x.mean(0)


def chain(*layers):
    return lambda: ml.Sequential([make() for make in layers])


def convolutional():
    features = [L.ZeroPad2d(1), L.Conv2d(3, 4, 3), L.BatchNorm2d(4), L.ReLU(), L.MaxPool2d(2)]
    return ml.Sequential([ml.Sequential(features), L.GlobalAvgPool(), L.Linear(4, 2)])


SEQUENCES = ("batch", "sequence", 4)
IMAGES = ("batch", 3, "height", "width")
DEDUCED = {
    "Linear": (lambda: L.Linear(4, 2), ("batch", 4)),
    "after dropout": (chain(L.Dropout, L.Tanh, lambda: L.Linear(4, 2)), ("batch", 4)),
    "LayerNorm": (lambda: L.LayerNorm((3, 4)), ("batch", 3, 4)),
    "BatchNorm1d": (lambda: L.BatchNorm1d(4), ("batch", 4)),
    "Conv1d": (lambda: L.Conv1d(4, 2, 2, groups=2), ("batch", 4, "length")),
    "ConvTranspose2d": (lambda: L.ConvTranspose2d(3, 2, 2), IMAGES),
    "convolutional": (convolutional, IMAGES),
    "MaxPool2d": (lambda: L.MaxPool2d(2), ("batch", "channels", "height", "width")),
    "Embedding": (chain(lambda: L.Embedding(9, 4), lambda: L.Linear(4, 2)), ("batch", "sequence")),
    "LSTM": (lambda: L.LSTM(4, 3, 2, bidirectional=True), SEQUENCES),
    "attention": (lambda: L.MultiheadAttention(4, 2), SEQUENCES),
    "transformer": (
        chain(lambda: L.Linear(4, 6), lambda: L.TransformerEncoderLayer(6, 2, 8)),
        SEQUENCES,
    ),
    "Residual": (lambda: L.Residual(L.Linear(4, 4)), ("batch", 4)),
    "custom, of one rank": (Pixels, IMAGES),
    "GroupNorm": (lambda: L.GroupNorm(1, 3), IMAGES),
    "GlobalAvgPool": (chain(L.ReLU, L.GlobalAvgPool, lambda: L.Linear(3, 2)), IMAGES),
    "custom": (lambda: Gated(4), ("batch", 4)),
}


@pytest.mark.parametrize("name", DEDUCED)
def test_the_leading_layers_tell_the_shape(name, tmp_path):
    make, shape = DEDUCED[name]
    exported = Exported(make(), tmp_path)
    assert exported.inputs == {"input": shape}
    for free in 2, 5:
        sizes = [n if isinstance(n, int) else free + axis for axis, n in enumerate(shape)]
        exported.agrees(integers(9, *sizes) if name == "Embedding" else floats(*sizes))


def test_a_decoder_has_two_inputs_with_lengths_of_their_own(tmp_path):
    exported = Exported(L.TransformerDecoderLayer(4, 2, 6), tmp_path)
    exported.agrees(floats(3, 2, 4), floats(3, 7, 4))


def flat():
    return ml.Sequential([L.Dropout(), L.Flatten(), L.Linear(12, 2)])


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (flat, [(2, 1, 3, 4), (5, 3, 2, 2)]),
        (lambda: L.PixelShuffle(2), [(2, 4, 3, 5)]),
        (chain(lambda: L.Reshape((1, 3, 4)), lambda: L.Conv2d(1, 2, 2), L.Flatten), [(3, 12)]),
        (L.ReLU, [(2, 3), (1, 7)]),
    ],
)
def test_a_guess_at_the_rank_is_announced(make, shapes, tmp_path):
    with pytest.warns(ml.MindLayersWarning, match=r"This one takes \('batch', .*Input") as warned:
        exported = Exported(make(), tmp_path)
    assert warned[0].filename.endswith("running.py")
    for shape in shapes:
        exported.agrees(floats(*shape))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (chain(lambda: L.Linear(4, 3), lambda: L.Linear(5, 2)), ml.SettingError, "do not fit"),
        (RowByRow, ml.FormatError, "RowByRow.*batch is free.*example_inputs"),
    ],
)
def test_inputs_that_cannot_be_told_are_asked_for(model, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Exported(model(), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "examples", "inputs"),
    [
        (flat, floats(1, 3, 4), {"input": ("batch", 3, 4)}),
        (convolutional, floats(2, 3, 6, 6), {"input": IMAGES}),
        (lambda: L.Linear(4, 2), floats(2, 5, 4), {"input": SEQUENCES}),
        (lambda: L.Embedding(9, 4), integers(9, 1, 1), {"input": ("batch", "sequence")}),
        (RowByRow, floats(2, 3), {"input": (2, 3)}),
        (
            lambda: Gated(4),
            {"x": floats(2, 5, 4), "mask": floats(2, 5, 1) > 0},
            {"x": ("batch", "x_sequence", 4), "mask": ("batch", "x_sequence", 1)},
        ),
    ],
)
def test_convert_follows_the_examples_in_a_file(make, examples, inputs, tmp_path, capsys):
    model, source, target = make(), tmp_path / "model.json", tmp_path / "model.onnx"
    model.save(source, examples=examples)
    assert main(["convert", str(source), str(target)]) == 0
    assert capsys.readouterr().err == ""
    assert {x.name: declared_shape(x) for x in onnx.load(target).graph.input} == inputs
    feed = examples if isinstance(examples, dict) else {"input": examples}
    assert_same(onnxruntime.InferenceSession(target).run(None, feed), model(*feed.values()))


def test_a_graph_keeps_its_names_and_axes(tmp_path):
    ids, scale = ml.Input(("n", "words"), "int32"), ml.Input((None,))
    vectors = L.Embedding(9, 4)(ids)
    outputs = {"rows": vectors.flatten(0, 1), "more": {"sum": vectors.sum(1) * scale.sum()}}
    model = ml.Graph({"ids": ids, "scale": scale}, outputs)
    arrays = integers(9, 3, 5).astype("int32"), floats(2) + 1
    for examples in None, arrays:
        exported = Exported(model, tmp_path, examples).agrees(*arrays)
        assert exported.inputs == {"ids": ("n", "words"), "scale": (None,)}
        assert exported.outputs == {"rows": ("n * words", 4), "more.sum": ("n", 4)}


def test_examples_by_keyword_may_hold_flags(tmp_path):
    model, x = Gated(4), floats(3, 4)
    exported = Exported(model, tmp_path, {"x": x, "mask": x > 0, "double": True})
    assert exported.inputs == {"x": ("batch", 4), "mask": ("batch", 4)}
    x = floats(6, 4)
    exported.agrees(x, x < 1, wanted=model(x, x < 1, double=True))


def test_a_first_axis_that_the_model_needs_stays_fixed(tmp_path):
    x = floats(2, 5, 4)
    assert Exported(RowByRow(), tmp_path, x).agrees(x).inputs == {"input": (2, 5, 4)}
    assert Exported(L.Unflatten(0, (1, 2)), tmp_path, x).inputs == {"input": (2, 5, 4)}
    alone = Exported(CentredUnlessAlone(), tmp_path, x[:1]).agrees(x[:1])
    assert alone.inputs == {"input": (1, 5, 4)}
    weights = floats(4)
    model = ml.Graph(pair := (ml.Input(None), ml.Input(None)), pair[0] * pair[1])
    exported = Exported(model, tmp_path, (floats(4, 4), weights))
    assert exported.inputs == {"input_0": ("batch", 4), "input_1": (4,)}


def test_inputs_say_exactly_what_is_free(tmp_path):
    examples = ml.Input(("n", "steps", 4), name="x"), ml.Input((2, "n", 3), name="state")
    exported = Exported(L.GRU(4, 3, 2), tmp_path, examples)
    assert exported.outputs == {"output_0": ("n", "steps", 3), "output_1": (2, "n", 3)}
    exported.agrees(floats(5, 6, 4), floats(2, 5, 3))


@pytest.mark.parametrize(
    ("precision", "outside", "stored"),
    [("float64", "float64", 11), ("float16", "float16", 10), ("bfloat16", "float32", 16)],
)
def test_the_precision_decides_the_types(precision, outside, stored, tmp_path):
    model = ml.Sequential([L.Linear(4, 8), L.ReLU(), L.Linear(8, 2)])
    model.set_precision(precision, precision)
    exported = Exported(model, tmp_path)
    exported.agrees(floats(3, 4).astype(outside), tolerance=1e-12 if stored == 11 else 1e-2)
    assert {tensor.data_type for tensor in exported.proto.graph.initializer} == {stored}


def test_bfloat16_results_are_rounded(tmp_path):
    model, x = L.Linear(4, 3, precision="bfloat16"), floats(5, 4)
    assert not (Exported(model, tmp_path).run(x)[0].view(np.uint32) & 0xFFFF).any()


def test_narrowing_from_float64_is_announced(tmp_path):
    with pytest.warns(ml.MindLayersWarning, match="Conv will compute in float32"):
        exported = Exported(L.Conv2d(3, 2, 2, precision="float64"), tmp_path)
    exported.agrees(floats(2, 3, 4, 4).astype("float64"))


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        (floats(2, 5), ml.InputError, r"Linear.*\(\.\.\., 4\), found \(2, 5\)"),
        ("x", ml.SettingError, "expected arrays or Inputs, found 'x'"),
        ((2, 4), ml.SettingError, r"expected arrays or Inputs, found \(2, 4\)"),
        (ml.Input(None), ml.SettingError, "'input' has no shape"),
    ],
)
def test_bad_examples(examples, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Exported(L.Linear(4, 2), tmp_path, examples)
