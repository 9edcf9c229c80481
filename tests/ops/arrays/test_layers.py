import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from tests.ops.arrays.oracle import same_as_torch, values

CHANNELS = np.array([1.0, -2.0, 3.0])
PER_CHANNEL = torch.tensor(CHANNELS)[:, None]
ON_A_CUBE = {
    "Identity": (L.Identity, lambda x: x),
    "Flatten": (L.Flatten, torch.nn.Flatten()),
    "Unflatten": (lambda: L.Unflatten(-1, (2, 2)), torch.nn.Unflatten(-1, (2, 2))),
    "Reshape": (lambda: L.Reshape((-1, 6)), lambda x: x.reshape(len(x), 2, 6)),
    "Permute": (lambda: L.Permute((0, -1, 1)), lambda x: x.permute(0, 2, 1)),
    "Slice": (lambda: L.Slice(1, None, 2, axis=-1), lambda x: x[..., 1::2]),
    "Split": (lambda: L.Split(3), lambda x: x.split(1, 1)),
    "Bias": (lambda: L.Bias(3, axis=-2, bias=CHANNELS), lambda x: x + PER_CHANNEL),
    "Scale": (lambda: L.Scale((3, 1), weight=CHANNELS[:, None]), lambda x: x * PER_CHANNEL),
    "Constant": (lambda: L.Constant(3, value=CHANNELS), lambda x: PER_CHANNEL.T.expand(len(x), 3)),
    "Residual": (lambda: L.Residual(L.Scale(weight=2), L.Bias(bias=1)), lambda x: 3 * x + 1),
    "GramMatrix": (L.GramMatrix, lambda x: x @ x.mT / 4),
    "GramMatrix.sum": (lambda: L.GramMatrix(normalize=False), lambda x: x @ x.mT),
}


@pytest.mark.parametrize("batch", [2, 0])
@pytest.mark.parametrize("name", ON_A_CUBE)
def test_layer_matches_pytorch(name, batch):
    make, reference = ON_A_CUBE[name]
    layer = make()
    layer.set_precision("float64")
    x = values(np.random.default_rng(1), (batch, 3, 4))
    same_as_torch(layer, reference, x)
    unknown = ml.Input(None, "float64")
    np.testing.assert_array_equal(ml.Graph(unknown, layer(unknown)).predict(x), layer.predict(x))


def test_add_gives_each_input_the_gradient_of_the_output():
    with ml.Tape() as tape:
        a, b = tape.watch(ml.Tensor([1.0, 2.0])), tape.watch(ml.Tensor([3.0, 4.0]))
        total = (L.Add()(a, b) * [10, 20]).sum()
    assert [g.tolist() for g in tape.gradients(total, [a, b]).values()] == [[10, 20], [10, 20]]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_merging_any_number_of_inputs(count):
    rng = np.random.default_rng(count)
    alike = [values(rng, (2, 3)) for _ in range(count)]
    same_as_torch(L.Add(), lambda *xs: torch.stack(xs).sum(0), *alike)
    same_as_torch(L.Multiply(), lambda *xs: torch.stack(xs).prod(0), *alike)
    unlike = [values(rng, (2, 1 + width, 3)) for width in range(count)]
    same_as_torch(L.Concatenate(-2), lambda *xs: torch.cat(xs, -2), *unlike)


def test_merging_takes_the_parts_of_a_split():
    gate = ml.Sequential([L.Split(2), L.Multiply()])
    assert gate.predict([[1.0, 2.0, 3.0, 4.0]]).tolist() == [[3, 8]]


def test_flat_merging():
    one, square, row = np.array([[10.0]]), np.arange(8.0).reshape(2, 2, 2), np.ones((2, 4))
    assert L.Add(flat=True)(one, square, row).tolist() == (square + 11).tolist()
    assert L.Concatenate(flat=True)(square, row[:, 0]).tolist() == [
        [0, 1, 2, 3, 1],
        [4, 5, 6, 7, 1],
    ]


def test_a_constant_is_learnt():
    constant = L.Constant(2, value=[1, 2])
    with ml.Tape() as tape:
        total = constant(np.zeros(3)).sum() + constant().sum()
    assert tape.gradients(total, constant.parameters())[constant.value].tolist() == [4, 4]
