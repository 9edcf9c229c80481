import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats
from tests.cases.control import log1p_exp
from tests.persistence import load_json, record_of, unsealed

X = floats(2, 3)


@ml.custom_gradient
def reverse(x, strength=1.0):
    return x, lambda g: -strength * g


@ml.custom_gradient
def bessel(x):
    return special.i0(np.asarray(x)), lambda g: np.asarray(g) * special.i1(x.numpy())


@ml.custom_gradient
def straight_through(x):
    return ops.round(x), lambda g: g


@ml.custom_gradient
def wrong_square(x):
    return x * x, lambda g: g * x


FUNCTIONS = {f.__name__: f for f in (reverse, bessel, straight_through, wrong_square, log1p_exp)}


class Applying(ml.Layer, type="tests.Applying"):
    function: str
    dense: ml.Layer = ml.child(lambda _: L.Linear(3, 3))

    def forward(self, x):
        return FUNCTIONS[self.function](self.dense(x))


def slope(function, x=X):
    with ml.Tape() as tape:
        x = tape.watch(x if isinstance(x, ml.Tensor) else ml.Tensor(x))
        total = function(x).sum()
    return tape.gradients(total, x)[x]


def curvature(function):
    return slope(lambda x: slope(function, x))


def test_the_given_gradient_replaces_the_derivative():
    assert_allclose(slope(lambda x: reverse(x, 3) * x).numpy(), -2 * X, 1e-6)
    assert_allclose(slope(lambda x: reverse(x, strength=2.0)).numpy(), -2)
    assert_allclose(slope(bessel).numpy(), special.i1(X), rtol=1e-6)
    assert bessel(X).dtype == "float32"


def test_several_inputs_and_results():
    @ml.custom_gradient
    def both(a, scale, b):
        return (a * b * scale, a + b), lambda g, h: (g * b * scale + h, None, g * a * scale + h)

    a, b = ml.Parameter(X), ml.Parameter(X[0])
    with ml.Tape() as tape:
        loss = both(a, 2, b)[0].sum()
    found = tape.gradients(loss, [a, b])
    assert_allclose(found[a].numpy(), np.tile(2 * X[0], (2, 1)))
    assert_allclose(found[b].numpy(), 2 * X.sum(0))


def test_a_second_derivative_follows_the_gradient_function_or_is_refused():
    gate = special.expit(X)
    assert_allclose(curvature(log1p_exp).numpy(), gate * (1 - gate), rtol=1e-5)
    assert_allclose(curvature(wrong_square).numpy(), 1)
    with pytest.raises(ml.InputError, match="bessel has no second derivative"):
        curvature(bessel)


def test_nested_tapes_leave_the_draws_of_a_function_as_they_are():
    noisy = ml.custom_gradient(lambda x: (x, lambda g, n=ops.random_normal(x.shape): g * n))  # noqa: B008
    ml.seed(1)
    plain = slope(noisy).numpy()
    ml.seed(1)
    with ml.Tape():
        assert_allclose(slope(noisy).numpy(), plain)


def test_a_gradient_function_may_open_a_tape_to_recompute():
    recomputed = ml.custom_gradient(lambda x: (x**3, lambda g: g * slope(lambda v: v**3, x)))
    assert_allclose(curvature(recomputed).numpy(), 6 * X, rtol=1e-6)


@pytest.mark.parametrize("measure", [slope, curvature])
def test_a_weight_that_would_lose_its_gradient_is_refused(measure):
    dense = L.Linear(3, 3)
    hidden = ml.custom_gradient(lambda x: (dense(x), lambda g: g))
    with pytest.raises(ml.InputError, match="pass it by position"):
        measure(hidden)
    dense.freeze()
    assert measure(hidden).shape == X.shape


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x, r"return \(result, gradient_function\)"),
        (lambda x: (x, lambda g: (g, g)), "1 gradients, one for each tensor"),
        (lambda x: (x, lambda g: g[0]), r"a gradient of shape \(2, 3\), found \(3,\)"),
    ],
)
def test_a_mistake_is_explained(function, message):
    with pytest.raises(ml.InputError, match=message):
        slope(ml.custom_gradient(function))


@pytest.mark.parametrize("name", ["reverse", "straight_through", "log1p_exp"])
def test_graphs_and_portable_files_keep_both_directions(name):
    layer, symbol = Applying(name), ml.Input(("batch", 3))
    document = unsealed(layer, portable=True)
    record_of(document, "(model)")["type"] = "unknown.Applying"
    graph = ml.Graph(symbol, FUNCTIONS[name](layer.dense(symbol)))
    for model in load_json(document), ml.from_json(graph.to_json()):
        assert_allclose(model.predict(X), layer(X).numpy(), rtol=1e-6)
        assert_allclose(slope(model).numpy(), slope(layer).numpy(), rtol=1e-6)
        assert_allclose(curvature(model).numpy(), curvature(layer).numpy(), atol=1e-6)


def test_a_function_that_calls_scipy_is_saved_only_by_its_layers_class():
    layer = Applying("bessel")
    assert_allclose(
        ml.from_json(layer.to_json()).predict(X), special.i0(layer.dense.predict(X)), 1e-6
    )
    with pytest.raises(ml.FormatError, match="bessel needs values"):
        layer.to_json(portable=True)
    with pytest.raises(ml.TraceError, match="bessel needs values"):
        bessel(ml.Input((3,)))


@pytest.mark.parametrize("name", ["reverse", "bessel", "straight_through"])
def test_check_layer_accepts_a_true_or_a_deliberate_gradient(name):
    ml.testing.check_layer(Applying(name), X, precisions=["float64", "float32"])


def test_check_layer_names_a_wrong_gradient():
    with pytest.raises(AssertionError, match="custom gradient of wrong_square"):
        ml.testing.check_layer(Applying("wrong_square"), X)


@pytest.mark.parametrize("as_graph", [False, True])
def test_the_trainer_follows_a_reversed_gradient(as_graph):
    model, symbol = Applying("reverse"), ml.Input(("batch", 3))
    model = ml.Graph(symbol, reverse(model.dense(symbol))) if as_graph else model
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(0.05))
    trainer.fit(X, X, epochs=5)
    losses = [epoch["loss"] for epoch in trainer.history]
    assert losses == sorted(set(losses))
