import operator
import pickle

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import ops
from tests.ops.arrays.oracle import (
    broadcastable,
    random_shape,
    same_as_numpy,
    same_as_torch,
    values,
)

DOMAINS = {
    (-2, 2): "negative abs sign square reciprocal exp expm1 sin cos tan arctan sinh cosh tanh "
    "arcsinh floor ceil trunc round real conj",
    (0.1, 3): "sqrt log log1p log2 log10",
    (-0.9, 0.9): "arcsin arccos arctanh",
    (1.1, 3): "arccosh",
}
UNARY = [(name, bounds) for bounds, names in DOMAINS.items() for name in names.split()]
PAIRWISE = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "maximum",
    "minimum",
    "remainder",
    "fmod",
    "arctan2",
    "power",
]
OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor lshift rshift"


@pytest.mark.parametrize(("name", "bounds"), UNARY)
def test_transform_matches_pytorch(name, bounds):
    rng = np.random.default_rng(1)
    for _ in range(4):
        x = values(rng, random_shape(rng), *bounds)
        same_as_torch(getattr(ops, name), getattr(torch, name), x)


@pytest.mark.parametrize("name", PAIRWISE)
def test_pairwise_matches_pytorch(name):
    rng = np.random.default_rng(2)
    ours, theirs = getattr(ops, name), getattr(torch, name.replace("power", "pow"))
    number = torch.tensor(1.5, dtype=torch.float64)
    for _ in range(8):
        shape = random_shape(rng)
        a = values(rng, broadcastable(rng, shape), 0.1 if name == "power" else -2)
        b = values(rng, broadcastable(rng, shape))
        same_as_torch(ours, theirs, a, b)
    same_as_torch(lambda x: ours(x, 1.5), lambda x: theirs(x, number), a)
    same_as_torch(lambda x: ours(1.5, x), lambda x: theirs(number, x), b)


@pytest.mark.parametrize("name", ["maximum", "minimum", "power", "arctan2"])
def test_ties_and_zeros_have_pytorchs_gradients(name):
    a, b = np.array([0.0, 0, 0, 1, 2]), np.array([0.0, 1, 2, 1, 0])
    same_as_torch(getattr(ops, name), getattr(torch, name.replace("power", "pow")), a, b)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2])
def test_whole_powers_of_negative_numbers(exponent):
    x = np.array([-1.5, 2.0] + [0.0] * (exponent >= 0))
    same_as_torch(lambda x: x**exponent, lambda x: x**exponent, x)


def test_negative_powers_of_integers_round_towards_zero():
    assert (ml.Tensor([2, 1, -1, -1, 3]) ** [-1, -5, -3, -2, 2]).tolist() == [0, 1, -1, 1, 9]


def test_clip_and_where_match_pytorch():
    rng = np.random.default_rng(3)
    for _ in range(8):
        shape = random_shape(rng)
        x, (low, high) = values(rng, shape), (values(rng, broadcastable(rng, shape)) for _ in "ab")
        same_as_torch(ops.clip, torch.clamp, x, low, high)
        same_as_torch(lambda x: x.clip(max=0.5), lambda x: x.clamp(max=0.5), x)
        same_as_torch(ops.where, torch.where, np.asarray(x > 0), low, high)


def test_where_passes_no_nan_from_the_side_not_taken():
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor([1.0, np.inf]))
        y = ops.where([True, False], x, 0).sum()
    assert y.item() == 1
    assert tape.gradients(y, x)[x].tolist() == [1, 0]


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_on_either_side(name):
    function = getattr(operator, name)
    a, b = np.array([[1, 2, 7], [5, 3, 4]]), np.array([3, 2, 1])
    for left, right in (a, b), (3, b), (a, 2), (np.int64(3), b):
        for found in function(ml.Tensor(left), right), function(left, ml.Tensor(right)):
            assert isinstance(found, ml.Tensor)
            np.testing.assert_allclose(found.numpy(), function(left, right), 1e-6)


@pytest.mark.parametrize(
    "name",
    ["floor_divide", "remainder", "fmod", "maximum", "logical_and", "logical_or", "logical_xor"],
)
def test_integers_of_either_sign_and_zero(name):
    a, b = np.int32([7, -7, 7, -7, 0, 5]), np.int32([2, 2, -2, -2, 3, 0])
    same_as_numpy(getattr(ops, name), getattr(np, name), a, b)


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite", "logical_not", "sign", "round"])
def test_special_values(name):
    x = np.array([np.nan, np.inf, -np.inf, 0, 0.5, 1.5, -2.5])
    same_as_numpy(getattr(ops, name), getattr(np, name), x)


def test_isclose():
    a, b = (
        np.array([1, 1, np.inf, 1, np.nan, np.inf]),
        np.array([1 + 1e-6, 1.1] + [np.inf] * 3 + [1]),
    )
    same_as_numpy(ops.isclose, np.isclose, a, b)
    assert ops.isclose(np.uint8([1, 1]), np.uint8([2, 3]), atol=1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_numbers_take_the_precision_of_the_tensor(dtype):
    x = ml.Tensor([0.1, 2.0], dtype)
    assert (x == 0.1).tolist() == [True, False]
    for y in x * 0.5, 2**x, x + np.float64(1), ops.where(x > 1, x, 0.0), x - np.ones(2):
        assert y.dtype == dtype


def test_integers_stay_exact():
    large = ml.Tensor([2**62 + 1])
    for function in ops.floor, ops.ceil, ops.round, ops.trunc, ops.abs, ops.clip, ops.sum:
        assert function(large).item() == 2**62 + 1


def test_astype():
    assert ops.astype([1.7, -1.7], int).tolist() == [1, -1]
    assert ops.astype(0.1, "float64").item() == 0.1


def test_stop_gradient():
    same_as_torch(lambda x: x * ops.stop_gradient(x), lambda x: x * x.detach(), np.ones(2) * 3)


def test_tensors_hash_by_identity_and_differ_from_other_objects():
    a, b = ml.Tensor([1.0, 2.0]), ml.Tensor([1.0, 2.0])
    assert {a: "a", b: "b"}[b] == "b"
    assert a not in (None, "text")


def test_numpy_reductions_accept_a_tensor():
    x = ml.Tensor([1.0, 3.0])
    assert [float(f(x)) for f in (np.sum, np.mean, np.std, np.max, np.argmin)] == [4, 2, 1, 3, 0]


def test_public_functions_have_their_name_and_a_docstring():
    for name in [*PAIRWISE, *dict(UNARY), "sum", "argmax", "equal"]:
        function = getattr(ops, name)
        assert function.__name__ == name
        assert function.__doc__
        assert pickle.loads(pickle.dumps(function)) is function


def test_out_may_be_an_input_or_a_view():
    x = ml.Tensor([[1.0, 2.0], [3.0, 4.0]])
    assert ops.add(x, x.T, out=x) is x
    ops.negative(x[0], out=x[:, 1])
    assert x.tolist() == [[2, -2], [5, -5]]
    array = np.zeros((2, 2))
    ops.matmul(x, x, out=x)
    assert x.tolist() == [[-6, 6], [-15, 15]]
    ops.max(x, 1, out=array[:, 0])
    assert array.tolist() == [[6, 0], [15, 0]]
