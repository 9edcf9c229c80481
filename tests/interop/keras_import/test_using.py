"""What people do with an imported model, and with a file that needs their help."""

import re

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._cli.main import main
from tests.interop.keras_import.recording import as_array, shake

pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore:::keras")

from_keras = ml.interop.from_keras
ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
BOTH = pytest.mark.parametrize("suffix", [".keras", ".h5"])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, as_array(theirs), rtol=1e-4, atol=1e-5)


@pytest.fixture
def classifier(recorded):
    path, record = recorded("classifier")
    return path.with_suffix(".keras"), record["input.0"]


def test_parts_are_ordinary_layers_under_their_keras_names(classifier):
    model = from_keras(classifier[0])
    kinds = {"conv": L.Conv2d, "conv.activation": L.ReLU, "pool": L.MaxPool2d, "head": L.Linear}
    assert {name: type(model[name]) for name in kinds} == kinds
    assert model["norm"].momentum == 0.4
    assert not model["hidden.weight"].trainable
    assert model["head.weight"].trainable
    steps = [getattr(step.target, "name", None) for step in model.program.steps]
    assert steps.count("transpose") == 2  # on the way in, and before Flatten


def test_up_to_gives_the_outputs_of_keras_layers(keras, classifier):
    path, x = classifier
    original = keras.saving.load_model(path)
    model = ml.Layer.from_json(from_keras(path).to_json())
    names = ["conv", "pool", "hidden"]
    wanted = keras.Model(original.inputs[0], [original.get_layer(n).output for n in names])(x)
    around = ml.Sequential({"base": model, "after": L.Identity()})
    together = model.up_to(names).predict(x)
    nested = around.up_to([f"base.{name}" for name in names]).predict(x)
    for name, y in zip(names, wanted):
        assert_close(model.up_to(name).predict(x), y)
        assert_close(together[name], y)
        assert_close(nested[f"base.{name}"], y)


def test_a_new_head_trains_on_a_frozen_base(classifier):
    path, x = classifier
    model = from_keras(path).freeze().replace(head=L.Linear(5, 2))
    before = {name: weight.numpy() for name, weight in model.named_parameters().items()}
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(lr=0.1))
    trainer.fit(x, np.eye(2, dtype="float32")[[0, 1, 0, 1]], epochs=3)
    after = model.named_parameters()
    changed = [name for name in before if not np.array_equal(before[name], after[name].numpy())]
    assert changed == ["head.weight", "head.bias"]


def test_the_trainer_takes_the_steps_that_keras_takes(keras, saved):
    K = keras.layers
    layers = [K.Embedding(5, 3, mask_zero=True), K.BatchNormalization(momentum=0.5), K.LSTM(3)]
    original = keras.Sequential([keras.Input((None,)), *layers, K.Dense(4)])
    model = from_keras(saved(original))
    ids = np.random.default_rng(0).integers(0, 5, (6, 5))
    original.compile(keras.optimizers.SGD(0.3), "mse")
    original.fit(ids, ROWS, batch_size=6, epochs=4, verbose=0)
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(lr=0.3))
    trainer.fit(ids, ROWS, batch_size=6, epochs=4)
    assert_close(model.predict(ids), original(ids))


def test_recurrent_dropout_trains_in_the_trainer(keras, saved):
    layer = keras.layers.GRU(4, dropout=0.2, recurrent_dropout=0.3, name="gru")
    model = from_keras(saved(keras.Sequential([keras.Input((None, 2)), layer])))
    assert model["gru"].gate_dropout == (0.2, 0.3)
    x = np.stack([ROWS, ROWS], 2)
    before = np.square(model.predict(x) - 0.5).mean()
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.Adam(lr=0.05))
    trainer.fit(x, np.full_like(ROWS, 0.5), batch_size=6, epochs=15)
    assert np.square(model.predict(x) - 0.5).mean() < before / 3


