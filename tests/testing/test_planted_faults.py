"""Each check of the testing kit catches a fault planted for it."""

import copy
import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import HOST, current_backend
from mindlayers._context import scope
from mindlayers._module.compare import first_difference
from mindlayers.testing import _check_layer, assert_round_trip, check_layer
from tests.cases import floats

X = floats(4, 3)
KEPT = []


class Swish(ml.Layer, type="tests.Swish"):
    beta: float = 1.0
    pair: tuple[int, int] = (1, 2)

    def forward(self, x):
        return x * ops.sigmoid(self.beta * x)


def planted(forward):
    """A class that no other process could import."""
    return type(
        "Planted", (ml.Layer,), {"forward": forward, "__module__": __name__}, type="tests.Planted"
    )()


def test_a_sound_model_passes_and_is_left_as_it_was():
    model = ml.Sequential([L.Linear(3, 3), L.BatchNorm1d(3), L.Dropout(0.3), Swish(1.5)])
    before = copy.deepcopy(model)
    check_layer(model, X)
    assert model.equals(before)


def test_an_input_on_a_kink_is_no_fault():
    check_layer(planted(lambda self, x: ops.relu(x)), np.zeros((2, 3)))


def test_a_class_from_a_script_without_a_main_guard_travels(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import mindlayers as ml\n"
        "class Gain(ml.Layer, type='script.Gain'):\n"
        "    extra: dict = {}\n"
        "    gain: ml.Parameter = ml.param((2,))\n"
        "    def forward(self, x): return x * self.gain\n"
        "ml.testing.assert_round_trip(Gain({1: (2.0, 'a')}), [[1.0, 2.0]])\n"
        "print('passed')\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout == "passed\n", done.stderr


def test_an_unregistered_class():
    class Nameless(ml.Layer):
        pass

    with pytest.raises(AssertionError, match=r"cannot be saved.*Nameless"):
        assert_round_trip(Nameless())


def test_state_outside_the_fields():
    layer = planted(lambda self, x: x * getattr(self, "_gain", 1.0))
    layer._gain = 2.0
    with pytest.raises(AssertionError, match="cannot be saved: its answers depend on _gain"):
        assert_round_trip(layer, X)


def test_dependence_on_the_process():
    with pytest.raises(AssertionError, match="output"):
        assert_round_trip(planted(lambda self, x: x + os.getpid()), X)


def test_state_that_shows_only_in_training():
    layer = planted(lambda self, x: x * os.getpid() if ml.is_training() else x)
    with pytest.raises(AssertionError, match=r"after a training step, 0\.weight"):
        assert_round_trip(ml.Sequential([L.Linear(3, 3), layer]), X)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: ml.Sequential([m[0], m[1], Swish(2.0)]), r"2\.beta: 1\.0 against 2\.0"),
        (
            lambda m: ml.Sequential([m[0], copy.deepcopy(m[1]), m[2]]),
            r"1\.weight: shared with 0\.w",
        ),
        (
            lambda m: m[1].bias.assign(m[1].bias + np.array([0, 1e-6, 0])) or m,
            r"1\.bias: 1 of 3 values",
        ),
        (lambda m: m.metadata.update(note=1) or m, "metadata"),
    ],
    ids=["setting", "sharing", "weight", "metadata"],
)
def test_a_file_that_lost_something(monkeypatch, spoil, message):
    first = L.Linear(3, 3)
    model = ml.Sequential([first, L.Linear(3, 3, weight=first.weight), Swish()])
    save = ml.Layer.save
    monkeypatch.setattr(ml.Layer, "save", lambda m, path, **_: save(spoil(copy.deepcopy(m)), path))
    with pytest.raises(AssertionError, match=message):
        assert_round_trip(model, X)


def test_a_setting_that_changed_its_type():
    as_list = Swish._restore({"pair": [1, 2]})
    assert first_difference(Swish(), as_list) == "pair: (1, 2) (tuple) against [1, 2] (list)"


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x * x.numpy(), "gradients: input 0"),
        (lambda self, x: x * x.numpy() if ml.is_training() else x, "gradients in training"),
        (lambda self, x: x - ops.mean(x, axis=0), "batch independence"),
        (lambda self, x: x.reshape(4, 3), "a batch of 4 works, but not one of 5"),
        (lambda self, x: x[:4], "batch independence"),
        (lambda self, x: x if str(x.shape[0]).isdigit() else x[:, :2], "shape inference"),
        (lambda self, x: ops.astype(x, "float64"), "precision float32: output is float64"),
        (lambda self, x: x * 3e4 + 1 - x * 3e4, "precision float16: output"),
        (lambda self, x: KEPT.append(x) or x * 2, "leaks: the layer keeps its input"),
        (lambda self, x: KEPT.append(L.ReLU()) or x * 2, r"leaks: \d+ still alive"),
        (lambda self, x: x * 2 if scope.deferral.get() else x * 3, "a call and predict differ"),
    ],
)
def test_a_faulty_forward(monkeypatch, forward, message):
    monkeypatch.setattr(_check_layer, "assert_round_trip", lambda *_: None)
    with pytest.raises(AssertionError, match=message):
        check_layer(planted(forward), X)
    KEPT.clear()


def test_a_batch_size_may_be_fixed_on_purpose():
    x = ml.Input((4, 3))
    check_layer(ml.Graph(x, x * 2), X, batch_independent=False)


def test_a_layer_that_differs_between_devices(monkeypatch):
    on_gpu = ml.Device("cuda", "a stand-in")
    monkeypatch.setattr(_check_layer, "current_device", lambda: on_gpu)
    monkeypatch.setattr(_check_layer, "assert_round_trip", lambda *_: None)
    layer = planted(lambda self, x: x * 2 if self._host_only and current_backend() is HOST else x)
    with pytest.raises(AssertionError, match="cpu and cuda differ"):
        check_layer(layer, X)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: np.tanh(x), "a NumPy function would lose this tensor's gradient"),
        (lambda self, x: None, "the result of forward: expected a tensor"),
    ],
)
def test_a_forward_that_cannot_be_trained(forward, message):
    with pytest.raises(AssertionError, match=message):
        check_layer(planted(forward), X)


@pytest.mark.parametrize("check", [check_layer, assert_round_trip])
def test_a_class_is_not_taken_for_a_layer(check):
    with pytest.raises(ml.SettingError, match="a layer that has been constructed"):
        check(Swish, X)


def test_a_local_class_with_a_cached_property_reaches_the_new_process():
    class Offset(ml.Layer, type="tests.Offset"):
        @functools.cached_property
        def table(self):
            return np.arange(3.0)

        def forward(self, x):
            return x + self.table

    layer = Offset()
    assert_round_trip(layer, X)
    layer.table[0] = 5
    with pytest.raises(AssertionError, match="its answers depend on table"):
        assert_round_trip(layer, X[:2])


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_the_new_process_computes_on_the_same_engine(device):
    model = ml.Sequential([ml.layers.Linear(70, 40), ml.layers.GELU(), ml.layers.LayerNorm(40)])
    with ml.use_device(device):
        ml.testing.assert_round_trip(model, np.random.default_rng(0).normal(size=(9, 70)))
