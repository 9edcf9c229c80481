import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs


def test_scale_and_skips_match_pytorch():
    settings = {"init_scale": 4.0, "growth_interval": 2}
    weight, twin = ml.Parameter([1.0], "float32"), torch.ones(1, requires_grad=True)
    adam = T.Adam(0.1, loss_scale=T.LossScale(**settings), clip_norm=1.5)
    peer, scaler = torch.optim.Adam([twin], 0.1), torch.amp.GradScaler("cpu", **settings)
    for slope in (1.0, np.inf, 2.0, 3.0, 1.0, np.nan, 1.0, 1.0, -1.0):
        adam.minimize(lambda slope=slope: (weight * slope).sum(), weight)
        peer.zero_grad()
        scaler.scale((twin * slope).sum()).backward()
        scaler.unscale_(peer)
        torch.nn.utils.clip_grad_norm_([twin], 1.5)
        scaler.step(peer)
        scaler.update()
        assert adam.loss_scale.value == scaler.get_scale()
        assert weight.item() == pytest.approx(twin.item(), 1e-5)


def test_scaling_saves_a_gradient_that_float16_would_lose():
    def change(loss_scale):
        model = L.Linear(1, 1, weight=[[0.0]], precision="float16")
        x = np.ones((1, 1), np.float32)
        objective = lambda: model(x).astype("float32").sum() * 1e-9  # noqa: E731
        T.SGD(1.0, loss_scale=loss_scale).minimize(objective, model)
        return model.weight.item()

    assert change(None) == 0
    assert change(T.LossScale()) == pytest.approx(-1e-9, 1e-2)


def test_unscaled_gradients_are_refused():
    with pytest.raises(ml.SettingError, match=r"optimizer\.scale\(loss\)"):
        T.SGD(loss_scale=T.LossScale()).step({ml.Parameter(1.0): 1.0})


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_compute_learns_as_float32_does(precision):
    full, half = runs.trainer(), runs.trainer()
    half.model.set_precision(precision, storage="float32")
    losses = [t.fit(*runs.data(), epochs=5, batch_size=8)[-1]["loss"] for t in (full, half)]
    assert 0 < abs(losses[1] - losses[0]) < 0.1 and losses[1] < 0.8
    assert half.model[0].weight.dtype == "float32"
    assert (half.optimizer.loss_scale is not None) == (precision == "float16")


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_loss_of_ones_own_keeps_its_epsilon(precision):
    class Clipped(ml.Layer):
        def forward(self, p, y):
            return -ml.ops.log(1 - ml.ops.clip(p, 1e-7, 1 - 1e-4)).mean()

    model = ml.Sequential([L.Linear(1, 1, weight=[[20.0]]), L.Sigmoid()], precision=precision)
    scores = T.Trainer(model, Clipped(), T.SGD()).evaluate(np.ones((2, 1)), np.zeros((2, 1)))
    assert scores["loss"] == pytest.approx(-np.log(1e-4), rel=1e-3)
