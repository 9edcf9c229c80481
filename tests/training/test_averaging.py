"""Averages of the weights, and checkpoints of several models and optimisers."""

import numpy as np
import pytest
import torch
from torch.optim import swa_utils

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()


@pytest.mark.parametrize("decay", [None, 0.9])
def test_a_trainers_average_is_pytorchs(decay):
    run = runs.trainer(T.SGD(0.1, accumulate=2), average=T.WeightAverage(decay, start=1, every=2))
    twin = torch.nn.ParameterList([torch.tensor(runs.weights(run.model))])
    rule = decay and swa_utils.get_ema_multi_avg_fn(decay)
    theirs = swa_utils.AveragedModel(twin, multi_avg_fn=rule)

    class Follow(T.Callback):
        def on_step(self, trainer):
            if trainer.step % 4 == 0:
                twin[0].data = torch.tensor(runs.weights(trainer.model))
                theirs.update_parameters(twin)

    run.fit(X, Y, epochs=3, batch_size=8, callbacks=[Follow()], progress=False)
    assert run.average.count == 4
    expected = theirs.module[0].detach()
    np.testing.assert_allclose(runs.weights(run.averaged_model()), expected, atol=1e-6)


def test_statistics_are_measured_anew_for_the_averaged_weights():
    run = runs.trainer(average=T.WeightAverage())
    run.fit(X, Y, epochs=3, batch_size=8, progress=False)
    before, model = runs.weights(run.model), run.averaged_model(X)
    hidden = model[0].predict(X)
    np.testing.assert_allclose(model[1].running_var.numpy(), hidden.var(0, ddof=1), 1e-5)
    for batch_size in 2, 21:
        means = run.averaged_model(X, batch_size=batch_size)[1].running_mean.numpy()
        np.testing.assert_allclose(means, hidden.mean(0), atol=1e-6)
    np.testing.assert_array_equal(runs.weights(run.model), before)


def test_an_average_resumes_bit_for_bit(tmp_path):
    whole, cut, again = (runs.trainer(average=T.WeightAverage(0.8)) for _ in range(3))
    path, held = tmp_path / "run.json", again.average
    whole.fit(X, Y, epochs=2, batch_size=8)
    cut.fit(X, Y, max_steps=7, batch_size=8, checkpoint=path)
    (loaded := T.Trainer.load(path)).fit(X, Y, epochs=2)
    with pytest.raises(ml.SettingError, match="average"):
        runs.trainer().fit(X, Y, epochs=2, batch_size=8, checkpoint=path, resume=True)
    again.fit(X, Y, epochs=2, batch_size=8, checkpoint=path, resume=True)
    assert loaded.averaged_model().equals(whole.averaged_model())
    assert held.averaged(again.model).equals(whole.averaged_model())


def test_an_average_that_is_empty_or_of_another_model_is_refused(tmp_path):
    average, call = T.WeightAverage(), {"checkpoint": tmp_path / "run.json", "resume": True}
    with pytest.raises(ml.SettingError, match="no weights yet"):
        average.averaged(L.Linear(2, 2))
    runs.trainer().fit(X, Y, epochs=1, **call)
    with pytest.raises(ml.SettingError, match="kept none"):
        runs.trainer(average=average).fit(X, Y, epochs=2, **call)
    average.update(L.Linear(2, 2))
    with pytest.raises(ml.SettingError, match="other shapes"):
        average.update(L.Linear(2, 3))


def adversarial_steps(models, optimizers, count):
    (maker, judge), (for_maker, for_judge, average) = models.values(), optimizers
    for _ in range(count):

        def fake():
            return judge(maker(ops.random_normal((43, 5)))).mean()

        for_judge.minimize(lambda: fake() - judge(X[:, :3]).mean(), judge, training=True)
        for_maker.minimize(lambda: -fake(), maker, training=True)
        average.update(maker)


def test_several_models_and_optimisers_resume_bit_for_bit(tmp_path):
    models = {"maker": runs.network(), "judge": ml.Sequential([L.Linear(3, 1), L.Tanh()])}
    optimizers, path = (T.Adam(0.01), T.RMSprop(0.01), T.WeightAverage(0.5)), tmp_path / "gan.json"
    adversarial_steps(models, optimizers, 2)
    T.save(path, models, optimizers)
    assert ml.load(path).equals(models["maker"])
    adversarial_steps(models, optimizers, 2)
    T.save(tmp_path / "whole.json", models, optimizers)
    models, optimizers = T.load(path)
    adversarial_steps(models, optimizers, 2)
    T.save(path, models, optimizers)
    assert path.read_bytes() == (tmp_path / "whole.json").read_bytes()
    with pytest.raises(ml.MindLayersError, match="another run"):
        T.save(path, models, [T.SGD(), T.SGD()])
