import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.cases import integers


@pytest.mark.parametrize("storage", ["int8", "bfloat16", "float16"])
@pytest.mark.parametrize("compute", ["float32", "float16"])
def test_narrow_weights_stay_narrow_on_the_card(storage, compute):
    ids = integers(200, 3)
    with ml.use_device("cpu"):
        model = ml.Sequential([L.Embedding(200, 130), L.Linear(130, 131)])
        model.set_precision(compute, storage=storage)
        expected, text = model.predict(ids), model.to_json()
    for each in model, ml.from_json(text):
        for found in each(ids).numpy(), each.predict(ids):
            np.testing.assert_allclose(found, expected, atol=1e-4 if compute == "float32" else 1e-2)
        held = each[1].weight._data
        values = getattr(held, "values", held)
        assert not isinstance(values, np.ndarray)
        assert values.itemsize == (1 if storage == "int8" else 2)
        assert each.to_json() == text
