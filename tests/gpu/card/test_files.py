import numpy as np
import pytest

import mindlayers as ml
from tests.persistence import holding


@pytest.mark.parametrize(
    "options", [{}, {"weights": "sidecar"}, {"quantize": "int8"}, {"quantize": "bfloat16"}], ids=str
)
def test_weights_that_cross_in_several_pieces_give_the_hosts_bytes(tmp_path, options):
    values = np.random.default_rng(0).random((1301, 1303), np.float32)
    path = tmp_path / "model.json"
    with ml.use_device("cpu"):
        holding(values, values[0]).save(path, durable=False, **options)
    from_host = path.read_bytes()
    model = ml.from_json(holding(values, values[0]).to_json())
    assert not any(isinstance(parameter._data, np.ndarray) for parameter in model.parameters())
    model.save(path, durable=False, **options)
    assert path.read_bytes() == from_host