def test_unfreezing_leaves_constants_alone(keras, saved):
    K = keras.layers
    layers = [K.Normalization(mean=1, variance=2), K.LayerNormalization(scale=False), K.LSTM(2)]
    original = keras.Sequential([keras.Input((3, 4)), *layers])
    weights = from_keras(saved(original)).unfreeze().parameters()
    count = sum(np.prod(weight.shape) for weight in original.trainable_weights)
    assert sum(weight.size for weight in weights if weight.trainable) == count


@pytest.mark.parametrize("setting", ["kernel_regularizer", "kernel_constraint"])
def test_a_penalty_or_constraint_stops_training_until_accepted(keras, saved, setting):
    value = "l2" if "regularizer" in setting else "non_neg"
    original = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, **{setting: value})])
    model = from_keras(saved(original))
    assert_close(model.predict(ROWS), original(ROWS))
    with pytest.raises(ml.SettingError, match=setting), ml.Tape(training=True):
        model(ROWS)
    with ml.Tape(training=True):
        model.accept_training_differences()(ROWS)


@pytest.mark.parametrize("setting", ["kernel_regularizer", "kernel_constraint"])
def test_a_penalty_or_constraint_matters_only_while_its_layer_is_not_frozen(keras, saved, setting):
    K, value = keras.layers, "l2" if "regularizer" in setting else "non_neg"
    base = keras.Sequential([keras.Input((4,)), K.Dense(4, **{setting: value})], name="base")
    base.trainable = False
    original = keras.Sequential([keras.Input((4,)), base, K.Dense(4)])
    model = ml.from_json(from_keras(saved(original)).to_json())
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(lr=0.1))
    trainer.fit(ROWS, ROWS, epochs=3)
    model["base"].unfreeze()
    with pytest.raises(ml.SettingError, match=setting):
        trainer.fit(ROWS, ROWS, epochs=6)
    with ml.Tape(training=True), pytest.raises(ml.SettingError, match=setting):
        ml.Sequential([model["base"], L.Linear(4, 2)])(ROWS)
    model["base"].freeze()
    trainer.fit(ROWS, ROWS, epochs=6)
    adapted = ml.training.add_lora(model, "base.*", rank=1)
    with ml.Tape(training=True):
        adapted(ROWS)
        with pytest.raises(ml.SettingError, match=setting):
            adapted.unfreeze()(ROWS)


def test_a_norm_that_is_called_for_inference_keeps_its_statistics_when_unfrozen(keras, saved):
    x, norm = keras.Input((4,)), keras.layers.BatchNormalization(name="norm", trainable=False)
    model = from_keras(saved(keras.Model(x, norm(x, training=False)))).unfreeze()
    with ml.Tape(training=True):
        assert_close(model(ROWS).numpy(), ROWS / 1.001**0.5)
    ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(lr=0.1)).fit(ROWS, ROWS + 1, epochs=3)
    assert model["norm.bias"].numpy().all() and not model["norm.running_mean"].numpy().any()


