import itertools

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import ops
from mindlayers._ir.dims import Dim, evaluate, expression_of
from tests.ops.arrays.oracle import (
    broadcastable,
    random_shape,
    same_as_torch,
    same_with_free_sizes,
    values,
)

TORCH_NAMES = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}


def random_key(rng, shape):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-6, 6))

    key, axis, picks = [], 0, random_shape(rng, 0, 2)
    while axis < len(shape) and rng.random() < 0.9:
        kind = rng.choice(["int", "slice", "new", "array", "list", "mask", "..."])
        size, width = shape[axis], 1
        if kind == "int":
            item = int(rng.integers(-size, size))
        elif kind == "slice":
            item = slice(bound(), bound(), bound() or None)
        elif kind in ("array", "list"):
            item = np.asarray(rng.integers(-size, size, broadcastable(rng, picks)), np.int32)
            item = item.tolist() if kind == "list" else item
        elif kind == "mask":
            width = int(rng.integers(1, len(shape) - axis + 1))
            item = rng.random(shape[axis : axis + width]) < 0.5
        elif kind == "..." and not any(item is ... for item in key):
            item, width = ..., int(rng.integers(len(shape) - axis + 1))
        else:
            item, width = None, 0
        key.append(item)
        axis += width
    if any(item is ... for item in key):
        key += [slice(None)] * (len(shape) - axis)
    return tuple(key)


@pytest.mark.parametrize("seed", range(6))
def test_random_keys_match_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        x = values(rng, random_shape(rng, 1))
        key = random_key(rng, x.shape)
        try:
            # NumPy says which values a key picks, and PyTorch gives the gradient of picking them.
            places = torch.tensor(np.array(np.arange(x.size).reshape(x.shape)[key]))
        except IndexError:
            with pytest.raises(ml.InputError):
                ops.getitem(x, key)
            continue
        masks = any(getattr(item, "dtype", None) == np.bool_ for item in key)
        same_as_torch(lambda x, key=key: x[key], lambda x, i=places: x.take(i), x, free=not masks)


def test_the_length_of_a_slice_with_free_bounds():
    x, a = ml.Input(("n",)), Dim("a")
    bounds = [None, a, -a, a - 2, 0, 1, -2, 2**63 - 1, -(2**63)]
    for start, stop, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        (length,) = x[start:stop:step].shape
        for sizes in ({"n": n, "a": value} for n in (0, 1, 4) for value in (0, 1, 3, 6)):
            ends = (b if b is None else evaluate(expression_of(b), sizes) for b in (start, stop))
            wanted = len(range(sizes["n"])[slice(*ends, step)])
            assert evaluate(expression_of(length), sizes) == wanted, (start, stop, step, sizes)


def test_indices_and_masks_may_be_inputs_of_a_graph():
    x = np.arange(24.0).reshape(2, 3, 4)
    same_with_free_sizes(lambda x, i: x[ops.arange(x.shape[0]), i, 1:], x, np.array([2, -3]))
    inputs = ml.Input(("n", 3, 4)), ml.Input(("n", 3), "bool")
    mask = x[..., 0] > 6
    assert ml.Graph(inputs, inputs[0][inputs[1]])(x, mask).tolist() == x[mask].tolist()


def test_empty_picks_and_iteration():
    x = ml.Tensor([[1, 2], [3, 4]])
    assert x[[]].shape == x[:0][[]].shape == (0, 2)
    assert [row.tolist() for row in x] == [[1, 2], [3, 4]]
    assert x[np.uint64([1]), np.uint8([0])].tolist() == [3]
    assert ops.take(x, [3, -4]).tolist() == [4, 1]
    assert ops.argwhere(x % 2).tolist() == [[0, 0], [1, 0]]


def along_an_axis(rng):
    x = values(rng, random_shape(rng, 1))
    axis = int(rng.integers(-x.ndim, x.ndim))
    shape = [int(rng.integers(1, size + 1)) for size in x.shape]
    shape[axis] = 5
    return x, rng.integers(x.shape[axis], size=shape), axis


@pytest.mark.parametrize("seed", range(8))
def test_gathers_match_pytorch(seed):
    x, indices, axis = along_an_axis(np.random.default_rng(seed))
    same_as_torch(lambda x, i: ops.gather(x, i, axis), lambda x, i: x.gather(axis, i), x, indices)
    line = indices[tuple(slice(None if i == axis % x.ndim else 1) for i in range(x.ndim))]
    same_as_torch(
        lambda x, i: ops.take_along_axis(x, i, axis),
        lambda x, i: x.take_along_dim(i, axis),
        x,
        line,
    )


@pytest.mark.parametrize("reduction", TORCH_NAMES)
@pytest.mark.parametrize("seed", range(6))
def test_scatter_along_axis_matches_pytorch(reduction, seed):
    rng = np.random.default_rng(seed)
    x, indices, axis = along_an_axis(rng)
    same_as_torch(
        lambda x, i, v: ops.scatter_along_axis(x, i, v, axis, reduction),
        lambda x, i, v: x.scatter_reduce(axis, i, v, TORCH_NAMES[reduction]),
        x.round(),
        indices,
        values(rng, indices.shape).round(),
    )


def test_scatter_matches_index_put():
    rng = np.random.default_rng(0)
    x, rows, columns = values(rng, (3, 4, 2)), np.array([[0], [-1]]), np.array([3, 1, 0])
    for reduction in "replace", "add":
        same_as_torch(
            lambda x, i, j, v, how=reduction: ops.scatter(x, (i, j), v, how),
            lambda x, i, j, v, how=reduction: x.index_put((i, j), v, how == "add"),
            x,
            rows,
            columns,
            values(rng, (3, 1)),
        )


def test_the_last_value_stays_and_gets_the_gradient():
    with ml.Tape() as tape:
        x, new = tape.watch(ml.Tensor([1.0, 2.0])), tape.watch(ml.Tensor([3.0, 4.0]))
        y = ops.scatter(x, [0, -2], new)
        total = y.sum()
    assert (y.tolist(), x.tolist()) == ([4, 2], [1, 2])
    assert [g.tolist() for g in tape.gradients(total, [x, new]).values()] == [[0, 1], [0, 1]]
    assert ops.scatter([True, False], [], True).tolist() == [True, False]
