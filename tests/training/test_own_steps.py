"""Optimisers that define `step` themselves, and steps that are interrupted."""

import io
import signal

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers.training import _descent
from tests.training import runs
from tests.training.test_resume import interruptible  # noqa: F401

X, Y = runs.data()


def descend(self, gradients):
    for weight, gradient in gradients.items():
        weight.assign(weight - self.lr * gradient)


class Bare(T.Optimizer):
    step = descend


class BareSGD(T.SGD):
    step = descend


class Penalised(T.Optimizer):
    def step(self, gradients):
        for weight, gradient in gradients.items():
            weight.assign(weight - self.current_lr * (gradient + 2 * self.l2 * weight))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Bare, {"l2": 0.1}),
        (Bare, {"schedule": T.CosineSchedule(9)}),
        (Penalised, {"l1": 0.1}),
        (Penalised, {"groups": [T.Group(ml.Parameter(0.0), lr=1.0)]}),
        (BareSGD, {"clip_norm": 1.0}),
        (BareSGD, {"accumulate": 2}),
    ],
)
def test_a_setting_that_the_step_never_reads_is_refused(kind, settings):
    weight = ml.Parameter(1.0)
    with pytest.raises(ml.SettingError, match=f"{next(iter(settings))}=.* would have no effect"):
        kind(0.1, **settings).step({weight: ml.Tensor(1.0)})
    assert weight.item() == 1


def test_steps_and_the_schedule_advance_in_a_loop_of_the_users_own():
    weights = ml.Parameter(1.0), ml.Parameter(1.0)
    for kind, weight in zip((Penalised, T.SGD), weights):
        optimizer = kind(0.1, l2=0.3, schedule=T.StepSchedule(1, 0.5))
        for _ in range(3):
            optimizer.step({weight: ml.Tensor(1.0)})
        assert optimizer.steps == 3
    assert weights[0].item() == pytest.approx(weights[1].item())


def test_an_overridden_step_gets_true_gradients_and_none_that_overflowed():
    class Clipping(T.SGD):
        def step(self, gradients):
            super().step({w: ml.ops.clip(g, -3, 3) for w, g in gradients.items()})

    x, scale = ml.Tensor([1.0, 2.0], "float32"), T.LossScale(1024.0)
    sgd = Clipping(0.25, loss_scale=scale)
    sgd.minimize(lambda: (x * x).sum(), x)
    assert x.tolist() == [0.5, 1.25]
    sgd.minimize(lambda: (x * 1e36).sum(), x)
    assert x.tolist() == [0.5, 1.25] and (scale.value, sgd.steps) == (512, 2)


@pytest.mark.parametrize("gain", [1e-7, 100.0])
def test_float16_gradients_neither_vanish_nor_overflow_without_a_loss_scale(gain):
    class Faint(ml.Layer):
        def forward(self, z, y):
            return ml.ops.mse_loss(z, y) * gain

    model = L.Linear(5, 1, weight=np.zeros((1, 5)), use_bias=False)
    model.set_precision("float16", storage="float32")
    T.Trainer(model, Faint(), Bare(1 / gain)).fit(X, X[:, :1], batch_size=43)
    np.testing.assert_allclose(model.weight.numpy(), 2 * X[:, :1].T @ X / 43, atol=5e-3)


def test_a_step_changes_no_view_of_a_weight_and_no_gradient():
    weight = ml.Parameter([[1.0, 2.0]])
    view = weight.reshape(1, 2)
    T.SGD(0.5, momentum=0.9).step({weight: view})
    assert view.tolist() == [[1, 2]] and weight.tolist() == [[0.5, 1]]


def test_a_step_that_fails_halfway_changes_no_weight():
    first, second, optimizer = ml.Parameter([1.0]), ml.Parameter([1.0]), Bare(0.1)
    with pytest.raises(ml.InputError):
        optimizer.step({first: ml.Tensor([1.0]), second: ml.Tensor([1.0, 2.0])})
    assert first.item() == 1 and optimizer.steps == 0


def test_state_outside_the_fields_is_refused_at_the_first_step(tmp_path):
    class Forgetful(T.Optimizer, type="tests.Forgetful"):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._constant, self._last = 2.0, {}

        def step(self, gradients):
            self._last.update(gradients)

    trainer = runs.trainer(Forgetful())
    trainer.save(io.BytesIO())
    with pytest.raises(ml.FormatError, match=r"Forgetful\._last would be lost"):
        trainer.fit(X, Y, epochs=9, checkpoint=tmp_path / "run")
    assert trainer.step == 1


def after_the_kernel(monkeypatch, action):
    kernel = _descent.apply_updates
    monkeypatch.setattr(_descent, "apply_updates", lambda *given: (kernel(*given), action()))


def test_predict_follows_a_step_that_is_cut_short(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model = runs.network()
    model.predict(X)
    after_the_kernel(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        T.SGD(1.0).minimize(lambda: ml.ops.cross_entropy(model(X), Y), model)
    np.testing.assert_allclose(model.predict(X), model(X).numpy(), atol=1e-5)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_waits_for_the_end_of_a_step(monkeypatch):
    layer = L.Linear(1, 1, weight=[[1.0]], bias=[1.0])
    sgd = T.SGD(1.0, groups=[T.Group(layer.bias, lr=0.5)])  # two calls of the kernel
    signals = [signal.SIGINT]
    after_the_kernel(monkeypatch, lambda: signals and signal.raise_signal(signals.pop()))
    with pytest.raises(KeyboardInterrupt):
        sgd.step({layer.weight: [[1.0]], layer.bias: [1.0]})
    assert (layer.weight.item(), layer.bias.item(), sgd.steps) == (0, 0.5, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_data_set_may_fill_one_buffer_for_every_row():
    class Reusing:
        buffer = np.zeros(5, "float32")

        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            self.buffer[:] = X[row]
            return self.buffer

    found = [x for x, _ in T.batches(Reusing(), Y, batch_size=8, shuffle=False)]
    np.testing.assert_array_equal(np.concatenate(found), X)
