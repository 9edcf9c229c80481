import numpy as np
import pytest
import torch
from torch.nn import init as theirs

import mindlayers as ml


@pytest.mark.parametrize("shape", [(300, 200), (64, 32, 3, 5)])
@pytest.mark.parametrize(
    ("ours", "fill"),
    [
        (ml.init.fan_in_uniform, lambda x: theirs.kaiming_uniform_(x, 5**0.5)),
        (ml.init.he_uniform, theirs.kaiming_uniform_),
        (ml.init.glorot_uniform, theirs.xavier_uniform_),
        (ml.init.uniform(3), lambda x: theirs.uniform_(x, -3, 3)),
        (ml.init.normal(3), lambda x: theirs.normal_(x, std=3)),
    ],
)
def test_initial_values_are_spread_as_in_pytorch(ours, fill, shape):
    ml.seed(0)
    torch.manual_seed(0)
    found, wanted = ours(shape), fill(torch.empty(shape)).numpy()
    shares = [0.01, 0.25, 0.5, 0.75, 0.99]
    assert found.shape == shape
    np.testing.assert_allclose(
        np.quantile(found, shares), np.quantile(wanted, shares), atol=0.08 * wanted.std()
    )
