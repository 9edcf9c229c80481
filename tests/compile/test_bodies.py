"""Branches and loops inside plans."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._compile.bodies import with_bodies


def only_plan(model):
    (plan,) = model._cache["plans"].plans
    return plan


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_branch_that_does_not_take_these_sizes_leaves_the_other_a_plan():
    x, flag = ml.Input(None), ml.Input((), "bool")
    wide, narrow = L.Linear(6, 2), L.Linear(3, 2)
    model = ml.Graph([x, flag], ops.cond(flag, wide, narrow, x))
    for width, layer in (6, wide), (3, narrow):
        rows, fits = normal(4, width), np.array(layer is wide)
        np.testing.assert_allclose(model.predict(rows, fits), layer(rows).numpy(), atol=1e-6)
        assert model._cache["plans"].plans[-1] is not None
        with pytest.raises(ml.InputError, match="Linear"):
            model.predict(rows, ~fits)


def test_nested_bodies_follow_changed_weights_and_free_sizes():
    x, layer, norm = ml.Input(("time", "batch", 3)), L.Linear(3, 3), L.BatchNorm1d(3)

    def step(total, row):
        def mixed():
            flat = ops.reshape(norm(layer(row)) @ layer.weight.T, (x.shape[1] * 3,))
            return ops.reshape(flat, (x.shape[1], 3))

        return total + ops.cond(row.sum() > 0, mixed, lambda: row), None

    model = ml.Graph(x, ops.scan(step, ops.zeros((x.shape[1], 3)), x)[0])
    for shape in (5, 2, 3), (7, 4, 3), (6, 3, 3):
        rows = normal(*shape)
        np.testing.assert_allclose(model.predict(rows), model(rows).numpy(), 1e-5, 1e-5)
        layer.weight.assign(layer.weight.numpy() + 0.5)
        norm.bias.assign(norm.bias.numpy() - 1)
    steps = [step for inner in with_bodies(only_plan(model).program) for step in inner.steps]
    assert "transpose" not in [step.target.name for step in steps]