@BOTH
def test_the_remedy_for_regularizers_takes_the_steps_that_keras_takes(keras, saved, suffix):
    K, R = keras.layers, keras.regularizers
    usual = {"kernel_regularizer": R.L2(0.05), "bias_regularizer": R.L1L2(0.02, 0.1)}
    shared = K.Dense(4, **usual)
    layers = [
        K.Embedding(5, 4, embeddings_regularizer=R.L1(0.03)),
        K.DepthwiseConv1D(2, depthwise_regularizer=R.L2(0.2)),
        K.SeparableConv1D(4, 2, depthwise_regularizer="l1", pointwise_regularizer=R.L2(0.1)),
        K.LayerNormalization(gamma_regularizer=R.L2(0.1), beta_regularizer=R.L2(0.3)),
        K.PReLU(alpha_regularizer=R.L2(0.2)),
        K.Bidirectional(K.GRU(2, return_sequences=True, recurrent_regularizer="l2", **usual)),
        K.Dense(4, trainable=False, **usual),
    ]
    ids = keras.Input((5,))
    x = keras.Sequential([keras.Input((5,)), *layers])(ids)
    x = K.GlobalAveragePooling1D()(K.MultiHeadAttention(2, 2, **usual)(x, x) + x)
    original = keras.Model(ids, shared(shared(x)))
    shake(original, np.random.default_rng(1))
    model = ml.Layer.from_json(from_keras(saved(original, suffix)).to_json())
    ids = np.random.default_rng(0).integers(0, 5, (6, 5))
    with pytest.raises(ml.SettingError) as refusal, ml.Tape(training=True):
        model(ids)
    remedy = re.search(r"groups=(\[.*\])", str(refusal.value))[1]
    sgd = ml.training.SGD(lr=0.1, groups=eval(remedy, {"ml": ml, "model": model}))
    trainer = ml.training.Trainer(model.accept_training_differences(), L.MSELoss(), sgd)
    trainer.fit(ids, ROWS, batch_size=6, epochs=3)
    original.compile(keras.optimizers.SGD(0.1), "mse")
    original.fit(ids, ROWS, batch_size=6, epochs=3, verbose=0)
    assert_close(model.predict(ids), original(ids))


@pytest.mark.parametrize("setting", ["kernel_regularizer", "activity_regularizer"])
def test_other_regularizers_get_no_such_remedy(keras, saved, setting):
    value = "l2" if "activity" in setting else keras.regularizers.OrthogonalRegularizer()
    original = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, **{setting: value})])
    model = from_keras(saved(original))
    (cause,) = model.training_differences
    assert setting in cause
    assert "groups" not in cause
    assert "penalties" not in model.metadata


def test_dropout_that_is_called_with_training_stays_on(keras, saved):
    x = keras.Input((4000,))
    model = from_keras(saved(keras.Model(x, keras.layers.Dropout(0.25)(x, training=True))))
    y = model.predict(np.ones((2, 4000), "float32"))
    assert np.allclose(np.unique(y), [0, 4 / 3])
    assert abs((y == 0).mean() - 0.25) < 0.03


@pytest.mark.parametrize("policy", ["float64", "mixed_float16", "bfloat16"])
def test_precisions(keras, saved, policy):
    layer = keras.layers.Dense(2, use_bias=False, dtype=policy)
    model = from_keras(saved(keras.Sequential([keras.Input((4,)), layer])))
    y = model.predict(ROWS)
    assert y.dtype == ("float64" if policy == "float64" else "float32")
    assert_close(y, ROWS @ as_array(layer.kernel.value.double()))


def test_the_layers_of_keras_applications(keras, saved):
    from keras.src.applications import convnext, inception_resnet_v2

    x = keras.Input((4,))
    y = convnext.StochasticDepth(0.5)(convnext.LayerScale(0.3, 4)(keras.layers.Dense(4)(x)))
    original = keras.Model(x, inception_resnet_v2.CustomScaleLayer(0.2)([x, y]))
    model = from_keras(saved(original))
    assert_close(model.predict(ROWS), original(ROWS))
    with ml.Tape(training=True):
        varied = model(ROWS).numpy()
    kept = (varied - ROWS) / (model.predict(ROWS) - ROWS)
    assert {tuple(row) for row in kept.round(2)} == {(0, 0, 0, 0), (2, 2, 2, 2)}


def test_activations_that_are_layers(keras, saved):
    K = keras.layers
    layers = [K.Dense(4, K.LeakyReLU(0.1)), K.Dense(4, K.ReLU(0.5)), K.Dense(2, K.ELU(2.0))]
    original = keras.Sequential([keras.Input((4,)), *layers])
    assert_close(from_keras(saved(original)).predict(ROWS), original(ROWS))


