import re

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

# Calls on a tensor of shape (2, 3), which must fail alike whether it has values or is symbolic.
BAD_CALLS = [
    (lambda x: x + x.T, "add: expected shapes that broadcast together, found (2, 3) and (3, 2)"),
    (
        lambda x: x @ x,
        "matmul: expected shapes (..., n, k) and (..., k, m), found (2, 3) and (2, 3)",
    ),
    (lambda x: x[:, None, :] @ np.ones((4, 3, 1)), "leading axes that broadcast"),
    (lambda x: x + "1", "expected an array of numbers"),
    (lambda x: x + None, "add: expected an array or a number, found None"),
    (lambda x: ops.matmul(x, None), "matmul: expected an array or a number, found None"),
    (lambda x: ops.concatenate([x, None]), "expected an array or a number, found None"),
    (lambda x: ops.sum(None), "sum: expected an array or a number, found None"),
    (lambda x: x & x, "expected integers or booleans, found float32"),
    (lambda x: -(x > 0), "negative: expected numbers, found bool"),
    (lambda x: x < 1j, "less: expected real numbers, found complex64"),
    (lambda x: x.astype("text"), "expected a dtype"),
    (lambda x: x.sum(2), "sum: expected an axis of an array of shape (2, 3), found 2"),
    (lambda x: x.mean((1, -1)), "expected distinct axes"),
    (lambda x: x.max(axis=0.5), "axis: expected an integer"),
    (lambda x: x[:0].argmax(0), "one value along the reduced axes, found shape (0, 3)"),
    (lambda x: ops.norm(x, 0), "ord: expected a number that is above 0"),
    (lambda x: x.reshape(4, -1), "cannot reshape (2, 3) to (4, -1)"),
    (lambda x: x.reshape(-1, -1), "at most one size of -1"),
    (lambda x: x.reshape(-2, -3), "at least -1"),
    (lambda x: x.squeeze(0), "expected a size of 1 on axis 0, found shape (2, 3)"),
    (lambda x: x.transpose(0), "expected an order of all 2 axes"),
    (lambda x: x.swapaxes(0, None), "axis2: expected an integer, found None"),
    (lambda x: ops.moveaxis(x, "a", 0), "source: expected an integer or a tuple, found 'a'"),
    (lambda x: x.astype(np.floating), "found <class 'numpy.floating'>"),
    (lambda x: ops.stack(x.sum()), "stack: expected a list of arrays, found Tensor"),
    (lambda x: L.Conv1d(2, 1, 1, 2**70), "Conv1d: stride: expected at most"),
    (lambda x: ops.expand_dims(x, 4), "from -3 to 2 to add to shape (2, 3), found 4"),
    (lambda x: ops.broadcast_to(x, (3,)), "broadcasts to (3,), found (2, 3)"),
    (lambda x: ops.concatenate([]), "expected one or more arrays"),
    (lambda x: ops.stack([x, x.T]), "expected inputs of one shape, found (2, 3) and (3, 2)"),
    (lambda x: ops.split(x, 2, 1), "divide into 2 equal parts, found shape (2, 3)"),
    (lambda x: ops.split(x, [2, 1], 1), "expected cuts in order"),
    (lambda x: ops.tril(x[0]), "expected a matrix"),
    (lambda x: ops.arange(0, 1, 0), "expected a step other than 0"),
    (lambda x: ops.arange(np.inf), "expected a finite range"),
    (lambda x: x[2], "expected an index from -2 to 1 on axis 0 of shape (2, 3), found 2"),
    (lambda x: x[0, 0, 0], "expected at most 2 indices for shape (2, 3), found 3"),
    (lambda x: x[..., ...], "at most one ellipsis"),
    (lambda x: x[::0], "expected a step other than 0"),
    (lambda x: x[0.5], "in an index, found 0.5"),
    (lambda x: x[[0.5]], "expected every index to be an integer, found float64"),
    (lambda x: x[[True] * 3], "matches shape (2, 3) from axis 0 on, found shape (3,)"),
    (lambda x: x[[0, 1], [0, 1, 2]], "found (2,) and (3,)"),
    (lambda x: x[:0][[0]], "cannot pick values from the empty axis"),
    (lambda x: ops.gather(x, [0]), "expected indices no larger than (2, 3)"),
    (lambda x: ops.scatter(x, [0], [1, 2]), "broadcasts to (1, 3), found (2,)"),
    (lambda x: ops.top_k(x, 4), "expected at least 4 values on axis -1, found shape (2, 3)"),
    (lambda x: ops.einsum("i j->>", x), "expected an equation such as"),
    (lambda x: ops.einsum("i", x), "expected input shapes that match 'i', found (2, 3)"),
    (lambda x: ops.einsum("ii", x), "expected sizes that agree with 'ii', found (2, 3)"),
    (lambda x: ops.einsum("ij->k", x), "distinct letters of the inputs"),
    (lambda x: ops.tile(x, 10**30), "tile: the result is too large for an array"),
    (lambda x: ops.repeat(x, 2**62), "repeat: the result is too large for an array"),
    (lambda x: ops.full((2**40, 2**40), 1.0), "full: the result is too large for an array"),
    (lambda x: x[:0].reshape(0, 10**30), "reshape: the result is too large for an array"),
    (lambda x: x.reshape(6, *[1] * 69), "expected a result of at most 64 axes, found 70"),
    (lambda x: ops.arange(10**30), "arange: the result is too large for an array"),
    (lambda x: ops.pad(x, [(0, 2**62)]), "pad: the result is too large for an array"),
    (lambda x: ops.fft(x, 2**62), "fft: the result is too large for an array"),
    (lambda x: ops.resize(x[None], 2**62), "resize: the result is too large for an array"),
    (lambda x: L.AdaptiveAvgPool1d(2**62)(x[None]), "pool: the result is too large"),
    (lambda x: ops.fft(x, 0), "n: expected an integer that is at least 1"),
    (lambda x: L.Linear(2, 1)(x), "Linear: expected an input of shape (..., 2), found (2, 3)"),
    (lambda x: L.Add()(x, x[:1]), "Add: expected inputs of one shape, found (2, 3) and (1, 3)"),
    (lambda x: L.Add()(), "Add: expected at least one input"),
    (lambda x: L.Concatenate(2)(x, x), "Concatenate: expected an axis of an array of shape (2, 3)"),
    (
        lambda x: L.Concatenate(0)(x, x.T),
        "Concatenate: expected inputs of one shape apart from axis 0",
    ),
    (lambda x: L.Residual(L.Linear(3, 1))(x), "Residual: expected inputs of one shape"),
    (
        lambda x: L.Reshape((2, 2))(x),
        "sizes whose product is 3, as on axis 1 of (2, 3), found (2, 2)",
    ),
    (lambda x: L.Bias(3, axis=0)(x), "Bias: expected an input with the sizes (3,) from axis 0"),
    (
        lambda x: L.Scale(3)(x[:, :1]),
        "Scale: expected an input with the sizes (3,) on its last axes",
    ),
    (lambda x: L.GramMatrix()(x), "GramMatrix: expected an input of shape (N, C, ...)"),
    (lambda x: L.Permute((0, 2)), "Permute: expected dims to name each of 2 axes once"),
    (lambda x: L.Reshape((-1, -1)), "Reshape: expected at most one size of -1"),
    (lambda x: L.Slice(step=0), "Slice: expected a step other than 0"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[message for _, message in BAD_CALLS])
def test_error_says_what_is_wrong(call, message):
    for x in ml.Tensor(np.ones((2, 3), np.float32)), ml.Input((2, 3)):
        with pytest.raises(ml.MindLayersError, match=re.escape(message)):
            call(x)


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_never_wraps(index):
    x = ml.Tensor(np.ones((2, 3)))
    for call in (
        lambda: x[:, [0, index]],
        lambda: x[[0], [index]],
        lambda: x[[0], index],
        lambda: ops.gather(x, [[index]]),
        lambda: ops.take_along_axis(x, [[index]]),
        lambda: ops.scatter(x, (0, [index]), 1),
        lambda: ops.scatter_along_axis(x, [[index]], 1),
    ):
        with pytest.raises(ml.InputError, match=f"every index to be from -3 to 2, found {index}"):
            call().numpy()
