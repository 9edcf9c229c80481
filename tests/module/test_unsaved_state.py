"""A file or a copy holds all that a model's answers depend on, or making it is refused."""

import copy
import functools
import pickle
import threading

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats

X = floats(3, 2)
OUTSIDE = L.Linear(2, 2)


class Shift(ml.Layer, type="unsaved.Shift"):
    gain: float = 1.0
    _offset = 0.0

    def forward(self, x):
        return x * self.gain - self._offset


class Calibrating(ml.Layer, type="unsaved.Calibrating"):
    _mean = None

    def forward(self, x):
        if self._mean is None:
            self._mean = x.mean(axis=0)
        return x - self._mean


class Noting(ml.Layer, type="unsaved.Noting"):
    _calls = 0
    _mask = None

    def validate(self):
        self._half = 0.5

    @functools.cached_property
    def ramp(self):
        return np.arange(2.0)

    def forward(self, x):
        self._calls += 1
        self._last = x * self._half
        if self._mask is None or len(self._mask) != x.shape[0]:
            self._mask = np.tri(x.shape[0], 2)
        return self._last * self._mask + self.ramp


class Reading(ml.Layer, type="unsaved.Reading"):
    part: ml.Layer = ml.child(lambda _: L.ReLU())

    def forward(self, x):
        return self.part(x) * getattr(self.part, "_gain", 1)


class Borrowing(ml.Layer, type="unsaved.Borrowing"):
    def forward(self, x):
        return OUTSIDE(x)


def shifted():
    layer = Shift()
    layer._offset = 3.0
    return layer


def calibrated():
    layer = Calibrating()
    layer.predict(X + 5)
    return layer


def reading():
    layer = Reading()
    layer.part._gain = 4
    return layer


@pytest.mark.parametrize(
    ("make", "name"), [(shifted, "_offset"), (calibrated, "_mean"), (reading, "part._gain")]
)
def test_private_state_is_copied_and_is_not_saved(make, name):
    layer = make()
    for portable in False, True:
        with pytest.raises(ml.FormatError, match=f"answers depend on {name}"):
            ml.Sequential([layer]).to_json(portable=portable)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.compatibility_layer()
    for twin in *copies, layer.replace(name="other"):
        assert np.array_equal(twin.predict(X), layer.predict(X))


def test_replace_refuses_state_that_new_settings_might_outdate():
    with pytest.raises(ml.SettingError, match="depend on _offset"):
        shifted().replace(gain=2.0)


def test_caches_and_notes_do_not_stop_a_save():
    layer = Noting()
    expected = layer.predict(X)
    assert np.array_equal(ml.from_json(layer.to_json()).predict(X), expected)
    assert layer._calls == 1 and np.array_equal(layer._last, X / 2)


def test_a_setting_counts_although_the_last_call_did_not_read_it():
    class Masking(ml.Layer, type="unsaved.Masking"):
        _fill = 0.0

        def forward(self, x, mask=None):
            return x if mask is None else ops.where(mask, x, self._fill)

    layer = Masking()
    layer._fill = -9.0
    layer.predict(X)
    for one in layer, copy.deepcopy(layer):
        with pytest.raises(ml.FormatError, match="answers depend on _fill"):
            one.to_json()


def test_a_random_forward_with_notes_is_saved_and_draws_nothing_for_it():
    class Sampling(ml.Layer, type="unsaved.Sampling"):
        _calls = 0

        def forward(self, x):
            self._calls, self._penalty = self._calls + 1, x.sum()
            return x + np.random.normal(size=2)

    layer = Sampling()
    layer(X)
    np.random.seed(0)
    assert ml.from_json(layer.to_json()).equals(layer)
    assert np.random.normal() == np.random.RandomState(0).normal()


def test_a_copy_has_its_own_functions_and_locks():
    class Guarded(ml.Layer, type="unsaved.Guarded"):
        dense: L.Linear = ml.child(lambda _: L.Linear(2, 2))

        def validate(self):
            self._lock, self._run = threading.Lock(), lambda x: self.dense(x)

        def forward(self, x):
            with self._lock:
                return self._run(x)

    layer = Guarded()
    twin, expected = copy.deepcopy(layer), layer.predict(X)
    layer.dense.weight.assign(np.eye(2))
    assert np.array_equal(ml.from_json(twin.to_json()).predict(X), expected)
    assert np.array_equal(twin.predict(X), expected)


@pytest.mark.parametrize("run", [ml.Layer.predict, ml.Layer.__call__])
def test_an_input_that_a_layer_keeps_does_not_follow_the_callers_array(run):
    frames = []
    keeping = type("Keeping", (ml.Layer,), {"forward": lambda _, x: frames.append(x[0]) or x})()
    frame = np.zeros((1, 1))
    for value in range(3):
        frame[...] = value
        run(keeping, frame)
    assert [kept.item() for kept in frames] == [0, 1, 2]


def test_overriding_the_call_is_refused():
    with pytest.raises(ml.SettingError, match="put its code in forward"):
        type("Scaling", (ml.Layer,), {"__call__": lambda self, x: x / 255})


