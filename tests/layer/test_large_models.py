"""Models with very many layers, side by side or inside one another."""

import copy
import pickle
import sys

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L

X = np.float32([[-1, 2]])
TOO_DEEP = "levels of layers within layers are too many.*setrecursionlimit"


class Wrapper(ml.Layer, type="tests.large_models.Wrapper"):
    inner: ml.Layer

    def forward(self, x):
        return self.inner(x)


def in_a_chain(layer):
    return ml.Sequential([layer])


def in_a_graph(layer):
    x = ml.Input((None, 2))
    return ml.Graph(x, layer(x))


def nested(wrap, levels):
    model = L.ReLU()
    for _ in range(levels - 1):
        model = wrap(model)
    return model


def calls_made(function):
    events = []
    before = sys.getprofile()
    sys.setprofile(lambda *_: events.append(None))
    try:
        function()
    finally:
        sys.setprofile(before)
    return len(events)


def test_finding_a_layer_by_position_takes_no_more_work_in_a_long_model():
    short, long = (ml.Sequential([L.ReLU() for _ in range(count)]) for count in (5, 500))
    assert long[-1] is long.layers[499] and short[3] is short.layers[3]
    assert calls_made(lambda: long[3]) == calls_made(lambda: short[3])


@pytest.mark.parametrize("wrap", [in_a_chain, Wrapper, in_a_graph])
def test_nesting_without_end_is_refused_clearly(wrap):
    with pytest.raises(ml.SettingError, match=TOO_DEEP):
        nested(wrap, 5000)


@pytest.mark.parametrize("wrap", [in_a_chain, Wrapper])
def test_the_deepest_model_that_can_be_built_runs_and_is_copied(wrap):
    model = nested(wrap, sys.getrecursionlimit() // 9)
    assert model(X).tolist() == model.predict(X).tolist() == [[0, 2]]
    assert "(" in repr(model)
    assert copy.deepcopy(model).equals(pickle.loads(pickle.dumps(model)))


def test_a_call_that_runs_out_of_stack_names_the_depth():
    model = nested(Wrapper, 100)

    def from_deep_inside(frames, function):
        return from_deep_inside(frames - 1, function) if frames else function(X)

    for function in model, model.predict:
        with pytest.raises(ml.SettingError, match=f"100 {TOO_DEEP}"):
            from_deep_inside(sys.getrecursionlimit() - 300, function)


def test_a_forward_that_calls_itself_for_ever_keeps_pythons_own_error():
    class Endless(ml.Layer):
        def forward(self, x):
            return self(x)

    with pytest.raises(RecursionError):
        Endless()(X)