def test_less_usual_operations(keras, saved):
    x, op = keras.Input((4,)), keras.ops
    results = [x // 0.3, x % 0.7, op.sign(x), op.floor(x), op.ceil(x), op.prod(x, 1)]
    results += [op.logsumexp(x, 1, True), op.tile(x, (1, 2)), op.repeat(x, 2, 1), op.cumsum(x, 1)]
    original = keras.Model(x, [*results, op.softmax(x, None), op.log_softmax(x, None)])
    for ours, theirs in zip(from_keras(saved(original)).predict(ROWS), original(ROWS), strict=True):
        assert_close(ours, theirs)


def test_copies_of_one_network_stay_apart(keras, saved):
    def tower(name):
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="dense")], name=name)

    x, left, right = keras.Input((4,)), tower("left"), tower("right")
    right.set_weights(left.get_weights())
    original = keras.Model(x, [left(x), right(x)])
    exact, unsure = from_keras(saved(original)), from_keras(saved(original, ".h5"))
    assert len(exact.parameters()) == len(unsure.parameters()) == 4
    assert not exact.training_differences
    assert "tie" in next(iter(unsure.training_differences))


@pytest.fixture
def with_code(keras):
    K = keras.layers

    class Gain(K.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=shape[-1:], initializer="normal", name="gain")

        def call(self, x):
            return x * self.gain

    def cube(x):
        return x**3

    x = keras.Input((4,))
    inner = keras.Sequential([K.Dense(4), Gain(name="gain"), K.Dense(4, cube)], name="inner")
    y = K.Lambda(lambda pair: pair[0] * 2 - pair[1], name="mix")([inner(x), x])
    return keras.Model(x, K.LayerNormalization(rms_scaling=True, name="odd")(y))


@BOTH
def test_one_error_lists_all_that_is_unsupported(with_code, saved, suffix):
    with pytest.raises(ml.FormatError) as caught:
        from_keras(saved(with_code, suffix), replacements={"mics": ops.relu})
    for words in ("class Gain", "activation cube", "'mix': a Lambda", "rms_scaling=True", "'mics'"):
        assert words in str(caught.value)


@BOTH
def test_replacements(with_code, saved, suffix):
    def odd(x, config, weights):
        return x * weights[0] / ops.sqrt(ops.var(x, -1, keepdims=True) + config["epsilon"])

    replacements = {
        "Gain": lambda x, weights: L.Scale(4, weight=weights[0])(x),
        "cube": lambda x: x**3,
        "mix": lambda a, b: a * 2 - b,
        "odd": odd,
    }
    path = saved(with_code, suffix)
    model = ml.Layer.from_json(from_keras(path, replacements=replacements).to_json())
    assert_close(model.predict(ROWS), with_code(ROWS))
    assert model["inner.gain.scale.weight"].trainable
    with pytest.raises(ml.FormatError, match=r"'gain'.*would lose"):
        from_keras(path, replacements={**replacements, "Gain": L.Identity()})


def test_a_replacement_says_what_becomes_of_a_mask(keras, saved):
    K = keras.layers
    layers = [K.Embedding(5, 3, mask_zero=True), K.Activation("tanh", name="own"), K.GRU(2)]
    original = keras.Sequential([keras.Input((3,)), *layers])
    path, ids = saved(original), np.array([[1, 2, 0]])
    with pytest.raises(ml.FormatError, match="a mask reaches it"):
        from_keras(path, replacements={"own": L.Tanh()})
    model = from_keras(path, replacements={"own": lambda x, mask: (ops.tanh(x), mask)})
    assert_close(model.predict(ids), original(ids))


@BOTH
def test_convert(classifier, suffix, tmp_path):
    path = classifier[0].with_suffix(suffix)
    assert main(["convert", str(path), str(tmp_path / "model.json")]) == 0
    assert ml.load(tmp_path / "model.json").equals(from_keras(path))
    with pytest.raises(ml.FormatError, match="from_keras"):
        ml.load(path)