def test_tracing_leaves_no_placeholder_in_a_layer():
    layer, x = Calibrating(), ml.Input(("batch", 2))
    graph = ml.Graph(x, layer(x))
    graph.summary()
    with pytest.raises(ml.FormatError, match="something else at each call"):
        graph.to_json(portable=True)
    np.testing.assert_allclose(graph.predict(X), X - X.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("has_run", [False, True])
def test_outside_weights_are_neither_saved_nor_copied(has_run):
    weight = ml.Parameter(floats(2))

    class Closing(ml.Layer, type="unsaved.Closing"):
        def forward(self, x):
            return x * weight.numpy()

    for layer in Borrowing(), Closing():
        if has_run:
            layer.predict(X)
        for lose in ml.Layer.to_json, copy.deepcopy:
            with pytest.raises(ml.MindLayersError, match="none of its fields holds"):
                lose(ml.Sequential([layer]))


def test_a_weight_passed_as_an_argument_belongs_to_the_caller():
    class Product(ml.Layer, type="unsaved.Product"):
        def forward(self, x, weight):
            return x @ weight

    class Tied(ml.Layer, type="unsaved.Tied"):
        dense: L.Linear = ml.child(lambda _: L.Linear(2, 2))
        back: ml.Layer = ml.child(lambda _: Product())

        def forward(self, x):
            return self.back(L.ReLU()(self.dense(x)), self.dense.weight)

    model = Tied()
    expected = model.predict(X)
    assert np.array_equal(ml.from_json(model.to_json()).predict(X), expected)


def test_a_layer_that_makes_weights_at_every_call_is_refused():
    def making(build):
        return type("Making", (ml.Layer,), {"forward": lambda self, x: build()(x)})()

    with pytest.raises(ml.SettingError, match="new weight of shape"):
        making(lambda: L.Linear(2, 2)).predict(X)
    with pytest.raises(ml.SettingError, match="never be trained"), ml.Tape():
        making(lambda: L.LayerNorm(2))(X)
    fixed = making(lambda: L.Linear(2, 2, False, weight=np.eye(2)).freeze())
    with ml.Tape():
        assert np.array_equal(fixed(X), X)


def scaling_class(factor):
    class Scaling(ml.Layer, type="unsaved.Scaling"):
        def forward(self, x):
            return x * factor

    return Scaling


def test_a_layer_that_would_load_as_other_code_is_not_saved():
    double = scaling_class(2)()
    scaling_class(2)  # as when a notebook's cell runs again
    assert ml.from_json(double.to_json()).predict([1.0]) == 2
    scaling_class(3)
    with pytest.raises(ml.FormatError, match="now loads as another class"):
        double.to_json()
    with pytest.raises(ml.SettingError, match="choose another type"):

        class Other(ml.Layer, type="unsaved.Scaling"):
            pass


@pytest.mark.parametrize(
    "read",
    [
        lambda p: p.numpy(),
        np.asarray,
        np.from_dlpack,
        ops.stop_gradient,
        lambda p: p.T.T,
        lambda p: L.Identity()(p[:]),
    ],
)
def test_what_a_user_has_read_does_not_change_with_training(read):
    with ml.use_device("cpu"):
        layer = L.Linear(2, 2)
        snapshot, expected = read(layer.weight), layer.weight.tolist()
        ml.training.SGD(lr=1.0).minimize(lambda: layer(X).sum(), layer)
    assert snapshot.tolist() == expected != layer.weight.tolist()


def test_a_trainer_refuses_outside_weights_unless_they_are_frozen():
    outside = L.Linear(2, 2)
    using = type("Using", (ml.Layer,), {"forward": lambda self, x: outside(x)})()
    trainer = ml.training.Trainer(
        ml.Sequential([using, L.Linear(2, 2)]), L.MSELoss(), ml.training.SGD()
    )
    with pytest.raises(ml.SettingError, match="would not be trained"):
        trainer.fit(X, X)
    outside.freeze()
    assert trainer.fit(X, X)[-1]["step"] == 1


def test_the_best_model_keeps_the_metadata_that_its_forward_read():
    class Tempered(ml.Layer):
        dense: L.Linear = ml.child(lambda _: L.Linear(2, 2))

        def forward(self, x):
            return self.dense(x) * self.metadata.get("gain", 1)

    class Heating(ml.training.Callback):
        def on_epoch(self, trainer, scores):
            trainer.model.metadata["gain"] *= 100

    model = Tempered()
    model.metadata["gain"] = 1
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(1e-9), keep_best=True)
    trainer.fit(X, X, epochs=2, callbacks=[Heating()])
    model.metadata["licence"] = "CC0"
    assert trainer.best_model().metadata == {"gain": 1, "licence": "CC0"}


@functools.cache
def cached_noise():
    return ops.random_normal((2,)) * 0.1


class CachingNoise(ml.Layer, type="unsaved.CachingNoise"):
    def forward(self, x):
        return x + cached_noise()


class FreshNoise(ml.Layer, type="unsaved.FreshNoise"):
    def forward(self, x):
        return x + ops.random_normal((2,))


@pytest.mark.parametrize("run", [ml.Layer.__call__, ml.Layer.predict])
def test_cached_random_numbers_are_not_lost_in_silence(run):
    cached_noise.cache_clear()
    layer = CachingNoise()
    run(layer, X), run(layer, X)
    with pytest.raises(ml.MindLayersError, match="drawn earlier"):
        layer.to_json()


def test_random_inputs_and_fresh_draws_do_not_prevent_saving():
    model, x = ml.Sequential([FreshNoise(), FreshNoise()]), ops.random_normal((3, 2))
    model(x), model(x)
    model.to_json()
