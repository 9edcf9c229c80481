import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import ops
from tests.ops.arrays.oracle import same_as_numpy, same_as_torch, same_with_free_sizes, values

# Written against a module, which is `ops`, NumPy or PyTorch, for an array of shape (2, 3, 4).
SPELLINGS = {
    "reshape": lambda m, x: m.reshape(x, (x.shape[1], -1, 2)),
    "swapaxes": lambda m, x: m.swapaxes(x, -1, 0),
    "moveaxis": lambda m, x: m.moveaxis(x, (0, -1), (2, 1)),
    "squeeze": lambda m, x: m.squeeze(x[:, :1, None], (1, 2)),
    "broadcast_to": lambda m, x: m.broadcast_to(x[:, :1], (3, x.shape[0], 5, 4)),
    "flip": lambda m, x: m.flip(x, (0, -1)),
    "concatenate": lambda m, x: m.concatenate([x, x[:, :0], 2 * x[:, 1:]], -2),
    "stack": lambda m, x: m.stack([x, 2 * x], -2),
    "tile": lambda m, x: [m.tile(x, reps) for reps in [(2,), (2, 1, 3, 2), (0, 1, 1)]],
    "roll": lambda m, x: [m.roll(x, (1, -5), (0, 2)), m.roll(x, 3)],
    "tril": lambda m, x: [m.tril(x, k) for k in (-9, -1, 0, 2)],
    "triu": lambda m, x: [m.triu(x, k) for k in (-1, 0, 2, 9)],
    "ones_like": lambda m, x: m.ones_like(x) + m.zeros_like(x) + m.full_like(x, 0.1),
}
PAIRS = {
    "transpose": (lambda x: x.transpose(1, -1, 0), lambda x: x.permute(1, -1, 0)),
    "T": (lambda x: x.T, lambda x: x.permute(2, 1, 0)),
    "flatten": (lambda x: x.flatten(0, 1), lambda x: x.flatten(0, 1)),
    "unflatten": (lambda x: ops.unflatten(x, -1, (2, -1)), lambda x: x.unflatten(-1, (2, -1))),
    "expand_dims": (lambda x: ops.expand_dims(x, (-1, 1)), lambda x: x[:, None, ..., None]),
    "split": (lambda x: ops.split(x, 2, -1), lambda x: x.tensor_split(2, -1)),
    "cuts": (
        lambda x: ops.split(x, [1, 1, -1], 2)[::2],
        lambda x: x.tensor_split([1, 1, 3], 2)[::2],
    ),
    "repeat": (lambda x: ops.repeat(x, 3, -2), lambda x: x.repeat_interleave(3, -2)),
    "repeat_flat": (lambda x: ops.repeat(x, 2), lambda x: x.repeat_interleave(2)),
    "full": (lambda x: ops.full((2, 4), x[0, 0]), lambda x: x[0, 0].expand(2, 4)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_matches_pytorch_and_numpy(name):
    function, rng = SPELLINGS[name], np.random.default_rng(1)
    for _ in range(3):
        x = values(rng, (2, 3, 4))
        same_as_torch(lambda x: function(ops, x), lambda x: function(torch, x), x)
    for dtype in "int16", "bool", "complex64":
        if dtype != "bool" or name not in ("concatenate", "stack"):
            same_as_numpy(lambda x: function(ops, x), lambda x: function(np, x), x.astype(dtype))


@pytest.mark.parametrize("name", PAIRS)
def test_matches_pytorch(name):
    rng = np.random.default_rng(2)
    for _ in range(3):
        same_as_torch(*PAIRS[name], values(rng, (2, 3, 4)))


@pytest.mark.parametrize("bounds", [(4,), (2, 9, 3), (5, -2, -2), (3, 1), (0, 1, 0.3), (1.5,)])
def test_arange(bounds):
    found, wanted = ops.arange(*bounds), np.arange(*bounds)
    assert found.dtype == ("int64" if wanted.dtype.kind == "i" else "float32")
    np.testing.assert_allclose(found.numpy(), wanted, 1e-6)


def test_new_arrays_have_the_type_expected():
    fills = {True: "bool", 2: "int64", 0.5: "float32", 1j: "complex64", np.int8(3): "int8"}
    assert {fill: ops.full(2, fill).dtype for fill in fills} == fills
    assert ops.full((), 0.1, "float64").item() == 0.1
    assert ops.ones((1, 2), int).tolist() == [[1, 1]]
    zeros = ops.zeros(2)
    assert ops.add(zeros, [1, 2], out=zeros).tolist() == [1, 2]


def test_new_arrays_follow_the_precision_of_their_layer():
    class Mask(ml.Layer):
        def forward(self):
            return ops.zeros(2), ops.arange(0.5, 2)

    assert [y.dtype for y in Mask(precision="float16")()] == ["float16"] * 2


def test_new_arrays_may_have_free_sizes():
    def causal(x):
        batch, length = x.shape
        return ops.tril(ops.ones((length, length))), ops.arange(1, length, 2), x * batch

    same_with_free_sizes(causal, np.ones((2, 5)))


def test_a_free_size_stays_itself_where_it_can():
    x = ml.Input(("batch", "length", 6))
    length = x.shape[1]
    assert x.reshape(-1, length, 2, 3).shape == ("batch", "length", 2, 3)
    assert ops.arange(length).shape == x[0, ::-1, 0].shape == x[0, 0:length, 0].shape == ("length",)


def test_settings_may_be_tensors_in_a_graph_of_unknown_rank():
    x = ml.Input(None)
    sizes = ops.shape(x)
    outputs = (
        x.flatten().reshape(ops.flip(sizes)),
        x[..., : sizes[0]],
        ops.full((sizes[1], 1), 7),
        ops.split(x, [sizes[0]], -1)[1],
        x.sum(sizes[0] - 1),
    )
    found = ml.Graph(x, outputs)(np.arange(6.0).reshape(2, 3))
    wanted = [[[0, 1], [2, 3], [4, 5]], [[0, 1], [3, 4]], [[7]] * 3, [[2], [5]], [3, 12]]
    assert [y.tolist() for y in found] == wanted


def test_axes_and_sizes_may_be_lists_or_arrays():
    x = np.arange(24.0).reshape(2, 3, 4)
    wanted = np.moveaxis(x, [0, 1], [2, 0])
    np.testing.assert_array_equal(ops.moveaxis(x, [0, 1], np.array([2, 0])).numpy(), wanted)
    assert ops.layer_norm(x, ops.shape(x)[1:]).tolist() == ops.layer_norm(x, (3, 4)).tolist()
