import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats


def test_the_values_follow_their_distributions():
    assert stats.kstest(ops.random_normal(20_000, 3, 2).numpy(), "norm", (3, 2)).pvalue > 0.01
    assert stats.kstest(ops.random_uniform(20_000, -1, 3).numpy(), "uniform", (-1, 4)).pvalue > 0.01


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_values_stay_below_one(dtype):
    values = ops.random_uniform(50_000, dtype=dtype)
    assert values.dtype == dtype and values.numpy().min() >= 0 and values.numpy().max() < 1


class Sampler(ml.Layer, type="tests.Sampler"):
    def forward(self, x):
        return x + ops.random_normal(x.shape) + ops.random_uniform((3,))


def graph():
    x = ml.Input(("batch", 3))
    return ml.Graph(x, x + ops.random_normal(x.shape) + ops.random_uniform((3,)) * 1.0)


@pytest.mark.parametrize("make", [Sampler, graph, lambda: ml.from_json(graph().to_json())])
def test_every_call_draws_anew_and_a_seed_repeats_them(make):
    model, x, runs = make(), np.zeros((2, 3), "float32"), []
    for call in model.predict, model:
        ml.seed(5)
        runs.append([np.asarray(call(x)) for _ in range(3)])
    assert_array_equal(*runs)
    assert len(np.unique(runs[0])) == 18


def test_a_draw_of_a_fixed_shape_is_not_frozen_into_a_graph():
    x = ml.Input((3,))
    model = ml.Graph(x, x + ops.random_normal((3,)) * 2)
    assert (model.predict(np.zeros(3)) != model.predict(np.zeros(3))).all()
    with pytest.raises(ml.SettingError, match="random"):
        ml.Graph(x, x + L.ReLU()(ops.random_normal((3,))))


def test_one_draw_is_not_spread_over_several_rows():
    with pytest.raises(ml.InputError, match=r"pass \(2, 3\) as the shape"):
        ops.random_normal((3,), floats(2, 3))


def test_draws_serve_as_starting_weights():
    start = ops.random_normal((2, 3))
    assert_array_equal(L.Linear(3, 2, weight=start).weight.numpy(), start.numpy())


def test_gradients_reach_the_mean_and_the_deviation():
    mean, std = ml.Parameter([1.0, 2.0]), ml.Parameter([3.0, 4.0])
    with ml.Tape() as tape:
        sample = ops.random_normal((2,), mean, std)
        total = sample.sum()
    found = tape.gradients(total, [mean, std])
    assert found[mean].tolist() == [1, 1]
    assert_allclose(found[std].numpy(), (sample.numpy() - [1, 2]) / [3, 4], rtol=1e-5)


@pytest.mark.parametrize("make", [Sampler, graph])
def test_a_run_with_random_ops_resumes_exactly(make, tmp_path):
    x, y, ends = floats(16, 3), floats(16, 3, seed=1), []
    for stops in [3], [1, 3]:
        for epochs in stops:
            ml.seed(0)
            model = ml.Sequential([L.Linear(3, 3), make()])
            trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.Adam(0.1))
            path = tmp_path / f"{len(stops)}.json"
            trainer.fit(
                x, y, epochs=epochs, batch_size=4, validation=(x, y), checkpoint=path, resume=True
            )
        ends.append((model[0].weight.numpy().tolist(), trainer.history))
    assert ends[0] == ends[1]
