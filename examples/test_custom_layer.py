"""Write a layer of your own, and test that it survives saving.

pytest examples/test_custom_layer.py
"""

from typing import Annotated

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.testing import each_device  # noqa: F401 (pytest finds the fixture by its name)


class Snake(ml.Layer, type="example.Snake"):
    """x + sin(a x)^2 / a, with a frequency `a` that is learned for each feature."""

    features: Annotated[int, ml.Min(1)]
    eps: Annotated[float, ml.Above(0)] = 1e-3
    frequency: ml.Parameter = ml.param(lambda layer: (layer.features,), init=1.0)

    def forward(self, x: ml.Tensor) -> ml.Tensor:
        return x + ops.sin(self.frequency * x) ** 2 / (self.frequency + self.eps)


X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(4, 3)


@pytest.mark.usefixtures("each_device")
def test_it_follows_its_formula() -> None:
    expected = X + np.sin(X) ** 2 / 1.5
    np.testing.assert_allclose(Snake(3, eps=0.5).predict(X), expected, rtol=1e-5)


def test_a_model_with_it_is_the_same_in_a_new_process() -> None:
    ml.testing.assert_round_trip(ml.Sequential([L.Linear(3, 5), Snake(5), L.Linear(5, 1)]), X)


def test_its_gradients_shapes_and_precisions() -> None:
    ml.testing.check_layer(Snake(3), X)


def test_a_bad_setting_is_refused() -> None:
    with pytest.raises(ml.SettingError, match="eps"):
        Snake(3, eps=0)
