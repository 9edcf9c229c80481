import math

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import ops
from mindlayers import training as T
from mindlayers.training._line_search import Point, strong_wolfe
from tests.training import runs


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_fixed_steps_match_pytorch():
    settings = {"lr": 0.5, "max_iter": 4, "history_size": 3, "line_search_fn": None}
    x, twin = ml.Tensor([0.5, 0.4, 0.3]), torch.tensor([0.5, 0.4, 0.3], dtype=torch.float64)
    twin.requires_grad_()
    ours, theirs = T.LBFGS(**settings), torch.optim.LBFGS([twin], **settings)

    def closure():
        theirs.zero_grad()
        loss = rosenbrock(twin)
        loss.backward()
        return loss

    for _ in range(4):
        before = ours.minimize(lambda: rosenbrock(x), x).item()
        assert before == pytest.approx(theirs.step(closure).item(), 1e-8)
        np.testing.assert_allclose(x.numpy(), twin.detach(), 1e-8)


def test_the_search_solves_rosenbrock_in_few_evaluations():
    x, calls = ml.Tensor([-1.2, 1.0]), []
    T.LBFGS(max_iter=100).minimize(lambda: calls.append(1) or rosenbrock(x), x)
    np.testing.assert_allclose(x.numpy(), 1, 1e-4)
    assert len(calls) < 60


@pytest.mark.parametrize("first", [1e-4, 0.1, 1.0, 1e3])
@pytest.mark.parametrize(
    "curve",
    [
        lambda t: (-t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2),
        lambda t: ((t + 0.1) ** 5 - 2 * (t + 0.1) ** 4, 5 * (t + 0.1) ** 4 - 8 * (t + 0.1) ** 3),
        lambda t: ((t - 0.4) ** 2, 2 * (t - 0.4)) if t < 0.6 else (math.nan, math.nan),
    ],
)
def test_the_search_meets_both_strong_wolfe_conditions(curve, first):
    origin = Point(0.0, *curve(0.0), None)
    found = strong_wolfe(lambda t: Point(t, *curve(t), None), origin, first, 25, 1e-12)
    value, slope = curve(found.distance)
    assert value <= origin.value + 1e-4 * found.distance * origin.slope < origin.value
    assert abs(slope) <= 0.9 * abs(origin.slope)


def test_an_l2_penalty_gives_ridge_regression():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(20, 3)), generator.normal(size=(20, 1))
    model = ml.layers.Linear(3, 1, use_bias=False, precision="float64")
    trainer = T.Trainer(model, ml.layers.MSELoss(), T.LBFGS(l2=0.3, tolerance_change=1e-16))
    trainer.fit(x, y, epochs=2, batch_size=20)
    exact = np.linalg.solve(x.T @ x / 20 + 0.3 * np.eye(3), x.T @ y / 20)
    np.testing.assert_allclose(model.weight.numpy(), exact.T, atol=1e-6)


def test_every_evaluation_has_one_mask_and_statistics_move_once():
    model, (x, y), masks = runs.network(), runs.data(), []

    def objective():
        masks.append(ops.dropout(np.ones(20), 0.5).tolist())
        return ops.cross_entropy(model(x), y)

    expected = 0.1 * model[0].predict(x).mean(axis=0)
    T.LBFGS(max_iter=4).minimize(objective, model, training=True)
    assert len(masks) > 3 and all(mask == masks[0] for mask in masks)
    np.testing.assert_allclose(model[1].running_mean.numpy(), expected, atol=1e-6)


def test_an_error_in_the_objective_puts_the_weights_back():
    x, calls = ml.Tensor([-1.2, 1.0]), iter(range(4))
    with pytest.raises(StopIteration):
        T.LBFGS().minimize(lambda: (next(calls), rosenbrock(x))[1], x)
    assert x.tolist() == [-1.2, 1.0]


def test_a_tensor_without_values_needs_no_search():
    x = ml.Tensor(np.zeros(0))
    assert T.LBFGS().minimize(lambda: ops.sum(x * x) + 2, x).item() == 2
