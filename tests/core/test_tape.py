import gc
import weakref

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.op import OPS, op
from mindlayers._ir.shapes import broadcast
from tests.cases import floats


@pytest.fixture
def spy():
    """An op that multiplies, and notes which of its gradients are asked for."""
    asked = []

    @op(shape=broadcast)
    def spy_product(k, a, b):
        return a * b

    @spy_product.gradient
    def _(y, a, b):
        return [lambda g: asked.append("a") or g * b, lambda g: asked.append("b") or g * a]

    yield spy_product, asked
    del OPS["spy_product"]


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_tied_and_repeated_weights_sum_their_gradients_as_in_pytorch():
    first = L.Linear(3, 3, precision="float64")
    model = ml.Sequential([first, L.Tanh(), L.Linear(3, 3, False, weight=first.weight), first])
    x = floats(4, 3).astype("float64")
    with ml.Tape() as tape:
        loss = ops.sum(model(x) ** 2)
    found = tape.gradients(loss, model.parameters())

    w, b = (torch.tensor(p.numpy(), requires_grad=True) for p in first.parameters())
    ((torch.tanh(torch.tensor(x) @ w.T + b) @ w.T @ w.T + b) ** 2).sum().backward()
    np.testing.assert_allclose(found[first.weight].numpy(), w.grad, rtol=1e-12)
    np.testing.assert_allclose(found[first.bias].numpy(), b.grad, rtol=1e-12)


def test_nothing_is_computed_for_an_input_that_needs_no_gradient(spy):
    product, asked = spy
    wanted, unwanted = ml.Parameter(floats(2)), ml.Parameter(floats(2))
    with ml.Tape() as tape:
        loss = ops.sum(product(product(floats(2), unwanted), wanted))
    tape.gradients(loss, [wanted])
    assert asked == ["b"]


def test_frozen_parameters_are_left_out_and_unused_ones_get_zeros():
    frozen, used, unused = L.Linear(2, 2).freeze(), L.Linear(2, 1), L.Linear(2, 2)
    with ml.Tape() as tape:
        loss = ops.sum(frozen(floats(3, 2)) * used(floats(3, 2)))
    found = tape.gradients(loss, ml.Sequential([frozen, used, unused]).parameters())
    assert list(found) == used.parameters() + unused.parameters()
    assert not found[unused.weight].numpy().any() and found[used.weight].numpy().all()


def test_activations_go_as_the_backward_pass_does(no_cycle_collector):
    alive_then = []

    @op(shape=broadcast)
    def witness(k, x):
        return x + 0

    witness.gradient(
        lambda y, x: [lambda g: alive_then.extend(a() is not None for a in arrays) or g]
    )
    del OPS["witness"]
    arrays = []
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor(floats(5)))
        h = witness(x)
        for _ in range(3):
            h = ops.exp(h * 0.1)
            arrays.append(weakref.ref(h._data))
        loss = ops.sum(h)
    del h
    assert all(array() is not None for array in arrays)
    tape.gradients(loss, [x])
    assert alive_then == [False] * 3


def test_a_prediction_keeps_neither_input_nor_output(no_cycle_collector):
    model = ml.Sequential([L.Linear(3, 3), L.Tanh()])
    x = floats(4, 3).copy()
    y = model.predict(x)
    references = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [reference() for reference in references] == [None, None]


def test_an_error_in_the_block_leaves_running_statistics_alone():
    norm = L.BatchNorm1d(3)
    with pytest.raises(ml.InputError, match="found 3"), ml.Tape(training=True):
        ops.cross_entropy(norm(floats(2, 3)), np.array([0, 3]))
    assert not norm.running_mean.numpy().any()
    with ml.Tape(training=True):
        norm(floats(2, 3))
    assert norm.running_mean.numpy().all()


def test_gradients_do_not_share_memory():
    a, b = ml.Parameter(floats(3)), ml.Parameter(floats(3))
    with ml.Tape() as tape:
        loss = ops.sum((a + b) * 2)
    found = tape.gradients(loss, [a, b])
    ops.multiply(found[a], 0, out=found[a])
    assert found[b].tolist() == [2, 2, 2]


def test_predict_inside_a_training_tape_is_still_inference():
    with ml.Tape(training=True):
        assert L.Dropout(0.9).predict(np.ones(100)).all()


def test_misuse_is_explained():
    x = ml.Tensor(floats(2))
    with ml.Tape() as tape:
        y = tape.watch(x) * 2
        total = ops.sum(y)
        with pytest.raises(ml.SettingError, match="already recording"), tape:
            pass
    with pytest.raises(ml.InputError, match=r"one float.*shape \(2,\)"):
        tape.gradients(y, [x])
    with pytest.raises(ml.InputError, match=r"tape\.watch"):
        tape.gradients(total, [ml.Tensor(floats(2))])
    tape.gradients(total, [x])
    with pytest.raises(ml.SettingError, match="record a new one"):
        tape.gradients(total, [x])
    with pytest.raises(ml.InputError, match="recorded nothing"):
        ml.Tape().gradients(total, [ml.Parameter(floats(2))])


def test_numpy_inside_forward_cannot_lose_a_gradient_silently():
    class Careless(ml.Layer):
        def forward(self, x):
            return np.exp(x)

    with pytest.raises(ml.InputError, match="would lose"), ml.Tape() as tape:
        Careless()(tape.watch(ml.Tensor(floats(2))))
    np.testing.assert_allclose(Careless().predict(floats(2)), np.exp(floats(2)))


def test_a_layer_stands_for_its_parameters():
    layer = L.Linear(2, 1)
    with ml.Tape() as tape:
        loss = ops.sum(layer([[3.0, 4.0]]))
    gradients = tape.gradients(loss, layer)
    assert (gradients[layer.weight].tolist(), gradients[layer.bias].tolist()) == ([[3, 4]], [1])


def test_a_value_computed_after_the_block_is_refused():
    layer = L.Linear(2, 1)
    with ml.Tape() as tape:
        y = layer([[3.0, 4.0]])
    with pytest.raises(ml.InputError, match="tape had ended"):
        tape.gradients(ops.sum(y), layer)


def test_a_weight_updated_between_the_two_passes_is_refused():
    weight = ml.Parameter([3.0])
    with ml.Tape() as tape:
        loss = ops.sum(weight * weight)
    ml.training.SGD(lr=1).step({weight: [1.0]})
    with pytest.raises(ml.InputError, match="was updated after this tape used it"):
        tape.gradients(loss, weight)


def test_assigning_between_the_two_passes_leaves_the_gradient_right():
    weight = ml.Parameter([3.0])
    with ml.Tape() as tape:
        loss = ops.sum(weight * weight)
    weight.assign([0.0])
    assert tape.gradients(loss, weight)[weight].tolist() == [6.0]


@pytest.mark.parametrize("join", [ops.sum, ml.Tensor])
def test_a_list_of_tensors_does_not_lose_its_gradients_in_silence(join):
    weight = ml.Parameter(3.0)
    with ml.Tape(), pytest.raises(ml.InputError, match=r"ops\.stack"):
        join([weight * 2, weight * 3])
