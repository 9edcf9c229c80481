import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats


def test_inputs_take_the_compute_precision_or_keep_their_own():
    x = np.ones((1, 2))
    assert L.Linear(2, 2).predict(x).dtype == np.float32
    assert L.Linear(2, 2).predict(x.astype(int)).dtype == np.float32
    assert L.ReLU().predict(x).dtype == np.float64
    assert L.ReLU(precision="float16").predict(x).dtype == np.float16
    assert L.ReLU(precision="bfloat16")(x).dtype == "bfloat16"
    assert L.ReLU(precision="bfloat16").predict(x).dtype == np.float32


def test_children_follow_the_enclosing_layer_unless_they_have_their_own():
    model = ml.Sequential(
        [L.Linear(2, 2), L.Linear(2, 2, precision="float16")], precision="float64"
    )
    assert [layer.weight.dtype for layer in model] == ["float64", "float32"]
    assert model.predict(np.ones(2)).dtype == np.float16


def test_weights_widen_to_suit_and_narrow_only_on_request():
    layer = L.Linear(2, 2)
    layer.set_precision("float16")
    assert (layer.precision, layer.weight.dtype) == ("float16", "float32")
    layer.set_precision("float64")
    assert layer.weight.dtype == "float64"
    layer.set_precision("float64", storage="bfloat16")
    loaded = ml.from_json(layer.to_json())
    assert (loaded.precision, loaded.weight.dtype) == ("float64", "bfloat16")
    assert loaded.predict(np.ones(2)).dtype == np.float64


def test_the_default_precision_reaches_layers_made_later():
    before = L.Linear(2, 2)
    ml.set_default_precision("float64")
    assert (before.weight.dtype, L.Linear(2, 2).weight.dtype) == ("float32", "float64")


def test_bfloat16_rounds_as_pytorch_does():
    bits = np.random.RandomState(0).randint(0, 2**32, 20_000, np.uint32)
    bits[:4] = 0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800001  # ties, overflow, a small NaN
    values = bits.view(np.float32)
    expected = torch.tensor(values).bfloat16().float()
    np.testing.assert_array_equal(ml.Tensor(values, "bfloat16").numpy(), expected)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_sums_are_made_in_at_least_float32(precision):
    layer = L.Linear(4096, 1, weight=np.ones((1, 4096)), bias=[0], precision=precision)
    assert layer.predict(np.ones((1, 4096))).item() == 4096
    layer = L.Linear(1, 1, precision=precision)
    with ml.Tape() as tape:
        loss = ops.sum(layer(np.ones((4096, 1))))
    gradient = tape.gradients(loss, [layer.bias])[layer.bias]
    assert (gradient.dtype, gradient.item()) == ("float32", 4096)


def test_numbers_and_bare_arrays_never_widen_a_tensor():
    x = ml.Tensor(floats(2), "float16")
    assert {y.dtype for y in (x * np.sqrt(2), x + np.ones(2), np.ones(2) * x, 2 / x)} == {"float16"}
    assert (x + ml.Tensor(floats(2), "bfloat16")).dtype == "float32"


def test_widening_a_graph_widens_the_casts_inside_its_branches():
    x = ml.Input((1,))
    graph = ml.Graph(
        x, ml.ops.cond(x > 0, lambda x: x.astype("float32"), lambda x: (-x).astype("float32"), x)
    )
    graph.set_precision("float64")
    assert graph.predict(np.array([1 + 1e-12])).tolist() == [1 + 1e-12]
